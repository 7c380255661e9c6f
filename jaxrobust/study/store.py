"""A study's folder: what was asked for, and the sums of each finished block."""

import functools
import importlib.metadata
import json
import os
from pathlib import Path
from typing import TYPE_CHECKING, Any

import jax
import numpy as np

import jaxrobust
from jaxrobust.core.files import replacing
from jaxrobust.study import frames
from jaxrobust.study.cells import Config
from jaxrobust.study.totals import COUNT_OF, Study, table

if TYPE_CHECKING:
    import pandas

FORMAT = 3
TABLE, PLOT, _MANIFEST, _BLOCKS = "results.csv", "coverage.png", "study.json", "blocks"
_OWN_COLUMNS = "cell", "truth_error"


_installed = functools.cache(importlib.metadata.version)  # It takes longer than a cheap block.


def _versions() -> dict[str, str]:
    others = ("jax", "jaxlib", "numpy", "numpyro", "scipy")
    return {"jaxrobust": jaxrobust.__version__} | {n: _installed(n) for n in others}


def _write(path: Path, content: Any) -> None:
    with replacing(path) as partial:
        partial.write_text(json.dumps(content, indent=1, default=lambda a: a.tolist()))


def _read(path: Path) -> Any:
    try:
        return json.loads(path.read_text())
    except ValueError as error:
        raise ValueError(f"{path} is damaged ({error}); restore it, or delete it.") from None


def _manifest(folder: Path) -> dict[str, Any]:
    if not (folder / _MANIFEST).exists():
        raise ValueError(f"{folder} holds no study: it has no {_MANIFEST}.")
    manifest = _read(folder / _MANIFEST)
    if not (isinstance(manifest, dict) and "format" in manifest):
        raise ValueError(f"{folder / _MANIFEST} is another program's file; choose another folder.")
    if manifest["format"] not in range(1, FORMAT + 1):
        raise ValueError(
            f"{folder} has format {manifest['format']}, and this release reads up to {FORMAT}; "
            "upgrade."
        )
    return manifest


def _path(folder: Path, cell: int, first: int) -> Path:
    return folder / _BLOCKS / f"{cell}-{first}.json"


def blocks(config: Config) -> list[tuple[int, int]]:
    """Every block, as the number of its cell and of its first replicate."""
    return [
        (number, first)
        for number, cell in enumerate(config.cells)
        for first in range(0, cell.num_replicates, config.block_size)
    ]


def begin(folder: Path, config: Config) -> list[bool]:
    """Claim ``folder`` for ``config``, or check that it already is; say which blocks are done."""
    wanted = {
        "seed": config.seed,
        "block_size": config.block_size,
        "cells": json.loads(json.dumps([cell.settings() for cell in config.cells])),
    }
    flags = {n: jax.config.values[n] for n in ("jax_enable_x64", "jax_threefry_partitionable")}
    arithmetic = {"jaxrobust": jaxrobust.__version__, **flags}
    if not (folder / _MANIFEST).exists():
        for name in TABLE, PLOT, _BLOCKS:
            if (folder / name).exists():
                raise ValueError(
                    f"{folder} holds {name}, but no {_MANIFEST}; choose another folder."
                )
        folder.mkdir(parents=True, exist_ok=True)
        facts = {"arithmetic": arithmetic, "versions": _versions(), "config": config.text}
        _write(folder / _MANIFEST, {"format": FORMAT, **wanted, **facts, "code": config.code})
    stored = _manifest(folder)
    if changed := _changes(stored, wanted):
        raise ValueError(
            f"{folder} holds a study with another config, which differs in {changed}; choose "
            "another folder, or delete that one."
        )
    if config.code and (changed := _code_changes(stored, config.code, arithmetic)):
        raise ValueError(
            f"{folder} was begun with other code: {changed}. Restore it, choose another folder, or "
            "delete that one."
        )
    (folder / _BLOCKS).mkdir(exist_ok=True)
    done = [_path(folder, *block).exists() for block in blocks(config)]
    if not all(done) and stored["format"] != FORMAT:
        raise ValueError(
            f"{folder} was begun by a release that states intervals differently, or keeps fewer "
            "sums; finish it with that release, or choose another folder. load_study reads the "
            "blocks that it has."
        )
    if not all(done) and stored["arithmetic"] != arithmetic:
        raise ValueError(
            f"{folder} was begun with {stored['arithmetic']}, but this run has {arithmetic}; "
            "finish it with the same, or choose another folder."
        )
    return done


