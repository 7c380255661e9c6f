"""What a posterior was fitted to, in the terms that intervals, regions and comparisons need."""

import dataclasses
from typing import Any, ClassVar

import numpy as np

from jaxrobust.core import pytrees
from jaxrobust.core.resistant import ResistantFit
from jaxrobust.core.results import STATIC, Posterior, by_name
from jaxrobust.core.status import Status
from jaxrobust_kernels.numerics.arrays import Array, Flag, namespace

MANY_ROWS = 40  # From here on, the draws' own 95% interval for a normal mean covers over 93.5%.
NOT_A_SHARE = -1.0  # Marks an entry of ``Evidence.share`` that is smooth, as a mean is.
_FEW_SHARE = 0.9


@pytrees.result
@dataclasses.dataclass(frozen=True)
class Derivation:
    """How the ``m`` entries of a derived variable follow the ``d`` entries of their source.

    Attributes:
        source: Its posterior, cut to one draw unless its intervals need more.
        moves: ``(2, 2, m, d)``: whether an entry can (fall, rise) as one of the source's (falls,
            rises). None if it may do either with any.
        curve: ``(2, stretches, m)``: minus the least, and the greatest, value of each entry as some
            of the source's draws are stretched about their median. None takes it as linear.
    """

    source: Posterior
    moves: Array | None = None
    curve: Array | None = None

    @property
    def evidence(self) -> "Evidence":
        """That of the source's first variable, whose samples all its variables share."""
        return model_of(self.source).evidence(self.source, next(iter(by_name(self.source.draws))))


@pytrees.result
@dataclasses.dataclass(frozen=True, kw_only=True)
class Evidence:
    """The independent samples behind a variable. Arrays have any batch axes in front.

    Attributes:
        num_observations: ``(samples,)``: independent rows, or clusters.
        num_effective: ``(samples,)``: what unequal clusters are worth in equal ones, if any.
        sample_draws: ``(draws, samples, ...)``, which ``contrast`` combines. Without those two,
            the samples lie along the variable's first axis.
        concentration: That of a Dirichlet-process prior: one number, or one for each sample.
        parametric: Whether the model has a likelihood, so that its posterior needs no correction.
        u: The directions of geometric quantiles, of norm order ``p``.
        equivariant: Whether those follow affine maps of the rows.
        columns: Where the variable starts and stops in ``u``, if it is one leaf of a pytree.
        levels: Those of regression quantiles.
        deciding_rows: With ``like_quantile``, as ``quantile_regression.loadings`` gives them.
        cluster_worth: ``(samples, u or levels)``: the independent rows that a cluster is worth
            beyond each quantile.
        entry_rows: ``(samples, entries)``: the observations that decide each entry, where those
            are few, and otherwise inf.
        entry_piles: ``(samples, entries, 2)``: the shares of its draws that sit on its least and
            on its greatest row.
        share: ``(samples, entries)``: for an entry that is twice a share of the rows plus a
            constant, that share.
        derivations: For draws that ``map`` made, where each sample's came from.
        of_depths: For those that were made from depths, and so are biased: the sample's own value.
    """

    num_observations: Array
    num_effective: Array | None = None
    sample_draws: Array | None = None
    contrast: Array | None = None
    concentration: Array | float = 0.0
    parametric: bool = dataclasses.field(default=False, metadata=STATIC)
    u: Array | None = None
    p: float | None = dataclasses.field(default=None, metadata=STATIC)
    equivariant: bool = dataclasses.field(default=False, metadata=STATIC)
    columns: tuple[int, int] | None = dataclasses.field(default=None, metadata=STATIC)
    levels: Array | None = None
    deciding_rows: Array | None = None
    like_quantile: Array | None = None
    cluster_worth: Array | None = None
    entry_rows: Array | None = None
    entry_piles: Array | None = None
    share: Array | None = None
    derivations: tuple[Derivation, ...] = ()
    of_depths: Array | None = None

    @property
    def effective(self) -> Array:
        """``num_observations``, or less where clusters are unequal."""
        return self.num_observations if self.num_effective is None else self.num_effective

    @property
    def prior_mass(self) -> Array:
        """``concentration``, for each sample."""
        xp, sizes = namespace(self.concentration, self.num_observations), self.num_observations
        mass = xp.asarray(self.concentration, sizes.dtype)
        return xp.broadcast_to(mass[(..., *[None] * (sizes.ndim - mass.ndim))], sizes.shape)

    @property
    def num_columns(self) -> int:
        """The variable's entries at each direction of ``u``."""
        assert self.u is not None
        return self.u.shape[-1] if self.columns is None else self.columns[1] - self.columns[0]

    @property
    def of_quantiles(self) -> bool:
        """Whether the draws are of medians or quantiles, rather than of means and their like."""
        return self.p is not None or self.levels is not None

    @property
    def rests_on_quantiles(self) -> bool:
        """Whether the draws are of quantiles, or are derived from any."""
        return self.of_quantiles or any(a.evidence.rests_on_quantiles for a in self.derivations)


