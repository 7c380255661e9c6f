"""The summary table of a posterior."""

import dataclasses
import itertools
import math
from typing import TYPE_CHECKING

import jax
import numpy as np

from jaxrobust.analysis import convergence, marginals
from jaxrobust.analysis.allowance import Allowance
from jaxrobust.analysis.intervals import allowance_for
from jaxrobust.analysis.placement import by_way_of_host
from jaxrobust.core import checks, pytrees
from jaxrobust.core.backend import is_traced
from jaxrobust.core.model import model_of
from jaxrobust.core.resistant import CARRIED, ResistantFit
from jaxrobust.core.results import STATIC, Axis, Posterior, by_name, describe_failures, plain
from jaxrobust.core.status import Status
from jaxrobust_kernels.jax_modes import any_mode
from jaxrobust_kernels.numerics.arrays import Array, Flag, anywhere, namespace

if TYPE_CHECKING:
    import pandas

_DIAGNOSTICS = {"rhat": ".3f", "nested_rhat": ".3f", "ess_bulk": ".0f", "ess_tail": ".0f"}
_MAX_NAMED = 6  # Entries that one note below the table names.


@pytrees.result
@dataclasses.dataclass(frozen=True)
class Summary:
    """A table of a posterior, one entry for each of ``labels``. Print it to read it.

    Attributes:
        mean: NaN, like ``sd``, for a variable that has no posterior mean.
        mode: The peak of a kernel estimate of each marginal density.
        lower: The lower end of the interval that holds ``level``; infinite if the rows are too few
            to bound it.
        upper: Its upper end.
        widened: Whether a finite end lies beyond the draws' own, to make up for few rows.
        effective_rows: How many rows or clusters the entry rests on.
        quantile: The entry's level among those rows; 0.5 unless it is a quantile.
        tally: How many draws have each ``Status``.
        rhat: Like ``ess_bulk`` and ``ess_tail``, None for independent draws.
        nested_rhat: None for independent draws, and for fewer than 32 chains.
        of_depths: Whether the entries are depths, which have a reason of their own to be widened.
        resistant: For a regression: whether bad leverage points carry it, and if so the
            estimate that resists them, which the table then shows beside the median.
        estimate: The sample's own value of each entry; NaN where it failed or there is none, and
            None but for MM and quantile regressions and the results of ``map``.
        num_censored: How many responses are censored below and above; None without limits.
    """

    median: Array
    mean: Array
    sd: Array
    mode: Array
    lower: Array
    upper: Array
    widened: Array
    effective_rows: Array
    quantile: Array
    tally: Array
    labels: tuple[str, ...] = dataclasses.field(metadata=STATIC)
    level: float = dataclasses.field(metadata=STATIC)
    interval: str = dataclasses.field(metadata=STATIC)
    rhat: Array | None = None
    nested_rhat: Array | None = None
    ess_bulk: Array | None = None
    ess_tail: Array | None = None
    of_depths: bool = dataclasses.field(default=False, metadata=STATIC)
    resistant: ResistantFit | None = None
    estimate: Array | None = None
    num_censored: Array | None = None

    @property
    def carried(self) -> Array:
        """Whether bad leverage points carry the fit."""
        if self.resistant is None:
            return np.zeros(self.tally.shape[:-1], bool)
        return self.resistant.carried

    def resistant_estimates(self) -> Array | None:
        """For each entry, or NaN if it has none. None unless the fit is ``carried``."""
        if self.resistant is None or not np.any(self.carried):
            return None
        values = np.full(self.median.shape, np.nan)
        values[..., [label.startswith("coef[") for label in self.labels]] = self.resistant.coef
        return np.where(np.asarray(self.carried)[..., None], values, np.nan)

    @property
    def num_failed(self) -> Array:
        """How many draws are not ``ok``. The statistics include them."""
        return self.tally.sum(axis=-1) - self.tally[..., Status.OK]

    @property
    def unbounded(self) -> Array:
        """Whether the interval has an infinite end."""
        return (self.lower == -np.inf) | (self.upper == np.inf)

    def reasons(self) -> list[str | None]:
        """Why each row of ``to_frame`` is unbounded or widened, or None if it is neither."""
        parts = self.lower, self.upper, self.widened, self.effective_rows, self.quantile
        return [reason(self.of_depths, *entry) for entry in zip(*map(np.ravel, parts), strict=True)]

    def notes(self) -> list[str]:
        """A sentence for each of the ``reasons``, with the entries that it applies to.

        A last one says if the fit is ``carried``.
        """
        entries: dict[str, dict[str, None]] = {}
        for label, reason in zip(itertools.cycle(self.labels), self.reasons()):
            if reason:
                entries.setdefault(reason, {})[plain(label)] = None
        notes = [
            ", ".join(list(labels)[:_MAX_NAMED])
            + f" and {len(labels) - _MAX_NAMED} more" * (len(labels) > _MAX_NAMED)
            + f": {reason}."
            for reason, labels in entries.items()
        ]
        if self.resistant is None or not (count := np.sum(self.carried)):
            return notes
        if self.median.ndim > 1:
            return [*notes, f"{CARRIED} in {count} of the {self.carried.size} data sets."]
        return [*notes, f'{self.resistant.describe()} Its estimate is under "resistant".']

    def to_frame(self) -> "pandas.DataFrame":
        """The table as a data frame; batch axes become outer levels of its index.

        If there are any ``reasons``, they make a last column, "note".
        """
        import pandas

        batch = self.median.shape[:-1]
        index = pandas.MultiIndex.from_product([*map(range, batch), self.labels])
        columns = {name: np.ravel(a) for name, a in self._columns().items()}
        columns["num_failed"] = np.repeat(np.ravel(self.num_failed), len(self.labels))
        if any(reasons := self.reasons()):
            columns["note"] = np.array([reason or "" for reason in reasons], object)
        return pandas.DataFrame(columns, index=index if batch else list(self.labels))

    def _columns(self) -> dict[str, Array]:
        low, high = (f"{50 * (1 + side * self.level):.10g}%" for side in (-1, 1))
        if self.interval == "hpd":
            low, high = (f"hpd{100 * self.level:.10g}_{end}" for end in ("lower", "upper"))
        columns = {
            "median": self.median,
            "resistant": self.resistant_estimates(),
            "mode": None if self.rhat is None else self.mode,
            "mean": self.mean,
            "sd": self.sd,
            low: self.lower,
            high: self.upper,
            "estimate": self.estimate,
            **{name: getattr(self, name) for name in _DIAGNOSTICS},
        }
        return {name: a for name, a in columns.items() if a is not None}

    def __repr__(self) -> str:
        if is_traced(self) or not isinstance(self.median, np.ndarray | jax.Array):
            return f"Summary(labels={self.labels}, level={self.level})"
        host = jax.device_get(self)
        if host.median.ndim > 1:
            footer = _footer(host.tally.reshape(-1, len(Status)).sum(axis=0))
            finding = host.notes()[-1:] if host.carried.any() else []
            return "\n".join([str(host.to_frame()), footer, *finding])
        columns = host._columns()

        def cell(name: str, i: int) -> str:
            value = columns[name][i]
            if np.isnan(value) and not np.isnan(host.median[i]):
                return "-"
            if name in _DIAGNOSTICS:
                return format(value, _DIAGNOSTICS[name])
            width = float(host.upper[i]) - float(host.lower[i])
            if width == math.inf:
                return rounded(value, 4 * float(host.sd[i]))
            # A long tail must not take the digits of the side where the mass is.
            return rounded(value, min(width, 10 * float(host.median[i] - host.lower[i]) or width))

        rows = [["", *columns]]
        rows += [
            [plain(s), *(cell(name, i) for name in columns)] for i, s in enumerate(host.labels)
        ]
        first, *widths = (max(map(len, cells)) for cells in zip(*rows, strict=True))
        lines = ["  ".join([row[0].ljust(first), *map(str.rjust, row[1:], widths)]) for row in rows]
        if host.num_censored is not None:
            lines.append(
                "Censored responses: {:.0f} below, {:.0f} above".format(*host.num_censored)
            )
        return "\n".join([*lines, _footer(host.tally), *host.notes()])


