"""Size classes: new numbers of rows and draws meet compiled programs, and padding never shows."""

import collections

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pytest
from numpy.testing import assert_allclose

import jaxrobust
from jaxrobust.core import progress, sizes
from samples import student

KEY = jax.random.key(0)
PRIOR = jaxrobust.DirichletProcess(3, dist.Normal(0, 2).expand([2]).to_event(1))
FITS = {
    "median": lambda x, y, **options: jaxrobust.sample_median(KEY, x, **options),
    "regression": lambda x, y, **options: jaxrobust.sample_quantile_regression(
        KEY, x, y, 0.5, **options
    ),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", FITS)
def test_thirty_data_sets_compile_each_program_at_most_three_times(name, caplog):
    rng = np.random.default_rng(0)
    for convert in np.asarray, jax.device_put:
        caplog.clear()
        with jax.log_compiles():
            for n, count in zip(
                np.linspace(40, 400, 30, dtype=int), rng.integers(10, 2500, 30), strict=True
            ):
                x, y = map(convert, (student(rng, n, 2), rng.normal(size=n)))
                (draws,) = FITS[name](x, y, num_draws=int(count)).draws.values()
                assert len(draws) == count
                assert isinstance(draws, type(x))
        names = [text.split()[1] for text in caplog.messages if text.startswith("Compiling")]
        assert max(collections.Counter(names).values(), default=0) <= 3, names


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("median", {}),
        pytest.param("regression", {}, marks=pytest.mark.slow),
        pytest.param("median", {"prior": PRIOR, "affine": True}, marks=pytest.mark.slow),
    ],
)
def test_a_padded_call_gives_the_result_of_a_traced_one(name, options, rank_promotion):
    rng = np.random.default_rng(1)
    x, y = jnp.asarray(student(rng, 20, 2)), jnp.asarray(rng.normal(size=20))
    x = x.at[0].multiply(1e4)  # The row that padding copies.

    def fit(x):
        return FITS[name](x, y, num_draws=1100, **options)

    padded, exact = fit(x), jax.jit(fit)(x)
    assert jax.tree.structure(padded) == jax.tree.structure(exact)
    for found, expected in zip(*map(jax.tree.leaves, (padded, exact)), strict=True):
        assert (found.dtype, found.shape) == (expected.dtype, expected.shape)
        assert_allclose(found, expected, rtol=1e-3, atol=2e-4)


@pytest.mark.parametrize("convert", [np.asarray, jnp.asarray])
def test_a_long_job_runs_in_equal_blocks_of_the_same_draws(convert, monkeypatch):
    x, followed = student(np.random.default_rng(3), 20, 2), []
    monkeypatch.setattr(sizes, "_BLOCK_SECONDS", 1e-9)
    monkeypatch.setattr(progress, "steps", lambda items, _: followed.append(items) or items)
    posterior = jaxrobust.bayesian_bootstrap(KEY, lambda x, w: w @ x, convert(x), num_draws=12_289)
    assert len(followed[0]) > 2
    assert isinstance(posterior.draws, type(convert(x)))
    weights = np.asarray(jaxrobust.draw_weights(KEY, 20, range(12_289)))
    assert_allclose(posterior.draws, weights @ x, atol=1e-5)
    assert posterior.ok.all()


def test_few_classes_for_small_jobs_and_little_padding_for_large_ones():
    assert {sizes.padded_rows(n, 1e-4) for n in range(40, 401)} == {128, 256, 512}
    rng = np.random.default_rng(2)
    for n, seconds in zip(
        10 ** rng.uniform(0, 7, 2000), 10 ** rng.uniform(-3, 3, 2000), strict=True
    ):
        size = sizes.padded_rows(int(n), seconds / int(n)) or int(n)
        assert size >= int(n)
        assert size <= 1.1 * n or (size / int(n) - 1) * seconds <= (2 if n < 513 else 0.25)
