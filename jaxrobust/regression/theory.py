"""Properties of the error laws: influence, kurtosis, information, and the EP scales."""

import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxrobust.core import checks
from jaxrobust.core.backend import is_traced
from jaxrobust.regression import families
from jaxrobust.regression.families import Family
from jaxrobust_kernels.jax_modes import any_mode
from jaxrobust_kernels.numerics.arrays import Array, namespace, special
from jaxrobust_kernels.regression import densities

SCALE_FORMS = ("moment", "zzw", "sd", "tau")


def _shape(family: Family) -> Array:
    """The fixed df or power, NaN if it is traced and bad, and 2 for the normal law."""
    family, valid = families.checked(family)
    if families.is_free(family):
        name = family.shape_name
        raise ValueError(f"{name} must be given, as in {type(family).__name__}({name}=3).")
    shape = families.fixed_shape(family)
    return namespace(shape, valid).where(valid, 2.0 if shape is None else shape, math.nan)


def _positive(name: str, value: Any) -> Array:
    array = checks.numbers(name, value) * 1.0
    good = (array > 0) & (array < math.inf)
    if not is_traced(good) and not good.all():
        raise ValueError(f"{name} must be positive and finite, not {array[~good].ravel()[0]}.")
    return namespace(array).where(good, array, math.nan)


@any_mode
def influence(family: Family, z: Any) -> Array:
    """The influence of a residual of ``z`` scales on the fit: minus the slope of its log density.

    Example:
        >>> import jaxrobust
        >>> jaxrobust.influence(jaxrobust.StudentT(df=4), [1, 2, 100]).round(2)
        array([1.  , 1.25, 0.05])
    """
    shape, z = _shape(family), checks.numbers("z", z)
    xp = namespace(shape, z)
    if family.law == "t":
        length = xp.hypot(z, xp.sqrt(shape))
        return (shape + 1) / length * (z / length)
    return xp.sign(z) * xp.abs(z) ** (shape - 1)


@any_mode
def mixture_influence(z: Any, weight: Any, ratio: Any) -> Array:
    """The influence under ``weight * Normal(0, 1) + (1 - weight) * Normal(0, ratio ** 2)``."""
    z, ratio = checks.numbers("z", z), _positive("ratio", ratio)
    weight = checks.numbers("weight", weight)
    if not is_traced(weight) and not ((weight >= 0) & (weight <= 1)).all():
        raise ValueError(f"weight must lie between 0 and 1, not {weight}.")
    xp = namespace(z, weight, ratio)
    with np.errstate(divide="ignore"):
        odds = xp.log(weight * ratio) - xp.log1p(-weight)
    odds = odds - xp.clip(z, -1e15, 1e15) ** 2 / 2 * (1 - ratio**-2)
    return z * (special(xp).expit(odds) + special(xp).expit(-odds) / ratio**2)


@any_mode
def kurtosis(family: Family) -> Array:
    """The fourth standardised moment: 3 for the normal law, and infinite for df up to 4."""
    shape = _shape(family)
    xp = namespace(shape)
    if family.law == "t":
        return xp.where(shape <= 4, math.inf, 3 + 6 / xp.where(shape <= 4, 1, shape - 4))
    first, third, fifth = (special(xp).gammaln(1 + j / shape) for j in (1, 3, 5))
    return 1.8 * xp.exp(first + fifth - 2 * third)


def _log_ratio(form: str, power: Array) -> Array:
    """The log of an EP scale over tau."""
    checks.require_choice("The form of the scale", form, SCALE_FORMS)
    xp = namespace(power)
    zzw = special(xp).gammaln(1 + 1 / power)
    sd = (special(xp).gammaln(1 + 3 / power) - zzw - math.log(3)) / 2
    return {"moment": -xp.log(power) / power, "zzw": zzw, "sd": sd, "tau": 0 * power}[form]


@any_mode
def convert_scale(scale: Any, power: Any, to: str, *, source: str = "moment") -> Array:
    """Convert scales of the exponential-power law, such as a posterior's draws.

    The density is proportional to ``exp(-|r / tau| ** power)``. The forms are "tau"; "moment",
    which ``scale`` means everywhere else; "zzw", of Zhu and Zinde-Walsh, at which the density's
    peak is ``1 / (2 * scale)``; and "sd".

    Example:
        >>> import jaxrobust
        >>> jaxrobust.convert_scale(1.0, [1, 2], "sd").round(3)
        array([1.414, 1.   ])
    """
    scale, power = _positive("scale", scale), _positive("power", power)
    return scale * namespace(scale, power).exp(_log_ratio(to, power) - _log_ratio(source, power))


class Information(NamedTuple):
    """One observation's information at scale one, in orthogonal parts.

    Attributes:
        shape: What is left for df or power when the scale is unknown.
        slope: How fast the estimate of the log scale grows with that of the shape.
    """

    location: Array
    scale: Array
    shape: Array
    slope: Array


def information(law: str, shape: jax.Array, scale_form: str) -> Information:
    """The information at a df or power."""
    if law == "t":
        x = 1 / shape
        shape_part = x**4 * densities.t_information(x)
        return Information((1 + x) / (1 + 3 * x), 2 / (1 + 3 * x), shape_part, x**2 / (1 + x))
    log_ratio, slope = jax.value_and_grad(
        lambda p: _log_ratio(scale_form, p) - _log_ratio("zzw", p)
    )(shape)
    location = jnp.exp(2 * log_ratio + jax.lax.lgamma(1 / shape) + jax.lax.lgamma(2 - 1 / shape))
    shape_part = (densities.ep_information(shape) - 1) / shape**3
    return Information(location, shape, shape_part, slope + shape**-2)


@any_mode
def fisher_information(
    family: Family, scale: Any = 1.0, *, scale_form: str = "moment"
) -> jax.Array:
    """The information in one observation on its location, its scale, and df or power.

    It is 3 by 3, or 2 by 2 for ``Normal``. For coefficients, multiply the first entry by ``X'X``.
    ``scale_form`` says which EP scale is meant, as in ``convert_scale``.
    """
    if (scale := _positive("scale", scale)).ndim:
        raise ValueError("scale must be one number; use jax.vmap for many.")
    form = scale_form if family.law == "ep" else "moment"
    at = information(family.law, jnp.asarray(_shape(family), jnp.result_type(float)), form)
    cross = -at.scale * at.slope / scale
    matrix = [
        [at.location / scale**2, 0, 0],
        [0, at.scale / scale**2, cross],
        [0, cross, at.shape + at.scale * at.slope**2],
    ]
    size = 2 + bool(family.shape_name)
    return jnp.array(matrix)[:size, :size]
