"""Read a study's configuration, refuse what is wrong in it, and expand it into cells."""

import dataclasses
import difflib
import itertools
import math
import tomllib
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

from jaxrobust.core import checks
from jaxrobust.study import custom
from jaxrobust.study.custom import CustomCell, Replicate
from jaxrobust.study.importing import Importer
from jaxrobust.study.settings import Cell, read_cell, whole

MAX_CELLS, MAX_BLOCKS = 10_000, 1_000_000
_KEYS = [field.name for field in dataclasses.fields(Cell)]


class Config(NamedTuple):
    """A checked configuration, and the text that it came from.

    Attributes:
        code: What identifies the user's own functions, or None if it names none.
        replicates: The traced replicate of each cell that has such functions.
    """

    seed: int
    block_size: int
    cells: tuple[Cell | CustomCell, ...]
    code: dict[str, Any] | None
    replicates: dict[CustomCell, Replicate]
    text: str


class _Grid(NamedTuple):
    """The keys that a grid knows, the values that those given run over, and a reader of cells."""

    known: list[str]
    axes: dict[str, list[Any]]
    read_cell: Callable[[dict[str, Any]], Cell | CustomCell]


def _alternatives(name: str, value: Any) -> list[Any]:
    """The values that a key runs over."""
    if value == []:
        raise ValueError(f"{name} is an empty list; give a value or leave it out.")
    return value if isinstance(value, list) else [value]


def _built_in_grid(given: dict[str, Any]) -> _Grid:
    axes = {name: _alternatives(name, given[name]) for name in _KEYS if name in given}
    # One set of directions is itself a list of lists.
    if "directions" in axes and not any(
        isinstance(a, str) or (isinstance(a, list) and a and isinstance(a[0], list))
        for a in axes["directions"]
    ):
        axes["directions"] = [given["directions"]]
    return _Grid([*_KEYS, *custom.ROLES], axes, read_cell)


def _custom_grid(given: dict[str, Any], functions: custom.Functions) -> _Grid:
    if not custom.ROLES.keys() <= given.keys():
        raise ValueError('simulate and fit go together; name both, each as "module:function".')
    known = list(custom.KEYS)
    for role in custom.ROLES:
        for path in _alternatives(role, given[role]):
            parameters = functions.find(role, path)[1]
            known += [*parameters.names, *(given if parameters.takes_any else ())]
    axes = {name: _alternatives(name, value) for name, value in given.items() if name in known}
    return _Grid(list(dict.fromkeys(known)), axes, functions.read_cell)


def _require_known(table: dict[str, Any], known: list[str]) -> None:
    for name in sorted(table.keys() - known):
        close = difflib.get_close_matches(name.lower(), known, 1)
        hint = f"did you mean {close[0]!r}?" if close else f"the keys are {', '.join(known)}."
        raise ValueError(f"Unknown key {name!r}; {hint}")


def parse(text: str, folder: Path | None = None) -> Config:
    """The configuration in a TOML text. This runs any code that it names, from ``folder`` first."""
    shared = tomllib.loads(text)
    seed = whole(0, 2**32 - 1)("seed", shared.pop("seed", 0))
    block_size = whole(1, 10**6)("block_size", shared.pop("block_size", 250))
    traced = _alternatives("traced", shared.pop("traced")) if "traced" in shared else []
    tables = shared.pop("grid", [{}])
    tables = [tables] if isinstance(tables, dict) else tables
    if not (isinstance(tables, list) and tables and all(isinstance(a, dict) for a in tables)):
        raise ValueError("grid must be one or more tables, each headed [[grid]].")
    with Importer(folder) as importer:
        cells = _expand(shared, tables, custom.Functions(importer))
        blocks = sum(-(-cell.num_replicates // block_size) for cell in cells)
        what = "The number of blocks, which a larger block_size lowers,"
        checks.require_size(what, blocks, MAX_BLOCKS)
        own = [cell for cell in cells if isinstance(cell, CustomCell)]
        settings = [name for cell in own for name in cell.settings() if name not in custom.KEYS]
        for name in (name for name in traced if name not in settings):
            raise ValueError(f"traced lists {name!r}, which is no setting of your own functions.")
        replicates = custom.trace_all(own, traced)
        code = custom.describe_code(importer, replicates.values()) if own else None
    return Config(seed, block_size, tuple(cells), code, replicates, text)


def _expand(
    shared: dict[str, Any], tables: list[dict[str, Any]], functions: custom.Functions
) -> list[Cell | CustomCell]:
    grids = [
        _custom_grid(given, functions) if given.keys() & custom.ROLES else _built_in_grid(given)
        for given in (shared | table for table in tables)
    ]
    known = dict.fromkeys(name for grid in grids for name in grid.known)
    _require_known(shared, [*known, "seed", "block_size", "traced", "grid"])
    cells: list[Cell | CustomCell] = []
    used: set[str] = set()
    for table, grid in zip(tables, grids, strict=True):
        _require_known(table, grid.known)
        count = len(cells) + math.prod(map(len, grid.axes.values()))
        checks.require_size("The number of cells", count, MAX_CELLS)
        choices = ([(name, value) for value in values] for name, values in grid.axes.items())
        own = [grid.read_cell(dict(given)) for given in itertools.product(*choices)]
        applied = {name for cell in own for name in cell.settings()}
        _require_applied(table, applied)
        cells, used = list(dict.fromkeys(cells + own)), used | applied
    _require_applied(shared, used)
    return cells


def _require_applied(table: dict[str, Any], applied: set[str]) -> None:
    for name in sorted(table.keys() - applied):
        raise ValueError(f"{name} applies to none of these models, distributions and methods.")


def read(path: Path) -> Config:
    """The configuration in a file. Errors name the file and the key."""
    try:
        return parse(path.read_text(encoding="utf-8-sig"), path.parent)
    except ValueError as error:
        raise ValueError(f"{path}: {error}") from None
