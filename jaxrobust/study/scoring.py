"""Set what a method says about one data set beside the truth."""

import dataclasses
import itertools
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxrobust.analysis import marginals
from jaxrobust.analysis.intervals import allowance_for
from jaxrobust.analysis.placement import by_way_of_host
from jaxrobust.analysis.regions import confidence_region, credible_region
from jaxrobust.core import checks
from jaxrobust.core.results import STATIC, Posterior, by_name
from jaxrobust.regression.likelihood import RegressionFit
from jaxrobust_kernels.numerics.arrays import Array, Flag, namespace

REGIONS = {"credible": credible_region, "confidence": confidence_region}


class Inference(NamedTuple):
    """What any method concludes from one data set.

    Attributes:
        estimate: An array, or a dict of arrays by variable.
        lower: The lower limits of intervals, in the same structure.
        upper: Their upper limits.
        ok: Whether the fit can be trusted.
        regions: Joint regions, by the pair of a variable's name and a label. Each needs
            ``contains(point)`` and ``log_volume``. A bare array's name is "value".
        extras: Other scalars by name. A study counts booleans and averages the rest.
    """

    estimate: Any
    lower: Any
    upper: Any
    ok: Flag | bool = True
    regions: dict[tuple[str, str], Any] | None = None
    extras: Mapping[str, Array | np.bool_] | None = None


@by_way_of_host
def infer(
    result: Posterior | RegressionFit,
    *,
    level: float = 0.95,
    interval: str = "equal-tailed",
    regions: Sequence[str] = ("credible",),
    kind: str = "ellipsoid",
) -> Inference:
    """A posterior's medians, intervals and joint regions, or a fit's estimates and Wald intervals.

    A posterior's intervals are those of ``summary``, and so can have infinite ends.

    Args:
        result: Of one data set.
        level: Of intervals and regions.
        interval: "equal-tailed" or "hpd".
        regions: Any of "credible" and "confidence", for each variable of several entries.
        kind: "ellipsoid" or "box".
    """
    if isinstance(result, RegressionFit):
        limits = result.interval(level)
        lower, upper = ({name: pair[i] for name, pair in limits.items()} for i in (0, 1))
        extras = {"at_cap": result.at_cap, "at_floor": result.at_floor}
        return Inference(result.estimate, lower, upper, result.ok, None, extras)
    if not isinstance(result, Posterior) or result.status.ndim > 1:
        raise TypeError(
            "fit must return one Posterior, RegressionFit or Inference, "
            f"not {'a batch' if isinstance(result, Posterior) else type(result).__name__}."
        )
    checks.require_choice("interval", interval, marginals.INTERVALS)
    for name in regions:
        checks.require_choice("Each of regions", name, tuple(REGIONS))
    draws = {name: variable.draws for name, variable in result.variables().items()}
    level, found = checks.level(level), {}
    for name, a in draws.items():
        allowance = allowance_for(result, name, level, interval == "hpd")
        entries = namespace(a, allowance).reshape(a * 1.0, (len(a), -1)).T
        with np.errstate(all="ignore"):
            found[name] = marginals.describe(entries, level, interval, allowance)
    joint = {
        (name, f"{which} {kind}"): REGIONS[which](result, level=level, kind=kind, var=name)
        for name, which in itertools.product(draws, regions)
        if draws[name][0].size > 1
    }
    flags = [result.ok.all(), *(region.ok for region in joint.values())]
    ok = namespace(flags).array(flags).all()
    median, lower, upper = (
        {n: a[part].reshape(draws[n].shape[1:]) for n, a in found.items()}
        for part in ("median", "lower", "upper")
    )
    return Inference(median, lower, upper, ok, joint)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Scores:
    """One replicate's scores, with an entry for each row of a study's table.

    Attributes:
        error: The estimate less the truth; for a joint region, the length of that.
        truth: The truth, or its length.
        rows: Pairs of a quantity and "interval" or the label of a region.
    """

    covered: Array
    log_size: Array
    error: Array
    truth: Array
    ok: Array
    extras: dict[str, jax.Array]
    rows: tuple[tuple[str, str], ...] = dataclasses.field(metadata=STATIC)


def score(inference: Inference, truth: Any) -> Scores:
    """Scores for the variables that ``truth`` holds. A bare array stands for the only one."""
    estimate, lower, upper = map(by_name, inference[:3])
    truths = by_name(jax.tree.map(jnp.asarray, truth, is_leaf=lambda a: isinstance(a, list)))
    if list(truths) == ["value"] and len(estimate) == 1:
        truths = dict(zip(estimate, truths.values(), strict=True))
    if not truths or not truths.keys() <= estimate.keys():
        raise ValueError(
            f"The truth must be a dict of some of the variables {list(estimate)}, but it has "
            f"{list(truths) if list(truths) != ['value'] else 'no names'}."
        )
    rows, parts = [], []
    for name in (name for name in estimate if name in truths):
        true, shape = truths[name], jnp.shape(estimate[name])
        if true.ndim and true.shape != shape:
            raise ValueError(f"The truth of {name!r} must have shape {shape}, not {true.shape}.")
        true = jnp.broadcast_to(true, shape)
        error, covered = estimate[name] - true, (lower[name] <= true) & (true <= upper[name])
        parts.append((covered, jnp.log(upper[name] - lower[name]), error, true))
        indices = itertools.product(*(map(str, range(size)) for size in shape))
        rows += [(f"{name}[{', '.join(i)}]" if i else name, "interval") for i in indices]
        for (variable, label), region in (inference.regions or {}).items():
            if variable == name:
                lengths = (jnp.linalg.norm(a.ravel()) for a in (error, true))
                parts.append((region.contains(true), region.log_volume, *lengths))
                rows.append((name, label))
    covered, log_size, error, true = (
        jnp.concatenate([jnp.ravel(a) for a in column]) for column in zip(*parts, strict=True)
    )
    extras = {name: jnp.reshape(a, ()) for name, a in (inference.extras or {}).items()}
    ok = jnp.all(inference.ok) & jnp.isfinite(error).all() & ~jnp.isnan(log_size).any()
    return Scores(covered, log_size, error, true, ok, extras, tuple(rows))
