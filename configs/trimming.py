"""The functions that trimming.toml names: a start for a study of your own."""

import math

import jax
import jax.numpy as jnp
from scipy import special

import jaxrobust


def simulate(key, n, contamination=0.1):
    """Normal data centred on zero, of which a share is ten times as wide."""
    key_noise, key_outliers = jax.random.split(key)
    wide = jax.random.bernoulli(key_outliers, contamination, (n,))
    return jax.random.normal(key_noise, (n,)) * jnp.where(wide, 10, 1), 0.0


def trimmed_mean(key, x, level, trim=0.2):
    """The mean without a share ``trim`` at each end, with Tukey and McLaughlin's interval."""
    n, cut = len(x), math.floor(trim * len(x))
    middle = jnp.sort(x)[cut : n - cut]
    winsorised = jnp.clip(x, middle[0], middle[-1])
    error = winsorised.std(ddof=1) * math.sqrt(n) / len(middle)
    reach = float(special.stdtrit(len(middle) - 1, (1 + level) / 2)) * error
    return jaxrobust.Inference(middle.mean(), middle.mean() - reach, middle.mean() + reach)
