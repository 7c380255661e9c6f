"""From the options ``where``, ``weights``, ``counts`` and ``clusters`` to a random measure."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxrobust.core import checks
from jaxrobust.core.backend import is_traced
from jaxrobust.core.options import explains_lacking
from jaxrobust.core.rows import valid_weights
from jaxrobust_kernels import programs
from jaxrobust_kernels.jax_modes import any_mode
from jaxrobust_kernels.numerics.arrays import Array, Flag, each, held, namespace
from jaxrobust_kernels.random.measure import RandomMeasure
from jaxrobust_kernels.random.philox import seed_from


def checked_measure(
    key: jax.Array, n: int, where: Array | None, weights: Any, counts: Any, clusters: Any
) -> RandomMeasure:
    """The measure on ``n`` rows, in float64 on the host unless it is traced. It has no prior."""
    counts = checks.counts(counts, n, where)
    factors = None if where is None else where * 1.0
    if weights is not None:
        factors = checks.weights("weights", weights, n, where)
        if is_traced(factors) and factors.dtype.itemsize < 4:  # Their sums would overflow.
            factors = factors.astype(float)
    if counts is not None and not is_traced(counts) and counts.max() == 1:
        factors, counts = counts if factors is None else factors * counts, None  # A mask.
    measure = RandomMeasure(seed_from(key), n, factors, counts)
    if (masses := measure.masses) is not None and not is_traced(masses) and not masses.any():
        raise ValueError("No row has both a positive weight and a positive count.")
    if clusters is None:
        return measure
    return dataclasses.replace(measure, clusters=_cluster_numbers(clusters, n, masses))


def _cluster_numbers(labels: Any, n: int, masses: Array | None) -> Array:
    """Each row's cluster, numbered from 0 in sorted order; -1 if a label is needed but missing."""
    needed = np.ones(n, bool) if masses is None else masses > 0
    numbers: Array
    if is_traced(labels):
        labels = checks.by_row("clusters", labels, n)
        numbers = jnp.where(labels == labels, jnp.unique_inverse(labels, size=n)[1], -1)
    else:
        numbers, _ = checks.labels("clusters", labels, n, needed)
    numbers = namespace(numbers, needed).where(needed | (numbers >= 0), numbers, 0)
    if not is_traced(numbers) and np.ptp(numbers[needed]) == 0:
        raise ValueError("clusters holds one label only, so no draws would differ; give several.")
    return numbers.astype(np.int32)


def is_valid(measure: RandomMeasure) -> Flag:
    """False if traced options are bad."""
    valid: Flag = np.True_
    if is_traced(masses := measure.masses):
        valid &= valid_weights(masses)
    if is_traced(measure.concentration) and measure.prior:
        valid &= measure.prior.valid
    if is_traced(numbers := measure.clusters):
        kept = np.True_ if masses is None else masses > 0
        least = jnp.min(numbers, where=kept, initial=len(numbers))
        valid &= (least >= 0) & (least < jnp.max(numbers, where=kept, initial=0))
    return valid


def normalised(measure: RandomMeasure) -> RandomMeasure:
    """Scale sampling weights so that their mass is Kish's effective number of observations."""
    if measure.factors is None:
        return measure
    factors = measure.factors / held(measure.factors).max()
    masses = factors if measure.counts is None else factors * measure.counts
    return dataclasses.replace(measure, factors=factors * (masses.sum() / (masses * factors).sum()))


def by_cluster(clusters: Array, values: Array) -> Array:
    """Sums of ``(n, m)`` values over each cluster's rows. Spare places hold zero."""
    if is_traced(clusters):
        places: Array = jnp.unique_inverse(clusters, size=len(values))[1]
    else:
        places = np.unique(clusters, return_inverse=True)[1]
    if is_traced(places, values):
        return jax.ops.segment_sum(values, places, len(values))
    return np.stack([np.bincount(places, column) for column in np.asarray(values).T], axis=1)


def independent_terms(measure: RandomMeasure, totals: Array) -> Array:
    """Terms whose squares sum as those of ``(n, m)`` row totals do over independent units."""
    if measure.clusters is not None:
        return by_cluster(measure.clusters, totals)
    if measure.counts is None:
        return totals
    return totals / namespace(measure.counts).maximum(measure.counts, 1)[:, None] ** 0.5


def _masses(measure: RandomMeasure) -> Array:
    return np.ones(measure.num_rows) if measure.masses is None else held(measure.masses)


def total_mass(measure: RandomMeasure) -> Array | np.float64:
    """What the rows of a normalised measure are worth, were they independent."""
    return np.float64(measure.num_rows) if measure.masses is None else _masses(measure).sum()


