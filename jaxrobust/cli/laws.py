"""The laws of a regression's errors and of its coefficients' priors, checked without JAX."""

import math
import re
from collections.abc import Sequence
from typing import Any, NamedTuple

from jaxrobust.core import ranges

_FAMILY_OPTIONS = {"t": ("df", "df_min", "rounding"), "ep": ("power",), "normal": ()}
# NumPyro's class, and its parameters.
_PRIORS = {
    "normal": ("Normal", ("mean", "sd")),
    "student_t": ("StudentT", ("df", "location", "scale")),
    "cauchy": ("Cauchy", ("location", "scale")),
    "laplace": ("Laplace", ("location", "scale")),
}
_POSITIVE = "sd", "df", "scale"


class Law(NamedTuple):
    """A prior: a key of ``_PRIORS``, and its parameters."""

    name: str
    parameters: tuple[float, ...]

    def distribution(self) -> Any:
        """As NumPyro has it."""
        from numpyro import distributions

        return getattr(distributions, _PRIORS[self.name][0])(*self.parameters)


def refuse(method: str, /, **options: object) -> None:
    """Refuse any of these options that was given, as they belong to another ``method``."""
    for option in (name for name, value in options.items() if value is not None):
        raise ValueError(f"regress has --{option.replace('_', '-')} only with --method {method}.")


def family_options(family: str, **options: float | None) -> dict[str, float]:
    """Those that were given, which must suit ``--family``."""
    given = {option: value for option, value in options.items() if value is not None}
    for option, value in given.items():
        if option not in _FAMILY_OPTIONS[family]:
            raise ValueError(f"--{option.replace('_', '-')} does not go with --family {family}.")
        ranges.in_family_range(option, value)
    return given


def coef_priors(texts: Sequence[str], factors: Sequence[str]) -> dict[str, Law]:
    """The values of ``--coef-prior``, by coefficient, for a formula that has these ``factors``."""
    # Only the fit knows what may stand in the brackets, such as the categories.
    factor = rf"(?:{'|'.join(map(re.escape, ['intercept', *factors]))})(?:\[.*\])?"
    priors: dict[str, Law] = {}
    for text in texts:
        name, _, law = (part.strip() for part in text.rpartition("="))
        if "coef" not in factors and (as_in_table := re.fullmatch(r"coef\[(.*)\]", name)):
            name = as_in_table[1]
        found = _law(law if name else "", text)
        if not re.fullmatch(rf"{factor}(?::{factor})*", name):
            raise ValueError(
                f"--coef-prior names {name!r}, which is no coefficient. Their names are in the "
                f"table, and are made of {', '.join(dict.fromkeys(['intercept', *factors]))}."
            )
        if priors.setdefault(name, found) is not found:
            raise ValueError(f"--coef-prior names {name!r} twice; give it one prior.")
    return priors


def _law(text: str, whole: str) -> Law:
    call = re.fullmatch(r"(\w+) *\((.*)\)", text.lower())
    try:
        law = Law(call[1], tuple(map(float, call[2].split(",")))) if call else None
    except ValueError:
        law = None
    if not law or law.name not in _PRIORS or len(law.parameters) != len(_PRIORS[law.name][1]):
        forms = ", ".join(f"{name}({', '.join(own)})" for name, (_, own) in _PRIORS.items())
        raise ValueError(
            f'--coef-prior takes a coefficient and a law, as in "x=normal(0, 10)", not {whole!r}. '
            f"The laws are {forms}, with a number for each of those."
        )
    for parameter, value in zip(_PRIORS[law.name][1], law.parameters, strict=True):
        if not math.isfinite(value) or (parameter in _POSITIVE and value <= 0):
            needed = "finite" + " and above 0" * (parameter in _POSITIVE)
            raise ValueError(f"In --coef-prior {whole!r}, the {parameter} must be {needed}.")
    return law
