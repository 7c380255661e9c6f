"""Medians and quantiles by group."""

import dataclasses
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh
from numpy.typing import NDArray

from jaxrobust.bootstrap.driver import observe
from jaxrobust.bootstrap.groups import Groups, checked_groups, sample_by_group, take_groups
from jaxrobust.bootstrap.prior import DirichletProcess
from jaxrobust.bootstrap.sample import Options, Sample
from jaxrobust.core import checks
from jaxrobust.core.backend import is_traced
from jaxrobust.core.results import Posterior, warn
from jaxrobust.location.posterior import Quantiles
from jaxrobust_kernels.jax_modes import any_mode
from jaxrobust_kernels.numerics.arrays import Array, namespace

_SPREAD_RATIO = 100  # Columns this far apart in spread are likely to be in different units.


@any_mode
def sample_group_medians(
    key: jax.Array,
    x: Any,
    groups: Any,
    *,
    p: float = 2.0,
    affine: bool = False,
    num_groups: int | None = None,
    where: Any = None,
    weights: Any = None,
    counts: Any = None,
    clusters: Any = None,
    prior: DirichletProcess | None = None,
    num_draws: int = 4000,
    batch_size: int | None = None,
    mesh: Mesh | None = None,
) -> Posterior:
    """Draw from the posteriors of each group's median.

    Group number g, in the sorted order of the labels, is sampled as by ``sample_median`` with the
    key ``jax.random.fold_in(key, g)``. That function describes the other arguments. With
    ``clusters``, a cluster has the same random weight in every group that it reaches.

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
    options = Options(where, weights, counts, clusters, prior, num_draws, batch_size, mesh)
    return _sample(
        key, x, groups, num_groups, Quantiles(None, checks.norm_order(p), affine), options
    )


@any_mode
def sample_group_quantiles(
    key: jax.Array,
    x: Any,
    groups: Any,
    u: Any,
    *,
    p: float = 2.0,
    affine: bool = False,
    num_groups: int | None = None,
    where: Any = None,
    weights: Any = None,
    counts: Any = None,
    clusters: Any = None,
    prior: DirichletProcess | None = None,
    num_draws: int = 4000,
    batch_size: int | None = None,
    mesh: Mesh | None = None,
) -> Posterior:
    """Quantiles by group; ``draws["quantile"]`` is ``(num_draws, groups, *u.shape)``.

    Example:
        >>> import jax, jaxrobust
        >>> iris = jaxrobust.datasets.iris()[["sepal_length", "species"]]
        >>> jaxrobust.sample_group_quantiles(jax.random.key(0), iris, "species", [[-0.5], [0.5]])
        Posterior(draws={'quantile': (4000, 3, 2, 1)}, num_chains=1, num_rows=150)
    """
    options = Options(where, weights, counts, clusters, prior, num_draws, batch_size, mesh)
    quantiles = Quantiles(checks.numbers("u", u), checks.norm_order(p), affine)
    return _sample(key, x, groups, num_groups, quantiles, options, u)


def _sample(
    key: Any,
    x: Any,
    groups: Any,
    num_groups: int | None,
    quantiles: Quantiles,
    options: Options,
    u: Any = None,
) -> Posterior:
    if not isinstance(quantiles.affine, bool | np.bool_):
        raise TypeError("affine must be True or False, as each group chooses its own rows.")
    x, groups = take_groups(x, groups)
    checks.require_aligned(x, groups=groups, u=u)
    functional, sample = observe(key, quantiles, x, options)
    found = checked_groups(groups, num_groups, sample)
    if not is_traced(found.codes):
        codes, present = np.asarray(found.codes), sample.present
        kept = codes >= 0 if present is None or is_traced(present) else present
        if quantiles.affine:
            _require_rows_for_affine(found, kept, sample)
        elif not is_traced(sample.data, present):
            x = np.asarray(sample.data, float)[kept]
            suggest_affine(x, sample.names, codes[kept], quantiles.p)
    posterior = sample_by_group(checks.key(key), functional, sample, found)
    if (subset := posterior.model.subset) is None or is_traced(found.codes):
        return posterior
    order, starts, _ = found.members()
    model = dataclasses.replace(
        posterior.model, subset=namespace(subset).take(order, starts[:, None] + subset)
    )
    return dataclasses.replace(posterior, model=model)


def _require_rows_for_affine(groups: Groups, kept: Array, sample: Sample) -> None:
    counts, k = sample.measure.counts, sample.data.shape[1]
    sizes = np.bincount(
        groups.codes[kept], None if counts is None or is_traced(counts) else counts[kept]
    )
    if sizes.min() < k + 2:
        raise ValueError(
            f"affine needs at least {k + 2} rows in each group for {k} columns, but group "
            f"{groups.labels[sizes.argmin()]!r} has {sizes.min():g}."
        )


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