@any_mode
@by_way_of_host
def summary(
    posterior: Posterior, *, level: float = 0.95, interval: str = "equal-tailed"
) -> Summary:
    """Centre, spread and interval of everything drawn, with R-hat and ESS for Markov chains.

    Failed draws are counted and not dropped, so a NaN draw gives NaN statistics. A batch of
    posteriors, as ``vmap`` returns, is summarised one by one. An interval that rests on few rows
    is widened, or has an infinite end; the table says which and why. It also says if bad leverage
    points carry a regression. For MM and quantile regressions, the sample's estimate follows.

    Args:
        posterior: What a sampler returned.
        level: The share of the draws that each interval holds.
        interval: "equal-tailed", or "hpd" for the shortest.

    Example:
        >>> import jax, jaxrobust
        >>> x = jaxrobust.datasets.iris().iloc[:50, :2]
        >>> jaxrobust.summary(jaxrobust.sample_median(jax.random.key(0), x)).labels
        ('median[sepal_length]', 'median[sepal_width]')
    """
    if not isinstance(posterior, Posterior):
        raise TypeError(f"posterior must be a Posterior, not {type(posterior).__name__}.")
    level = checks.level(level)
    checks.require_choice("interval", interval, marginals.INTERVALS)
    shortest = interval == "hpd"
    allowances = [allowance_for(posterior, var, level, shortest) for var in posterior.variables()]
    bare = dataclasses.replace(posterior, model=None)
    table = _summarise(bare, allowances, _estimates(posterior), level, interval)
    table = dataclasses.replace(table, num_censored=model_of(posterior).censored_counts())
    found, coef = model_of(posterior).resistant_fit(), posterior.variables().get("coef")
    if found is None or coef is None or coef.draws.shape[-1:] != found.coef.shape[-1:]:
        return table
    return dataclasses.replace(table, resistant=found)


