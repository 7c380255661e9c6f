"""Posteriors of the medians and quantiles of a pytree."""

import dataclasses
import math
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from jaxrobust.bootstrap.measure import draw_weights
from jaxrobust.bootstrap.sample import Options
from jaxrobust.core import checks
from jaxrobust.core.backend import is_traced
from jaxrobust.core.options import ROW_OPTIONS, from_columns
from jaxrobust.core.precision import SPACINGS
from jaxrobust.core.results import Axis, Posterior, by_name, warn_of_failures
from jaxrobust.core.status import Status, worst
from jaxrobust.location import leafwise, trees
from jaxrobust.location.restore import ACCURACY
from jaxrobust_kernels.location import Table, span
from jaxrobust_kernels.numerics.arrays import Array, anywhere, namespace

Sampler = Callable[[jax.Array, Any, Array | None, Options], Posterior]
"""From a key, a matrix of rows, flat directions and options."""


def sample_tree(
    sample: Sampler, key: jax.Array, x: Any, u: Any, p: float, affine: Any, options: Options
) -> Posterior:
    """What ``sample`` gives for the flattened rows of ``x``, in their structure."""
    x, by_row = from_columns(x, **dict(zip(ROW_OPTIONS, options, strict=False)))
    checks.require_all_aligned(x, **by_row)
    options = options._replace(**by_row)._replace(where=checks.mask(by_row["where"]))
    tree = trees.read(x, u, p, options.where)

    def joined(key: jax.Array, tree: trees.Tree, options: Options) -> Posterior:
        tree.require_finite(options.where)
        flat = sample(key, tree.matrix(), tree.flat_u(), options)
        (draws,) = flat.draws.values()
        return _with(flat, tree, tree.like_row(draws), tree.like_row(flat.model.estimate))

    def in_span(key: jax.Array, tree: trees.Tree, options: Options) -> Posterior:
        return _in_span(sample, key, tree, options)

    # A prior's atoms lie outside the span of the rows, and clusters are counted column by column.
    plain = options.prior is None and options.clusters is None
    if plain and leafwise.applies(tree, p, affine, key, options):
        return leafwise.with_derivatives_of(joined, in_span, key, tree, options)
    return joined(key, tree, options)


def _in_span(sample: Sampler, key: jax.Array, tree: trees.Tree, options: Options) -> Posterior:
    """Draw in about as many dimensions as there are rows, and write the draws out after."""
    (n, k), where, weights, counts = tree.shape, options.where, options.weights, options.counts
    num_draws = checks.positive_integer("num_draws", options.num_draws)
    size = math.prod(tree.directions) * k
    checks.require_size("num_draws times the size of one draw", num_draws * size)
    draws = np.arange(num_draws)
    drawn = draw_weights(key, n, draws, where=where, weights=weights, counts=counts)
    masses = checks.weights("weights", np.ones(n) if weights is None else weights, n, where)
    if (counts := checks.counts(counts, n, where)) is not None:
        masses = masses * counts

    table = leafwise.table_of(tree, key, options)
    rows, xp = leafwise.surveyed(tree, table, masses, where), namespace(table)
    with leafwise.one_thread(table):
        x, u = span.embed(table, rows)
    small = sample(key, x, None if tree.u is None else u.reshape(*tree.directions, -1), options)
    values, estimate, status, its_status = _written(
        table, rows, x, xp.asarray(drawn), small, tree.directions
    )
    if not is_traced(status):  # Failures of the solver have been warned of.
        new = np.asarray(status) != np.asarray(small.status)
        warn_of_failures(np.where(new, status, Status.OK), "draws")
    u = xp.zeros(k, table.dtype) if tree.u is None else xp.asarray(tree.flat_u(), table.dtype)
    model = dataclasses.replace(small.model, u=u, estimate_status=its_status)
    posterior = dataclasses.replace(small, status=status, model=model)
    return _with(posterior, tree, *map(tree.structure.unflatten, (values, estimate)))


@anywhere("directions")
def _written(
    table: Table,
    rows: span.Survey,
    x: Array,
    weights: Array,
    small: Posterior,
    directions: tuple[int, ...],
) -> tuple[list[Array], list[Array], Array, Array]:
    """The draws and the estimate of a posterior of embedded rows ``x``, and their statuses."""
    (draws,), model, shape = small.draws.values(), small.model, (table.num_directions, x.shape[1])
    points = span.combination_of(draws.reshape(-1, *shape), x, weights)
    point = span.combination_of(model.estimate.reshape(shape), x, rows.weights)
    share = 1 / SPACINGS / model.num_observations**0.5
    values, _, remote = span.write(table, rows, points, (len(draws), *directions), share)
    estimate, rounding, its_remote = span.write(table, rows, point, directions, share)
    # Draws give each column an interval, so a narrow one matters unless it is all rounding.
    coarse = (rounding.varied_step > 0) | (rounding.step > ACCURACY * rounding.spread)
    status = worst(leafwise.verdict(small.status[:, None], remote, coarse), 1)
    its_status = leafwise.verdict(model.estimate_status, its_remote.reshape(directions), coarse)
    return values, estimate, status, its_status


def _with(posterior: Posterior, tree: trees.Tree, values: Any, estimate: Any) -> Posterior:
    """``posterior``, with pytrees as its draws and its estimate."""
    draws, axes = dict.fromkeys(posterior.draws, values), []
    for name, leaf in by_name(draws).items() if tree.directions else ():
        own = (Axis(f"{name}_dim_{i}") for i in range(leaf.ndim - 2))
        axes.append((name, (Axis("direction"), *own)))
    model = dataclasses.replace(posterior.model, estimate=estimate)
    return dataclasses.replace(posterior, draws=draws, model=model, axes=tuple(axes))
