"""What a method says about one data set, in the form that a study scores."""

import itertools
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxrobust.analysis import marginals
from jaxrobust.analysis.intervals import allowance_for
from jaxrobust.analysis.placement import by_way_of_host
from jaxrobust.analysis.regions import confidence_region, credible_region
from jaxrobust.core import checks, pytrees
from jaxrobust.core.results import Posterior
from jaxrobust.regression.likelihood import RegressionFit
from jaxrobust_kernels.jax_modes import any_mode
from jaxrobust_kernels.numerics.arrays import Array, Flag, namespace

REGIONS = {"credible": credible_region, "confidence": confidence_region}


@pytrees.exportable
@jax.tree_util.register_pytree_node_class
class Regions(dict[tuple[str, str], Any]):
    """A dict of regions. ``jax.export`` serialises a plain one only if its keys are strings."""

    def tree_flatten(self) -> tuple[list[Any], tuple[Any, ...]]:
        """The regions, in order, and their keys."""
        return list(self.values()), tuple(self)

    @classmethod
    def tree_unflatten(cls, keys: tuple[Any, ...], regions: Any) -> "Regions":
        """Undo ``tree_flatten``."""
        return cls(zip(keys, regions, strict=True))


@pytrees.exportable
class Inference(NamedTuple):
    """What any method concludes from one data set.

    Attributes:
        estimate: An array, or a dict of arrays by variable.
        lower: The lower limits of intervals, in the same structure. None leaves that side open.
        upper: Their upper limits. Without either limit there is only an estimate.
        ok: Whether the fit can be trusted.
        regions: Joint regions, by the pair of a variable's name and a label. Each needs
            ``contains(point)`` and ``log_volume``. A bare array's name is "value".
        extras: Other numbers or arrays by name. A study counts booleans and averages the rest.
    """

    estimate: Any
    lower: Any = None
    upper: Any = None
    ok: Flag | bool = True
    regions: dict[tuple[str, str], Any] | None = None
    extras: Mapping[str, Array | np.bool_] | None = None


@any_mode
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
            "infer needs one Posterior or RegressionFit, "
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
    return Inference(median, lower, upper, ok, Regions(joint))
