"""Read a study's configuration, refuse what is wrong in it, and expand it into cells."""

import dataclasses
import difflib
import itertools
import math
import tomllib
from pathlib import Path
from typing import Any, NamedTuple

from jaxrobust.core import checks
from jaxrobust.study.settings import Cell, read_cell, whole

MAX_CELLS, MAX_BLOCKS = 10_000, 1_000_000


class Config(NamedTuple):
    """A checked configuration, and the text that it came from."""

    seed: int
    block_size: int
    cells: tuple[Cell, ...]
    text: str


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
    seed = whole(0, 2**32 - 1)("seed", shared.pop("seed", 0))
    block_size = whole(1, 10**6)("block_size", shared.pop("block_size", 250))
    grids = shared.pop("grid", [{}])
    grids = [grids] if isinstance(grids, dict) else grids
    if not (isinstance(grids, list) and grids and all(isinstance(g, dict) for g in grids)):
        raise ValueError("grid must be one or more tables, each headed [[grid]].")
    cells: list[Cell] = []
    used: set[str] = set()
    for grid in grids:
        _require_known(grid, keys)
        axes = {name: _alternatives(name, value) for name, value in (shared | grid).items()}
        count = len(cells) + math.prod(map(len, axes.values()))
        checks.require_size("The number of cells", count, MAX_CELLS)
        choices = ([(name, value) for value in axes[name]] for name in keys if name in axes)
        own = [read_cell(dict(given)) for given in itertools.product(*choices)]
        applied = {name for cell in own for name in cell.settings()}
        _require_applied(grid, applied)
        cells, used = list(dict.fromkeys(cells + own)), used | applied
    _require_applied(shared, used)
    blocks = sum(-(-cell.num_replicates // block_size) for cell in cells)
    what = "The number of blocks, which a larger block_size lowers,"
    checks.require_size(what, blocks, MAX_BLOCKS)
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
