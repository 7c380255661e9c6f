"""Summaries of a posterior."""

import dataclasses
import itertools
import math
from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxrobust import checks
from jaxrobust.results import STATIC, Array, Axis, Posterior, Status, describe_failures

if TYPE_CHECKING:
    import pandas


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Summary:
    """A table of a posterior, one entry for each of ``labels``. Print it to read it.

    Attributes:
        lower: The lower end of the equal-tailed interval that holds ``level``.
        upper: Its upper end.
        tally: How many draws have each ``Status``.
    """

    median: Array
    mean: Array
    sd: Array
    lower: Array
    upper: Array
    tally: Array
    labels: tuple[str, ...] = dataclasses.field(metadata=STATIC)
    level: float = dataclasses.field(metadata=STATIC)

    @property
    def num_failed(self) -> Array:
        """How many draws are not ``ok``. The statistics include them."""
        return self.tally.sum(axis=-1) - self.tally[..., Status.OK]

    def to_frame(self) -> "pandas.DataFrame":
        """The table as a data frame; batch axes become outer levels of its index."""
        import pandas

        batch = self.median.shape[:-1]
        index = pandas.MultiIndex.from_product([*map(range, batch), self.labels])
        columns = {name: np.ravel(a) for name, a in self._columns().items()}
        columns["num_failed"] = np.repeat(np.ravel(self.num_failed), len(self.labels))
        return pandas.DataFrame(columns, index=index if batch else list(self.labels))

    def _columns(self) -> dict[str, Array]:
        low, high = (f"{50 * (1 + side * self.level):.10g}%" for side in (-1, 1))
        return {
            "median": self.median,
            "mean": self.mean,
            "sd": self.sd,
            low: self.lower,
            high: self.upper,
        }

    def __repr__(self) -> str:
        if checks.is_traced(self) or not isinstance(self.median, np.ndarray | jax.Array):
            return f"Summary(labels={self.labels}, level={self.level})"
        host = jax.device_get(self)
        if host.median.ndim > 1:
            return f"{host.to_frame()}\n{_footer(host.tally.reshape(-1, len(Status)).sum(axis=0))}"
        columns = host._columns()
        rows = [["", *columns]]
        for i, label in enumerate(host.labels):
            width = float(host.upper[i]) - float(host.lower[i])
            rows.append([_plain(label), *(_number(a[i], width) for a in columns.values())])
        first, *widths = (max(map(len, cells)) for cells in zip(*rows, strict=True))
        lines = ["  ".join([row[0].ljust(first), *map(str.rjust, row[1:], widths)]) for row in rows]
        return "\n".join([*lines, _footer(host.tally)])


def summary(posterior: Posterior, *, level: float = 0.95) -> Summary:
    """Median, mean, standard deviation and equal-tailed interval of everything drawn.

    Failed draws are counted and not dropped, so a NaN draw gives NaN statistics. A batch of
    posteriors, as ``vmap`` returns, is summarised one by one.

    Example:
        >>> import jax, jaxrobust
        >>> x = jaxrobust.datasets.iris().iloc[:50, :2]
        >>> jaxrobust.summary(jaxrobust.sample_median(jax.random.key(0), x)).labels
        ('median[sepal_length]', 'median[sepal_width]')
    """
    if not isinstance(posterior, Posterior):
        raise TypeError(f"posterior must be a Posterior, not {type(posterior).__name__}.")
    level = checks.real("level", level)
    if not 0 < level < 1:
        raise ValueError(f"level must lie strictly between 0 and 1, not {level}; 0.95 is 95%.")
    shape = posterior.status.shape
    variables = posterior.variables()
    xp: Any = np if all(isinstance(a, np.ndarray) for a, _ in variables.values()) else jnp
    draws = xp.concatenate([a.reshape(*shape, -1) for a, _ in variables.values()], axis=-1)
    levels = xp.asarray([(1 - level) / 2, 0.5, (1 + level) / 2], draws.dtype)
    lower, median, upper = xp.quantile(draws, levels, axis=-2)
    # Moments are taken in units of the widest deviation, so that squares stay in range.
    deviations = draws - median[..., None, :]
    widest = xp.abs(deviations if xp is np else jax.lax.stop_gradient(deviations)).max(axis=-2)
    unit = xp.where(widest == 0, 1, widest)
    deviations = deviations / unit[..., None, :]
    variance = xp.where(widest == 0, 1, deviations.var(axis=-2, ddof=min(1, shape[-1] - 1)))
    return Summary(
        median=median,
        mean=median + unit * deviations.mean(axis=-2),
        sd=widest * xp.sqrt(variance),
        lower=lower,
        upper=upper,
        tally=xp.stack([(posterior.status == status).sum(axis=-1) for status in Status], axis=-1),
        labels=tuple(
            label
            for name, (a, axes) in variables.items()
            for label in _labels(name, a.shape[len(shape) :], axes)
        ),
        level=level,
    )


def _labels(name: str, shape: tuple[int, ...], axes: tuple[Axis, ...]) -> list[str]:
    ticks = [axis.labels or map(str, range(size)) for axis, size in zip(axes, shape, strict=True)]
    return [f"{name}[{', '.join(at)}]" if at else name for at in itertools.product(*ticks)]


def _plain(text: str) -> str:
    """Spell out control characters, which a terminal would obey."""
    return "".join(c if c.isprintable() else repr(c)[1:-1] for c in text)


def _number(value: float, width: float) -> str:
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
