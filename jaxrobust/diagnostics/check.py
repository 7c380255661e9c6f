"""Posterior predictive checks (Gelman, Meng and Stern 1996)."""

import dataclasses
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import jax
import numpy as np

from jaxrobust.analysis.summaries import entry_labels
from jaxrobust.core import callbacks, checks, pytrees
from jaxrobust.core.backend import is_traced
from jaxrobust.core.model import model_of
from jaxrobust.core.resistant import CARRIED
from jaxrobust.core.results import STATIC, Posterior, by_name, plain
from jaxrobust.core.status import Status, flagged
from jaxrobust.core.threads import blas_for
from jaxrobust.diagnostics import sampling, statistics, variables
from jaxrobust.diagnostics.replicates import Block, map_blocks, placed, replicator
from jaxrobust.diagnostics.rows import FittedRows, has_levels, read, warn_unless_ok
from jaxrobust.diagnostics.statistics import Statistics
from jaxrobust.regression.scored import is_mm
from jaxrobust_kernels.jax_modes import any_mode
from jaxrobust_kernels.numerics.arrays import Array, Flag, each, namespace

if TYPE_CHECKING:
    import pandas

MIN_REPLICATES, MAX_REPLICATES = 100, 10**6
_MAX_VARIABLES = 8  # That the default follows, beside the fitted values.
_TIE = 8  # Ulps within which two values of a statistic are equal.


@pytrees.result
@dataclasses.dataclass(frozen=True, repr=False)
class PredictiveCheck:
    """The data against their replicates, with an entry for each of ``labels``. Print it to read it.

    Attributes:
        observed: The statistic of the data; its median over the draws, if it depends on them. It
            is NaN, like the rest, where the rows leave it undefined, and is then not printed.
        expected: Its median over the replicates.
        lower: With ``upper``, the interval that holds ``level`` of the replicates.
        p_value: Twice the share of the replicates that lie as far as the data on their side, each
            compared under its own draw. The data count as one replicate, so it is never zero.
        status: The draws' worst ``Status``, unless the rows or the statistic have a fault.
        num_rejected: The rows that an MM fit gives no weight, and that replicates keep as they are.
        carried: Whether bad leverage points carry the fit.
    """

    observed: Array
    expected: Array
    lower: Array
    upper: Array
    p_value: Array
    status: Array
    num_rejected: Array
    carried: Array
    labels: tuple[str, ...] = dataclasses.field(metadata=STATIC)
    level: float = dataclasses.field(metadata=STATIC)
    num_replicates: int = dataclasses.field(metadata=STATIC)

    @property
    def ok(self) -> Array:
        """Whether the check can be trusted; ``misfit`` says what it found."""
        return self.status == Status.OK

    @property
    def misfit(self) -> Array:
        """Whether a p-value is below ``1 - level`` over their number, or the least possible."""
        xp = namespace(self.p_value)
        count = xp.maximum((~xp.isnan(self.p_value)).sum(axis=-1, keepdims=True), 1)
        beyond_all = self.p_value < 3 / (self.num_replicates + 1)
        return (self.p_value * count.astype(self.p_value.dtype) < 1 - self.level) | beyond_all

    def to_frame(self) -> "pandas.DataFrame":
        """The table as a data frame; batch axes become outer levels of its index."""
        import pandas

        batch = self.observed.shape[:-1]
        index = pandas.MultiIndex.from_product([*map(range, batch), self.labels])
        low, high = (f"{50 * (1 + side * self.level):.10g}%" for side in (-1, 1))
        columns = {"observed": self.observed, "expected": self.expected}
        columns |= {low: self.lower, high: self.upper, "p_value": self.p_value}
        columns = {name: np.ravel(a) for name, a in (columns | {"misfit": self.misfit}).items()}
        return pandas.DataFrame(columns, index=index if batch else list(self.labels))

    def notes(self) -> list[str]:
        """What limits one concrete check, in sentences."""
        notes = []
        if (status := Status(int(self.status))) != Status.OK:
            notes.append(f"The status is {status.name}: {status.advice}.")
        if self.carried:
            notes.append(f"{CARRIED}; its summary names them.")
        if count := int(self.num_rejected):
            rows = "row that the fit rejects is" if count == 1 else "rows that the fit rejects are"
            notes.append(f"{count} {rows} not replicated.")
        return notes

    def __repr__(self) -> str:
        if is_traced(self) or not isinstance(self.observed, np.ndarray | jax.Array):
            return f"PredictiveCheck(labels={self.labels}, level={self.level})"
        table = (host := jax.device_get(self)).to_frame()
        if host.observed.ndim > 1:
            return str(table)
        table = table.dropna() if host.ok else table
        found = [label.partition("[")[0] for label in table.index[table.misfit]]
        marks = np.where(table.pop("misfit"), "*", "")
        cells = table.map(lambda a: "-" if np.isnan(a) else f"{a:.4g}").assign(**{"": marks})
        rows = [["", *cells], *([plain(a), *row] for a, *row in cells.itertuples())]
        first, *widths = (max(map(len, column)) for column in zip(*rows, strict=True))
        lines = ["  ".join([a.ljust(first), *map(str.rjust, b, widths)]).rstrip() for a, *b in rows]
        verdict = "* marks a misfit" if found else "no misfit found" if host.ok else "no verdict"
        lines.append(f"{self.num_replicates} replicates; {verdict}.")
        advice = statistics.ADVICE
        lines += [f"{a}: {advice[a]}." for a in dict.fromkeys(found) if a in advice]
        return "\n".join(lines + host.notes())


