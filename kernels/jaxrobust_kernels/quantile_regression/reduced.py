"""A batch of draws at one level, solved on few rows and checked against all.

Folding a row replaces its check loss by a linear function that nowhere exceeds it. So a minimum of
the reduced problem at which all folded rows lie on their sides is a minimum of the whole. Each
draw tries its own working set first, and then the whole band.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxrobust_kernels.batching import drain, select
from jaxrobust_kernels.numerics.linalg import matmul
from jaxrobust_kernels.numerics.reductions import over_vmaps, some
from jaxrobust_kernels.quantile_regression import fit, selection, simplex
from jaxrobust_kernels.quantile_regression.band import Band, Sides, signs
from jaxrobust_kernels.quantile_regression.fit import Fit
from jaxrobust_kernels.quantile_regression.job import Atoms, RegressionJob, UnitRows
from jaxrobust_kernels.status import Outcome

_NEWTON_STEPS = 5
_UNDAMPED_STEPS = 2  # Later steps shrink as one over their number, for the gradient is not smooth.


class Level(NamedTuple):
    """What all draws at one level share. ``start`` is at the sample's fit, and holds no row."""

    costs: Array
    start: Fit
    band: Band


class Batch(NamedTuple):
    """The random measures of some draws, as far as the band needs them.

    Attributes:
        weights: ``(draws, size)``: those of the rows in the problem.
        folded: ``(draws, k)``: the negative gradient of the other rows' loss.
        atoms: The prior's, which are never folded.
    """

    weights: Array
    folded: Array
    atoms: Atoms | None


def solve(
    job: RegressionJob,
    rows: UnitRows,
    level: Level,
    batch: Batch,
    working_set: int,
    widths: tuple[int, ...],
) -> Fit:
    """Fits of all ``rows``. Those that could not be certified are left pending, near their end.

    ``widths`` are ``drain``'s, for the draws that need the whole band. If empty, none tries it.
    """
    band = level.band

    def on_the_band(fits: Fit) -> Fit:
        inside = rows.take(band.indices)

        def load(draws: Array) -> Callable[[Fit], Fit]:
            return _rounds(job, inside, level, jax.tree.map(lambda a: a[draws], batch))

        return drain(load, fits, widths)

    fits = _on_working_sets(job, rows, level, batch, working_set)
    if widths:
        fits = lax.cond(over_vmaps(some(~fits.done)), on_the_band, lambda fits: fits, fits)
    fits = fit.renumbered(fits, band.indices, len(rows.lengths))

    # Rows have length one, so a short shift needs no pass over them.
    near = simplex.length(fits.shift.T) + _errors(fits) < band.clearance
    held = lax.cond(
        over_vmaps(some((fits.status == Outcome.OK) & ~near)),
        lambda: band.outside.hold(rows.directions, fits.shift, _errors(fits)),
        lambda: near,
    )
    return _finished_if(held, fits, level.start)


def _on_working_sets(
    job: RegressionJob, rows: UnitRows, level: Level, batch: Batch, size: int
) -> Fit:
    """Newton's method comes near each draw, and the simplex method solves on the rows there."""
    (costs, start, band), x = level, level.band.x
    masses = batch.weights * band.lengths[None]

    def neg_gradient(residuals: Array) -> Array:
        terms = masses * simplex.scores(residuals, costs)
        return batch.folded + jnp.inner(terms, x, precision=lax.Precision.HIGHEST)

    pull = 0 if batch.atoms is None else jax.vmap(lambda a: a.pull(start.coef, costs))(batch.atoms)

    def newton(number: Array, shifts: Array) -> Array:
        residuals = band.dithered[None] - matmul(shifts, x)
        damping = jnp.minimum(1, _UNDAMPED_STEPS / (1 + number)).astype(x.dtype)
        return shifts + damping * matmul(neg_gradient(residuals) + pull, band.inverse_hessian)

    shifts = lax.fori_loop(0, _NEWTON_STEPS, newton, lax.broadcast(band.centre, (len(masses),)))
    guesses = band.dithered[None] - matmul(shifts, x)
    keys = jnp.where(masses > 0, jnp.abs(guesses) / band.spreads[None], jnp.inf)
    chosen, places, filled = jax.vmap(lambda keys: selection.least(keys, size))(keys)
    sides = Sides(signs(guesses, ~chosen & (masses != 0)), band.residuals, band.tolerance)

    weights = jnp.where(filled, jnp.take_along_axis(batch.weights, places, axis=1), 0)
    own = Batch(weights, neg_gradient(sides.signs), batch.atoms)
    advance = _rounds(job, jax.vmap(rows.take)(band.indices[places]), level, own)
    fits = jax.vmap(lambda shift: fit.moved(job, start, shift))(shifts)
    fits = drain(lambda _: advance, fits, (len(shifts),))
    fits = jax.vmap(fit.renumbered, (0, 0, None))(fits, places, len(band.indices))
    return _finished_if(sides.hold(x, fits.shift, _errors(fits)), fits, start)


def _rounds(job: RegressionJob, rows: UnitRows, level: Level, batch: Batch) -> Callable[[Fit], Fit]:
    folded = simplex.Folded(batch.folded, level.band.scatter)
    return fit.rounds(job, rows, batch.weights, batch.atoms, level.costs, folded)


def _errors(fits: Fit) -> Array:
    """Bounds on the rounding of each fit's shift, and of its product with a row."""
    return simplex.ROUNDINGS * jnp.finfo(fits.path.dtype).eps * fits.path


def _finished_if(held: Array, fits: Fit, start: Fit) -> Fit:
    """The others must go on with more rows: from where they ended, or if they failed, ``start``."""
    solved, start = fits.status == Outcome.OK, jax.tree.map(lambda a: a[None], start)
    resumed = start._replace(coef=fits.coef, rows=fits.rows, shift=fits.shift, path=fits.path)
    return select(solved & held, fits, select(solved, resumed, start))
