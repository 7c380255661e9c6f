"""Read a study's configuration, refuse what is wrong in it, and expand it into cells."""

import dataclasses
import difflib
import itertools
import math
import tomllib
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import jax

from jaxrobust.analysis.marginals import INTERVALS
from jaxrobust.analysis.regions import least_draws
from jaxrobust.core import checks
from jaxrobust.regression.families import PRIORS
from jaxrobust.regression.theory import SCALE_FORMS

MAX_CELLS = 10_000
MAX_BLOCKS = 1_000_000
MAX_DATA = 10**8

LOCATION_LAWS = ("normal", "t", "laplace", "contaminated", "skewed")
_METHODS = {
    "location": ("plain", "affine", "hr", "mean"),
    "regression": ("gibbs", "mixture", "nuts", "ml"),
}
_LAWS = {"location": LOCATION_LAWS, "regression": ("t", "ep")}


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class Cell:
    """One law of the data and one method. A setting that does not apply is None."""

    model: str
    distribution: Any = None
    df: Any = None
    power: Any = None
    contamination: Any = None
    inflation: Any = None
    correlation: Any = None
    n: Any = None
    k: Any = None
    method: Any = None
    p: Any = None
    directions: Any = None
    family: Any = None
    prior: Any = None
    concentration: Any = None
    base_centre: Any = None
    base_scale: Any = None
    shape_max: Any = None
    scale_form: Any = None
    interval: Any = None
    kind: Any = None
    normal_limit: Any = None
    level: Any = None
    num_chains: Any = None
    num_warmup: Any = None
    num_draws: Any = None
    num_replicates: Any = None

    def settings(self) -> dict[str, Any]:
        """The settings that apply."""
        return {name: value for name, value in vars(self).items() if value is not None}


class Config(NamedTuple):
    """A checked configuration, and the text that it came from."""

    seed: int
    block_size: int
    cells: tuple[Cell, ...]
    text: str


_Check = Callable[[str, Any], Any]


def _one_of(*choices: Any) -> _Check:
    def check(name: str, value: Any) -> Any:
        checks.require_choice(name, value, choices)
        return value

    return check


def _whole(least: int, most: int) -> _Check:
    def check(name: str, value: Any) -> int:
        if type(value) is not int or not least <= value <= most:
            raise ValueError(
                f"{name} must be a whole number from {least} to {most}, not {value!r}."
            )
        return value

    return check


def _number(least: float, most: float) -> _Check:
    def check(name: str, value: Any) -> float:
        if type(value) not in (int, float) or not least <= value <= most:
            raise ValueError(f"{name} must be a number from {least:g} to {most:g}, not {value!r}.")
        return float(value)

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


