"""Set what a method says about one data set beside the truth."""

import dataclasses
import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxrobust.analysis.hypotheses import LocationTest
from jaxrobust.analysis.summaries import entry_labels
from jaxrobust.core import checks, pytrees
from jaxrobust.core.results import STATIC, Posterior, Solution, by_name
from jaxrobust.regression.likelihood import RegressionFit
from jaxrobust.study.scoring import Inference, infer
from jaxrobust_kernels.numerics.arrays import Array

INTERVAL, ESTIMATE, TEST = KINDS = "interval", "estimate", "test"
"""What a row scores, unless it is a joint region, which has a label of its own."""

MAX_EXTRAS = 10_000  # Entries, each of which is a column of the table.
_BARE = "value"  # The name that ``by_name`` gives to a bare array.

Rows = tuple[tuple[str, str], ...]


class Target(NamedTuple):
    """What a row is about, whatever a method calls it: a flat entry of the truth, or all of it."""

    variable: str
    size: int
    entry: int | None


@pytrees.result
@dataclasses.dataclass(frozen=True)
class Scores:
    """One replicate's scores, with an entry for each row of a study's table.

    Attributes:
        extent: An interval's length, or the logarithm of a joint region's volume.
        error: The estimate less the truth; for a joint region, the length of that.
        truth: The truth, or its length.
        rejected: Whether the null hypothesis was, if there is one.
        values: Each row's "estimate", "lower" and "upper", if the replicates are kept.
        rows: Pairs of a quantity and one of ``KINDS`` or the label of a region.
    """

    covered: Array
    extent: Array
    error: Array
    truth: Array
    ok: Array
    extras: dict[str, Array]
    rejected: Array | None
    values: dict[str, Array] | None
    rows: Rows = dataclasses.field(metadata=STATIC)
    targets: tuple[Target, ...] = dataclasses.field(metadata=STATIC)


def having(rows: Rows, *kinds: str, joint: bool) -> np.ndarray[Any, Any]:
    """Which ``rows`` are of one of these ``kinds`` or, if ``joint``, of a joint region."""
    return np.array([label in kinds if label in KINDS else joint for _, label in rows], bool)


def score(
    result: Any, truth: Any, level: float = 0.95, null: Any = None, keep: bool = False
) -> Scores:
    """The scores of anything that a fit may return, for the variables that ``truth`` holds."""
    if isinstance(result, LocationTest):
        return _decision(result.p_value <= 1 - level, result.ok, keep)
    if _is_array(result) and jnp.issubdtype(jnp.result_type(result), np.bool_):
        return _decision(result, True, keep)
    return _score(_inference(result, level), truth, null, keep)


def _is_array(value: Any) -> bool:
    return isinstance(value, jax.Array | np.ndarray | np.generic | int | float)


def _inference(result: Any, level: float) -> Inference:
    if isinstance(result, Inference):
        return result
    if isinstance(result, Posterior | RegressionFit):
        return infer(result, level=level)
    if isinstance(result, Solution):
        return Inference(result.value, ok=result.ok)
    if _is_array(result) or isinstance(result, dict):
        return Inference(result)
    raise TypeError(
        "fit must return a Posterior, a RegressionFit, an Inference(estimate, lower, upper), an "
        f"estimate as a Solution, an array or a dict, or a test, not {type(result).__name__}."
    )


def _decision(rejected: Any, ok: Any, keep: bool) -> Scores:
    if jnp.size(rejected) != 1:
        raise ValueError(
            f"A test must make one decision, not {jnp.size(rejected)}; put several among the "
            "extras of an Inference."
        )
    zero, rejected = jnp.zeros(1), jnp.reshape(rejected, 1)
    values: Any = dict.fromkeys(("estimate", "lower", "upper"), zero + np.nan) if keep else None
    rows, targets = (("decision", TEST),), (Target("", 1, 0),)
    return Scores(zero > 0, zero, zero, zero, jnp.all(ok), {}, rejected, values, rows, targets)


def matched(what: str, given: Any, shapes: Mapping[str, tuple[int, ...]]) -> dict[str, jax.Array]:
    """``given``, by the variables of these ``shapes``. A bare array stands for the only one."""
    named = by_name(given)
    if not named.keys() <= shapes.keys():  # Then a list is an array, and not a branch of a tree.
        named = by_name(jax.tree.map(jnp.asarray, given, is_leaf=lambda a: isinstance(a, list)))
    if list(named) == [_BARE] and len(shapes) == 1:
        named = dict(zip(shapes, named.values(), strict=True))
    if not named or not named.keys() <= shapes.keys():
        remedy = f" Let fit name its estimate, as in {{{next(iter(named), '')!r}: value}}."
        raise ValueError(
            f"{what} must be a dict of some of the variables {list(shapes)}, but it has "
            f"{list(named) if list(named) != [_BARE] else 'no names'}."
            + remedy
            * (list(shapes) == [_BARE] and len(named) == 1)
        )
    return {n: _shaped(what, n, named[n], shape) for n, shape in shapes.items() if n in named}


