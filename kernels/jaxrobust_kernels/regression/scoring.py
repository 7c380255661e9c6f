"""The log posterior density at many positions, whose residuals are one matrix product."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxrobust_kernels import programs
from jaxrobust_kernels.batching import even_size
from jaxrobust_kernels.numerics.arrays import Array, namespace, operand
from jaxrobust_kernels.plan import Kernel, Plan
from jaxrobust_kernels.regression.noise import Noise
from jaxrobust_kernels.regression.proposal import Chart
from jaxrobust_kernels.regression.state import hold_places, redraw_offsets
from jaxrobust_kernels.regression.target import Point, Target

_LEAST_TILE = 32  # With fewer points, reading the predictors takes longer than the product.
_CALL_ENTRIES = 2**16  # Points times rows that take about as long to score as to ask for.


def tile_size(target: Target, plan: Plan) -> int:
    """The points to score at once."""
    size = plan.batch_size(Kernel.PROPOSALS, len(target.y))
    return size if plan.accelerator else max(size, _LEAST_TILE)


def score(positions: jax.Array, target: Target, tile: int) -> Point:
    """The stacked points at the columns of ``positions``."""
    (d, total), size = positions.shape, even_size(positions.shape[1], tile)
    tiles = jnp.pad(positions, ((0, 0), (0, -total % size))).reshape(d, -1, size).swapaxes(0, 1)
    found = jax.lax.map(jax.vmap(lambda p: target.evaluate(p)[1:], in_axes=1), tiles)
    return Point(positions.T, *(a.ravel()[:total] for a in found))


class Places(NamedTuple):
    """Unrounded responses, which have been drawn ``number`` times."""

    number: Array | np.uint32
    offsets: Array
    places: Array


class Density(NamedTuple):
    """The log posterior for code that may run in NumPy, ``given`` rounded responses' places."""

    target: Target
    tile: int
    given: Places | None

    @classmethod
    def of(cls, target: Target, plan: Plan, device: Any) -> "Density":
        """A target on the host is copied to ``device``."""
        given = None if target.half is None else Places(np.uint32(0), 0 * target.y, 0 * target.y)
        if namespace(target.y) is np:
            target, given = jax.device_put((target, given), device)
        return cls(target, tile_size(target, plan), given)

    def __call__(self, positions: Array) -> Array:
        """At each column."""
        target = self.target.given(None if self.given is None else operand(self.given.places))
        if namespace(positions) is jnp:
            return _log_densities(positions, target, self.tile)
        # Calls of one shape share a program.
        total = positions.shape[1]
        size = min(self.tile, max(_LEAST_TILE, _CALL_ENTRIES // len(target.y)))
        padded = np.zeros((len(positions), total + -total % size), target.y.dtype)
        padded[:, :total] = positions
        parts = [
            _log_densities(padded[:, i : i + size], target, size) for i in range(0, total, size)
        ]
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


@programs.jit("tile")
def _log_densities(positions: Any, target: Target, tile: int) -> Array:
    return score(positions, target, tile).log_density


@programs.jit()
def _redraw(old: Any, position: Any, target: Target) -> Places:
    at, noise = target.split(position), Noise(jnp.zeros(2, jnp.uint32), target.y.dtype)
    offsets = redraw_offsets(noise.shifted(old.number), target, at, old.offsets)
    places = hold_places(target, at, offsets).places
    assert places is not None
    return Places(old.number + 1, offsets, places)
