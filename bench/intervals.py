"""Measure 95% intervals and regions that rest on few rows: python bench/intervals.py [TABLE ...]

Each line gives, over the cells that it sums up, the least and the mean coverage of what `summary`
states, the least coverage of the draws' own interval, of the HPD interval and of both confidence
regions, the share of infinite ends, and the finite intervals' width over that of the draws' own.
`--cells` prints every cell too. Where the posterior's law is known, NumPy draws from it.
"""

import argparse
import collections
import functools
import itertools
import sys
import warnings

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
from scipy import stats

import jaxrobust
from jaxrobust.bootstrap.model import FunctionalModel
from jaxrobust.core import design
from jaxrobust.location.posterior import LocationModel
from jaxrobust.quantile_regression.loadings import deciding_rows
from jaxrobust.quantile_regression.posterior import QuantileRegressionModel

TARGET = 0.9
LEVELS = np.array([0.01, 0.02, 0.05, 0.1, 0.25, 0.5, 0.75, 0.9, 0.95, 0.98, 0.99])
LAWS = {"normal": stats.norm(), "lognormal": stats.lognorm(1)}
Cell = collections.namedtuple("Cell", "line name posteriors truth")


def batch_of(draws, model):
    """Posteriors with ``(sets, draws, ...)`` draws that all have the same model."""
    model = jax.tree.map(lambda a: np.broadcast_to(a, (len(draws), *np.shape(a))), model)
    return jaxrobust.Posterior({"x": draws}, np.zeros(draws.shape[:2], "int32"), model, 1, 0, None)


def quantile_draws(rng, law, n, level, shape):
    """The number of rows below a Bayesian-bootstrap quantile is Binomial(n - 1, level)."""
    rows = np.sort(law.rvs((shape[0], n), random_state=rng))
    return np.take_along_axis(rows, rng.binomial(n - 1, level, shape), axis=1)


def column(rng, sets, draws):
    law = LAWS["lognormal"]
    for n, level in itertools.product((10, 20, 30, 50, 100, 200, 400, 1000), LEVELS):
        model = LocationModel(
            estimate=0.0,
            estimate_status=0,
            u=np.array([2 * level - 1]),
            num_observations=float(n),
            p=2.0,
            concentration=0.0,
        )
        values = quantile_draws(rng, law, n, level, (sets, draws))[..., None]
        yield Cell(f"n = {n}", level, batch_of(values, model), law.ppf([level]))


def categories(rng, sets, draws):
    """``y ~ g`` fits each category's own quantile, and those are independent."""
    law, sizes = LAWS["normal"], (1, 2, 3, 4, 6, 7, 10, 15, 30)
    for m, n, level in itertools.product(sizes, (60, 1000), LEVELS[[0, 3, 4, 5, 6, 7, 10]]):
        x = design.whiten("x", 1.0 * (np.arange(n) < m)[:, None], None, True)
        rows = deciding_rows(x, None, np.eye(2))
        model = QuantileRegressionModel(
            estimate=0.0,
            estimate_status=0,
            levels=np.array([level]),
            num_observations=float(n),
            intercept=True,
            concentration=0.0,
            deciding_rows=rows[0],
            like_quantile=rows[1],
        )
        base, own = (quantile_draws(rng, law, a, level, (sets, draws)) for a in (n - m, m))
        values = np.stack([base, own - base], axis=-1)[:, :, None]
        truth = np.array([[law.ppf(level), 0]])
        yield Cell(f"{m} rows", f"{n} {level}", batch_of(values, model), truth)


def clusters(rng, sets, draws):
    """Means of two columns. Clusters have 10 rows each, or from 2 to 30."""
    for count, equal in itertools.product((3, 4, 5, 10, 20, 30), (True, False)):
        sizes = np.full(count, 10) if equal else np.geomspace(2, 30, count).round()
        means = rng.normal(size=(sets, count, 2)) * np.sqrt(1 + 1 / sizes)[:, None]
        weights = rng.standard_exponential((sets, draws, count), np.float32) * sizes
        model = FunctionalModel(
            estimate=0.0,
            estimate_status=0,
            num_observations=float(count),
            concentration=0.0,
            num_effective=sizes.sum() ** 2 / (sizes**2).sum(),
        )
        values = weights @ means / weights.sum(axis=-1, keepdims=True)
        yield Cell(f"{count} clusters", equal, batch_of(values, model), np.zeros(2))


def sampled(rng, sets, sample):
    """``sets`` posteriors from the package's own sampler."""
    each = [sample(jax.random.key(rng.integers(2**31))) for _ in range(sets)]
    return jax.tree.map(lambda *a: np.stack(a), *each)


def subgroups(rng, sets, draws):
    """Least squares on a dummy and a predictor, as a statistic and as a minimizer."""

    def statistic(rows, weights):
        x, y = rows
        return {"x": jnp.linalg.lstsq(x * weights[:, None] ** 0.5, y * weights**0.5)[0]}

    def loss(params, row):
        return (row[1] - row[0] @ params["x"]) ** 2

    truth = np.array([0.0, 2.0, 1.0])
    samplers = {
        "statistic": functools.partial(jaxrobust.bayesian_bootstrap, statistic=statistic),
        "minimizer": functools.partial(jaxrobust.sample_minimizer, loss=loss, params={"x": truth}),
    }
    for (name, sampler), n in itertools.product(samplers.items(), (40, 300)):
        for m in 1, 2, 3, 5, 10, 20:

            def sample(key, sampler=sampler, n=n, m=m):
                x = np.stack([np.ones(n), rng.permutation(n) < m, rng.normal(size=n)], axis=1)
                return sampler(key, data=(x, x @ truth + rng.normal(size=n)), num_draws=draws)

            yield Cell(f"{name}, {m} rows", n, sampled(rng, sets, sample), truth)


