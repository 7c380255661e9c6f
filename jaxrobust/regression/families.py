"""The laws of the errors, with the priors of their shapes."""

import dataclasses
from typing import Any, ClassVar, TypeAlias, TypeVar

import jax
import numpy as np

from jaxrobust.core import checks, pytrees, ranges
from jaxrobust.core.backend import is_traced
from jaxrobust.regression import priors
from jaxrobust_kernels.numerics.arrays import Flag

_Class = TypeVar("_Class", bound=type)


def _register(cls: _Class) -> _Class:
    """Make a family a pytree whose prior is static if it is a name, and a child otherwise."""
    fields = [field.name for field in dataclasses.fields(cls)]

    def flatten(family: Any) -> tuple[list[Any], str | None]:
        name = family.prior if isinstance(family.prior, str) else None
        return [None if name and f == "prior" else vars(family)[f] for f in fields], name

    def unflatten(name: str | None, children: Any) -> Any:
        values = dict(zip(fields, children, strict=True))
        return cls(**{**values, "prior": name or values["prior"]})

    jax.tree_util.register_pytree_node(cls, flatten, unflatten)
    return pytrees.exportable(cls)


@_register
@dataclasses.dataclass(frozen=True)
class StudentT:
    """Student-t errors, which resist outliers of any size. ``scale`` is sigma, not the sd.

    Attributes:
        df: The degrees of freedom, or None to estimate them.
        prior: "independence" or "jeffreys-rule" (Fonseca, Ferreira and Migon, 2008), or a NumPyro
            distribution of df.
        df_min: Where the prior is cut off. The default is 1, and ties may raise it to 4.
        rounding: The step to which the responses were rounded. By default it is inferred where
            ties on a grid would otherwise raise ``df_min``.
    """

    df: Any = None
    prior: Any = "independence"
    df_min: Any = None
    rounding: Any = None

    law: ClassVar[str] = "t"
    shape_name: ClassVar[str] = "df"


@_register
@dataclasses.dataclass(frozen=True)
class ExponentialPower:
    """Errors from Laplace (power 1) through normal (2) to uniform. They resist only mild outliers.

    The density is proportional to ``exp(-|r / scale| ** power / power)``.

    Attributes:
        power: At least 1, or None to estimate it.
        prior: "reference", "independence" or "jeffreys-rule", or a NumPyro distribution of power.
        power_max: Where the prior is cut off. Both Jeffreys priors need it.
    """

    power: Any = None
    prior: Any = "reference"
    power_max: Any = None

    law: ClassVar[str] = "ep"
    shape_name: ClassVar[str] = "power"


@pytrees.result
@dataclasses.dataclass(frozen=True)
class Normal:
    """Normal errors, under the prior ``1 / scale``."""

    law: ClassVar[str] = "normal"
    shape_name: ClassVar[str] = ""
    prior: ClassVar[str] = "independence"


Family: TypeAlias = StudentT | ExponentialPower | Normal

PRIORS = {
    "t": ("independence", "jeffreys-rule"),
    "ep": ("reference", "independence", "jeffreys-rule"),
}


def fixed_shape(family: Family) -> Any:
    """The family's df or power, or None if that is to be estimated or there is none."""
    if isinstance(family, StudentT):
        return family.df
    return family.power if isinstance(family, ExponentialPower) else None


def rounding_step(family: Family) -> Any:
    """The step to which the responses were rounded, or None."""
    return family.rounding if isinstance(family, StudentT) else None


def is_free(family: Family) -> bool:
    """Whether the family has a shape to estimate."""
    return bool(family.shape_name) and fixed_shape(family) is None


def is_jeffreys_rule(family: Family) -> bool:
    """Whether the scale's prior is ``scale ** -(k + 1)`` rather than ``1 / scale``."""
    return isinstance(family.prior, str) and family.prior == "jeffreys-rule"


def changed(family: Any, **fields: Any) -> Family:
    """``family`` with other values for some of the fields that it has."""
    return dataclasses.replace(family, **{n: a for n, a in fields.items() if n in vars(family)})


def checked(family: Any) -> tuple[Family, Any]:
    """A family whose concrete numbers are in range, and whether its traced ones are."""
    if not isinstance(family, Family):
        raise TypeError(
            f"family must be StudentT(), ExponentialPower() or Normal(), not {family!r}."
        )
    valid: Flag = np.True_
    numbers = {}
    for name in ranges.FAMILY_OPTIONS:
        if (value := vars(family).get(name)) is None:
            continue
        if is_traced(value) and np.ndim(value):
            raise TypeError(f"{name} must be one real number; use jax.vmap for many.")
        numbers[name] = value = value * 1.0 if is_traced(value) else checks.real(name, value)
        valid = valid & ranges.in_family_range(name, value)
    if not isinstance(family.prior, str):
        valid = valid & _check_distribution(family)
    elif family.law in PRIORS:
        checks.require_choice("prior", family.prior, PRIORS[family.law])
    return changed(family, **numbers), valid


def _check_distribution(family: Family) -> Flag:
    from numpyro.distributions import Distribution

    prior: Any = family.prior
    if not isinstance(prior, Distribution):
        raise TypeError(f"prior must be a name or a NumPyro distribution, not {prior!r}.")
    if not is_free(family):
        raise ValueError(
            f"{family.shape_name} is fixed, so it takes no prior; give one or the other."
        )
    return priors.check("prior", prior, family.shape_name)
