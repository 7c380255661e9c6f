"""The settings of one cell of a study: their types, defaults and limits, and when each applies.

No schema library checks them, because which keys apply, and their defaults and limits, depend on
other keys: it would replace only the three small checks, and its messages would need rewording.
"""

import dataclasses
import math
from collections.abc import Callable
from typing import Any, Literal, get_args

import jax

from jaxrobust.analysis.marginals import INTERVALS
from jaxrobust.analysis.regions import least_draws
from jaxrobust.core import checks
from jaxrobust.regression.families import PRIORS
from jaxrobust.regression.theory import SCALE_FORMS

MAX_DATA = 10**8

LocationLaw = Literal["normal", "t", "laplace", "contaminated", "skewed"]
LocationMethod = Literal["plain", "affine", "hr", "mean"]
RegressionMethod = Literal["gibbs", "mixture", "nuts", "ml"]
RegressionPrior = Literal["reference", "independence", "jeffreys-rule"]
LOCATION_LAWS = get_args(LocationLaw)
_LAWS = {"location": LOCATION_LAWS, "regression": ("t", "ep")}
_LAW_NUMBERS = "df", "power", "contamination", "inflation", "correlation"
_DATA_SETTINGS = "model", "distribution", "n", "k", *_LAW_NUMBERS
_METHODS = {"location": get_args(LocationMethod), "regression": get_args(RegressionMethod)}


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True, kw_only=True)
class Cell:
    """One law of the data and one method. A setting that does not apply is None.

    The order of the fields decides that of a grid's cells, and so is part of the stored format.
    """

    model: Literal["location", "regression"]
    distribution: Literal[LocationLaw, "ep"]
    df: float | None = None
    power: float | None = None
    contamination: float | None = None
    inflation: float | None = None
    correlation: float | None = None
    n: int
    k: int
    method: LocationMethod | RegressionMethod
    p: float | None = None
    directions: Literal["median"] | tuple[tuple[float, ...], ...] | None = None
    family: Literal["t", "ep", "normal"] | None = None
    prior: Literal["bootstrap", "dirichlet"] | RegressionPrior | None = None
    concentration: float | None = None
    base_centre: float | None = None
    base_scale: float | None = None
    shape_max: float | None = None
    scale_form: Literal["moment", "zzw", "sd", "tau"] | None = None
    interval: Literal["equal-tailed", "hpd"] | None = None
    kind: Literal["ellipsoid", "box"] | None = None
    normal_limit: bool | None = None
    level: float
    num_chains: int | None = None
    num_warmup: int | None = None
    num_draws: int | None = None
    num_replicates: int

    def settings(self) -> dict[str, Any]:
        """The settings that apply."""
        return {name: value for name, value in vars(self).items() if value is not None}

    def data_settings(self) -> dict[str, Any]:
        """Those that decide the data. Cells that agree in them fit the same data sets."""
        return {name: value for name, value in self.settings().items() if name in _DATA_SETTINGS}

    def only(self, *names: str) -> "Cell":
        """A static argument for cells that share a program. Do not read its other settings."""
        blank: dict[str, Any] = dict.fromkeys(vars(self).keys() - {"model", *names})
        return dataclasses.replace(self, **blank)


_Check = Callable[[str, Any], Any]


def _one_of(*choices: Any) -> _Check:
    def check(name: str, value: Any) -> Any:
        checks.require_choice(name, value, choices)
        return value

    return check


def whole(least: int, most: int) -> _Check:
    """A check for an integer in a range."""

    def check(name: str, value: Any) -> int:
        if type(value) is int and least <= value <= most:
            return value
        raise ValueError(f"{name} must be a whole number from {least} to {most}, not {value!r}.")

    return check


def _number(least: float, most: float) -> _Check:
    def check(name: str, value: Any) -> float:
        if type(value) in (int, float) and least <= value <= most:
            return float(value)
        raise ValueError(f"{name} must be a number from {least:g} to {most:g}, not {value!r}.")

    return check


class _Reader:
    """Hands out the settings of one combination, and remembers which were asked for."""

    def __init__(self, given: dict[str, Any]) -> None:
        self.given = given
        self.taken: dict[str, Any] = {}

    def __call__(self, name: str, default: Any, check: _Check) -> Any:
        if name not in self.given and default is ...:
            raise ValueError(f"{name} is missing.")
        self.taken[name] = check(name, self.given[name]) if name in self.given else default
        return self.taken[name]


def read_common(given: dict[str, Any]) -> tuple[float, int]:
    """The level and the number of replicates, which a cell of the user's own functions has too."""
    take = _Reader(given)
    return take("level", 0.95, _number(0.01, 0.9999)), take("num_replicates", 1000, whole(1, 10**9))