def count_observations(measure: RandomMeasure) -> tuple[Array | np.float64, Array | None]:
    """``num_observations`` and ``num_effective`` of a normalised measure."""
    if measure.clusters is None:
        return total_mass(measure), None
    totals = by_cluster(measure.clusters, _masses(measure)[:, None])
    return 1.0 * (totals > 0).sum(), totals.sum() ** 2 / (totals**2).sum()


def count_decisive(measure: RandomMeasure) -> Array:
    """The number of equal weights under which a sum would be as skewed as under these."""
    masses, factors = _masses(measure), 1 if measure.factors is None else held(measure.factors)
    second, third = (masses * factors).sum(), (masses * factors**2).sum()
    return second * (second / third) ** 2


def cluster_worth(
    measure: RandomMeasure, beyond: Callable[..., Array], *tails: Array
) -> Array | None:
    """The independent rows that a cluster is worth in each tail, at least one; None without any.

    ``beyond`` takes an entry of each of ``tails``, and marks the ``(n, m)`` rows beyond m
    quantiles. Where a cluster's rows agree, few clusters reach a tail. Where they differ, most
    do, and the tail is better known.
    """
    if measure.clusters is None:
        return None
    masses = _masses(measure)[:, None]
    whole = by_cluster(measure.clusters, masses)

    def worth(tail: tuple[Array, ...]) -> Array:
        totals = by_cluster(measure.clusters, masses * beyond(*tail))
        xp, squares = namespace(totals), (totals**2).sum(axis=0)
        rows = totals.sum(axis=0) / xp.where(squares > 0, squares, 1)
        return xp.maximum(rows * (whole**2).sum() / whole.sum(), 1)

    if is_traced(tails, whole):
        return jax.lax.map(worth, held(tails))
    with np.errstate(all="ignore"):
        return each(worth, jax.device_get(tails))


def in_dtype(measure: RandomMeasure, dtype: Any, size: Array | np.float64) -> RandomMeasure:
    """The measure as the kernels take it, if it is worth ``size`` observations."""
    measure = measure.map_rows(lambda a: a.astype(dtype) if a.dtype.kind == "f" else a)
    if prior := measure.prior:
        prior = dataclasses.replace(prior, concentration=prior.concentration.astype(dtype))
    return dataclasses.replace(measure, prior=prior, size=size.astype(dtype))


@any_mode
@explains_lacking
def draw_weights(
    key: jax.Array,
    n: int,
    draws: Any,
    *,
    where: Any = None,
    weights: Any = None,
    counts: Any = None,
    clusters: Any = None,
) -> jax.Array:
    """The Bayesian-bootstrap weights behind some of the draws that a sampler makes from ``key``.

    Args:
        key: The key that the sampler was given, like the options.
        n: Rows of the data; static.
        draws: A vector of draw numbers.

    Returns:
        ``(len(draws), n)`` weights, each row summing to one.

    Example:
        >>> import jax, jaxrobust
        >>> jaxrobust.draw_weights(jax.random.key(0), 5, [0, 17]).shape
        (2, 5)
    """
    key, n = checks.key(key), checks.positive_integer("n", n)
    numbers = checks.numbers("draws", draws)
    if numbers.ndim != 1:
        raise ValueError(
            f"draws must be a vector of draw numbers, such as range(10), not shape {numbers.shape}."
        )
    checks.require_size("len(draws) * n", len(numbers) * n)
    if not is_traced(numbers):
        numbers = np.asarray(numbers)
        if (bad := ~_is_draw_number(numbers)).any():
            raise ValueError(
                f"draws must hold whole numbers from 0 to {checks.MAX_ENTRIES - 1}, but entry "
                f"{bad.argmax()} is {numbers[bad.argmax()]}."
            )
        numbers = numbers.astype(np.int32)
    if (where := checks.mask(where)) is not None:
        checks.by_row("where", where, n)
    measure = normalised(checked_measure(key, n, where, weights, counts, clusters))
    dtype = jnp.result_type(float)
    return _weights(in_dtype(measure, dtype, np.float64(n)), numbers, is_valid(measure))


def _is_draw_number(a: Array) -> Array:
    return (a >= 0) & (a < checks.MAX_ENTRIES) & (a.round() == a)


@programs.jit()
def _weights(measure: RandomMeasure, draws: jax.Array, valid: jax.Array) -> jax.Array:
    weights, valid = jax.vmap(measure.weights)(draws), valid & _is_draw_number(draws)
    return jnp.where(valid[:, None], weights / weights.sum(1, keepdims=True), jnp.nan)