def one_of(posteriors, i, part):
    """The posteriors of level or direction number ``i``, which the model holds as ``part``."""
    (values,) = posteriors.draws.values()
    own = {**vars(posteriors.model), part: getattr(posteriors.model, part)[:, i : i + 1]}
    model = type(posteriors.model)(**own)
    return jaxrobust.Posterior({"x": values[:, :, i : i + 1]}, posteriors.status, model, 1, 0, None)


def regression(rng, sets, draws):
    """A slope on a normal or a lognormal predictor, with normal errors."""
    levels = LEVELS[[0, 2, 3, 5, 6, 9]]
    for n, name in itertools.product((10, 30, 120, 1000), LAWS):

        def sample(key, n=n, name=name):
            x, y = LAWS[name].rvs(n, random_state=rng), rng.normal(size=n)
            return jaxrobust.sample_quantile_regression(key, x, y, levels, num_draws=draws)

        posteriors = sampled(rng, sets, sample)
        for i, level in enumerate(levels):
            truth = np.array([[stats.norm.ppf(level), 0]])
            yield Cell(f"n = {n}, {name}", level, one_of(posteriors, i, "levels"), truth)


def geometric(rng, sets, draws):
    """Two independent columns, with the direction along the first."""
    u = np.array([0, 0.3, 0.5, 0.8, 0.9, 0.98])[:, None] * [1, 0]
    for name, law in LAWS.items():
        truths = jaxrobust.quantile(law.rvs((10**6, 2), random_state=rng), u).value
        for n in 10, 40, 100, 400, 1000:

            def sample(key, n=n, law=law):
                x = law.rvs((n, 2), random_state=rng)
                return jaxrobust.sample_quantile(key, x, u, num_draws=draws)

            posteriors = sampled(rng, sets, sample)
            for i, truth in enumerate(truths):
                yield Cell(f"n = {n}, {name}", u[i, 0], one_of(posteriors, i, "u"), truth[None])


def measure(cell):
    """A row for each entry of the cell's variable."""
    posteriors, truth = cell.posteriors, cell.truth.ravel()
    values = posteriors.draws["x"].reshape(*posteriors.status.shape, -1)
    own = np.quantile(values, [0.025, 0.975], axis=1)
    stated, shortest = (jaxrobust.summary(posteriors, interval=a) for a in ("equal-tailed", "hpd"))
    ends = np.array([stated.lower, stated.upper])

    def coverage(lower, upper):
        return ((lower <= truth) & (truth <= upper)).mean(axis=0)

    finite = ~stated.unbounded
    with np.errstate(all="ignore"):
        width, own_width = (np.where(finite, b - a, 0).sum(axis=0) for a, b in (ends, own))
        found = {
            "stated": coverage(*ends),
            "own": coverage(*own),
            "hpd": coverage(shortest.lower, shortest.upper),
            "infinite": np.isinf(ends).mean(axis=(0, 1)),
            "width": width / own_width,
        }
    for kind in "ellipsoid", "box":
        region = jaxrobust.confidence_region(posteriors, kind=kind)
        given = ~np.isnan(region.radius)  # The rest are refused, for too few rows in all.
        found[kind] = region.contains(cell.truth)[given].mean() if given.any() else np.nan
    return pd.DataFrame({"line": cell.line, "cell": str(cell.name), **found})


TABLES = {
    table.__name__: table
    for table in (column, categories, clusters, subgroups, regression, geometric)
}
LINES = {
    "least": ("stated", "min"),
    "mean": ("stated", "mean"),
    **{name: (name, "min") for name in ("own", "hpd", "ellipsoid", "box")},
    "infinite": ("infinite", "mean"),
    "width": ("width", "mean"),
    "widest": ("width", "max"),
}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tables", nargs="*", default=list(TABLES), help=", ".join(TABLES))
    parser.add_argument("--replicates", type=int, default=1000, help="data sets in each cell")
    parser.add_argument("--draws", type=int, default=400)
    parser.add_argument("--cells", action="store_true")
    arguments = parser.parse_args()
    warnings.simplefilter("ignore", jaxrobust.ReliabilityWarning)
    missed = 0
    for name in arguments.tables:
        rng = np.random.default_rng(list(name.encode()))
        cells = pd.concat(map(measure, TABLES[name](rng, arguments.replicates, arguments.draws)))
        for shown in [cells] * arguments.cells + [cells.groupby("line", sort=False).agg(**LINES)]:
            print(f"\n{name}\n{shown.to_string(float_format='{:.3f}'.format)}", flush=True)
        missed += (cells[["stated", "hpd", "ellipsoid", "box"]] < TARGET).any(axis=1).sum()
    if missed:
        sys.exit(f"{missed} entries MISSED a coverage of {TARGET:.0%}.")


if __name__ == "__main__":
    main()