def read_cell(given: dict[str, Any]) -> Cell:
    """Check the ``given`` settings that apply, and fill in the defaults of the others."""
    take = _Reader(given)
    model = take("model", "location", _one_of(*_METHODS))
    law = take("distribution", _LAWS[model][0], _one_of(*_LAWS[model]))
    method = take("method", _METHODS[model][0], _one_of(*_METHODS[model]))
    k = take("k", 2, whole(1, 1000))
    n = take("n", ..., whole(2, MAX_DATA // k))
    if law == "t":
        take("df", 3.0, _number(0.5, 1e6))
    take.taken["level"], take.taken["num_replicates"] = read_common(given)
    if method not in ("mean", "ml"):
        take("interval", INTERVALS[0], _one_of(*INTERVALS))
        take("num_draws", 1000, whole(10, 10**6))
    if (model == "regression" or method != "plain") and n <= k + 1 + (k + 1) * (method == "affine"):
        raise ValueError(f"n = {n} is too few rows for k = {k} and method = {method!r}.")
    if model == "location":
        _read_location(take, law, method, k)
    else:
        _read_regression(take, law, method)
    cell = Cell(**take.taken)
    _require_draws(cell)
    return cell


def _require_draws(cell: Cell) -> None:
    """Refuse too few draws for the cell's regions, or too many for memory."""
    if cell.num_draws is None:
        return
    size = cell.k * (len(cell.directions) if isinstance(cell.directions, tuple) else 1)
    entries = (cell.num_chains or 1) * (size + 2) * (size if cell.method == "hr" else 1)
    checks.require_size("num_draws times the size of a draw", cell.num_draws * entries)
    least = least_draws(cell.kind, cell.level, size, True) if cell.kind and size > 1 else 0
    if cell.num_draws < least:
        raise ValueError(
            f"num_draws must be at least {least} for this {cell.kind}, not {cell.num_draws}."
        )


def _read_location(take: _Reader, law: str, method: str, k: int) -> None:
    if k > 1:
        take("correlation", 0.0, _number(0, 0.9999))
    if law == "contaminated":
        take("contamination", 0.1, _number(0, 1))
        take("inflation", 10.0, _number(1e-6, 1e6))
    if method == "mean":
        if law == "t" and take.taken["df"] <= 1:
            raise ValueError('method = "mean" needs df above 1, or the data have no mean.')
        return
    take("kind", "ellipsoid", _one_of("ellipsoid", "box"))
    if take("prior", "bootstrap", _one_of("bootstrap", "dirichlet")) == "dirichlet":
        take("concentration", 1.0, _number(1e-6, 1e5))
        take("base_centre", 0.0, _number(-1e6, 1e6))
        take("base_scale", 1.0, _number(1e-6, 1e6))
    if method == "hr":
        return
    p = checks.norm_order(take("p", 2.0, _number(1, math.inf)), k)

    def directions(name: str, value: Any) -> Any:
        if value == "median":
            return value
        try:
            return tuple(map(tuple, checks.directions(value, k, p).reshape(-1, k).tolist()))
        except (TypeError, ValueError) as error:
            raise ValueError(f"{name} is wrong for k = {k}: {error}") from None

    asymmetric = take("directions", "median", directions) != "median" or law == "skewed"
    if method == "affine" and asymmetric and p != 2:
        raise ValueError(
            'method = "affine" needs p = 2 with directions or skewed data: otherwise its target '
            "turns with the subset, and there is no truth to cover."
        )
    if method == "plain" and take.taken["prior"] == "bootstrap" and 1 < p < math.inf:
        take("normal_limit", False, _one_of(True, False))


def _read_regression(take: _Reader, law: str, method: str) -> None:
    if law == "ep":
        take("power", 1.5, _number(1, 1e4))
    family = take("family", law, _one_of("t", "ep", "normal"))
    if family == "ep":
        take("scale_form", "moment", _one_of(*SCALE_FORMS))
    if method != "ml":
        take("num_chains", 4, whole(1, 10**4))
        take("num_warmup", 1000, whole(0, 10**7))
    if family == "normal":
        return
    if method == "ml":
        take("shape_max", 100.0, _number(2, 1e4))
        return
    prior = take("prior", PRIORS[family][0], _one_of(*PRIORS[family]))
    if family == "ep" and prior != "reference":
        if "shape_max" not in take.given:
            raise ValueError(f"prior = {prior!r} has no posterior without shape_max.")
        take("shape_max", ..., _number(2, 1e4))
