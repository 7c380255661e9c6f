"""Pareto-smoothed importance sampling (Vehtari, Simpson, Gelman, Yao and Gabry, 2024)."""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxrobust_kernels import programs


def _fit_pareto(excesses: Array) -> tuple[Array, Array]:
    """Shape and scale from ascending excesses, by Zhang and Stephens's (2009) grid."""
    n = len(excesses)
    size = 30 + int(n**0.5)
    grid = 1 - jnp.sqrt(size / (jnp.arange(size, dtype=excesses.dtype) + 0.5))
    rates = 1 / excesses[-1] + grid / (3 * excesses[int(n / 4 + 0.5) - 1])
    shapes = jnp.log1p(-rates[:, None] * excesses[None]).mean(axis=1)
    rate = jnp.sum(rates * jax.nn.softmax(n * (jnp.log(-rates / shapes) - shapes - 1)))
    shape = jnp.log1p(-rate * excesses).mean()
    return (n * shape + 5) / (n + 10), -shape / rate


def leave_out(log_likelihood: Any, log_score: Any) -> tuple[Array, Array, Array]:
    """For ``(rows, draws)`` input: the log of the mean score without and with each row, and k.

    With the likelihood as the score, those means are predictive densities.
    """
    total = log_likelihood.shape[1]
    size = math.floor(min(total / 5, 3 * total**0.5))
    return _smoothed(log_likelihood, log_score, _least(log_likelihood, size + 1))


def _least(values: Any, count: int) -> Any:
    """The places of each row's least values, in falling order of those."""
    if not isinstance(values, np.ndarray):
        # Without the barrier, XLA fails to recognise top_k, and sorts the whole row.
        return lax.optimization_barrier(lax.top_k(-values, count))[1][:, ::-1]
    places = np.argpartition(values, count - 1, axis=1)[:, :count]
    return np.take_along_axis(places, np.argsort(-np.take_along_axis(values, places, 1)), 1)


@programs.jit()
@jax.vmap
def _smoothed(log_likelihood: Array, log_score: Array, places: Array) -> tuple[Array, Array, Array]:
    total, size = len(log_likelihood), len(places) - 1
    logs = log_likelihood[places[-1]] - log_likelihood
    top = logs[places]
    cutoff = jnp.exp(top[0])
    k, scale = _fit_pareto(jnp.exp(top[1:]) - cutoff)
    shares = (jnp.arange(size, dtype=logs.dtype) + 0.5) / size
    smooth = jnp.minimum(jnp.log(cutoff + scale * jnp.expm1(-k * jnp.log1p(-shares)) / k), 0)
    fitted = jnp.isfinite(smooth).all()
    logs = logs.at[places[1:]].set(jnp.where(fitted, smooth, top[1:]))
    without = jax.nn.logsumexp(logs + log_score) - jax.nn.logsumexp(logs)
    # No tail can be fitted to weights that underflow, or to ones too alike to need it.
    k = jnp.where(fitted, k, jnp.where(cutoff > 0.5, 0, jnp.inf))
    return without, jax.nn.logsumexp(log_score) - math.log(total), k
