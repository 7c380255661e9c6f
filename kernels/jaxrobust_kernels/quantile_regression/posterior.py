"""Posterior draws of regression quantiles, each started from the sample estimate."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.sharding import Mesh

from jaxrobust_kernels import programs
from jaxrobust_kernels.batching import drain, even_size, map_side_by_side, share_out
from jaxrobust_kernels.numerics.norms import reach
from jaxrobust_kernels.numerics.pairs import Pair, two_sum
from jaxrobust_kernels.plan import Kernel, Plan
from jaxrobust_kernels.quantile_regression import fit, simplex
from jaxrobust_kernels.quantile_regression.fit import Fit, UnitRows
from jaxrobust_kernels.random.philox import philox, seed_from, uniform
from jaxrobust_kernels.random.process import Process
from jaxrobust_kernels.random.weights import row_weights
from jaxrobust_kernels.status import PENDING, Outcome


class Data(NamedTuple):
    """A regression as the kernels take it.

    Attributes:
        table: ``(k + 1, n)``: the columns of the design and then the response, each less its
            ``centre`` and over its ``scale``.
        mixing: ``(k, k)``: whitens the columns of the design.
        reported: ``mixing``, for the coefficients of columns that are scaled but not shifted.
        counts: Row frequencies, or None for one each.
        valid: False if traced input was bad.
    """

    table: Pair
    centre: Pair
    scale: Array
    mixing: Pair
    reported: Array
    counts: Array | None
    valid: Array


def _rows(table: Pair, mixing: Pair) -> UnitRows:
    """Responses beyond the dtype's reach are pulled in, which keeps their residuals' signs."""
    limit = reach(table.high.dtype)
    high, low = table.high[-1], table.low[-1]
    y = Pair(jnp.clip(high, -limit, limit), jnp.where(jnp.abs(high) < limit, low, 0))
    return UnitRows.of(jax.tree.map(lambda a: a[:-1], table), y, mixing)


def _with_atoms(rows: UnitRows, data: Data, atoms: Array) -> UnitRows:
    """``rows`` and then ``atoms``, which lack the intercept's column if there is one."""
    ones = jnp.ones((len(data.scale) - atoms.shape[1], len(atoms)), data.scale.dtype)
    atoms = jnp.concatenate([ones, atoms.T.astype(ones.dtype)])
    high, low = two_sum(lax.optimization_barrier(atoms), -data.centre.high[:, None])
    table = two_sum(high, low - data.centre.low[:, None])
    extra = _rows(jax.tree.map(lambda a: a / data.scale[:, None], table), data.mixing)
    return jax.tree.map(lambda a, b: jnp.concatenate([a, b], axis=-1), rows, extra)


@programs.jit("num_draws", "plan", "batch_size", "mesh")
def sample(
    key: Array,
    data: Data,
    costs: Array,
    prior: Process | None,
    *,
    num_draws: int,
    plan: Plan,
    batch_size: int | None = None,
    mesh: Mesh | None = None,
) -> tuple[Fit, Fit]:
    """Joint draws, stacked as ``(num_draws, m)``, and the sample estimates.

    ``costs`` is ``(m, 2)``: each level, and one minus it.
    """

    def run(
        inputs: tuple[Array, Data, Array, Process | None], first: Array, count: int
    ) -> tuple[Fit, Fit]:
        seed, data, costs, prior = inputs
        rows = _rows(data.table, data.mixing)
        k, n = rows.directions.shape
        entries = (n if prior is None else (n + prior.num_atoms) * k) + k * k
        levels = even_size(len(costs), plan.side_by_side(Kernel.SIMPLEX, entries * count))
        widths = plan.split(levels).widths(Kernel.SIMPLEX, entries, count, batch_size)
        draws, estimates = map_side_by_side(
            lambda c: _at_level(seed, data, rows, c, prior, first, count, widths), costs, levels
        )
        return jax.tree.map(lambda a: a.swapaxes(0, 1), draws), estimates

    # Data that are constants to XLA would have their two parts added up.
    inputs = seed_from(key), lax.optimization_barrier(data), costs, prior
    return share_out(run, inputs, num_draws, mesh)


def _at_level(
    seed: Array,
    data: Data,
    rows: UnitRows,
    costs: Array,
    prior: Process | None,
    first: Array,
    count: int,
    widths: tuple[int, ...],
) -> tuple[Fit, Fit]:
    """The estimate and the draws take turns in one loop, so that the solver compiles once."""
    (k, n), dtype = rows.directions.shape, costs.dtype
    width = n + (0 if prior is None else prior.num_atoms)
    dither = 2 * uniform(philox((0, 0), (jnp.arange(width), 0, 0, 0))[0], dtype) - 1
    own = None if prior is None else 0  # Whether draws differ in their rows.
    axes = simplex.Problem(own, 0, None, None)  # type: ignore[arg-type]

    def weights_of(draw: Array, pilot: Array) -> Array:
        weights = row_weights(seed, draw, jnp.arange(n), data.counts, dtype)
        weights = jnp.where(pilot, 1 if data.counts is None else data.counts, weights)
        if prior is None:
            return weights
        return jnp.concatenate([weights, jnp.where(pilot, 0, prior.weights(seed, draw, dtype))])

    def load(pilot: Array, indices: Array) -> Callable[[Fit], Fit]:
        draws, seen = first + indices, rows
        if prior is not None:
            atoms = jnp.where(pilot, 0, jax.vmap(prior.atoms, (None, 0))(seed, draws))
            seen = jax.vmap(_with_atoms, (None, None, 0))(rows, data, atoms)
        weights = jax.vmap(weights_of, (0, None))(draws, pilot) * jnp.atleast_2d(seen.lengths)
        problems = simplex.Problem(seen.directions, weights, costs, dither)
        valid = jnp.isfinite(weights + jnp.atleast_2d(seen.y.high)).all(axis=1)

        def one_round(fits: Fit) -> Fit:
            states, noise = jax.vmap(fit.begin, (0, own, axes))(fits, seen, problems)
            states = fit.descend(states, problems, axes, fits.done | ~valid)
            end = jax.vmap(fit.end, (0, 0, 0, own, 0, None, None))
            fits = end(fits, states, noise, seen, weights, data.mixing, data.reported)
            return fits._replace(status=jnp.where(valid, fits.status, Outcome.INVALID_INPUT.value))

        return one_round

    def stack(start: Fit) -> Fit:
        return jax.tree.map(lambda a: jnp.broadcast_to(a, (count, *a.shape)), start)

    def stage(number: Array, carry: tuple[Fit, Fit]) -> tuple[Fit, Fit]:
        previous, pilot = jax.tree.map(lambda a: a[0], carry[0]), number == 0
        # Traced counts can leave too few rows for a vertex, which the estimate then shows.
        wanted = jnp.where(pilot, jnp.arange(count) == 0, jnp.all(previous.rows != simplex.FREE))
        wanted &= data.valid & jnp.all(costs > 0)
        status = jnp.where(wanted, PENDING, Outcome.INVALID_INPUT).astype(jnp.int32)
        fits = stack(blank._replace(coef=previous.coef, rows=previous.rows))._replace(status=status)
        return drain(functools.partial(load, pilot), fits, widths), previous

    blank = fit.init(k, dtype)
    return lax.fori_loop(0, 2, stage, (stack(blank), blank))
