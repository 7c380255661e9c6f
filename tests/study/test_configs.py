"""Configurations: what they expand to, what is refused, and the laws that they name."""

from pathlib import Path

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import stats

import jaxrobust
from jaxrobust.study import cells, grid, laws, methods

CONFIGS = Path(__file__).parents[2] / "configs"


def test_the_shipped_configs_expand():
    sizes = {path.stem: len(cells.read(path).cells) for path in CONFIGS.glob("*.toml")}
    assert sizes == {
        "quick": 6,
        "medians": 90,
        "quantiles": 12,
        "exponential-power": 28,
        "student-t": 30,
        "trimming": 18,
    }


def test_a_cells_data_do_not_depend_on_the_rest_of_the_grid():
    small = cells.parse("n = 30")
    large = cells.parse('n = [20, 30]\nmethod = ["mean", "plain"]\nnum_replicates = 5')
    keys = [grid.key_of(large, cell) == grid.key_of(small, small.cells[0]) for cell in large.cells]
    assert keys == [False, False, True, True]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("n = 50\nnum_replicate = 5", "Unknown key 'num_replicate'; did you mean 'num_replicates'"),
        ("[[grid]]\nN = 50", "Unknown key 'N'; did you mean 'n'"),
        ("k = 2", "n is missing"),
        ("n = [50, 0]", "n must be a whole number"),
        ("n = 50.5", "n must be a whole number"),
        ("n = []", "n is an empty list"),
        ("n = 50\nseed = -1", "seed must be"),
        ("n = 50\nlevel = 95", "level must be a number"),
        ("n = 50\np = nan", "p must be a number"),
        ('n = 50\ndistribution = "gauss"', "distribution must be one of"),
        ("n = 50\ndf = 3", "df applies to none"),
        ("n = 50\ndirections = [[0.9, 0.9]]", "directions is wrong for k = 2.*norm"),
        ("n = 50\nk = [2, 3]\ndirections = [[0.1, 0.1]]", "directions is wrong for k = 3"),
        ('n = 50\nmethod = "affine"\np = 3\ndistribution = "skewed"', "no truth to cover"),
        ('n = 3\nmethod = "mean"', "n = 3 is too few rows"),
        ('n = 50\nkind = "box"\nnum_draws = 20', "num_draws must be at least 100"),
        (
            'n = 50\nmodel = "regression"\nfamily = "ep"\nprior = "independence"',
            "without shape_max",
        ),
        (f"n = {list(range(9, 200))}\nk = {list(range(1, 99))}", "above the limit"),
        ("n = = 5", "line 1"),
    ],
)
def test_refusals_name_the_key(text, message):
    with pytest.raises(ValueError, match=message):
        cells.parse(text)


def simulate(text):
    return jax.jit(lambda f: f(jax.random.key(0)))(laws.simulator(cells.parse(text).cells[0])[0])


@pytest.mark.parametrize(
    ("name", "cdf"),
    [
        ("normal", stats.norm.cdf),
        ("t", stats.t(3).cdf),
        ("laplace", stats.laplace(scale=0.5**0.5).cdf),
        ("contaminated", lambda x: 0.9 * stats.norm.cdf(x) + 0.1 * stats.norm.cdf(x / 10)),
    ],
)
def test_elliptical_laws(name, cdf):
    x, truth = simulate(f'n = 20000\ncorrelation = 0.5\ndistribution = "{name}"')
    assert stats.kstest(x[:, 0], cdf).pvalue > 1e-3
    assert stats.kstest(x[:, 0] - x[:, 1], cdf).pvalue > 1e-3
    assert not truth.any()


@pytest.mark.slow
def test_a_computed_truth_is_within_its_reported_error():
    (cell,) = cells.parse('n = 100\ndistribution = "skewed"\ndirections = [0.3, 0.4]').cells
    simulator, error = laws.simulator(cell)
    x = np.random.default_rng(0).exponential(size=(2**21, 2)) - 1
    truth = simulator(jax.random.key(0))[1][0]
    pull = ((x - truth) / np.linalg.norm(x - truth, axis=1, keepdims=True)).mean(axis=0)
    assert 0 < error < 0.002
    assert_allclose(pull, [-0.3, -0.4], atol=4 * (error + 2**-11))


def test_the_limit_distance_is_cramer_von_misess():
    z = np.random.default_rng(0).normal(0.3, size=500)
    expected = (stats.cramervonmises(z, "norm").statistic - 1 / 6) / 500
    assert_allclose(jax.jit(methods.limit_distance)(z), expected, rtol=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize(
    "text",
    [
        'model = "regression"\nn = 20\nk = 1\ndistribution = "ep"\npower = 2\nfamily = "normal"',
        'model = "regression"\nn = 400\ndistribution = "ep"\nscale_form = "zzw"\n'
        'method = ["ml", "gibbs"]',
        'n = 200\ndistribution = "skewed"\nmethod = ["hr", "affine"]',
        'n = 200\nprior = "dirichlet"\nkind = "box"\np = [1, 1.5]',
    ],
)
def test_methods_cover_where_theory_says_they_must(text, tmp_path):
    chains = "\nnum_chains = 2\nnum_warmup = 200" * ("regression" in text)
    config = cells.parse(f"{text}\nnum_replicates = 300\nnum_draws = 400{chains}")
    list(grid.run(config, tmp_path, grid.pending(config, tmp_path)))
    table = jaxrobust.load_study(tmp_path)
    assert_allclose(table.coverage, 0.95, atol=4 * (0.95 * 0.05 / 300) ** 0.5)
    assert (table.num_failed <= 3).all()
