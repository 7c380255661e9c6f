"""Rules that choose the next parameters from the loss and gradient at the present ones."""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import Array
from jax.flatten_util import ravel_pytree

from jaxrobust_kernels.batching import select
from jaxrobust_kernels.minimize.preconditioner import Preconditioner
from jaxrobust_kernels.numerics.linalg import matmul

_MAX_TRIALS = 40
_CURVATURE = 0.9  # Wolfe's condition accepts a slope of at most this share of the first.
_GROWTH = 8  # The factor on the step until the minimum is bracketed.
_SECANT_LIMITS, _BACKTRACK = (0.1, 0.9), 0.25  # Shares of the bracket, with and without a secant.

Loss = Callable[[Array], Array]


class Line(NamedTuple):
    """A search along ``base + t * direction``, in the preconditioner's coordinates."""

    base: Array
    direction: Array
    value: Array  # The loss at ``base``.
    slope: Array  # Its derivative in ``t``.
    t: Array  # The point on trial.
    ends: Array  # ``(2, 2)``: ``t`` and the slope, short of the minimum and past it.
    num_trials: Array
    memory: Any


@dataclasses.dataclass(frozen=True)
class Lbfgs:
    """Optax's L-BFGS directions, along the axes of a preconditioner.

    The line search goes by slopes, since near a minimum the loss changes by less than its rounding.
    Each trial is one step, so that in a batch no line search waits for another.
    """

    def init(self, preconditioner: Preconditioner) -> Line:
        """A line of no length at the origin, whose first trial is always accepted."""
        zeros = jnp.zeros_like(preconditioner.origin)
        inf = jnp.full_like(preconditioner.reach, jnp.inf)
        memory, ends = optax.scale_by_lbfgs().init(zeros), jnp.zeros((2, 2), zeros.dtype)
        return Line(zeros, zeros, inf, -inf, jnp.zeros_like(inf), ends, jnp.int32(0), memory)

    def params(self, line: Line, preconditioner: Preconditioner) -> Array:
        """The parameters on trial; once the search is stuck, the best ones."""
        offset = preconditioner.reach * (line.base + line.t * line.direction)
        return preconditioner.origin + matmul(preconditioner.axes, offset)

    def stuck(self, line: Line) -> Array:
        """Whether a line has no point at which the slope levels off, as at a kink."""
        return line.num_trials >= _MAX_TRIALS

    def update(
        self, line: Line, value: Array, gradient: Array, _: Loss, preconditioner: Preconditioner
    ) -> Line:
        """Start a new line if the trial meets Wolfe's conditions, and else narrow the search."""
        here = line.base + line.t * line.direction
        gradient = matmul(gradient, preconditioner.axes)
        # The rounding along one axis must not mask what is left to do along another.
        negligible = jnp.abs(gradient) < preconditioner.allowance / 2
        gradient = jnp.where(negligible, 0, gradient / preconditioner.reach)
        slope = jnp.sum(gradient * line.direction)
        lower = (value <= line.value + preconditioner.noise) & jnp.isfinite(value + slope)

        direction, memory = optax.scale_by_lbfgs().update(gradient, line.memory, here)
        direction = -jnp.where(jnp.sum(direction * gradient) > 0, direction, gradient)
        first = jnp.sum(direction * gradient)
        ends = jnp.array([[0, first], [jnp.inf, jnp.nan]], here.dtype)
        following = Line(here, direction, value, first, 1 + 0 * line.t, ends, jnp.int32(0), memory)
        accepted = lower & (jnp.abs(slope) <= -_CURVATURE * line.slope)
        return select(accepted, following, _narrow(line, slope, past=~lower | (slope > 0)))


def _narrow(line: Line, slope: Array, past: Array) -> Line:
    """Make the trial an end of the bracket, the far one if ``past`` the minimum; pick the next."""
    ends = jnp.where((jnp.arange(2) == past)[:, None], jnp.stack([line.t, slope])[None], line.ends)
    (near, falling), (far, rising) = ends
    secant = jnp.clip(falling / (falling - rising), *_SECANT_LIMITS)
    share, num_trials = jnp.where(rising > 0, secant, _BACKTRACK), line.num_trials + 1
    t = jnp.where(jnp.isinf(far), _GROWTH * near, near + share * (far - near))
    t = jnp.where(num_trials >= _MAX_TRIALS, near, t)
    return line._replace(t=t, ends=ends, num_trials=num_trials)


class Iterate(NamedTuple):
    """The parameters as a vector, and the state of a user's optimizer."""

    params: Array
    memory: Any


@dataclasses.dataclass(frozen=True)
class Given:
    """A user's optimizer. It sees the parameters and loss as they are, as its settings assume."""

    optimizer: Any
    unravel: Callable[[Array], Any]  # Makes the pytree of parameters from a vector.

    def init(self, preconditioner: Preconditioner) -> Iterate:
        """The starting parameters, and the optimizer's state."""
        start = preconditioner.origin
        return Iterate(start, self.optimizer.init(self.unravel(start)))

    def params(self, state: Iterate, _: Preconditioner) -> Array:
        """The present parameters."""
        return state.params

    def stuck(self, _: Iterate) -> bool:
        """Never: a schedule may yet move them."""
        return False

    def update(
        self, state: Iterate, value: Array, gradient: Array, loss: Loss, _: Preconditioner
    ) -> Iterate:
        """One update, with the extra arguments that Optax's line searches take."""
        params, slope = self.unravel(state.params), self.unravel(gradient)
        extras = {"value": value, "grad": slope, "value_fn": lambda a: loss(ravel_pytree(a)[0])}
        optimizer = optax.with_extra_args_support(self.optimizer)
        updates, memory = optimizer.update(slope, state.memory, params, **extras)
        memory = jax.tree.map(lambda a, b: a.astype(jnp.result_type(b)), memory, state.memory)
        return Iterate(ravel_pytree(optax.apply_updates(params, updates))[0], memory)
