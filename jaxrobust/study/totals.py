"""The result of a study, held as sums over replicates so that blocks of them add up."""

import dataclasses
import operator
from collections.abc import Collection
from typing import TYPE_CHECKING, Any

import jax
import numpy as np

from jaxrobust.core import pytrees
from jaxrobust.core.backend import is_traced
from jaxrobust.core.results import STATIC
from jaxrobust.study import frames
from jaxrobust.study.moments import Moments, ratio, wilson
from jaxrobust.study.scores import ESTIMATE, INTERVAL, TEST, Rows, Scores, having
from jaxrobust_kernels.numerics.arrays import Array, anywhere, namespace

if TYPE_CHECKING:
    import pandas

COUNT_OF = {"size": "finite", "error": "defined", "squared_error": "defined"}
"""The sums that have a spread, and the sum that counts the terms of each."""


@pytrees.result
@dataclasses.dataclass(frozen=True)
class Study:
    """How a method did over many data sets. Statistics have an entry for each of ``rows``.

    A failed replicate stays in every statistic with whatever it produced. Without a finite estimate
    it is a miss in ``coverage``. Without that, or with a NaN size, it is left out of the rest and
    counted in ``num_undefined``. An infinite interval or region counts in all but ``size``, and in
    ``share_infinite``. A statistic that a row does not have is NaN. Two studies of the same rows
    add up with ``+``, which drops the replicates that they kept.

    Attributes:
        sums: Sums over the replicates, from which the statistics follow.
        spreads: For some of those, the root of the sum of their terms' squared deviations.
        counts: How often each boolean extra was true.
        extra_sums: The sum of each other extra.
        rows: Pairs of a quantity and "interval", "estimate", "test" or a joint region's label.
        kept: The arrays behind ``replicates``, or None.
    """

    num_replicates: Array
    num_failed: Array
    sums: dict[str, Array]
    spreads: dict[str, Array]
    counts: dict[str, Array]
    extra_sums: dict[str, Array]
    rows: Rows = dataclasses.field(metadata=STATIC)
    kept: Scores | None = None

    def __add__(self, other: "Study") -> "Study":
        plain = (dataclasses.replace(a, spreads={}, kept=None) for a in (self, other))
        spreads = {n: (self._moments(n) + other._moments(n)).spread for n in COUNT_OF}
        with np.errstate(all="ignore"):
            return dataclasses.replace(jax.tree.map(operator.add, *plain), spreads=spreads)

    def _moments(self, name: str) -> Moments:
        return Moments(self.sums[COUNT_OF[name]], self.sums[name], self.spreads[name])

    def _only(self, values: Array, *kinds: str, joint: bool = True) -> Array:
        present = np.broadcast_to(having(self.rows, *kinds, joint=joint), values.shape)
        return namespace(values).where(present, values, np.nan)

    def _share(self, name: str, *kinds: str) -> Array:
        return self._only(ratio(self.sums[name], self.num_replicates[..., None]), *kinds)

    @property
    def num_undefined(self) -> Array:
        """How many replicates gave no finite estimate, or a NaN size."""
        return self.num_replicates[..., None] - self.sums["defined"]

    @property
    def coverage(self) -> Array:
        """The share of all replicates whose interval or region held the truth."""
        return self._share("covered", INTERVAL)

    @property
    def coverage_lower(self) -> Array:
        """The lower end of Wilson's 95% binomial interval for the coverage."""
        return wilson(self.coverage, self.num_replicates[..., None], -1)

    @property
    def coverage_upper(self) -> Array:
        """Its upper end."""
        return wilson(self.coverage, self.num_replicates[..., None], 1)

    @property
    def power(self) -> Array:
        """The share of all replicates that rejected the null hypothesis."""
        if "rejected" not in self.sums:
            raise AttributeError("This study tested nothing; power_curve tests a null value.")
        return self._share("rejected", INTERVAL, TEST)

    @property
    def power_lower(self) -> Array:
        """The lower end of Wilson's 95% binomial interval for the power."""
        return wilson(self.power, self.num_replicates[..., None], -1)

    @property
    def power_upper(self) -> Array:
        """Its upper end."""
        return wilson(self.power, self.num_replicates[..., None], 1)

    @property
    def size(self) -> Array:
        """The mean length of the finite intervals, or volume of the finite regions."""
        return self._only(self._moments("size").mean, INTERVAL)

    @property
    def size_se(self) -> Array:
        """Its Monte Carlo standard error."""
        return self._only(self._moments("size").standard_error, INTERVAL)

    @property
    def share_infinite(self) -> Array:
        """The share of all replicates whose interval or region was infinite."""
        return self._share("infinite", INTERVAL)

    @property
    def bias(self) -> Array:
        """The mean of the estimate less the truth; NaN for a joint region."""
        return self._only(self._moments("error").mean, INTERVAL, ESTIMATE, joint=False)

    @property
    def bias_se(self) -> Array:
        """Its Monte Carlo standard error."""
        return self._only(self._moments("error").standard_error, INTERVAL, ESTIMATE, joint=False)

    @property
    def rmse(self) -> Array:
        """The root mean square of that error or, for a joint region, of its length."""
        return self._only(self._moments("squared_error").mean ** 0.5, INTERVAL, ESTIMATE)

    @property
    def rmse_se(self) -> Array:
        """Its Monte Carlo standard error, by the delta method."""
        return self._moments("squared_error").standard_error * root_slope(self.rmse)

    @property
    def relative_rmse(self) -> Array:
        """The RMSE of the error over the truth; NaN if the truth is ever zero."""
        mean = ratio(self.sums["squared_relative_error"], self.sums["defined"])
        return self._only(mean**0.5, INTERVAL, ESTIMATE)

    @property
    def extras(self) -> dict[str, Array]:
        """The mean of each extra, or for a boolean one, under ``num_`` and its name, the count."""
        n = self.num_replicates
        means = {
            name: ratio(a, n.reshape(n.shape + (1,) * (a.ndim - n.ndim)))
            for name, a in self.extra_sums.items()
        }
        return means | {f"num_{name}": a for name, a in self.counts.items()}

    @property
    def replicates(self) -> "pandas.DataFrame":
        """With ``keep=True``, a frame with a line for each replicate and each of ``rows``."""
        frames.require_kept(self.kept)
        kept = frames.on_host(self.kept, self.num_replicates)
        return frames.replicates(kept, _sizes(kept))

    def to_frame(self) -> "pandas.DataFrame":
        """A tidy table, with the columns ``quantity``, ``region`` and one for each statistic."""
        return table(self)

    def __repr__(self) -> str:
        if is_traced(self) or np.ndim(self.num_replicates):
            return f"Study(rows={self.rows})"
        return frames.shown(self.to_frame())


