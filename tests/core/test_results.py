import jax
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import jaxrobust
from jaxrobust import Posterior, Status, summary
from jaxrobust.core.results import Axis

DRAWS = np.random.default_rng(0).normal(size=(1000, 2, 3))


def posterior(draws=DRAWS, status=None, names=("a", "b", "c")):
    status = np.zeros(draws.shape[:-2], np.int32) if status is None else status
    axes = Axis("direction"), Axis("column", names)
    return Posterior({"quantile": draws}, status, None, 1, 10, names, (("quantile", axes),))


def test_statistics_are_numpys():
    table, flat = summary(posterior(), level=0.9), DRAWS.reshape(1000, 6)
    quantiles = np.quantile(flat, [0.05, 0.5, 0.95], axis=0)
    assert_allclose([table.lower, table.median, table.upper], quantiles)
    assert_allclose([table.mean, table.sd], [flat.mean(axis=0), flat.std(axis=0, ddof=1)])
    assert table.to_frame().loc["quantile[1, b]", "95%"] == table.upper[4]
    with pytest.raises(ValueError, match="level must lie"):
        summary(posterior(), level=95)


@pytest.mark.parametrize(("scale", "shift"), [(1, 0), (1e-3, 1.7e9), (1e-20, 0), (1e200, 1e203)])
def test_the_table_shows_the_digits_that_matter(scale, shift):
    table = summary(posterior(scale * DRAWS + shift))
    printed = np.array([line.split()[-5:] for line in str(table).splitlines()[1:-1]], float)
    assert_allclose(printed, table.to_frame().iloc[:, :5], rtol=0, atol=0.01 * scale)


def test_failed_draws_are_counted_and_not_dropped():
    draws, status = DRAWS.copy(), np.zeros(1000, np.int32)
    draws[0], status[:3] = np.nan, (Status.INVALID_INPUT, *[Status.NOT_CONVERGED] * 2)
    table = summary(posterior(draws, status))
    assert table.num_failed == 3
    assert np.isnan(table.median).all()
    assert "1000 draws, 3 failed\n2 of 1000 draws are NOT_CONVERGED" in str(table)


def test_a_batch_is_not_mistaken_for_draws():
    batch = posterior(np.stack([DRAWS, DRAWS + 5]))
    single = summary(posterior()).median
    for summarise in (summary, jax.jit(summary), jax.vmap(summary)):
        table = summarise(batch)
        assert_allclose(table.median, [single, single + 5], atol=1e-5)
        assert table.to_frame().shape == (12, 6)
        assert "2000 draws, 0 failed" in str(table)
    with pytest.raises(ValueError, match="batch"):
        batch.to_arviz()


def test_any_pytree_of_draws_gets_names():
    tree = {"layer": {"bias": DRAWS[:, 0, 0]}, "pair": (DRAWS[:, 0, :2], DRAWS[:, 1, 0])}
    drawn = Posterior(tree, np.zeros(1000, np.int32), None, 1, 10, None)
    assert summary(drawn).labels == ("layer.bias", "pair.0[0]", "pair.0[1]", "pair.1")
    assert drawn.to_arviz().posterior["pair.0"].dims == ("chain", "draw", "pair.0_dim_0")
    assert drawn.by_chain()["pair"][0].shape == (1, 1000, 2)


def test_names_stay_text():
    text = str(summary(posterior(names=("\x1b[2Jgone", "two\nlines", "[bold]größe"))))
    assert "\x1b" not in text
    assert len(text.splitlines()) == 8
    assert "[bold]größe" in text


def test_column_names_reach_the_table_and_arviz():
    series = pd.Series([1.0, 4.0, 2.0], name="height")
    drawn = jaxrobust.sample_median(jax.random.key(0), series, num_draws=10)
    assert "median[height]" in str(summary(drawn))
    assert drawn.to_arviz().posterior["median"].sel(column="height").shape == (1, 10)
    tree = posterior().to_arviz()
    assert tree.posterior["quantile"].dims == ("chain", "draw", "direction", "column")
    assert_array_equal(tree.posterior["quantile"].sel(column="b")[0], DRAWS[..., 1])


def test_a_constant_column_leaves_derivatives_finite():
    def statistics(draws):
        table = summary(posterior(draws))
        return table.mean.sum() + table.sd.sum()

    gradient = jax.jit(jax.grad(statistics))(DRAWS * [1, 1, 0])
    assert_allclose(gradient.sum(axis=0), 1, atol=1e-4)
    assert summary(posterior(DRAWS * [1, 1, 0])).sd[2] == 0
