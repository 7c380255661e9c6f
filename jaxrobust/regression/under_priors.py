"""Condition a regression where its posterior lies under the priors of its coefficients."""

import contextlib
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from jaxrobust.core.backend import is_traced
from jaxrobust.regression import conditioning
from jaxrobust.regression.coef_priors import Priors
from jaxrobust.regression.conditioning import Conditioned, Standardised, units_at
from jaxrobust.regression.survey import Survey
from jaxrobust_kernels.numerics.arrays import Array, Flag, absolute, each, linalg, namespace, stack
from jaxrobust_kernels.numerics.linalg import matmul
from jaxrobust_kernels.regression import (
    Approximation,
    CoefPrior,
    LocalMode,
    Modes,
    ScaledRows,
    Swaps,
    approximate,
    sparse_changes,
)

_MOST_ROUNDING = 0.05  # Of a prior's log density.


def around(given: Priors, found: Survey, dtype: DTypeLike) -> tuple[Conditioned, Flag]:
    """``conditioning.around``, under the priors; and whether ``dtype`` is too coarse for them."""
    standardised = found.standardised
    # Concrete priors are evaluated at once, even within a caller's jit.
    now = contextlib.nullcontext() if is_traced(given, standardised) else jax.core.eval_context()
    with now, np.errstate(all="ignore"):
        modes = _favoured(given, standardised, found.modes)
        factor = conditioning.whitening_factor(standardised.rows, modes)
        heavy = found.family.law == "t"
        modes, factor, posterior = _moved(
            given, standardised, modes, factor, found.num_exact, heavy
        )
        result = conditioning.around(standardised, modes, factor)
        prior, coarse = _for_target(given, posterior, result, standardised.rows, heavy, dtype)
    units = result.units._replace(ranges=given.ranges)
    return result._replace(arrays=result.arrays | {"coef_prior": prior}, units=units), coarse


class _Posterior(NamedTuple):
    """That of the variables ``(coefficients - origin) / unit`` that have priors."""

    found: Approximation
    origin: Array
    unit: Array
    swaps: Swaps


def _favoured(given: Priors, standardised: Standardised, modes: Modes) -> Modes:
    """``modes``, with the one that is best under the priors first, and the best without next."""
    xp, every, laws = namespace(given.laws, modes), modes.every, given.laws
    values = each(standardised.coefficients, every.coef).T[given.numbers]
    inside = xp.clip(values, laws.low[:, None], laws.high[:, None])
    logs = xp.where(inside == values, laws.log_densities(inside), -np.inf).sum(axis=0)
    chosen = (every.log_mass + logs).argmax()
    pair = (
        xp.where(chosen > 0, xp.stack([a[chosen], a[0]]), b)
        for a, b in zip(every, modes.pair, strict=True)
    )
    return modes._replace(pair=LocalMode(*pair))


def _moved(
    given: Priors, standardised: Standardised, modes: Modes, factor: Array, n: Any, heavy: bool
) -> tuple[Modes, Array, _Posterior]:
    """The modes and the whitening ``factor`` of ``n`` rows, as the priors move them."""
    xp, best = namespace(given.laws, factor), modes.best
    n, inverse = xp.asarray(n, factor.dtype), linalg(xp).inv(factor)
    units = units_at(standardised, best, inverse)
    origin, reading = units.coef[given.numbers], units.mixing[given.numbers] / n**0.5
    largest = absolute(reading).max(axis=1)
    unit = largest * xp.linalg.norm(reading / largest[:, None], axis=1)
    laws = given.laws.of(origin, unit)
    nodes = xp.nan_to_num((given.nodes - laws.at[:, None]) / laws.unit[:, None]).clip(-1e15, 1e15)
    df = xp.maximum(n - len(factor), 1)
    found, rival = approximate(laws, nodes, reading / unit[:, None], df, heavy=heavy)
    centres = matmul(xp.stack([found.mean, rival.mean]), inverse.T)
    centres = best.coef[None] + xp.exp(best.log_scale) * centres / n**0.5
    log_growths = xp.log(xp.stack([found.growth, rival.growth])) / 2
    # Another mode keeps its distance only in the directions that the priors leave free.
    root = matmul(inverse, linalg(xp).inv(found.factor))
    response = matmul(matmul(root, matmul(root.T, factor.T)), factor).T
    # A rival that the priors make takes the place of the likelihood's own.
    own = rival.growth == found.growth
    pair = LocalMode(*(xp.where(own, a, b[None]) for a, b in zip(modes.pair, best, strict=True)))
    pair = pair._replace(
        coef=centres + matmul(pair.coef - best.coef[None], response),
        log_scale=pair.log_scale + log_growths,
    )
    moved = modes._replace(pair=pair, leaps=matmul(modes.leaps, response))
    posterior = _Posterior(found, origin, unit, _swaps(found, rival, n))
    return moved, matmul(found.factor, factor), posterior


