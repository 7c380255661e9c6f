"""Medians by group, and the posterior of a difference."""

import dataclasses
import functools
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.sharding import Mesh
from numpy.typing import NDArray

from jaxrobust.analysis.contrasts import group_label
from jaxrobust.bootstrap.prior import DirichletProcess
from jaxrobust.core import checks
from jaxrobust.core.backend import is_traced
from jaxrobust.core.precision import too_coarse
from jaxrobust.core.results import Axis, Posterior, warn
from jaxrobust.core.status import worst
from jaxrobust.location.posterior import sample_median
from jaxrobust_kernels.numerics.arrays import Array, namespace

MAX_GROUPS = 100_000
_SPREAD_RATIO = 100  # Columns this far apart in spread are likely to be in different units.
_COMPILE_COST = 2**28  # Rows times draws that take about as long as one compilation.


def sample_group_medians(
    key: jax.Array,
    x: Any,
    groups: Any,
    *,
    p: float = 2.0,
    prior: DirichletProcess | None = None,
    affine: bool = False,
    num_draws: int = 4000,
    counts: Any = None,
    num_groups: int | None = None,
    batch_size: int | None = None,
    mesh: Mesh | None = None,
) -> Posterior:
    """Draw from the independent posteriors of each group's median.

    Group number g, in the sorted order of the labels, is sampled as by ``sample_median`` with the
    key ``jax.random.fold_in(key, g)``. That function describes the other arguments. Groups are
    padded to a common size, so that they share a compiled program.

    Args:
        key: A JAX PRNG key.
        x: ``(n, k)`` data.
        groups: ``(n,)`` labels, or the name of the column of ``x`` that holds them. A list of
            names, or a frame of labels, gives a group for each combination, such as "Adelie, male".
        affine: Whether each group's median follows affine maps of the rows. Each group chooses its
            own subset, which ``model.subset`` gives as rows of ``x``.
        num_groups: Needed only for traced labels, which must be 0 to ``num_groups - 1``. Each
            group then costs as much as all the rows.

    Returns:
        A ``Posterior`` whose ``draws["median"]`` is ``(num_draws, groups, k)``. The parts of its
        ``model`` have a leading axis of groups.

    Example:
        >>> import jax, jaxrobust
        >>> iris = jaxrobust.datasets.iris()[["sepal_length", "sepal_width", "species"]]
        >>> jaxrobust.sample_group_medians(jax.random.key(0), iris, "species")
        Posterior(draws={'median': (4000, 3, 2)}, num_chains=1, num_rows=150)
    """
    if not isinstance(affine, bool | np.bool_):
        raise TypeError("affine must be True or False, as each group chooses its own rows.")
    x, groups = take_groups(x, groups)
    checks.require_aligned(x, groups=groups, counts=counts)
    key, (x, names) = checks.key(key), checks.data(x)
    (n, k), num_draws = x.shape, checks.positive_integer("num_draws", num_draws)
    if hasattr(groups, "columns"):
        groups = combined_labels(groups)
    codes, labels = _encode(groups, n, num_groups)
    counts = checks.counts(counts, n)
    checks.require_size("The number of groups", len(labels), MAX_GROUPS)
    checks.require_size("num_draws times the size of one draw", num_draws * len(labels) * k)
    sample = functools.partial(
        sample_median,
        p=p,
        prior=prior,
        affine=affine,
        num_draws=num_draws,
        batch_size=batch_size,
        mesh=mesh,
    )
    if is_traced(codes):
        stacked = _sample_masked(sample, key, x, codes, counts, len(labels))
    else:
        if counts is not None and not is_traced(counts):
            totals = np.bincount(codes, counts, len(labels))
            if not totals.all():
                raise ValueError(
                    f"counts is all zero in group {labels[totals.argmin()]!r}; drop its rows."
                )
        if affine:
            _require_rows_for_affine(codes, counts, labels, k)
        elif not is_traced(x, counts):
            kept = slice(None) if counts is None else counts > 0
            suggest_affine(np.asarray(x, float)[kept], names, codes[kept], checks.norm_order(p))
        traced = is_traced(jax.random.fold_in(key, 0), x, counts, prior)
        stacked = _sample_padded(sample, key, x, codes, labels, counts, num_draws, traced)
    draws = {"median": stacked.draws["median"].swapaxes(0, 1)}
    axes = (("median", (Axis("group", labels), Axis("column", names))),)
    return Posterior(draws, worst(stacked.status, 0), stacked.model, 1, n, names, axes)


