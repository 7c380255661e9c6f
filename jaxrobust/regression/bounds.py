"""The range of shapes over which the posterior exists."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from jaxrobust.core.backend import is_traced
from jaxrobust.core.results import warn
from jaxrobust.regression import priors
from jaxrobust.regression.families import (
    ExponentialPower,
    Family,
    StudentT,
    is_free,
    is_jeffreys_rule,
)
from jaxrobust.regression.ties import Ties
from jaxrobust_kernels.numerics.arrays import Array, Flag, namespace

# The samplers' coordinates need finite ends. The posterior mass beyond these is negligible.
LEAST_DF = 1e-3
MOST_SHAPE = 1e12

MOST_DF_MIN = 4
"""How far ties may raise df_min. A t law sets aside at most one row in df + 1."""

Count: TypeAlias = Array | np.int64 | int


class Bounds(NamedTuple):
    """The least and greatest df or power, and False if traced input leaves no posterior."""

    least: Array | float
    most: Array | float
    valid: Flag

    def coordinates(self, law: str) -> tuple[Array | float, Array | float]:
        """The lower and upper end in the kernels' coordinate."""
        if law == "normal":
            return 0.0, 0.0
        xp, order = namespace(self), 1 if law == "t" else 2
        ends = xp.clip(xp.asarray([self.most, self.least]), LEAST_DF, MOST_SHAPE**order)
        lower, upper = ends ** (-1 / order)
        return lower, upper


def _require(condition: Array, message: Callable[[], str]) -> Array:
    """Raise on a concrete failure; ``message`` makes the text."""
    if not is_traced(condition) and not condition:
        raise ValueError(message())
    return condition


def shape_bounds(family: Family, n: Count, k: int, ties: Count, found: Ties | None) -> Bounds:
    """Bounds for ``n`` rows and ``k`` coefficients, when one fit passes through ``ties`` rows.

    Messages describe that fit, which is ``found`` if the data are concrete.
    """
    if isinstance(family, StudentT):
        return _df_bounds(family, n, k, ties, found)
    if isinstance(family, ExponentialPower):
        return _power_bounds(family)
    return Bounds(math.inf, math.inf, np.True_)


def _support(prior: Any) -> tuple[Array, Array]:
    low, high = priors.support(prior)
    return namespace(low).maximum(low, 0), high


def _has_range(name: str, prior: Any, least: Array, most: Array) -> Array:
    if priors.is_flat(prior):
        _require(
            most < math.inf,
            lambda: (
                f"The posterior does not exist: the likelihood levels off as {name} grows, "
                "and the prior is flat. Give the prior a finite upper bound."
            ),
        )
    return _require(
        (least < most) & (least < MOST_SHAPE),
        lambda: (
            f"The prior leaves no room for {name}, which must lie above {least:g} and below "
            f"{min(most, MOST_SHAPE):g}."
        ),
    )


def _critical_df(family: StudentT, n: Count, k: int, ties: Count) -> Array:
    """The df at and below which the posterior does not exist, unless this is zero."""
    return (ties - k * (not is_jeffreys_rule(family))) / namespace(n, ties).maximum(n - ties, 1)


def ties_raise_df_min(family: StudentT, n: Count, k: int, ties: Count) -> Flag:
    """Whether df_min is ours to choose, and ties would put it above its usual place."""
    if family.df is not None or family.df_min is not None:
        return np.False_
    safe = 2 * _critical_df(family, n, k, ties)
    return (ties > k) & (safe > 1) & (safe > _support(family.prior)[0])


def _df_bounds(family: StudentT, n: Count, k: int, ties: Count, found: Ties | None) -> Bounds:
    low, most = _support(family.prior)
    xp = namespace(n, ties, family.df, family.df_min, low, most)
    critical = _critical_df(family, n, k, ties)
    # No bound that keeps the posterior proper lets the fit set aside all the rows off the ties.
    resistant = (ties == k) | ((2 * critical <= MOST_DF_MIN) & (n - ties > 1))
    if found:
        resistant &= found.num_remote <= n / (2 * critical + 1)

    def cause() -> str:
        if ties > k:
            return f"{ties} of the {n} rows can be fitted exactly"
        return f"the Jeffreys-rule prior, with {k} coefficients and {n} rows, favours small scales"

    def details() -> str:
        return f" {found.describe()}" if found and ties > k else ""

    def exists(name: str, value: Array) -> Array:
        return _require(
            (value > critical) | (critical == 0),
            lambda: (
                f"The posterior does not exist at {name} = {value:g}, because {cause()}; "
                f"{name} must be above {critical:.4g}"
                + (f", and {2 * critical:.4g} is safe." if resistant else ".")
                + details()
            ),
        )

    if family.df is not None:
        allowed = _require(
            family.df >= (0 if family.df_min is None else family.df_min),
            lambda: f"df is fixed at {family.df:g}, below df_min; drop df_min.",
        )
        return Bounds(family.df, family.df, exists("df", family.df) & allowed)
    valid = _require(
        resistant | ~ties_raise_df_min(family, n, k, ties),
        lambda: f"No Student-t fit resists outliers here, because {cause()}.{details()}",
    )
    wanted = xp.maximum(1, 2 * critical) if family.df_min is None else family.df_min
    least = xp.maximum(wanted, low)
    if family.df_min is None and not is_traced(least) and least > max(1, low):
        reason = f"{cause()}.{details()}"
        warn(f"df_min was raised to {least:.4g} to keep the posterior proper: {reason}")
    valid &= exists("df_min", least) & _has_range("df", family.prior, least, most)
    return Bounds(least, most, valid)


def _power_bounds(family: ExponentialPower) -> Bounds:
    cap = math.inf if family.power_max is None else family.power_max
    if family.power is not None:
        allowed = _require(
            family.power <= cap,
            lambda: f"power is fixed at {family.power:g}, above power_max; drop power_max.",
        )
        return Bounds(family.power, family.power, allowed)
    if isinstance(family.prior, str) and family.prior != "reference" and family.power_max is None:
        raise ValueError(
            f"The posterior does not exist under prior={family.prior!r}: the likelihood levels off "
            "as power grows, and that prior has infinite mass there. Any finite power_max, such "
            'as 10, makes it exist; prior="reference" needs none.'
        )
    low, high = _support(family.prior)
    xp = namespace(cap, low, high)
    least, most = xp.maximum(low, 1), xp.minimum(high, cap)
    return Bounds(least, most, _has_range("power", family.prior, least, most))


def likelihood_bounds(
    family: Family, n: Count, ties: Count, least: Array | float, most: Array | float, cap: float
) -> Bounds:
    """Narrow the prior's range to one on which the likelihood has a maximum."""
    xp = namespace(family, n, ties, least, most)
    valid: Flag = np.True_
    if isinstance(family, StudentT):
        critical = ties / xp.maximum(n - ties, 1)
        if family.df is None and family.df_min is None:
            least = xp.maximum(least, 2 * critical)
        valid = _require(
            least > critical,
            lambda: (
                f"The likelihood is unbounded at df = {least:g}, because {ties} of the {n} "
                f"rows can be fitted exactly; df must be above {critical:.4g}."
            ),
        )
    if is_free(family):
        most = xp.minimum(most, cap)
        valid &= _require(
            least < most,
            lambda: f"shape_max must be above {least:g}, the least {family.shape_name}.",
        )
    return Bounds(least, most, valid)
