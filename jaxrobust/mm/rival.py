"""The draws of an MM posterior that has a second solution, and so two modes.

Draws may leave an estimate that rests on leverage points for one that rejects them, but never the
reverse.
"""

from collections.abc import Callable
from statistics import NormalDist
from typing import NamedTuple

import jax
import numpy as np

from jaxrobust.bootstrap.measure import independent_terms, total_mass
from jaxrobust.core.backend import is_traced
from jaxrobust.core.resistant import ResistantFit
from jaxrobust.mm.conditioning import Scaling
from jaxrobust_kernels import mm
from jaxrobust_kernels.mm import bisquare
from jaxrobust_kernels.numerics.arrays import Array, Flag, absolute, linalg, namespace
from jaxrobust_kernels.numerics.linalg import matmul
from jaxrobust_kernels.random.measure import RandomMeasure
from jaxrobust_kernels.regression import ScaledRows

# Of the draws, whatever its chance: a lower loss is weak evidence that remote rows belong.
_SHARE = 1 / 3
# They are spread so that a 95% interval of all draws ends where their own would.
_STRETCH = NormalDist().inv_cdf(0.025) / NormalDist().inv_cdf(0.025 / _SHARE)
_CUTOFF = bisquare.M_TUNING
_RIDGE = 1e-5


class Rival(NamedTuple):
    """The second solution, and a ``(k, k)`` root of the covariance of its draws."""

    fit: ResistantFit
    root: Array

    def if_carried(self, valid: Flag) -> "Rival":
        """All zero, unless the data are ``valid`` and leverage points carry their estimate."""
        xp = namespace(carried := self.fit.carried & valid)
        return jax.tree.map(lambda a: xp.where(carried, a, xp.zeros_like(a)), self)

    def mixed(self, coef: Array, measure: RandomMeasure) -> Array:
        """The draws ``coef``, of which a random share are replaced by its own."""
        if not (is_traced(self) or self.fit.carried):
            return coef
        variates = mm.second_variates(measure.seed, *coef.shape)
        uniform, normals = variates if is_traced(variates) else jax.device_get(variates)
        moved = self.fit.coef[None] + matmul(normals.astype(self.root.dtype), self.root)
        return namespace(coef, moved).where(self.fit.carried & (uniform < _SHARE), moved, coef)


def rival_of(
    rows: ScaledRows,
    masses: Array,
    scaling: Scaling,
    found: mm.Estimate,
    spread: mm.Gaussian,
    measure: RandomMeasure,
    as_given: Callable[[Array], Array],
) -> Rival:
    """The second solution, for an estimate whose own draws have that ``spread``.

    ``as_given`` takes values for the ``rows`` to values for those of the ``measure``.
    """

    def independent(totals: Array) -> Array:
        return independent_terms(measure, as_given(totals))

    with np.errstate(all="ignore"):
        second = mm.second_solution(rows, masses, found, spread, independent)
        u, scale = second.estimate.residuals(rows), scaling.size * found.scale
        coef = scaling.coefficients(second.estimate.coef)
        rejected = as_given((absolute(u) > _CUTOFF) & (masses > 0))
        root: Array = np.zeros((len(coef), len(coef)))
        if is_traced(second) or second.stands:
            root = _sandwich_root(rows, second.masses, u, measure, independent)
        fit = ResistantFit(second.stands, coef, scale, rejected, chance=second.chance)
        return Rival(fit, _STRETCH * scale * scaling.columns.coefficients(root))


def _sandwich_root(
    rows: ScaledRows,
    masses: Array,
    u: Array,
    measure: RandomMeasure,
    independent: Callable[[Array], Array],
) -> Array:
    """A root of the HC3 covariance of a solution with residuals ``u``, in its scales."""
    xp, roots = namespace(rows, masses, u), mm.root_weights(u, masses)
    inverse = linalg(xp).inv(rows.factor(roots))
    inverse = inverse * xp.sign(xp.diagonal(inverse))[None]  # Signs depend on the backend.
    x, weights, u = matmul(rows.x, inverse), bisquare.weight(u), u.clip(-_CUTOFF, _CUTOFF)
    x = xp.where((masses * weights > 0)[:, None], x, 0)
    # The loss has this curvature, in the mean, for each unit of weight.
    curvature = matmul(masses, bisquare.curvature(u)) / (roots**2).sum()
    leverages = ((x**2).sum(axis=1) * weights).clip(0, mm.MAX_LEVERAGE)
    terms = independent(x * (masses * weights * u / (1 - leverages))[:, None])
    # A prior's atoms vary as much as rows of the same mass do.
    meat = matmul(terms.T, terms) * (1 + measure.concentration / total_mass(measure))
    xp = namespace(meat)
    meat = meat + _RIDGE * (1 + xp.trace(meat)) * xp.eye(len(meat), dtype=meat.dtype)
    return matmul(linalg(xp).cholesky(meat).T, inverse.T) / curvature.clip(0.5, 1)
