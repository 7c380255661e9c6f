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

Objective = Callable[[Array], Array]


class Line(NamedTuple):
    """A search along ``base + t * direction``.

    Attributes:
        value: The loss at ``base``, and ``slope`` its derivative in ``t``.
        t: The point on trial.
        ends: ``(2, 2)``: ``t`` and the slope, at a point short of the minimum and at one past it.
    """

    base: Array
    direction: Array
    value: Array
    slope: Array
    t: Array
    ends: Array
    num_trials: Array
    memory: Any


@dataclasses.dataclass(frozen=True)
class Lbfgs:
    """Optax's L-BFGS directions, along the axes of a preconditioner.

    The line search goes by slopes, since near a minimum the loss changes by less than its rounding.
    Each trial is one step, so that in a batch no line search waits for another.
    """

    def init(self, preconditioner: Preconditioner) -> Line:
        """A line of no length at the preconditioner's origin."""
        zeros, inf = (
            jnp.zeros_like(preconditioner.origin),
            jnp.full_like(preconditioner.reach, jnp.inf),
        )
        memory, ends = optax.scale_by_lbfgs().init(zeros), jnp.zeros((2, 2), zeros.dtype)
        return Line(zeros, zeros, inf, -inf, jnp.zeros_like(inf), ends, jnp.int32(0), memory)

    def params(self, line: Line, preconditioner: Preconditioner) -> Array:
        """The parameters on trial; once the search is stuck, the best ones."""
        return preconditioner.origin + matmul(
            preconditioner.axes, preconditioner.reach * (line.base + line.t * line.direction)
        )

    def stuck(self, line: Line) -> Array:
        """Whether a line has no point at which the slope levels off, as at a kink."""
        return line.num_trials >= _MAX_TRIALS

    def update(
        self,
        line: Line,
        value: Array,
        gradient: Array,
        _: Objective,
        preconditioner: Preconditioner,
    ) -> Line:
        """Start a new line if the trial meets Wolfe's conditions, and else narrow the search."""
        here = line.base + line.t * line.direction
        gradient = matmul(gradient, preconditioner.axes)
        # The rounding along one axis must not mask what is left to do along another.
        gradient = jnp.where(
            jnp.abs(gradient) < preconditioner.allowance / 2, 0, gradient / preconditioner.reach
        )
        slope = jnp.sum(gradient * line.direction)
        lower = (value <= line.value + preconditioner.noise) & jnp.isfinite(value + slope)

        direction, memory = optax.scale_by_lbfgs().update(gradient, line.memory, here)
        direction = -jnp.where(jnp.sum(direction * gradient) > 0, direction, gradient)
        first = jnp.sum(direction * gradient)
        ends = jnp.array([[0, first], [jnp.inf, jnp.nan]], here.dtype)
        following = Line(here, direction, value, first, 1 + 0 * line.t, ends, jnp.int32(0), memory)

        past = ~lower | (slope > 0)
        ends = jnp.where(
            (jnp.arange(2) == past)[:, None], jnp.stack([line.t, slope])[None], line.ends
        )
        (near, falling), (far, rising) = ends
        share = jnp.where(rising > 0, jnp.clip(falling / (falling - rising), 0.1, 0.9), 0.25)
        t = jnp.where(jnp.isinf(far), 8 * near, near + share * (far - near))
        num_trials = line.num_trials + 1
        t = jnp.where(num_trials >= _MAX_TRIALS, near, t)
        narrowed = line._replace(t=t, ends=ends, num_trials=num_trials)
        return select(lower & (jnp.abs(slope) <= -0.9 * line.slope), following, narrowed)


@dataclasses.dataclass(frozen=True)
class Given:
    """A user's optimizer. It sees the parameters and loss as they are, as its settings assume.

    Attributes:
        unravel: Makes the pytree of parameters from a vector.
    """

    optimizer: Any
    unravel: Callable[[Array], Any]

    def init(self, preconditioner: Preconditioner) -> tuple[Array, Any]:
        """The preconditioner's origin, and the optimizer's state."""
        return preconditioner.origin, self.optimizer.init(self.unravel(preconditioner.origin))

    def params(self, state: tuple[Array, Any], _: Preconditioner) -> Array:
        """The present parameters."""
        return state[0]

    def stuck(self, _: tuple[Array, Any]) -> bool:
        """Never: a schedule may yet move them."""
        return False

    def update(
        self,
        state: tuple[Array, Any],
        value: Array,
        gradient: Array,
        loss: Objective,
        _: Preconditioner,
    ) -> tuple[Array, Any]:
        """One update, with the extra arguments that Optax's line searches take."""
        params, slope = self.unravel(state[0]), self.unravel(gradient)
        updates, memory = optax.with_extra_args_support(self.optimizer).update(
            slope,
            state[1],
            params,
            value=value,
            grad=slope,
            value_fn=lambda tree: loss(ravel_pytree(tree)[0]),
        )
        memory = jax.tree.map(lambda a, b: a.astype(jnp.result_type(b)), memory, state[1])
        return ravel_pytree(optax.apply_updates(params, updates))[0], memory
