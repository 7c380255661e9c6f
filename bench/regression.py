"""Time sample_regression beside NumPyro on JAX's default device: python bench/regression.py"""

import argparse
import functools
import json
import sys
import time

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
from numpyro.infer import MCMC, NUTS

import jaxrobust
from jaxrobust.distributions import JeffreysDf, JeffreysPower
from jaxrobust.samplers import gibbs
from measure import announce, in_fresh_process, peak_gigabytes, verdict

# (n, coefficients): chain counts on CPU, on GPU, and the targets over NumPyro on CPU
# With more chains on two cores, NumPyro's t model can take minutes, as all wait for the slowest.
SIZES = {
    (50, 3): ((4, 64), (256, 2048, 16384), {"t": 25, "EP": 40}),
    (2000, 10): ((4,), (4, 64, 512, 2048), {"t": 20, "EP": 25}),
}
FAMILIES = {"t": jaxrobust.StudentT(), "EP": jaxrobust.ExponentialPower()}
GPU_TARGET, MAX_COLD_SECONDS, MAX_GIGABYTES, MAX_STANDARD_ERRORS = 20, 10, 2, 0.2
OVER_BASELINE = 10  # At n = 100,000, over release 0.1.0.
MAX_RESPONSE_COST = 1.5
SCHOOL = """
import jax, jaxrobust
school = jaxrobust.datasets.school().dropna()
posterior = jaxrobust.sample_regression(jax.random.key(0), school.income, school.expenditure)
print(int(jaxrobust.summary(posterior).num_failed))
"""


def data(n, k, name):
    """Standard normal predictors, with errors from t at df 4 or EP at power 1.5."""
    rng = np.random.default_rng(0)
    x = rng.normal(size=(n, k - 1))
    if name == "t":
        errors = rng.standard_t(4, n)
    else:
        errors = rng.uniform(-1, 1, n) * (1.5 * rng.gamma(1 + 1 / 1.5, size=n)) ** (1 / 1.5)
    return x, 1 + x @ rng.normal(size=k - 1) + errors


def model(x, y, name):
    """The same posterior, as a NumPyro user would write it."""
    flat = functools.partial(dist.ImproperUniform, dist.constraints.real, ())
    coef = numpyro.sample("coef", flat((x.shape[1] + 1,)))
    scale = jnp.exp(numpyro.sample("log_scale", flat(())))
    fit = coef[0] + jnp.matmul(x, coef[1:], precision="highest")
    if name == "t":
        numpyro.sample("y", dist.StudentT(numpyro.sample("df", JeffreysDf()), fit, scale), obs=y)
    else:
        p = numpyro.sample("power", JeffreysPower())
        constant = jnp.log(2 * scale) + jnp.log(p) / p + jax.lax.lgamma(1 + 1 / p)
        numpyro.factor("y", -jnp.sum(jnp.abs((y - fit) / scale) ** p) / p - len(y) * constant)


@functools.partial(jax.jit, static_argnames=("name", "num_chains"))
def theirs(key, x, y, name, num_chains):
    options = {"chain_method": "vectorized", "progress_bar": False}
    mcmc = MCMC(NUTS(model), num_warmup=1000, num_samples=1000, num_chains=num_chains, **options)
    mcmc.run(key, x, y, name)
    return mcmc.get_samples(group_by_chain=True)


def ours(key, x, y, name, num_chains):
    family = FAMILIES[name]
    return jaxrobust.sample_regression(key, x, y, family=family, num_chains=num_chains).by_chain()


def effective_rate(method, seed, *arguments):
    """The worst parameter's bulk ESS a second, warm-up included."""
    start = time.perf_counter()
    draws = jax.block_until_ready(method(jax.random.key(seed), *arguments))
    taken = time.perf_counter() - start
    return min(jaxrobust.ess_bulk(np.asarray(a)).min() for a in draws.values()) / taken


def compare(n, k, name, repeats):
    on_cpu = jax.default_backend() == "cpu"
    cpu_counts, gpu_counts, targets = SIZES[n, k]
    x, y = data(n, k, name)
    x, y = (x, y) if on_cpu else (jnp.asarray(x), jnp.asarray(y))
    print(
        f"\n{name}, n = {n}, {k} coefficients: ESS/s\n  {'chains':>8}{'gibbs':>12}{'NumPyro':>12}"
    )
    best = np.zeros(2)
    for count in cpu_counts if on_cpu else gpu_counts:
        # The first turn compiles. The methods alternate, so that a busy spell falls on both.
        rates = [
            [effective_rate(method, seed, x, y, name, count) for method in (ours, theirs)]
            for seed in range(repeats + 1)
        ]
        rates = np.median(rates[1:], axis=0)
        print(f"  {count:8}{rates[0]:12,.0f}{rates[1]:12,.0f}", flush=True)
        best = np.maximum(best, rates)
    ratio = best[0] / best[1]
    return verdict(
        "speed over NumPyro", ratio, targets[name] if on_cpu else GPU_TARGET, at_least=True
    )