@any_mode
def predictive_check(
    key: jax.Array,
    posterior: Posterior,
    x: Any,
    y: Any = None,
    *,
    scale_x: Any = None,
    statistic: Callable[[Array], Any] | None = None,
    of: str = "responses",
    along: Any = None,
    weights: Any = None,
    counts: Any = None,
    clusters: Any = None,
    level: float = 0.95,
    num_replicates: int = 1000,
) -> PredictiveCheck:
    """Compare the data with replicates that the fit makes of them.

    A likelihood fit's replicates are rounded and censored like the data. An MM fit has no law of
    errors, so it resamples its residuals, with random signs. The default statistics of both are
    the residuals' skewness and tails, and the trend of their spread and their curvature along each
    variable. A quantile regression is judged by curvature, and by the share of rows below each
    quantile in thirds of the first variable's order.

    Args:
        key: A JAX PRNG key.
        posterior: A regression of any kind.
        x: The predictors, or the frame of a fit by formula. The rows may be new.
        y: The responses, unless the fit is by formula.
        scale_x: As in the fit.
        statistic: Your own, in place of the default ones: a function of one ``(rows,)`` array that
            gives a number or any pytree of arrays. Outside ``jit`` and ``vmap`` it may use NumPy.
        of: What it is given: the "responses", or the standardised "residuals" under a draw.
        along: For the default statistics: "fitted", a column's name, a list of those, or a value
            for each row. None is the fitted values and the first eight numeric predictors.
        weights: With ``counts`` and ``clusters``, as in the fit; required if it had them. The
            default statistics are then weighted, and replicated by a wild bootstrap.
        level: That of the intervals and of ``misfit``.
        num_replicates: Static, and at least 100.

    Example:
        >>> import jax, jaxrobust
        >>> key, school = jax.random.key(0), jaxrobust.datasets.school().dropna()
        >>> fit = jaxrobust.sample_formula(key, "expenditure ~ income", school)
        >>> jaxrobust.predictive_check(key, fit, school).labels
        ('skewness', 'tails', 'largest', 'spread[income]', 'curvature[income]')
    """
    key, level = checks.key(key), checks.level(level)
    checks.require_choice("of", of, ("responses", "residuals"))
    if statistic is None and of != "responses":
        raise ValueError("of says what your own statistic is given; give a statistic with it.")
    count = checks.positive_integer("num_replicates", num_replicates, MIN_REPLICATES)
    checks.require_size("num_replicates", count, MAX_REPLICATES)
    given = read(posterior, x, y, scale_x)
    options = {"weights": weights, "counts": counts, "clusters": clusters}
    sampled = sampling.read(posterior, given, x, **options)
    lacking = _lacks_option(posterior, options, statistic is not None)
    rows, sampled = placed(key, (given, sampled))
    with np.errstate(all="ignore"), blas_for(rows.x.size):
        if statistic is not None:
            if along is not None:
                raise ValueError("along is for the default statistics; give it or statistic.")
            chosen = _own(key, posterior, rows, statistic, of)
        else:
            followed = _variables(posterior, given, x, along)
            if has_levels(posterior):
                chosen = statistics.of_quantiles(key, posterior, rows, followed, sampled)
            elif sampled is None:
                chosen = statistics.of_errors(key, posterior, rows, followed)
            else:
                chosen = statistics.of_sampled_errors(key, rows, followed, sampled)
        checks.require_size("num_replicates times the statistics", count * len(chosen.labels))
        observed, replicated = map_blocks(chosen.measure, rows, count)
        xp, status = namespace(rows), rows.status(posterior)
        undefined = (xp.isnan(observed) | xp.isnan(replicated)).any(axis=0)
        if statistic is not None:
            status = flagged(status, undefined.any(), Status.INVALID_INPUT)
        invalid = lacking | (sampled is not None and xp.isnan(sampled.masses).any())
        status = flagged(status, invalid, Status.INVALID_INPUT)
        undefined |= xp.isnan(rows.raw()).any() | invalid
        table = xp.where(undefined[None], np.nan, _compare(observed, replicated, level))
        num_rejected = (~rows.kept()).sum() if is_mm(posterior) else np.zeros((), int)
    warn_unless_ok(status, "The check")
    found = model_of(posterior).resistant_fit()
    carried = np.zeros((), bool) if found is None else found.carried
    observed, expected, lower, upper, p_value = table
    facts = status, num_rejected, carried, tuple(chosen.labels)
    return PredictiveCheck(observed, expected, lower, upper, p_value, *facts, level, count)


