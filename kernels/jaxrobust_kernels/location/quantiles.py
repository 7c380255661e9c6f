"""Whole programs: estimates and posterior draws of quantiles, with derivatives."""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.sharding import Mesh, PartitionSpec

from jaxrobust_kernels.batching import even_size
from jaxrobust_kernels.location import newton, secant
from jaxrobust_kernels.location.derivative import attach
from jaxrobust_kernels.location.measures import Directions, Draws, Prior
from jaxrobust_kernels.location.problem import Problem, column_spreads, lengths
from jaxrobust_kernels.location.solve import (
    Result,
    default_batch_size,
    finish,
    flag,
    on_line,
    solve_directions,
)
from jaxrobust_kernels.philox import seed_from
from jaxrobust_kernels.status import Status


class Estimate(NamedTuple):
    """Quantiles at ``m`` directions, and the ``(k,)`` spreads of the data behind them."""

    result: Result
    spreads: Array


@functools.partial(jax.jit, static_argnames="p")
def estimate(x: Array, weights: Array, u: Array, resolution: Array, p: float) -> Estimate:
    """Quantiles of conditioned ``(k, n)`` data at ``(m, k)`` directions."""
    source = Directions(x, weights, u)
    fixed, resolution = lax.stop_gradient((source, resolution))
    spreads = column_spreads(fixed.x, fixed.weights)
    result = solve_directions(fixed, lengths(spreads), resolution, p)
    value = attach(source, result.value, result.rows, lengths(spreads), p)
    return Estimate(result._replace(value=value), spreads)


@functools.partial(jax.jit, static_argnames=("p", "num_draws", "batch_size", "mesh"))
def sample(
    key: Array,
    x: Array,
    counts: Array | None,
    u: Array,
    prior: Prior | None,
    pilot: Estimate,
    *,
    p: float,
    num_draws: int,
    batch_size: int | None = None,
    mesh: Mesh | None = None,
) -> Result:
    """Joint posterior draws of quantiles, stacked as ``(num_draws, m)``.

    ``pilot`` is the ``estimate`` from the rows alone. ``mesh`` has one axis, which shares the
    draws among its devices.
    """
    draws = Draws(x, lax.stop_gradient(counts), u[0], prior, seed_from(key), jnp.int32(0))
    pilot = lax.stop_gradient(pilot)
    valid = pilot.result.status != Status.INVALID_INPUT
    if prior is not None:
        points, masses = lax.stop_gradient(draws.mean_measure())
        pilot = estimate(points, masses / masses.max(), lax.stop_gradient(u), 0 * u[0], p)
    share = num_draws if mesh is None else -(-num_draws // mesh.size)

    def run(draws: Draws, u: Array, origins: Array, valid: Array, units: Array) -> Result:
        def one(direction: tuple[Array, Array, Array]) -> Result:
            source = draws._replace(u=direction[0])
            fixed = lax.stop_gradient(source)
            result = _draw(fixed, direction[1], direction[2], units, share, p, batch_size)
            return result._replace(value=attach(source, result.value, result.rows, units, p))

        return jax.tree.map(lambda a: a.swapaxes(0, 1), lax.map(one, (u, origins, valid)))

    def run_shard(draws: Draws, *shared: Array) -> Result:
        assert mesh is not None
        part = run(draws._replace(first=share * lax.axis_index(mesh.axis_names)), *shared)
        whole = lax.all_gather(part, mesh.axis_names, tiled=True)
        return jax.tree.map(lambda a: a[:num_draws], whole)

    inputs = draws, u, pilot.result.value, valid, lengths(pilot.spreads)
    if mesh is None:
        return run(*inputs)
    everywhere = PartitionSpec()
    return jax.shard_map(
        run_shard, mesh=mesh, in_specs=everywhere, out_specs=everywhere, check_vma=False
    )(*inputs)


def _draw(
    draws: Draws,
    origin: Array,
    valid: Array,
    units: Array,
    num_draws: int,
    p: float,
    batch_size: int | None,
) -> Result:
    """Draws at one direction: the fast path where it applies, then the safeguarded solver."""
    k = len(origin)
    careful_size = default_batch_size(draws)
    if k == 1:
        size = even_size(num_draws, batch_size or 8 * careful_size)
        indices = jnp.arange(-(-num_draws // size) * size)
        result, _ = lax.map(lambda i: on_line(draws, i, origin, p), indices, batch_size=size)
        return flag(jax.tree.map(lambda a: a[:num_draws], result), valid, draws.x, draws.u, p)

    points, masses = draws.mean_measure()
    origin = jnp.nan_to_num(origin)
    smoothing = 0.1 * jnp.max(units) / jnp.sqrt(masses.sum())
    start, certified = jnp.broadcast_to(origin, (num_draws, k)), jnp.zeros(num_draws, bool)
    if k <= secant.MAX_COLUMNS:
        guide = secant.make_guide(Problem(points, masses, draws.u), origin, units, p)
        fast = secant.solve(draws, guide, num_draws, p, batch_size)
        offset = jnp.where(fast.certified[:, None], fast.value + fast.direction, fast.value)
        usable = fast.certified | (jnp.linalg.norm(offset, axis=1) <= 3 * guide.radius)
        start, certified = start + guide.unit * jnp.where(usable[:, None], offset, 0), fast.certified
    states = jax.vmap(newton.init, (0, None))(start, smoothing)
    states = states._replace(converged=certified, done=certified | ~valid)
    result = finish(draws, states, units, p, min(careful_size, batch_size or careful_size))
    return flag(result, valid, draws.x, draws.u, p)
