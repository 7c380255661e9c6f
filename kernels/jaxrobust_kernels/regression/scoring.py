"""The log posterior density at many positions, whose residuals are one matrix product."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxrobust_kernels import programs
from jaxrobust_kernels.batching import even_size, map_side_by_side
from jaxrobust_kernels.numerics.arrays import Array, namespace
from jaxrobust_kernels.plan import Kernel, Plan, copied_to
from jaxrobust_kernels.regression.noise import Noise
from jaxrobust_kernels.regression.proposal import Chart
from jaxrobust_kernels.regression.state import hold_places, redraw_offsets
from jaxrobust_kernels.regression.target import Parameters, Point, Target

# The host asks for at least so many points, and points times rows, at once.
_CALL_POINTS, _CALL_ENTRIES = 64, 2**18
_MOST_CALL_POINTS = 2**10


def score(positions: jax.Array, places: jax.Array | None, target: Target, plan: Plan) -> Point:
    """The points at ``(d, chain, point)`` positions, given each chain's ``places``."""
    n, num_points = target.length, positions.shape[-1]
    rows = even_size(n, plan.batch_size(Kernel.PROPOSALS, num_points))

    def misfits(chain: tuple[Parameters, jax.Array | None]) -> jax.Array:
        at, held = chain[0], target.given(chain[1])
        if rows == n:
            return jax.vmap(held.misfit)(at)
        numbers = jnp.arange(count := -(-n // rows))
        parts = jax.lax.map(lambda i: jax.vmap(held.part(i, count).misfit)(at), numbers)
        return jax.vmap(held.pooled, (1, 0))(parts, at.shape)

    at = jax.vmap(jax.vmap(target.split, 1), 1)(positions)
    most = plan.batch_size(Kernel.PROPOSALS, num_points * rows)
    found = map_side_by_side(misfits, (at, places), most)
    return jax.vmap(jax.vmap(target.evaluate, (1, None, 0)), (1, None, 0))(positions, None, found)


class Places(NamedTuple):
    """Unrounded responses, which have been drawn ``number`` times."""

    number: Array | np.uint32
    offsets: Array
    places: Array


class Density(NamedTuple):
    """The log posterior for code that may run in NumPy, ``given`` rounded responses' places."""

    target: Target
    plan: Plan
    given: Places | None

    @classmethod
    def of(cls, target: Target, plan: Plan, device: Any) -> "Density":
        """A target on the host is copied to ``device``."""
        given = None if target.half is None else Places(np.uint32(0), 0 * target.y, 0 * target.y)
        if namespace(target.y) is np:
            target, given = copied_to(device, (target, given))
        return cls(target, plan, given)

    def __call__(self, positions: Array) -> Array:
        """At each column."""
        target, places = self.target, None if self.given is None else self.given.places
        if namespace(positions) is jnp:
            return _log_densities(positions, places, target, self.plan)
        # Calls of one shape share a program.
        total, size = positions.shape[1], max(_CALL_POINTS, _CALL_ENTRIES // target.length)
        size = _MOST_CALL_POINTS if self.plan.accelerator else min(size, _MOST_CALL_POINTS)
        padded = np.zeros((len(positions), total + -total % size), target.y.dtype)
        padded[:, :total] = positions
        calls = np.hsplit(padded, padded.shape[1] // size)
        parts = [_log_densities(call, places, target, self.plan) for call in calls]
        return np.concatenate(parts, dtype=float)[:total]

    def at(self, coordinates: Array, chart: Chart) -> Array:
        """The density of the coordinates."""
        positions, log_jacobian = chart.positions(coordinates, self.target)
        return self(positions) + log_jacobian

    def differences(self, centre: Array, axes: Array, chart: Chart) -> tuple[Array, Array]:
        """The slope and the downward curvature in the coordinates, along each of the ``axes``."""
        moves = namespace(axes).concatenate([axes, -axes, 0 * axes[:, :1]], axis=1)
        values = self.at(centre[:, None] + moves, chart)
        above, below = (values[:-1] - values[-1]).reshape(2, -1)
        return (above - below) / 2, -above - below

    def moved_to(self, centre: Array, chart: Chart) -> "Density":
        """With new places, as a chain at these coordinates would have."""
        if self.given is None:
            return self
        position = chart.positions(centre[:, None], self.target)[0][:, 0]
        return self._replace(
            given=_redraw(self.given, position.astype(self.target.y.dtype), self.target)
        )


@programs.jit("plan")
def _log_densities(positions: Any, places: Any, target: Target, plan: Plan) -> Array:
    places = None if places is None else places[None]
    return score(positions[:, None], places, target, plan).log_density[0]


@programs.jit()
def _redraw(old: Any, position: Any, target: Target) -> Places:
    at, noise = target.split(position), Noise(jnp.zeros(2, jnp.uint32), target.y.dtype)
    offsets = redraw_offsets(noise.shifted(old.number), target, at, old.offsets)
    places = hold_places(target, at, offsets).places
    assert places is not None
    return Places(old.number + 1, offsets, places)