def take_groups(x: Any, groups: Any) -> tuple[Any, Any]:
    """``x`` without the columns that ``groups`` names, and those. Labels pass through."""
    columns = list(getattr(x, "columns", ()))
    if isinstance(groups, str):
        names = [groups]
    elif (
        isinstance(groups, list | tuple)
        and any(isinstance(name, str) and name in columns for name in groups)
        and len(groups) != len(x)
    ):
        names = list(dict.fromkeys(groups))
    else:
        return x, groups
    for name in names:
        if name not in columns:
            raise ValueError(f"x has no column {name!r}; give one label for each row as groups.")
    return x[[name for name in columns if name not in names]], x[names]


def combined_labels(frame: Any) -> Any:
    """A pandas ``Categorical`` of each row's labels, joined, and ordered column by column."""
    import pandas

    columns = [_encode(frame[name], len(frame), None) for name in frame.columns]
    codes = firsts = np.zeros(len(frame), int)
    for own, labels in columns:
        _, firsts, codes = np.unique(
            codes * len(labels) + own, return_index=True, return_inverse=True
        )
    joined = [group_label([labels[own[row]] for own, labels in columns]) for row in firsts]
    if len(set(joined)) < len(joined):
        raise ValueError("Different combinations of labels print alike; remove their commas.")
    return pandas.Categorical.from_codes(codes, pandas.Index(joined))


def suggest_affine(
    x: NDArray[Any], names: tuple[str, ...] | None, codes: NDArray[Any], p: float
) -> None:
    """Warn if the columns' spreads within groups are so unlike that the widest decides alone."""
    import pandas

    if p == 1 or not 1 < x.shape[1] <= checks.MAX_LINKED_COLUMNS:  # At p = 1, units do not matter.
        return
    frame = pandas.DataFrame(x, columns=names)
    deviations = (frame - frame.groupby(codes).transform("median")).abs()
    spreads = deviations.where(deviations > 0).median()  # Ties must not make a spread zero.
    if spreads.max() / _SPREAD_RATIO >= spreads.min():
        warn(
            f"The spread of column {spreads.idxmax()!r} is {spreads.max():.3g}, and that of column "
            f"{spreads.idxmin()!r} only {spreads.min():.3g}, so the first dominates the fit and "
            "can hide a difference in the second. If their units differ, pass affine=True."
        )


def _require_rows_for_affine(
    codes: NDArray[Any], counts: Array | None, labels: tuple[str, ...], k: int
) -> None:
    sizes = np.bincount(codes, None if is_traced(counts) else counts)
    if sizes.min() < k + 2:
        raise ValueError(
            f"affine needs at least {k + 2} rows in each group for {k} columns, but group "
            f"{labels[sizes.argmin()]!r} has {sizes.min():g}."
        )


def _encode(groups: Any, n: int, num_groups: int | None) -> tuple[Array, tuple[str, ...]]:
    """Each row's group number, and the groups' labels."""
    if np.shape(groups) != (n,):
        raise ValueError(
            f"groups must have shape ({n},), one label per row of x, not {np.shape(groups)}."
        )
    if is_traced(groups):
        if num_groups is None:
            raise TypeError("groups is traced; pass num_groups, or keep the labels in NumPy.")
        count = checks.positive_integer("num_groups", num_groups)
        checks.require_size("num_groups", count, MAX_GROUPS)
        return groups, tuple(map(str, range(count)))
    import pandas

    column = pandas.Series(np.asarray(groups) if isinstance(groups, jax.Array) else groups)
    codes, values = pandas.factorize(column, sort=True)
    if (codes < 0).any():
        raise ValueError(f"groups is missing in row {codes.argmin()}; label or drop that row.")
    labels = tuple(map(str, values))
    if len(set(labels)) < len(labels):
        raise ValueError("groups has different labels that print alike; give them all one type.")
    if num_groups is not None and num_groups != len(labels):
        raise ValueError(f"num_groups is {num_groups}, but groups holds {len(labels)} labels.")
    return codes, labels