def _estimates(posterior: Posterior) -> tuple[list[Array], Flag] | None:
    """The sample's own value of each variable, or NaN, and whether finding them failed."""
    model, variables = model_of(posterior), posterior.variables()
    found, axis = by_name(model.sample_estimate()), posterior.status.ndim - 1
    if len(found) == len(variables) == 1:  # The estimate of a lone variable may be a bare array.
        found = dict(zip(variables, found.values(), strict=True))
    shapes = {name: a.shape[:axis] + a.shape[axis + 1 :] for name, (a, _) in variables.items()}
    found = {name: a for name, a in found.items() if np.shape(a) == shapes.get(name)}
    if not (found and model.shows_estimate):
        return None
    values = [found.get(name, np.full(a, np.nan, np.float32)) for name, a in shapes.items()]
    return values, model.estimate_failed(posterior.status.shape[:-1])


@anywhere("level", "interval")
def _summarise(
    posterior: Posterior,
    allowances: list[Allowance],
    estimates: tuple[list[Array], Flag] | None,
    level: float,
    interval: str,
) -> Summary:
    shape, variables = posterior.status.shape, posterior.variables()
    xp = namespace(posterior.draws, allowances)
    draws = xp.concatenate([a.reshape(*shape, -1) for a, _ in variables.values()], axis=-1)
    draws = xp.moveaxis(draws, -1, -2).astype(xp.result_type(draws, 1.0))
    labels = {
        name: entry_labels(name, a.shape[len(shape) :], axes)
        for name, (a, axes) in variables.items()
    }
    # A posterior of depths has no other variable, so all the allowances have the same parts.
    allowance = jax.tree.map(lambda *parts: xp.concatenate(parts, axis=-1), *allowances)
    statistics = marginals.describe(draws, level, interval, allowance)
    meanless = np.array([name in posterior.without_mean for name in labels for _ in labels[name]])
    for name in "mean", "sd":
        statistics[name] = xp.where(meanless, xp.nan, statistics[name])
    if posterior.markov:
        statistics |= convergence.describe(
            draws.reshape(*draws.shape[:-1], posterior.num_chains, -1)
        )
    if estimates is not None:
        values, failed = estimates
        flat = [xp.asarray(a, draws.dtype).reshape(*shape[:-1], -1) for a in values]
        statistics["estimate"] = xp.where(
            xp.expand_dims(failed, -1), xp.nan, xp.concatenate(flat, axis=-1)
        )
    return Summary(
        **statistics,
        effective_rows=allowance.rows,
        quantile=allowance.quantile,
        of_depths=allowance.depth is not None,
        resistant=None,
        tally=xp.stack([(posterior.status == status).sum(axis=-1) for status in Status], axis=-1),
        labels=tuple(itertools.chain(*labels.values())),
        level=level,
        interval=interval,
    )


def entry_labels(name: str, shape: tuple[int, ...], axes: tuple[Axis, ...] = ()) -> list[str]:
    """What the table calls the entries of a variable, in their order."""
    axes = axes or (Axis(name),) * len(shape)
    ticks = [axis.labels or map(str, range(size)) for axis, size in zip(axes, shape, strict=True)]
    return [f"{name}[{', '.join(at)}]" if at else name for at in itertools.product(*ticks)]


def reason(
    depth: bool, lower: float, upper: float, widened: bool, rows: float, quantile: float
) -> str | None:
    """Why an interval is unbounded or widened, or None if it is neither."""
    ends = [name for name, end in (("lower", -lower), ("upper", upper)) if end == math.inf]
    if not (ends or widened):
        return None
    outcome = f"no {' or '.join(ends)} bound" if ends else "widened"
    if depth and not ends and quantile == 0.5:
        return f"widened, as depths from {rows:.0f} observations are often too low"
    if quantile == 0.5:
        return f"{outcome}, as the effective number of observations is only {rows:.3g}"
    beyond = rows * min(quantile, 1 - quantile)
    return f"{outcome}, as only {beyond:.2g} of {rows:.0f} effective rows lie beyond the quantile"


def rounded(value: float, width: float) -> str:
    """``value``, to the digit that gives its interval's ``width`` three of them."""
    if not (math.isfinite(value) and 0 < width < math.inf):
        return (
            np.format_float_positional(value, trim="-")
            if 1e-4 < abs(value) < 1e15
            else f"{value:.6g}"
        )
    place = math.floor(math.log10(width)) - 2
    if -8 <= place <= 6 and abs(value) < 1e16:
        return f"{value:z.{max(-place, 0)}f}"
    digits = math.floor(math.log10(abs(value))) - place if value else 0
    return f"{value:.{min(max(digits, 2), 15)}e}"


def _footer(tally: Array) -> str:
    failed = tally.sum() - tally[Status.OK]
    return "\n".join([f"{tally.sum()} draws, {failed} failed", *describe_failures(tally, "draws")])