def _swaps(found: Approximation, rival: Approximation, n: Array) -> Swaps:
    """They keep a point's standardised place, in the coordinates of a target around ``found``."""
    xp, ratio = namespace(found, n), (rival.growth / found.growth) ** 0.5
    there, back = (
        matmul(a.factor, linalg(xp).inv(b.factor)) for a, b in ((found, rival), (rival, found))
    )
    there, back = there * ratio, back / ratio
    shift = matmul(found.factor, rival.mean - found.mean) / (n * found.growth) ** 0.5
    log_jacobian = xp.log(absolute(xp.diagonal(linalg(xp).qr(there, mode="r")))).sum()
    return stack(
        [
            Swaps(there, shift, xp.log(ratio), log_jacobian),
            Swaps(back, -matmul(back, shift), -xp.log(ratio), -log_jacobian),
        ]
    )


def _for_target(
    given: Priors,
    posterior: _Posterior,
    conditioned: Conditioned,
    rows: ScaledRows,
    heavy: bool,
    dtype: DTypeLike,
) -> tuple[CoefPrior, Flag]:
    """The priors in a target's coordinates, and whether ``dtype`` is too coarse for them."""
    (found, origin, unit, swaps), units = posterior, conditioned.units
    xp, centre, widths = namespace(found, units), units.coef[given.numbers], found.widths
    laws, shift = given.laws.of(centre, unit * widths), (centre - origin) / unit
    reading = units.mixing[given.numbers] / (unit * widths)[:, None]
    m, k = reading.shape
    alone = xp.pad(linalg(xp).inv(reading[:, :m]).T, ((0, 0), (0, k - m)))
    sparse, whitening = alone, conditioned.whitening.factor
    if heavy:
        plain = matmul(reading, whitening)
        plain = plain / absolute(plain).max(axis=1, keepdims=True)
        sparse = matmul(sparse_changes(rows, plain, found.irregular), whitening.T)
    alone, sparse = (a / (a * reading).sum(axis=1, keepdims=True) for a in (alone, sparse))
    edges = (found.posteriors.edges - shift[:, None]) / widths[:, None]
    posteriors, own = (
        a._replace(edges=edges.clip(-1e18, 1e18)) for a in (found.posteriors, found.priors)
    )
    likelihood = (found.centre - shift) / widths, found.reach / widths
    prior = CoefPrior(
        laws, reading, posteriors, own, *likelihood, alone, sparse, swaps, found.irregular
    )
    eps, middle = float(jnp.finfo(dtype).eps), prior.posteriors.quantile(0.5)
    nudged = middle + xp.nan_to_num(eps * absolute(laws.at / laws.unit + middle))
    here, there = laws.log_densities(xp.stack([middle, nudged], axis=1)).T
    return prior, ~(absolute(there - here) + eps * absolute(here) < _MOST_ROUNDING).all()