def _shaped(what: str, name: str, value: Any, shape: tuple[int, ...]) -> jax.Array:
    value = jnp.asarray(value)
    if value.ndim and value.shape != shape and not value.size == math.prod(shape) == 1:
        raise ValueError(f"{what} of {name!r} must have shape {shape}, not {value.shape}.")
    return jnp.broadcast_to(value if value.shape == shape else value.reshape(()), shape)


def _optional(what: str, given: Any, shapes: dict[str, tuple[int, ...]]) -> dict[str, jax.Array]:
    """The same for what may be absent, or one number for all variables."""
    if not jax.tree.leaves(given):
        return {}
    scalar = _is_array(given) and not jnp.ndim(given)
    return matched(what, dict.fromkeys(shapes, given) if scalar else given, shapes)


def _score(inference: Inference, truth: Any, null: Any, keep: bool) -> Scores:
    estimates = by_name(inference.estimate)
    if not all(map(_is_array, estimates.values())):
        raise TypeError("The estimate must be an array, or a dict of arrays by variable.")
    shapes = {name: jnp.shape(a) for name, a in estimates.items()}
    truths, nulls = matched("The truth", truth, shapes), _optional("null", null, shapes)
    lowers = _optional("lower", inference.lower, shapes)
    uppers = _optional("upper", inference.upper, shapes)
    if null is not None and not truths.keys() <= nulls.keys():
        raise ValueError(f"null must have all the variables of the truth, {list(truths)}.")
    dtype = jnp.result_type(float)
    rows, targets, parts = [], [], []
    for name, true in truths.items():
        given = estimates[name], lowers.get(name, -np.inf), uppers.get(name, np.inf), true
        estimate, lower, upper, true = (
            jnp.broadcast_to(jnp.asarray(a, dtype), true.shape) for a in given
        )
        # The point whose place is asked for: the truth, and then the null value if there is one.
        points = [true, nulls[name].astype(dtype)] if nulls else [true]
        kind = INTERVAL if name in lowers or name in uppers else ESTIMATE
        length = jnp.where(upper >= lower, upper - lower, np.nan)
        inside = [(lower <= point) & (point <= upper) for point in points]
        parts.append((length, estimate - true, true, estimate, lower, upper, *inside))
        target = Target(_BARE if len(truths) == 1 else name, true.size, None)
        rows += [(label, kind) for label in entry_labels(name, true.shape)]
        targets += [target._replace(entry=i) for i in range(true.size)]
        for (variable, label), region in (inference.regions or {}).items():
            if label in KINDS:
                raise ValueError(f"A joint region cannot be labelled {label!r}; rename it.")
            if variable == name:
                lengths = (jnp.linalg.norm(a.ravel()) for a in (estimate - true, true))
                inside = [region.contains(point) for point in points]
                blank = [jnp.full((), np.nan, dtype)] * 3
                parts.append((jnp.asarray(region.log_volume, dtype), *lengths, *blank, *inside))
                rows.append((name, label))
                targets.append(target)
    if not rows:
        raise ValueError("The estimate has no entries, so there is nothing to score.")
    if nulls and all(kind == ESTIMATE for _, kind in rows):
        raise ValueError("An estimate alone rejects nothing; return intervals, or a decision.")
    extent, error, true, estimate, lower, upper, covered, *held_null = (
        jnp.concatenate([jnp.ravel(a) for a in column]) for column in zip(*parts, strict=True)
    )
    defined = jnp.isfinite(error) & ~jnp.isnan(extent)
    return Scores(
        covered,
        extent,
        error,
        true,
        jnp.all(jnp.asarray(inference.ok)) & defined.all(),
        _extras(inference.extras),
        defined & ~held_null[0] if nulls else None,
        {"estimate": estimate, "lower": lower, "upper": upper} if keep else None,
        tuple(rows),
        tuple(targets),
    )


def _extras(given: Any) -> dict[str, Array]:
    if given is None:
        return {}
    if not (isinstance(given, Mapping) and all(isinstance(name, str) for name in given)):
        raise TypeError("extras must be a dict of numbers or arrays, whose keys are strings.")
    extras: dict[str, Array] = {}
    for name, value in given.items():
        try:
            array = jnp.asarray(value)
            real = array.dtype == bool or jnp.isdtype(array.dtype, ("integral", "real floating"))
        except (TypeError, ValueError):
            real = False
        if not real or not array.size:
            raise TypeError(f"The extra {name!r} must be real numbers or booleans, in one array.")
        if array.dtype == bool and f"num_{name}" in given:
            raise ValueError(f"The count of {name!r} would hide the extra 'num_{name}'; rename it.")
        extras[name] = array.reshape(()) if array.size == 1 else array
    entries = sum(math.prod(a.shape) for a in extras.values())
    checks.require_size("The number of entries in extras", entries, MAX_EXTRAS)
    return extras