def _changes(stored: dict[str, Any], wanted: dict[str, Any]) -> str:
    names = [name for name in ("seed", "block_size") if stored[name] != wanted[name]]
    old, new = stored["cells"], wanted["cells"]
    for name in dict.fromkeys(name for cell in old + new for name in cell):
        if {repr(cell.get(name)) for cell in old} != {repr(cell.get(name)) for cell in new}:
            names.append(name)
    return ", ".join(names) or ("its cells or their order" if old != new else "")


def _code_changes(stored: dict[str, Any], new: dict[str, Any], arithmetic: dict[str, Any]) -> str:
    old = stored["code"]
    if names := sorted({name for name, _ in old["sources"].items() ^ new["sources"].items()}):
        return f"the source of {', '.join(names)} has changed"
    comparable = (old["platform"], stored["arithmetic"]) == (new["platform"], arithmetic)
    if comparable and old["programs"] != new["programs"]:
        return (
            "the functions compute something else, as when a file or package that they read changes"
        )
    return ""


def _sources(code: dict[str, Any] | None) -> dict[str, str] | None:
    return code and code["sources"]


def record(
    folder: Path, config: Config, cell: int, first: int, study: Study, truth_error: float
) -> None:
    """Store a finished block."""
    facts = {"seed": config.seed, "cell": config.cells[cell].settings(), "truth_error": truth_error}
    sums = {name: a for name, a in vars(study).items() if name != "kept"}
    content = {**facts, "sources": _sources(config.code), "versions": _versions(), "study": sums}
    _write(_path(folder, cell, first), content)


def _study(stored: dict[str, Any], version: int) -> Study:
    rows = tuple(map(tuple, stored.pop("rows")))
    parts = jax.tree.map(np.array, stored, is_leaf=lambda a: isinstance(a, list))
    if version == 1:
        # Infinite intervals were among the undefined ones, so their number is known only if 0.
        defined = parts["sums"]["defined"]
        infinite = np.where(defined == parts["num_replicates"], 0, np.nan)
        parts["sums"] |= {"finite": defined, "infinite": infinite}
    if version < 3:
        parts["spreads"] = {name: np.full(len(rows), np.nan) for name in COUNT_OF}
    return Study(**parts, rows=rows)


def load_study(folder: str | os.PathLike[str]) -> "pandas.DataFrame":
    """The table of a folder that ``jaxrobust study`` wrote, over the blocks that it finished.

    It reads only data, and imports none of the functions that the study's config named.
    """
    import pandas

    manifest, tables, settings = _manifest(folder := Path(folder)), [], []
    given = dict.fromkeys(name for cell in manifest["cells"] for name in cell)
    del given["num_replicates"]  # The table has the number that finished.
    taken = {*_OWN_COLUMNS, *frames.statistics(tested=False), "quantity", "region"}
    studies = {}
    for number in range(len(manifest["cells"])):
        if found := _finished(folder, manifest, number):
            studies[number] = found
            taken |= {*frames.statistics(tested="rejected" in found[0].sums)}
    if not studies:
        raise ValueError(f"{folder} has no finished block yet.")
    columns: dict[str, str] = {}
    for name in given:
        columns[name] = frames.free_name(name, "setting_", taken, given)
        taken.add(columns[name])
    for number, (study, truth_error) in studies.items():
        cell = {columns[n]: a for n, a in manifest["cells"][number].items() if n in columns}
        own = {n: json.dumps(a) if isinstance(a, list | dict) else a for n, a in cell.items()}
        tables.append(table(study, taken).assign(truth_error=truth_error))
        settings += [{"cell": number, **own}] * len(study.rows)
    joined = pandas.DataFrame(settings).join(pandas.concat(tables, ignore_index=True))
    # A count that some cells lack would be shown as a float.
    counts = joined.filter(regex="^num_").select_dtypes("number")
    whole = [name for name in counts if (counts[name].dropna() % 1 == 0).all()]
    return joined.astype(dict.fromkeys(whole, "Int64"))


def _finished(folder: Path, manifest: dict[str, Any], number: int) -> tuple[Study, float] | None:
    """The sum of a cell's finished blocks, and the standard error of its truth."""
    cell, study = manifest["cells"][number], None
    for first in range(0, cell["num_replicates"], manifest["block_size"]):
        if not (path := _path(folder, number, first)).exists():
            continue
        block = _read(path)
        if (block.get("seed"), block.get("cell")) != (manifest["seed"], cell):
            raise ValueError(f"{path} belongs to another config; delete it and run again.")
        if block.get("sources") != _sources(manifest.get("code")):
            raise ValueError(f"{path} was made by other code; delete it and run again.")
        part = _study(block["study"], manifest["format"])
        study = part if study is None else study + part
    return None if study is None else (study, block["truth_error"])