def response_cost(n, k, name, num_chains, repeats):
    """The time of a loop that changes the response before each step, over that of a plain one."""
    x, y = data(n, k, name)
    problem = jaxrobust.prepare_regression(x, y, family=FAMILIES[name])
    shifts = 0.01 * np.random.default_rng(1).normal(size=n)

    def chain(changes, key):
        def advance(carry, key):
            own, state = problem, carry[0]
            if changes:
                own, state = problem.with_response(y + state.parameters.log_scale * shifts, state)
            return (gibbs.step(key, state, own.target)[0], jnp.maximum(carry[1], own.status)), None

        first = gibbs.init(key, problem.target, 300), problem.status
        return jax.lax.scan(advance, first, jax.random.split(key, 2000))[0]

    def seconds(loop):
        start = time.perf_counter()
        assert not loop(keys)[1].any()
        return time.perf_counter() - start

    keys = jax.random.split(jax.random.key(0), num_chains)
    loops = [jax.jit(jax.vmap(functools.partial(chain, changes))) for changes in (True, False)]
    ratios = [seconds(loops[0]) / seconds(loops[1]) for _ in range(repeats + 1)]
    label = f"{name}, n = {n}: a step with a new response, in steps"
    return verdict(label, np.median(ratios[1:]), MAX_RESPONSE_COST)


def large_run(name):
    """Print the time, memory and distance from a float64 maximum of a default fit of many rows."""
    x, y = data(10**5, 20, name)
    start = time.perf_counter()
    posterior = jaxrobust.sample_regression(jax.random.key(0), x, y, family=FAMILIES[name])
    taken, peak = time.perf_counter() - start, peak_gigabytes()
    rate = effective_rate(ours, 1, x, y, name, 4)
    assert posterior.ok.all()
    with jax.enable_x64():
        fit = jaxrobust.fit_regression(x, y, family=FAMILIES[name])
    gaps = [
        np.abs(np.median(a, axis=0) - fit.estimate[part]) / fit.standard_error[part]
        for part, a in posterior.draws.items()
    ]
    print(json.dumps([taken, rate, peak, max(map(np.max, gaps))]))


def fresh_processes(baseline):
    print("\nFresh processes, default settings")
    start = time.perf_counter()
    assert in_fresh_process("-c", SCHOOL) == 0
    met = [verdict("seconds for the school fit", time.perf_counter() - start, MAX_COLD_SECONDS)]
    for name in FAMILIES:
        taken, rate, peak, gap = in_fresh_process(__file__, "--large", name)
        print(
            f"  {name}, n = 100000, 20 coefficients: {taken:.0f} s at first, then {rate:,.0f} ESS/s"
        )
        if baseline:
            before = in_fresh_process(__file__, "--large", name, checkout=baseline)[1]
            met.append(
                verdict("  speed over the baseline", rate / before, OVER_BASELINE, at_least=True)
            )
        met.append(verdict("  peak GB", peak, MAX_GIGABYTES))
        met.append(verdict("  standard errors from the float64 maximum", gap, MAX_STANDARD_ERRORS))
    return all(met)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--repeats", type=int, default=3, help="timed calls; the median counts")
    parser.add_argument("--large", choices=FAMILIES, help=argparse.SUPPRESS)
    parser.add_argument("--baseline", help="a checkout of release 0.1.0, to time on many rows")
    arguments = parser.parse_args()
    if arguments.large:
        return large_run(arguments.large)
    announce()
    met = [fresh_processes(arguments.baseline)]
    met += [compare(n, k, name, arguments.repeats) for n, k in SIZES for name in FAMILIES]
    print("\nIn a loop of one's own, 4 chains")
    met += [response_cost(n, k, name, 4, arguments.repeats) for n, k in SIZES for name in FAMILIES]
    return 0 if all(met) else "\nSome targets were missed."


if __name__ == "__main__":
    sys.exit(main())
