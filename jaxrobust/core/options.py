"""Options that have an entry for each row: by a column's name, or on the wrong function."""

import difflib
import functools
import inspect
from collections.abc import Callable, Mapping
from typing import Any, ParamSpec, TypeVar

import jaxrobust

ROW_OPTIONS = "where", "weights", "counts", "clusters"
_NUM_SUGGESTED = 3

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")


def from_columns(data: Any, **options: Any) -> tuple[Any, dict[str, Any]]:
    """``data`` without the columns that ``options`` name, and those columns in place of the names.

    ``data`` is a frame or a dict. If no other column is left, it becomes None.
    """
    named = {option: value for option, value in options.items() if isinstance(value, str)}
    if not named or not (isinstance(data, Mapping) or hasattr(data, "columns")):
        return data, options
    columns = list(data if isinstance(data, Mapping) else data.columns)
    for option, name in named.items():
        if name not in columns:
            raise ValueError(f"{option} names {name!r}, but the columns are {columns[:20]}.")
    others = [name for name in columns if name not in named.values()]
    rest = {name: data[name] for name in others} if isinstance(data, Mapping) else data[others]
    return rest if others else None, options | {option: data[a] for option, a in named.items()}


def refuse_lacking(name: str, lacking: set[str]) -> None:
    """Refuse the first shared option that the function ``name`` lacks, naming some that have it."""
    for option in (each for each in (*ROW_OPTIONS, "prior") if each in lacking):
        exports = {each: getattr(jaxrobust, each) for each in dir(jaxrobust) if each != name}
        having = [
            each
            for each, export in exports.items()
            if inspect.isfunction(export) and option in inspect.signature(export).parameters
        ]
        nearest = difflib.get_close_matches(name, having, _NUM_SUGGESTED, cutoff=0)
        raise TypeError(f"{name} has no option {option}=; {', '.join(nearest)} and others have it.")


def explains_lacking(function: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    """Make a public function point to others when it is given a shared option that it lacks."""
    own = inspect.signature(function).parameters.keys()

    @functools.wraps(function)
    def call(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
        refuse_lacking(function.__name__, kwargs.keys() - own)
        return function(*args, **kwargs)

    return call
