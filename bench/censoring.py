"""Time censored fits, and fits with priors, beside NumPyro: python bench/censoring.py"""

import functools
import sys

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
from numpyro.infer import MCMC, NUTS

import jaxrobust
from jaxrobust.distributions import JeffreysDf, SafeStudentT
from measure import announce, verdict
from regression import data, effective_rate

# Rows, coefficients, the share that is censored, and the scale of a Laplace prior on each slope.
CASES = [(100, 3, 0.3, 0), (2000, 10, 0.3, 0), (300, 30, 0.5, 0), (100, 3, 0, 1), (2000, 10, 0, 1)]
TARGET, REPEATS = 5, 2


def model(x, y, hidden, limit, spread):
    """NumPyro's own t law has no derivative of its distribution function in df."""
    flat = functools.partial(dist.ImproperUniform, dist.constraints.real, ())
    intercept, k = numpyro.sample("intercept", flat(())), x.shape[1]
    slopes = numpyro.sample("slopes", dist.Laplace(0, spread).expand([k]) if spread else flat((k,)))
    scale, df = jnp.exp(numpyro.sample("log_scale", flat(()))), numpyro.sample("df", JeffreysDf())
    numpyro.sample("y", dist.StudentT(df, intercept + x @ slopes, scale), obs=y)
    if len(hidden):
        below = SafeStudentT(df, intercept + hidden @ slopes, scale).logcdf(limit)
        numpyro.factor("censored", below.sum())


@functools.partial(jax.jit, static_argnames="spread")
def nuts(key, x, y, hidden, limit, spread):
    options = {"chain_method": "vectorized", "progress_bar": False}
    mcmc = MCMC(NUTS(model), num_warmup=1000, num_samples=1000, num_chains=4, **options)
    mcmc.run(key, x, y, hidden, limit, spread)
    return mcmc.get_samples(group_by_chain=True)


def theirs(key, x, y, limit, spread):
    seen = y > (-np.inf if limit is None else limit)
    return nuts(key, x[seen], y[seen], x[~seen], limit, spread)


def ours(key, x, y, limit, spread):
    priors = {1 + j: dist.Laplace(0, spread) for j in range(x.shape[1]) if spread}
    return jaxrobust.sample_regression(
        key, x, y, censored=(limit, None), coef_prior=priors
    ).by_chain()


def main():
    announce()
    met = []
    for n, k, share, spread in CASES:
        x, y = data(n, k, "t")
        arguments = x, y, np.quantile(y, share) if share else None, spread
        # The first turn compiles.
        rates = [
            [effective_rate(a, seed, *arguments) for a in (ours, theirs)]
            for seed in range(REPEATS + 1)
        ]
        own, other = np.median(rates[1:], axis=0)
        what = f"{share:.0%} censored" if share else "Laplace priors"
        print(f"n = {n}, {k} coefficients, {what}: {own:,.0f} ESS/s, and NumPyro {other:,.0f}")
        met.append(verdict("speed over NumPyro", own / other, TARGET, at_least=True))
    return 0 if all(met) else "\nSome targets were missed."


if __name__ == "__main__":
    sys.exit(main())