def by_sample(posterior: Posterior, sizes: Any) -> Array:
    """One number for each sample, as floats of the shape ``(*batch, samples)``."""
    return (
        namespace(posterior.draws).asarray(sizes, float).reshape(*posterior.status.shape[:-1], -1)
    )


def notably_few(rows: Array, total: Array, enough: int) -> Array:
    """``rows`` where they are not ``enough`` and well below the ``total``, and otherwise inf."""
    return namespace(rows, total).where((rows < enough) & (rows < _FEW_SHARE * total), rows, np.inf)


class Model:
    """The base of every ``Posterior.model``. On its own it stands for a model that is not known.

    Attributes:
        from_rows: Whether the draws come from reweighted rows, and so never reach beyond them.
        shows_estimate: Whether tables have a column for ``sample_estimate``.
    """

    from_rows: ClassVar[bool] = False
    shows_estimate: ClassVar[bool] = False

    def evidence(self, posterior: Posterior, var: str) -> Evidence:
        """What lies behind a variable of the posterior."""
        sizes = np.full(posterior.status.shape[:-1], posterior.num_rows)
        return Evidence(num_observations=by_sample(posterior, sizes))

    def meaning(self, posterior: Posterior, var: str) -> dict[str, Any]:
        """What must agree between two posteriors of a variable, for them to be compared."""
        return {}

    def sample_estimate(self) -> Any:
        """The sample's own value of a draw, or None."""
        return None

    def estimate_failed(self, batch: tuple[int, ...]) -> Flag:
        """Whether any part of that is known not to be ``ok``, for each posterior of a batch."""
        return np.zeros(batch, bool)

    def sample_depths(self, posterior: Posterior) -> Array | None:
        """The same if the draws are depths, which are biased low, and otherwise None."""
        return None

    def resistant_fit(self) -> ResistantFit | None:
        """What a search for bad leverage points found, or None if there was none."""
        return None

    def censored_counts(self) -> Array | None:
        """How many responses are censored below and above, or None if there are no limits."""
        return None


@pytrees.result
@dataclasses.dataclass(frozen=True, kw_only=True)
class BootstrapModel(Model):
    """What the models of all Bayesian bootstraps hold. The driver fills in all but the first two.

    Attributes:
        estimate: The functional of the sample itself, with the structure of one draw.
        estimate_status: The ``Status`` of that.
        num_observations: The number of clusters, if there are any. Otherwise that of the rows, or
            the sum of their counts; with sampling weights, Kish's effective number.
        num_effective: What unequal clusters are worth in equal ones; None without clusters.
        num_decisive: With sampling weights and no clusters: the observations that the draws'
            spread rests on, which the heaviest rows make fewer than Kish's number.
        concentration: The prior's; 0 for the Bayesian bootstrap.
    """

    estimate: Any
    estimate_status: Array | None = None
    num_observations: Array | float = 0.0
    num_effective: Array | None = None
    num_decisive: Array | None = None
    concentration: Array | float = 0.0

    from_rows: ClassVar[bool] = True

    def evidence(self, posterior: Posterior, var: str) -> Evidence:
        """The sizes of the samples. Subclasses add what is particular to them."""
        n, effective, rows = by_sample(posterior, self.num_observations), None, None
        if self.num_effective is not None:
            effective = by_sample(posterior, self.num_effective)
        if self.num_decisive is not None:
            rows = notably_few(by_sample(posterior, self.num_decisive), n, MANY_ROWS)[..., None]
        return Evidence(
            num_observations=n,
            num_effective=effective,
            entry_rows=rows,
            concentration=self.concentration,
        )

    def sample_estimate(self) -> Any:
        """``estimate``."""
        return self.estimate

    def estimate_failed(self, batch: tuple[int, ...]) -> Flag:
        """By ``estimate_status``."""
        if (status := self.estimate_status) is None:
            return super().estimate_failed(batch)
        return (namespace(status).reshape(status, (*batch, -1)) != Status.OK).any(axis=-1)


def model_of(posterior: Posterior) -> Model:
    """The model of a posterior, which a user may have made without one."""
    return posterior.model if isinstance(posterior.model, Model) else Model()
