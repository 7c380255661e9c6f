"""The result of a study, held as sums over replicates so that blocks of them add up."""

import dataclasses
import statistics
from typing import TYPE_CHECKING

import jax
import numpy as np

from jaxrobust.core.backend import is_traced
from jaxrobust.core.results import STATIC
from jaxrobust.study.scoring import Scores
from jaxrobust_kernels.numerics.arrays import Array, anywhere, namespace

if TYPE_CHECKING:
    import pandas

_Z = statistics.NormalDist().inv_cdf(0.975)
_COVERAGES = "coverage", "coverage_lower", "coverage_upper"
_MEANS = "size", "share_infinite", "bias", "rmse", "relative_rmse"
_COLUMNS = *_COVERAGES, *_MEANS, "num_replicates", "num_failed", "num_undefined"


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Study:
    """How a method did over many data sets. Statistics have an entry for each of ``rows``.

    A failed replicate stays in every statistic with whatever it produced. Without a finite estimate
    it is a miss in ``coverage``. Without that, or with a NaN size, it is left out of the rest and
    counted in ``num_undefined``. An infinite interval or region counts in all but ``size``, and in
    ``share_infinite``. Two studies of the same rows add up with ``+``.

    Attributes:
        sums: Sums over the replicates, from which the statistics follow.
        counts: How often each boolean extra was true.
        extra_sums: The sum of each other extra.
        rows: Pairs of a quantity and "interval" or the label of a joint region.
    """

    num_replicates: Array
    num_failed: Array
    sums: dict[str, Array]
    counts: dict[str, Array]
    extra_sums: dict[str, Array]
    rows: tuple[tuple[str, str], ...] = dataclasses.field(metadata=STATIC)

    def __add__(self, other: "Study") -> "Study":
        return jax.tree.map(lambda a, b: a + b, self, other)

    def _mean(self, name: str, over: str = "defined") -> Array:
        with np.errstate(all="ignore"):
            return self.sums[name] / self.sums[over]

    @property
    def num_undefined(self) -> Array:
        """How many replicates gave no finite estimate, or a NaN size."""
        return self.num_replicates[..., None] - self.sums["defined"]

    @property
    def coverage(self) -> Array:
        """The share of all replicates whose interval or region held the truth."""
        return self.sums["covered"] / self.num_replicates[..., None]

    def _wilson(self, side: int) -> Array:
        n, share = self.num_replicates[..., None] * 1.0, self.coverage
        reach = _Z * (share * (1 - share) / n + (_Z / (2 * n)) ** 2) ** 0.5
        return ((share + _Z**2 / (2 * n) + side * reach) / (1 + _Z**2 / n)).clip(0, 1)

    @property
    def coverage_lower(self) -> Array:
        """The lower end of Wilson's 95% binomial interval for the coverage."""
        return self._wilson(-1)

    @property
    def coverage_upper(self) -> Array:
        """Its upper end."""
        return self._wilson(1)

    @property
    def size(self) -> Array:
        """The mean length of the finite intervals, or volume of the finite regions."""
        return self._mean("size", "finite")

    @property
    def share_infinite(self) -> Array:
        """The share of all replicates whose interval or region was infinite."""
        return self.sums["infinite"] / self.num_replicates[..., None]

    @property
    def bias(self) -> Array:
        """The mean of the estimate less the truth; NaN for a joint region."""
        joint = np.array([label != "interval" for _, label in self.rows])
        mean = self._mean("error")
        return namespace(mean).where(np.broadcast_to(joint, mean.shape), np.nan, mean)

    @property
    def rmse(self) -> Array:
        """The root mean square of that error or, for a joint region, of its length."""
        return self._mean("squared_error") ** 0.5

    @property
    def relative_rmse(self) -> Array:
        """The same for the error over the truth; NaN if the truth is ever zero."""
        return self._mean("squared_relative_error") ** 0.5

    @property
    def extras(self) -> dict[str, Array]:
        """The mean of each extra, or for a boolean one, under ``num_`` and its name, the count."""
        means = {name: a / self.num_replicates for name, a in self.extra_sums.items()}
        return means | {f"num_{name}": a for name, a in self.counts.items()}

    def to_frame(self) -> "pandas.DataFrame":
        """A tidy table, with the columns ``quantity``, ``region`` and one for each statistic."""
        import pandas

        if np.ndim(self.num_replicates):
            raise ValueError("This is a batch of studies; take one with jax.tree.map.")
        host = jax.device_get(self)
        statistics = {name: getattr(host, name) for name in _COLUMNS}
        labels = pandas.DataFrame(self.rows, columns=["quantity", "region"])
        return labels.assign(**statistics, **host.extras)

    def __repr__(self) -> str:
        if is_traced(self) or np.ndim(self.num_replicates):
            return f"Study(rows={self.rows})"
        return self.to_frame().to_string(index=False, float_format="{:.4g}".format, na_rep="-")


@anywhere()
def total(scores: Scores, counted: Array) -> Study:
    """Add up the stacked ``scores`` of the replicates that are ``counted``."""
    xp = namespace(scores)
    dtype = np.float64 if xp is np else scores.error.dtype
    log_size, error, truth = (
        a.astype(dtype) for a in (scores.log_size, scores.error, scores.truth)
    )
    defined = counted[:, None] & xp.isfinite(error) & ~xp.isnan(log_size)
    finite = defined & (log_size < np.inf)
    terms = {
        "size": xp.where(finite, xp.exp(log_size), 0),
        "error": error,
        "squared_error": error**2,
        "squared_relative_error": xp.where(truth == 0, np.nan, error / truth) ** 2,
    }
    sums = {name: xp.where(defined, a, 0).sum(axis=0) for name, a in terms.items()}
    sums |= {
        "defined": defined.sum(axis=0),
        "finite": finite.sum(axis=0),
        "infinite": (counted[:, None] & (log_size == np.inf)).sum(axis=0),
        "covered": (counted[:, None] & xp.isfinite(error) & scores.covered).sum(axis=0),
    }
    counts = {name: (counted & a).sum() for name, a in scores.extras.items() if a.dtype == bool}
    others = {name: a for name, a in scores.extras.items() if name not in counts}
    extra_sums = {name: xp.where(counted, a, 0).sum(dtype=dtype) for name, a in others.items()}
    return Study(counted.sum(), (counted & ~scores.ok).sum(), sums, counts, extra_sums, scores.rows)
