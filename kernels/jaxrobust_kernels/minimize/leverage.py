"""The leverage of the observations that decide each parameter of a minimizer."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jaxrobust_kernels.batching import map_batches
from jaxrobust_kernels.minimize.preconditioner import Preconditioner
from jaxrobust_kernels.numerics.linalg import matmul
from jaxrobust_kernels.numerics.norms import norm
from jaxrobust_kernels.random.measure import RandomRows

_SECANT_LENGTHS = (0.1, 2.0)  # In units of about three posterior standard deviations.


def leverages(
    losses: Callable[[Array, Any], Array],
    source: RandomRows,
    preconditioner: Preconditioner,
    batch_size: int,
) -> Array:
    """Each parameter's leverage, from the observations' shares v of the curvature that holds it.

    It is the sum of the squares of v, as in Satterthwaite's degrees of freedom. The curvature is
    taken over a short step and a long one, and the less concentrated counts: a nearly absolute loss
    has all of its local curvature in a few rows, but others take over as the fit moves.
    """
    (rows, weights), measure = source.mean(), source.measure
    n, d = measure.num_rows, len(preconditioner.origin)
    # What each row and atom is worth in observations.
    copies = (
        (weights * source.total)
        .at[:n]
        .set(1 if measure.counts is None else jnp.maximum(measure.counts, 1))
    )
    lengths = jnp.array(_SECANT_LENGTHS, weights.dtype) * preconditioner.reach / d**0.5

    def leverage(number: Array) -> Array:
        towards = preconditioner.axes[number // 2]
        step = matmul(preconditioner.axes, towards / norm(towards, 2)) * lengths[number % 2]

        def slopes(side: Array) -> Array:
            return jax.jvp(
                lambda a: losses(a, rows), (preconditioner.origin + side * step,), (step,)
            )[1]

        ahead, behind = jax.vmap(slopes)(jnp.array([1, -1], weights.dtype))
        shares = weights * jnp.abs(ahead - behind)
        shares = shares / shares.sum()
        squares = shares**2 / copies
        if measure.clusters is not None:
            squares = squares.at[:n].set(jax.ops.segment_sum(shares[:n], measure.clusters, n) ** 2)
        return squares.sum()

    found = map_batches(jax.vmap(leverage), 2 * d, batch_size)
    return jnp.nan_to_num(jnp.fmin(found[::2], found[1::2]))
