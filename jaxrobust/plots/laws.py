"""Pictures of the error laws and the priors of their shapes, which need no data."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from jaxrobust.core import checks
from jaxrobust.plots import canvas, text
from jaxrobust.plots.canvas import Axes
from jaxrobust.regression import theory
from jaxrobust.regression.families import (
    ExponentialPower,
    Family,
    Normal,
    StudentT,
    checked,
    fixed_shape,
    is_free,
    is_jeffreys_rule,
)

_PRIORS = StudentT(), StudentT(prior="jeffreys-rule")
_LAWS = Normal(), ExponentialPower(1.5), ExponentialPower(1.0), StudentT(10), StudentT(3)
NAMES = {"t": "Student-t", "ep": "exponential power", "normal": "normal"}


def _several(families: Any) -> list[Family]:
    return [checked(a)[0] for a in (families if isinstance(families, Sequence) else [families])]


def priors(
    families: Family | Sequence[Family] = _PRIORS, *, num_coefficients: int = 2, ax: Axes = None
) -> Axes:
    """The prior density of df, or of power, under each family.

    Args:
        families: All Student-t or all exponential power, with their shapes left to estimate.
        num_coefficients: Those of the regression, on which "jeffreys-rule" depends.
        ax: Where to draw.
    """
    chosen = _several(families)
    if len({family.law for family in chosen}) != 1 or not all(map(is_free, chosen)):
        raise ValueError("families must be of one kind, with df or power left to be estimated.")
    laws = [_prior(family, num_coefficients) for family in chosen]
    ax, entries = canvas.panel(ax), []
    for i, (family, (law, least, most)) in enumerate(zip(chosen, laws, strict=True)):
        end = max(3 * least, 30 if family.law == "t" else 6)
        grid = np.geomspace(max(least, 1e-2), min(most, end), 300)
        density = np.exp(np.asarray(law.log_prob(grid), np.float64)).ravel()
        label = family.prior if isinstance(family.prior, str) else type(law).__name__
        label += f", {num_coefficients} coefficients" * is_jeffreys_rule(family)
        label += f", up to {most:g}" * (most < np.inf)
        entries.append((ax.plot(grid, density, color=canvas.colour(i))[0], label))
    ax.set_ylim(bottom=0)
    shape = chosen[0].shape_name
    text.name(ax, shape, "density", f"Priors on the {shape} of {NAMES[chosen[0].law]} errors")
    text.legend(ax, entries)
    return ax


def _prior(family: Any, num_coefficients: int) -> tuple[Any, float, float]:
    """A family's prior as a distribution, with the ends of its range."""
    from jaxrobust.distributions import JeffreysDf, JeffreysPower

    least = 1.0 if getattr(family, "df_min", None) is None else family.df_min
    most = getattr(family, "power_max", None)
    count = num_coefficients if is_jeffreys_rule(family) else None
    law = family.prior
    if isinstance(law, str):
        law = (
            JeffreysDf(law, least, count) if family.law == "t" else JeffreysPower(law, most, count)
        )
    least = max(least, float(np.max(getattr(law.support, "lower_bound", 0))))
    return (
        law,
        least,
        min(most or np.inf, float(np.min(getattr(law.support, "upper_bound", np.inf)))),
    )


def influence(
    families: Family | Sequence[Family] = _LAWS, *, reach: float = 8.0, ax: Axes = None
) -> Axes:
    """A residual's influence on the fit, out to ``reach`` scales, for families of fixed shape."""
    if not 0 < (reach := checks.real("reach", reach)) < np.inf:
        raise ValueError(f"reach must be positive and finite, not {reach}.")
    z = np.linspace(-reach, reach, 800)
    curves = [(family, theory.influence(family, z)) for family in _several(families)]
    ax, entries = canvas.panel(ax), []
    ax.axhline(0, color="0.8", lw=0.8)
    for i, (family, curve) in enumerate(curves):
        shape = f", {family.shape_name} {fixed_shape(family):g}" if family.shape_name else ""
        entries.append((ax.plot(z, curve, color=canvas.colour(i))[0], NAMES[family.law] + shape))
    ax.set_xlim(-reach, reach)
    if ax.get_ylim()[1] > 4:
        ax.set_ylim(-4, 4)
    text.name(ax, "residual, in scales", "pull on the fit", "Influence of one row")
    text.legend(ax, entries, loc="upper left")
    return ax
