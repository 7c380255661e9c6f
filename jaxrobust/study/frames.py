"""What the tables of studies share: users' own columns, and the frame of replicates."""

from collections.abc import Collection, Mapping
from typing import TYPE_CHECKING, Any

import jax
import numpy as np

from jaxrobust.analysis.summaries import entry_labels
from jaxrobust.core.backend import is_traced
from jaxrobust.study.scores import ESTIMATE, INTERVAL, TEST, Scores, having

if TYPE_CHECKING:
    import pandas

_POWERS = "power", "power_lower", "power_upper"
_COVERAGES = "coverage", "coverage_lower", "coverage_upper"
_MEANS = "size", "size_se", "share_infinite", "bias", "bias_se", "rmse", "rmse_se", "relative_rmse"
_COUNTS = "num_replicates", "num_failed", "num_undefined"
_LABELS = "method", "quantity", "region", "replicate"
_SCORES = "truth", "estimate", "lower", "upper", "error", "covered", "rejected", "ok"
# An extra has the same column in every table of a study, so it avoids the names of them all.
_RESERVED = {*_POWERS, *_COVERAGES, *_MEANS, *_COUNTS, *_LABELS, *_SCORES}


def statistics(tested: bool) -> tuple[str, ...]:
    """The attributes of a ``Study`` that are columns of its table."""
    return *(_POWERS if tested else ()), *_COVERAGES, *_MEANS, *_COUNTS


def on_host(result: Any, count: Any) -> Any:
    """A result in NumPy, if it is one and not a batch, as its ``count`` of replicates shows."""
    if is_traced(result):
        raise TypeError("A frame cannot be made under jit; return the study, and make it outside.")
    if np.ndim(count):
        raise ValueError("This is a batch of studies; take one with jax.tree.map.")
    return jax.device_get(result)


def shown(table: "pandas.DataFrame") -> str:
    """A table as it is printed."""
    return table.to_string(index=False, float_format="{:.4g}".format, na_rep="-")


def free_name(name: str, prefix: str, taken: Collection[str], others: Collection[str]) -> str:
    """``name``; or if that is ``taken``, with the ``prefix``, and unlike any of the ``others``."""
    free = name
    while free in taken or (free != name and free in others):
        free = prefix + free
    return free


def columns_of(
    arrays: Mapping[str, Any], rank: int, prefix: str, taken: Collection[str] = ()
) -> dict[str, Any]:
    """A column for each entry of a user's ``arrays``, after their first ``rank`` axes.

    A name that is ``taken``, or that a study has a column of, gets the ``prefix``.
    """
    columns, used = {}, {*_RESERVED, *taken}
    for name, array in arrays.items():
        entries = np.moveaxis(np.reshape(array, (*np.shape(array)[:rank], -1)), -1, 0)
        for label, entry in zip(entry_labels(name, np.shape(array)[rank:]), entries, strict=True):
            used.add(free := free_name(label, prefix, used, arrays))
            columns[free] = entry
    return columns


def require_kept(kept: Any) -> None:
    """Say how to get replicates that were not kept."""
    if kept is None:
        raise ValueError("The replicates were not kept; run the study with keep=True.")


def replicates(scores: Scores, sizes: Any) -> "pandas.DataFrame":
    """A line for each of the stacked ``scores`` and each of its rows."""
    import pandas

    (count, width), rows = scores.error.shape, scores.rows
    assert scores.values is not None

    def only(values: Any, *kinds: str, joint: bool) -> Any:
        absent = np.tile(~having(rows, *kinds, joint=joint), count)
        if values.dtype != bool:
            return np.where(absent, np.nan, values.ravel())
        flags = values.ravel()
        return pandas.arrays.BooleanArray(flags, absent) if absent.any() else flags

    quantity, region = (np.tile(np.array(a, object), count) for a in zip(*rows, strict=True))
    columns = {
        "replicate": np.arange(count).repeat(width),
        "quantity": quantity,
        "region": region,
        "truth": only(scores.truth, INTERVAL, ESTIMATE, joint=False),
        "estimate": scores.values["estimate"].ravel(),
        "lower": only(scores.values["lower"], INTERVAL, joint=False),
        "upper": only(scores.values["upper"], INTERVAL, joint=False),
        "error": only(scores.error, INTERVAL, ESTIMATE, joint=True),
        "size": only(sizes, INTERVAL, joint=True),
        "covered": only(scores.covered & np.isfinite(scores.error), INTERVAL, joint=True),
    }
    if scores.rejected is not None:
        columns["rejected"] = only(scores.rejected, INTERVAL, TEST, joint=True)
    columns["ok"] = scores.ok.repeat(width)
    extras = columns_of(scores.extras, 1, "extra_")
    return pandas.DataFrame(columns | {name: a.repeat(width) for name, a in extras.items()})
