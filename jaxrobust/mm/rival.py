"""A second solution that is about as good as an MM estimate which follows leverage points.

The S-estimate is the local minimum with the least scale. Where another is within sampling error of
it, the Bayesian bootstrap would often choose that one, and the posterior has two modes. Draws may
leave an estimate that rests on leverage points for one that rejects them, but never the reverse.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax
import numpy as np

from jaxrobust.bootstrap.measure import independent_terms
from jaxrobust.core.resistant import ResistantFit
from jaxrobust.mm.conditioning import Scaling
from jaxrobust_kernels.mm import (
    Estimate,
    Gaussian,
    bisquare,
    central_solution,
    is_contested,
    root_weights,
)
from jaxrobust_kernels.numerics.arrays import Array, Flag, absolute, linalg, namespace, special
from jaxrobust_kernels.numerics.linalg import matmul
from jaxrobust_kernels.random.measure import RandomMeasure
from jaxrobust_kernels.regression import ScaledRows

_LEAST_SHARE = 0.025  # Fewer draws would not reach a 95% interval.
# Of the gap in mean loss, as in about 200 rows. More rows do not tell which of them are bad.
_LEAST_SD = 0.04
_CUTOFF = bisquare.M_TUNING
_GOLDEN = (5**0.5 - 1) / 2


class Rival(NamedTuple):
    """The second solution, and the map from whitened draws to their distances from it."""

    fit: ResistantFit
    mixing: Array

    def if_carried(self, valid: Flag) -> "Rival":
        """All zero, unless the data are ``valid`` and leverage points carry their estimate."""
        xp = namespace(carried := self.fit.carried & valid)
        return jax.tree.map(lambda a: xp.where(carried, a, xp.zeros_like(a)), self)

    def mixed(self, coef: Array, whitened: Array) -> Array:
        """The draws ``coef``, of which its share, spread evenly, are moved to lie around it."""
        assert self.fit.share is not None
        places = (np.arange(1, len(coef) + 1) * _GOLDEN % 1).astype(np.float32)
        moved = self.fit.coef[None] + matmul(whitened, self.mixing)
        return namespace(coef, self).where((places < self.fit.share)[:, None], moved, coef)


def rival_of(
    rows: ScaledRows,
    masses: Array,
    scaling: Scaling,
    found: Estimate,
    spread: Gaussian,
    measure: RandomMeasure,
    as_given: Callable[[Array], Array],
) -> Rival:
    """The second solution, for an estimate whose own draws have that ``spread``.

    ``as_given`` takes values for the ``rows`` to values for those of the ``measure``.
    """
    central = central_solution(rows, masses, found)
    with np.errstate(all="ignore"):
        share = _share(rows, masses, found, central, measure, as_given)
        carried = is_contested(rows, masses, central, spread) & (share > _LEAST_SHARE)

        u, scale = central.residuals(rows), scaling.size * central.scale
        rejected = as_given((absolute(u) > _CUTOFF) & (masses > 0))
        return Rival(
            ResistantFit(carried, scaling.coefficients(central.coef), scale, rejected, share=share),
            scale * scaling.columns.coefficients(_sandwich_root(rows, masses, u, spread)),
        )


def _share(
    rows: ScaledRows,
    masses: Array,
    found: Estimate,
    central: Estimate,
    measure: RandomMeasure,
    as_given: Callable[[Array], Array],
) -> Array:
    """The chance that a draw's weights give the ``central`` solution the lower loss.

    The variance gains one row's loss, so solutions that part only in the M-step share equally.
    """
    ours, theirs = (
        bisquare.loss(rows.residuals(a.s_coef) / a.scale, bisquare.S_TUNING)
        for a in (found, central)
    )
    gaps, total = theirs - ours, masses.sum()
    excess = matmul(masses, gaps)
    terms = independent_terms(measure, as_given(masses * (gaps - excess / total))[:, None])
    xp = namespace(terms, excess)
    sd = xp.maximum((1 + (terms**2).sum()) ** 0.5, _LEAST_SD * total)
    return special(xp).ndtr(-excess / sd)


def _sandwich_root(rows: ScaledRows, masses: Array, u: Array, spread: Gaussian) -> Array:
    """A root of the sandwich covariance of a solution with residuals ``u``.

    It is in units of the errors' typical size. The whitened draws supply the size that errors have
    about the estimate, which fits the central rows worse, so the product errs on the wide side.
    """
    xp, roots = namespace(u), root_weights(u, masses)
    scores = roots * absolute(u.clip(-_CUTOFF, _CUTOFF)) * bisquare.weight(u) ** 0.5
    inverse = linalg(xp).inv(rows.factor(roots))
    meat = rows.factor(scores * ((roots**2).sum() / (scores**2).sum()) ** 0.5)
    # The signs of a triangular factor's rows depend on the backend, and so do the draws'.
    signs = xp.sign(xp.diagonal(meat) * xp.diagonal(spread.whitening))
    return matmul(matmul(signs[:, None] * meat, inverse), inverse.T)