def _read_cell(take: _Reader) -> Cell:
    model = take("model", "location", _one_of(*_METHODS))
    law = take("distribution", _LAWS[model][0], _one_of(*_LAWS[model]))
    method = take("method", _METHODS[model][0], _one_of(*_METHODS[model]))
    k = take("k", 2, _whole(1, 1000))
    n = take("n", ..., _whole(2, MAX_DATA // k))
    if law == "t":
        take("df", 3.0, _number(0.5, 1e6))
    take("level", 0.95, _number(0.01, 0.9999))
    take("num_replicates", 1000, _whole(1, 10**9))
    if method not in ("mean", "ml"):
        take("interval", INTERVALS[0], _one_of(*INTERVALS))
        take("num_draws", 1000, _whole(10, 10**6))
    if (model == "regression" or method != "plain") and n <= k + 1 + (k + 1) * (method == "affine"):
        raise ValueError(f"n = {n} is too few rows for k = {k} and method = {method!r}.")
    (_read_location if model == "location" else _read_regression)(take, law, method, k)
    cell = Cell(**take.taken)
    _require_draws(cell)
    return cell


def _require_draws(cell: Cell) -> None:
    """Refuse too few draws for the cell's regions, or too many for memory."""
    if cell.num_draws is None:
        return
    size = cell.k * (len(cell.directions) if isinstance(cell.directions, tuple) else 1)
    checks.require_size(
        "num_draws times the size of a draw",
        cell.num_draws * (cell.num_chains or 1) * (size + 2) * (size if cell.method == "hr" else 1),
    )
    if (
        cell.kind
        and size > 1
        and cell.num_draws < (least := least_draws(cell.kind, cell.level, size, True))
    ):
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


def _read_regression(take: _Reader, law: str, method: str, k: int) -> None:
    if law == "ep":
        take("power", 1.5, _number(1, 1e4))
    family = take("family", law, _one_of("t", "ep", "normal"))
    if family == "ep":
        take("scale_form", "moment", _one_of(*SCALE_FORMS))
    if method != "ml":
        take("num_chains", 4, _whole(1, 10**4))
        take("num_warmup", 1000, _whole(0, 10**7))
    if family == "normal":
        return
    if method == "ml":
        take("shape_max", 100.0, _number(2, 1e4))
    elif (
        take("prior", PRIORS[family][0], _one_of(*PRIORS[family])) != "reference" and family == "ep"
    ):
        if "shape_max" not in take.given:
            raise ValueError(f"prior = {take.taken['prior']!r} has no posterior without shape_max.")
        take("shape_max", ..., _number(2, 1e4))


def _alternatives(name: str, value: Any) -> list[Any]:
    """The values that a key runs over. One set of directions is itself a list of lists."""
    if not isinstance(value, list):
        return [value]
    if not value:
        raise ValueError(f"{name} is an empty list; give a value or leave it out.")
    if name != "directions":
        return value
    many = any(
        isinstance(a, str) or (isinstance(a, list) and a and isinstance(a[0], list)) for a in value
    )
    return value if many else [value]


def _require_known(table: dict[str, Any], known: list[str]) -> None:
    for name in sorted(table.keys() - known):
        close = difflib.get_close_matches(name.lower(), known, 1)
        hint = f"did you mean {close[0]!r}?" if close else f"the keys are {', '.join(known)}."
        raise ValueError(f"Unknown key {name!r}; {hint}")


def parse(text: str) -> Config:
    """The configuration in a TOML text."""
    shared, keys = tomllib.loads(text), [field.name for field in dataclasses.fields(Cell)]
    _require_known(shared, [*keys, "seed", "block_size", "grid"])
    seed = _whole(0, 2**32 - 1)("seed", shared.pop("seed", 0))
    block_size = _whole(1, 10**6)("block_size", shared.pop("block_size", 250))
    grids = shared.pop("grid", [{}])
    grids = [grids] if isinstance(grids, dict) else grids
    if not (isinstance(grids, list) and grids and all(isinstance(g, dict) for g in grids)):
        raise ValueError("grid must be one or more tables, each headed [[grid]].")
    cells: list[Cell] = []
    used: set[str] = set()
    for grid in grids:
        _require_known(grid, keys)
        axes = {name: _alternatives(name, value) for name, value in (shared | grid).items()}
        checks.require_size(
            "The number of cells", len(cells) + math.prod(map(len, axes.values())), MAX_CELLS
        )
        names = [name for name in keys if name in axes]
        own = [
            _read_cell(_Reader(dict(zip(names, values, strict=True))))
            for values in itertools.product(*(axes[name] for name in names))
        ]
        applied = {name for cell in own for name in cell.settings()}
        _require_applied(grid, applied)
        cells, used = list(dict.fromkeys(cells + own)), used | applied
    _require_applied(shared, used)
    blocks = sum(-(-cell.num_replicates // block_size) for cell in cells)
    checks.require_size(
        "The number of blocks, which a larger block_size lowers,", blocks, MAX_BLOCKS
    )
    return Config(seed, block_size, tuple(cells), text)


def _require_applied(table: dict[str, Any], applied: set[str]) -> None:
    for name in sorted(table.keys() - applied):
        raise ValueError(f"{name} applies to none of these models, distributions and methods.")


def read(path: Path) -> Config:
    """The configuration in a file. Errors name the file and the key."""
    try:
        return parse(path.read_text(encoding="utf-8-sig"))
    except ValueError as error:
        raise ValueError(f"{path}: {error}") from None