def _sample_masked(
    sample: Callable[..., Posterior], key: Array, x: Array, codes: Array, counts: Array, count: int
) -> Posterior:
    """Stacked posteriors of all the rows, with counts of zero outside each group."""
    labelled = ((codes >= 0) & (codes < count) & (codes % 1 == 0)).all()
    counts = jnp.where(labelled, 1.0 if counts is None else counts, jnp.nan)
    return lax.map(
        lambda g: sample(jax.random.fold_in(key, g), x, counts=counts * (codes == g)),
        jnp.arange(count),
    )


def _sample_padded(
    sample: Callable[..., Posterior],
    key: Array,
    x: Array,
    codes: NDArray[Any],
    labels: tuple[str, ...],
    counts: Array | None,
    num_draws: int,
    traced: bool,
) -> Posterior:
    """Stacked posteriors of each group's own rows, and copies of one that count for nothing."""
    sizes, order = np.bincount(codes), np.argsort(codes, kind="stable")
    starts = np.cumsum(sizes) - sizes

    def one(job: tuple[Array, Array, Array, Array | None]) -> Posterior:
        number, rows, own, frequencies = job
        try:
            posterior = sample(jax.random.fold_in(key, number), own, counts=frequencies)
        except ValueError as error:
            if is_traced(number):
                raise
            raise ValueError(f"In group {labels[number]!r}: {error}") from error
        if (subset := (model := posterior.model).subset) is not None:
            model = dataclasses.replace(model, subset=namespace(subset).take(rows, subset))
        return Posterior(posterior.draws, posterior.status, model, 1, 0, None)

    parts, numbers = [], []
    for members in _buckets(sizes, num_draws):
        places = np.arange(sizes[members].max())
        real = places < sizes[members, None]
        rows = order[starts[members, None] + places * real]
        frequencies = (
            counts[rows] * real if counts is not None else None if real.all() else 1 * real
        )
        jobs = members, rows, x[rows], frequencies
        # A loop in Python keeps the digits of host data, but a trace would unroll it.
        if traced and (isinstance(x, jax.Array) or _fits_device(jobs[2])):
            parts.append(lax.map(one, jobs))
        else:
            each = [one(jax.tree.map(lambda a, i=i: a[i], jobs)) for i in range(len(members))]
            parts.append(jax.tree.map(lambda *a: namespace(*a).stack(a), *each))
        numbers.append(members)
    back = np.argsort(np.concatenate(numbers))
    return jax.tree.map(lambda *a: namespace(*a).concatenate(a)[back], *parts)


def _buckets(sizes: NDArray[Any], num_draws: int) -> Iterator[NDArray[Any]]:
    """Groups to pad to one size. Another size is worth it where padding outweighs compiling."""
    left = np.argsort(-sizes, kind="stable")
    while len(left):
        small = sizes[left] < sizes[left[0]] / 2
        if int((sizes[left[0]] - sizes[left])[small].sum()) * num_draws < _COMPILE_COST:
            small[:] = False
        yield left[~small]
        left = left[small]


def _fits_device(tables: NDArray[Any]) -> bool:
    """Whether JAX's float has the range and the digits for every one of ``tables``."""
    dtype = jnp.result_type(float)
    return bool(np.abs(tables).max() < np.finfo(dtype).max / 4) and not any(
        too_coarse(table, dtype, len(table)) for table in tables
    )