def _compare(observed: Array, replicated: Array, level: float) -> Array:
    """The first five fields of the result, from ``(replicates, statistics)`` values."""
    xp, count = namespace(observed, replicated), len(observed)
    slack = _TIE * xp.finfo(observed.dtype).eps * xp.nan_to_num(abs(observed))
    above, below = replicated >= observed - slack, replicated <= observed + slack
    p_value = xp.minimum(
        2 * (1 + xp.minimum(above.sum(axis=0), below.sum(axis=0))) / (count + 1), 1
    )
    outside = round((count - 1) * (1 - level) / 2)
    ends = xp.sort(replicated, axis=0)[np.array([count // 2, outside, count - 1 - outside])]
    return xp.stack([xp.sort(observed, axis=0)[count // 2], *ends, p_value])


def _lacks_option(posterior: Posterior, options: dict[str, Any], own_statistic: bool) -> Flag:
    """Whether the fit had an option that is not given. Raises if that is known."""
    lacking: Flag = np.False_
    for name, had in sampling.options_of_fit(posterior).items():
        lacking |= had & (options[name] is None)
        if not (is_traced(lacking) or own_statistic) and lacking:
            raise ValueError(
                f"The fit had {name}, and a check without them would find misfits that are not "
                f"there. Pass {name}= again, like any other of weights=, counts= and clusters=."
            )
    given = any(a is not None for a in options.values())
    if own_statistic and (given or (not is_traced(lacking) and lacking)):
        raise TypeError(
            "Rows with weights, counts or clusters have no replicated responses for a statistic. "
            "Leave that out, and choose the variables with along."
        )
    return lacking


def _variables(posterior: Posterior, rows: FittedRows, x: Any, along: Any) -> dict[str, Array]:
    """The values of each variable that the default statistics follow."""
    if along is None:
        names = variables.predictor_names(posterior)
        numeric: dict[str, Array] = {}
        for name in names:
            if (found := variables.find(posterior, rows, x, name)).levels is None:
                numeric[name] = found.values
            if len(numeric) == _MAX_VARIABLES:
                break
        if len(names) == len(numeric) <= 1:
            return numeric
        return {variables.FITTED: variables.fitted_values(posterior, rows)} | numeric
    several = isinstance(along, list | tuple) and all(isinstance(a, str) for a in along)
    chosen = {}
    for wanted in along if several else [along]:
        name, values, levels, *_ = variables.find(posterior, rows, x, wanted)
        if levels is not None:
            raise ValueError(
                f"along needs numbers, but {name!r} holds categories. plots.residual_trend shows "
                "them, and a statistic of your own can compare them."
            )
        chosen[name] = values
    return chosen


def _own(
    key: jax.Array, posterior: Posterior, rows: FittedRows, statistic: Any, of: str
) -> Statistics:
    """A user's statistic, with its entries in one vector."""
    if not callable(statistic):
        raise TypeError(f"statistic must be a function, not {type(statistic).__name__}.")
    if has_levels(posterior):
        raise TypeError(
            "A quantile regression has no law of errors, so it cannot replicate responses for a "
            "statistic. Leave that out, and choose the parts of the data with along."
        )
    xp, replicate = namespace(rows), replicator(key, posterior, rows)

    def leaves(values: Array) -> dict[str, Array]:
        result = callbacks.call("statistic", statistic, values.copy())
        return {a: checks.numbers("The statistic", b) for a, b in by_name(result).items()}

    def vector(values: Array) -> Array:
        return xp.concatenate(
            [xp.asarray(a, rows.y.dtype).ravel() for a in leaves(values).values()]
        )

    labels = []
    for name, leaf in leaves(rows.y if of == "responses" else rows.standardised()).items():
        labels += entry_labels(name, leaf.shape)
    if not labels:
        raise ValueError("statistic gave no numbers; return one, or a dict of them.")
    fixed = vector(rows.y)[None] if of == "responses" else None

    def measure(block: Block) -> tuple[Array, Array]:
        new = replicate(block)
        if fixed is not None:
            return xp.repeat(fixed, len(new.y), axis=0), each(vector, new.y)
        return each(vector, new.standardised(rows.y[None])), each(vector, new.standardised(new.y))

    return Statistics(labels, measure)
