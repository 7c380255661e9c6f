"""Power curves, against the exact power of a z test."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from matplotlib.figure import Figure
from numpy.testing import assert_allclose
from scipy import stats

import jaxrobust
from jaxrobust import Inference, ReliabilityWarning, power_curve

KEY, COUNT, Z = jax.random.key(0), 2000, float(stats.norm.ppf(0.975))
METHODS = {
    "interval": lambda key, x: Inference(x, x - Z, x + Z),
    "$test": lambda key, x: x > 1 + Z,
}


def observe(key, mean):
    return mean + jax.random.normal(key), mean


def run(means):
    return power_curve(KEY, observe, METHODS, means, null=1.0, num_replicates=COUNT)


def test_power_is_exact_and_compiled_once(caplog):
    with jax.log_compiles():
        run([5.0, 6.0])
        curve = run(1 + (effects := np.array([-1, 0, 1, 2.8])))
    assert sum(text.startswith("Compiling jit(_block") for text in caplog.messages) == 1
    above, below, error = stats.norm.sf(Z - effects), stats.norm.sf(Z + effects), 2 / COUNT**0.5
    table = curve.to_frame().set_index("method")
    assert_allclose(
        [table.power["interval"], table.power["$test"]], [above + below, above], atol=error
    )
    assert_allclose(table.coverage["interval"], 0.95, atol=error / 2)
    gain = curve.contrast("interval", "$test")
    assert_allclose(gain.power, table.power["interval"].values - table.power["$test"].values)
    assert_allclose(gain.power_se**2, gain.power * (1 - gain.power) / (COUNT - 1), atol=1e-12)
    ax = jaxrobust.plots.power(curve, ax=Figure().subplots())
    assert_allclose(ax.lines[1].get_xydata(), table.loc["$test", ["setting", "power"]])
    assert [text.get_text() for text in ax.get_legend().texts] == list(METHODS)


def test_an_undefined_fit_rejects_nothing_also_under_jit():
    def curve(sizes):
        def simulate(key, setting):
            return observe(key, setting["size"])

        def fit(key, x):
            return Inference(x, jnp.where(x > 50, jnp.nan, x - 1), x + 1)

        return power_curve(KEY, simulate, fit, {"size": sizes}, num_replicates=8)

    sizes = np.array([10.0, 100.0])
    with pytest.warns(ReliabilityWarning, match="8 of 16 replicates failed"):
        found = curve(sizes)
    for each in found, jax.jit(curve)(sizes):
        table = each.to_frame()[["setting_size", "power", "num_failed"]]
        assert table.values.tolist() == [[10, 1, 0], [100, 0, 8]]


@pytest.mark.parametrize(
    ("message", "fit", "settings"),
    [
        ("one leading axis", METHODS, 1.0),
        ("one leading axis", METHODS, {"a": [1, 2], "b": [1]}),
        ("must be numbers", METHODS, ["a"]),
        ("rejects nothing", lambda key, x: x, [1.0]),
    ],
)
def test_refusals(message, fit, settings):
    with pytest.raises((TypeError, ValueError), match=message):
        power_curve(KEY, observe, fit, settings)