def table(study: Study, taken: Collection[str] = ()) -> "pandas.DataFrame":
    """The study's frame, in which no extra has one of the ``taken`` names."""
    import pandas

    host = frames.on_host(dataclasses.replace(study, kept=None), study.num_replicates)
    quantity, region = zip(*host.rows, strict=True)
    statistics = {n: getattr(host, n) for n in frames.statistics("rejected" in host.sums)}
    extras = frames.columns_of(host.extras, 0, "extra_", taken)
    return pandas.DataFrame({"quantity": quantity, "region": region, **statistics, **extras})


def root_slope(root: Array) -> Array:
    """How fast a ``root`` grows with its square. A mean square of zero cannot vary, and gets 0."""
    return 0.5 / namespace(root).where(root == 0, np.inf, root)


def _widened(array: Array) -> Array:
    return array if isinstance(array, jax.Array) else array.astype(np.float64)


def _sizes(scores: Scores) -> Array:
    xp, extent = namespace(scores), _widened(scores.extent)
    if not (joint := np.broadcast_to(having(scores.rows, joint=True), extent.shape)).any():
        return extent
    with np.errstate(over="ignore"):
        return xp.where(joint, xp.exp(xp.where(joint, extent, 0)), extent)


def terms(scores: Scores, counted: Array) -> dict[str, tuple[Array, Array]]:
    """What each of the stacked ``scores`` adds to a mean, and whether it has a term in that one."""
    xp, error = namespace(scores), _widened(scores.error)
    every, estimated = xp.broadcast_to(counted[:, None], error.shape), xp.isfinite(error)
    defined = every & estimated & ~xp.isnan(scores.extent)
    error = xp.where(defined, error, 0)
    found = {
        "covered": (estimated & scores.covered, every),
        "size": (_sizes(scores), defined & (scores.extent < np.inf)),
        "error": (error, defined),
        "squared_error": (error**2, defined),
    }
    return found if scores.rejected is None else found | {"rejected": (scores.rejected, every)}


@anywhere()
def total(scores: Scores, counted: Array) -> Study:
    """Add up the stacked ``scores`` of the replicates that are ``counted``."""
    xp, found = namespace(scores), terms(scores, counted)
    moments = {name: Moments.of(*found.pop(name)) for name in COUNT_OF}
    sums = {name: (flags & every).sum(axis=0) for name, (flags, every) in found.items()}
    for name, each in moments.items():
        sums |= {name: each.total, COUNT_OF[name]: each.count}
    error, truth = _widened(scores.error), _widened(scores.truth)
    defined = counted[:, None] & xp.isfinite(error) & ~xp.isnan(scores.extent)
    relative = xp.where(truth == 0, np.nan, error / xp.where(truth == 0, 1, truth))
    sums["squared_relative_error"] = xp.where(defined, relative**2, 0).sum(axis=0)
    sums["infinite"] = (counted[:, None] & (scores.extent == np.inf)).sum(axis=0)

    def summed(a: Any) -> Array:
        return xp.where(counted.reshape(-1, *[1] * (a.ndim - 1)), a, xp.zeros((), a.dtype)).sum(0)

    flags = {name for name, a in scores.extras.items() if a.dtype == bool}
    return Study(
        counted.sum(),
        (counted & ~scores.ok).sum(),
        sums,
        {name: each.spread for name, each in moments.items()},
        {name: summed(a) for name, a in scores.extras.items() if name in flags},
        {n: summed(a.astype(error.dtype)) for n, a in scores.extras.items() if n not in flags},
        scores.rows,
    )
