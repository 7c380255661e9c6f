"""The cells of a configuration that names the user's own ``simulate`` and ``fit``."""

import dataclasses
import functools
import hashlib
import inspect
import json
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxrobust.study import coverage
from jaxrobust.study.experiments import Experiment, Traced, trace
from jaxrobust.study.importing import Importer, explained
from jaxrobust.study.settings import read_common
from jaxrobust.study.signatures import fingerprint

ROLES = {"simulate": ("key",), "fit": ("key", "data")}
"""The keys that name functions, and the arguments that a study gives to each."""

KEYS = *ROLES, "level", "num_replicates"


@dataclasses.dataclass(frozen=True)
class Call:
    """A user's function, by its import path, with its settings as JSON."""

    path: str
    arguments: str
    function: Callable[..., Any] = dataclasses.field(compare=False, repr=False)

    def settings(self) -> dict[str, Any]:
        """A new copy, which the function is free to change."""
        return dict(json.loads(self.arguments))


@dataclasses.dataclass(frozen=True)
class CustomCell:
    """One setting of the user's own study."""

    simulate: Call
    fit: Call
    level: float
    num_replicates: int

    def settings(self) -> dict[str, Any]:
        """The settings that apply."""
        common = {"level": self.level, "num_replicates": self.num_replicates}
        return self.data_settings() | {"fit": self.fit.path} | self.fit.settings() | common

    def data_settings(self) -> dict[str, Any]:
        """Those that decide the data."""
        return {"simulate": self.simulate.path} | self.simulate.settings()


class Parameters(NamedTuple):
    """What a function takes by name, after the arguments of its role."""

    names: list[str]
    required: list[str]
    takes_any: bool


class Functions:
    """The functions of a configuration, each imported and inspected once."""

    def __init__(self, importer: Importer) -> None:
        self._importer = importer
        self._found: dict[str, tuple[Callable[..., Any], Parameters]] = {}

    def find(self, role: str, path: Any) -> tuple[Callable[..., Any], Parameters]:
        """The function that ``path`` names for one of ``ROLES``."""
        if (name := f"{role} = {path!r}") not in self._found:
            function = self._importer.function(role, path)
            with explained(f"{name} must take ({', '.join(ROLES[role])}), and then its settings"):
                signature = inspect.signature(function)
                filled = signature.bind_partial(*ROLES[role]).arguments
            rest = [a for a in signature.parameters.values() if a.name not in filled]
            named = [a for a in rest if a.kind in (a.POSITIONAL_OR_KEYWORD, a.KEYWORD_ONLY)]
            required = [a.name for a in named if a.default is a.empty]
            takes_any = any(a.kind == a.VAR_KEYWORD for a in rest)
            self._found[name] = function, Parameters([a.name for a in named], required, takes_any)
        return self._found[name]

    def read_cell(self, given: dict[str, Any]) -> CustomCell:
        """Hand each of the ``given`` settings to the functions that have a parameter for it."""
        level, count = read_common(given)
        calls, found = [], {role: self.find(role, given[role]) for role in ROLES}
        declared = {name for _, parameters in found.values() for name in parameters.names}
        for role, (function, (names, required, takes_any)) in found.items():
            own = {
                name: value
                for name, value in given.items()
                if name not in KEYS and (name in names or (takes_any and name not in declared))
            }
            own |= {"level": level} if "level" in names else {}
            for name in (name for name in required if name not in own):
                raise ValueError(f"{name} is missing; {given[role]} needs it.")
            for name, value in own.items():
                _require_storable(name, value)
            calls.append(Call(given[role], json.dumps(own), function))
        return CustomCell(calls[0], calls[1], level, count)


def _require_storable(name: str, value: Any) -> None:
    for leaf in jax.tree.leaves(value):
        if not isinstance(leaf, int | float | str) or leaf != leaf:
            raise ValueError(f"{name} must be made of numbers, booleans or text, not {leaf}.")


class Replicate(NamedTuple):
    """A cell's program, and the values of its traced settings."""

    traced: Traced
    setting: dict[str, Any]


def trace_all(cells: Iterable[CustomCell], names: list[str]) -> dict[CustomCell, Replicate]:
    """Trace every cell, so that errors come before the run. The settings ``names`` are traced."""
    replicates, programs = {}, {}
    for cell in cells:
        settings = cell.settings()
        with explained(", ".join(f"{name} = {value!r}" for name, value in settings.items())):
            setting = {name: _array(name, settings[name]) for name in names if name in settings}
            kinds = {name: (a.shape, a.dtype) for name, a in setting.items()}
            shared = repr(settings | kinds | {"num_replicates": None})
            if shared not in programs:
                programs[shared] = trace(functools.partial(_experiment, cell), setting)
        replicates[cell] = Replicate(programs[shared], setting)
    return replicates


def _array(name: str, value: Any) -> Any:
    if (array := np.asarray(value)).dtype.kind not in "biuf":
        raise ValueError(f"{name} is traced, so it must be a number or an array of them.")
    return array


def _experiment(cell: CustomCell, setting: dict[str, Any]) -> Experiment:
    def bound(call: Call) -> Callable[..., Any]:
        own = {name: setting.get(name, value) for name, value in call.settings().items()}
        return functools.partial(call.function, **own)

    return coverage.experiment(bound(cell.simulate), bound(cell.fit), cell.level)


def describe_code(importer: Importer, replicates: Iterable[Replicate]) -> dict[str, Any]:
    """What shows whether the user's code has changed.

    The programs also show data files and installed packages, but only on the same ``platform``.
    """
    programs = {id(a.traced): a.traced for a in replicates}.values()
    digests = (fingerprint(a.program.signature, a.constants) for a in programs)
    return {
        "sources": importer.sources(),
        "programs": hashlib.sha256("".join(digests).encode()).hexdigest(),
        "platform": f"JAX {jax.__version__} on {jax.local_devices()[0].device_kind}",
    }
