import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pandas as pd
import pytest

from jaxrobust import (
    DirichletProcess,
    draw_weights,
    median,
    normal_limit,
    quantile,
    sample_median,
    sample_quantile,
    summary,
)

KEY = jax.random.key(0)
X = np.arange(8.0).reshape(4, 2) ** 2
BASE = dist.Normal(jnp.zeros(2), 1)
ENTRIES = {
    "median": median,
    "quantile": lambda x, **options: quantile(x, [0.1, 0.1], **options),
    "sample_median": lambda x, **options: sample_median(KEY, x, **options),
    "sample_quantile": lambda x, **options: sample_quantile(KEY, x, [0.1, 0.1], **options),
    "normal_limit": normal_limit,
}


@pytest.mark.parametrize("entry", ENTRIES)
@pytest.mark.parametrize(
    ("x", "error", "message"),
    [
        (np.where(X == 25, np.nan, X), ValueError, r"x is not finite in row 2, column 1 \(NaN\)"),
        (jnp.where(X == 4, -np.inf, X), ValueError, r"row 1, column 0 \(-inf\)"),
        (np.ma.masked_equal(X, 9), ValueError, "row 1, column 1"),
        ([[1, 2], [3, None]], ValueError, "row 1, column 1"),
        (pd.DataFrame({"a": [1, 2], "b": [1, None]}, dtype="Int64"), ValueError, "column 'b'"),
        (pd.DataFrame({"a": [1, 2], "b": ["1", "2"]}), TypeError, "Column 'b' of x must hold real"),
        (pd.DataFrame(X, columns=["a", "a"]), ValueError, "repeated column names"),
        (pd.DataFrame({"t": pd.to_datetime(["2020-01-01"])}), TypeError, "Column 't'"),
        (X + 1j, TypeError, "real numbers"),
        ([[1, 2], [3]], ValueError, "ragged"),
        (np.empty((0, 2)), ValueError, "empty"),
        (np.empty((3, 0)), ValueError, "empty"),
        (np.ones((2, 3, 2)), ValueError, "shape"),
        (np.broadcast_to(1.0, (2**30, 2)), ValueError, "above the limit"),
    ],
)
def test_bad_data(entry, x, error, message):
    with pytest.raises(error, match=message):
        ENTRIES[entry](x)


@pytest.mark.parametrize("entry", ENTRIES)
@pytest.mark.parametrize("p", [0.5, -2, -np.inf, np.nan])
def test_bad_order(entry, p):
    with pytest.raises(ValueError, match="p must be at least 1"):
        ENTRIES[entry](X, p=p)


@pytest.mark.parametrize(
    ("entry", "name"),
    [("median", "weights"), ("sample_median", "counts"), ("normal_limit", "counts")],
)
@pytest.mark.parametrize(
    ("values", "message"),
    [
        ([1, -1, 1, 1], "is negative in row 1"),
        ([1, 1, np.nan, 1], "is not finite in row 2"),
        ([1, 1, 1, np.inf], "is not finite in row 3"),
        ([0, 0, 0, 0], "is all zero"),
        ([1, 1, 1], r"must have shape \(4,\)"),
    ],
)
def test_bad_weights(entry, name, values, message):
    with pytest.raises(ValueError, match=f"{name} {message}"):
        ENTRIES[entry](X, **{name: values})


@pytest.mark.parametrize(
    ("u", "p", "message"),
    [
        ([1, 0], 2, "q-norm below 1"),
        ([0.6, 0.6], 8, "q-norm below 1"),
        ([0.5, -0.5], np.inf, "gives q = 1, but row 0 has norm 1;"),
        ([0.5, -1], 1, "gives q = inf, but row 0 has norm 1;"),
        ([[0, 0], [0.8, 0.8]], 2, "row 1 has norm 1.13"),
        ([np.nan, 0], 2, "u is not finite"),
        ([0.1, 0.1, 0.1], 2, "u must have shape"),
        (np.empty((0, 2)), 2, "u must have shape"),
        (None, 2, "u must have shape"),
    ],
)
def test_bad_directions(u, p, message):
    for function in (quantile, lambda *a, **options: sample_quantile(KEY, *a, **options)):
        with pytest.raises(ValueError, match=message):
            function(X, u, p=p)


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"num_draws": 0}, ValueError, "num_draws must be at least 1"),
        ({"num_draws": 10.5}, TypeError, "num_draws must be an integer"),
        ({"num_draws": 10**12}, ValueError, "above the limit"),
        ({"batch_size": -1}, ValueError, "batch_size must be at least 1"),
        ({"counts": [1, 0.5, 1, 1]}, ValueError, "not a whole number in row 1"),
        ({"counts": [1e12, 1, 1, 1]}, ValueError, "above the limit"),
        ({"p": "2"}, TypeError, "p must be one real number"),
        ({"mesh": "devices"}, TypeError, "mesh must be"),
        ({"prior": BASE}, TypeError, "prior must be None or a DirichletProcess"),
        ({"prior": DirichletProcess(0, BASE)}, ValueError, "concentration must be above 0"),
        ({"prior": DirichletProcess(1e9, BASE)}, ValueError, "at most"),
        ({"prior": DirichletProcess(1, "normal")}, TypeError, "NumPyro distribution"),
        ({"prior": DirichletProcess(1, dist.Normal())}, ValueError, r"event shape \(2,\)"),
    ],
)
def test_bad_options(options, error, message):
    with pytest.raises(error, match=message):
        sample_median(KEY, X, **options)


@pytest.mark.parametrize(
    ("name", "call"),
    [
        ("p", lambda a: median(X, p=a)),
        ("affine", lambda a: median(X, affine=a > 0)),
        ("num_draws", lambda a: sample_median(KEY, X, num_draws=a)),
        ("concentration", lambda a: sample_median(KEY, X, prior=DirichletProcess(a, BASE))),
    ],
)
def test_traced_options(name, call):
    with pytest.raises(TypeError, match=f"{name} must be static"):
        jax.jit(call)(2)


@pytest.mark.parametrize("p", [1, np.inf])
def test_no_normal_limit_without_curvature(p):
    with pytest.raises(ValueError, match="normal_limit needs 1 < p < inf"):
        normal_limit(X, p=p)


@pytest.mark.parametrize("entry", [name for name in ENTRIES if name != "normal_limit"])
@pytest.mark.parametrize(
    ("x", "options", "error", "message"),
    [
        (X, {"affine": 1}, TypeError, "affine must be False, True or 3 integer row numbers"),
        (X, {"affine": None}, TypeError, "affine must be False, True or"),
        (X, {"affine": [0.0, 1.0, 2.0]}, TypeError, "integer row numbers"),
        (X, {"affine": [True, True, True, False]}, TypeError, "integer row numbers"),
        (X, {"affine": [0, 1]}, ValueError, r"affine must have shape \(3,\)"),
        (X, {"affine": [0, 1, 4]}, ValueError, "affine holds row 4"),
        (X, {"affine": [0, 1, -1]}, ValueError, "affine holds row -1"),
        (X, {"affine": [0, 1, 1]}, ValueError, "affine repeats a row"),
        (X[:3], {"affine": True}, ValueError, "needs at least 4 rows"),
    ],
)
def test_bad_subsets(entry, x, options, error, message):
    with pytest.raises(error, match=message):
        ENTRIES[entry](x, **options)


@pytest.mark.parametrize("options", [{"affine": True}, {"p": np.inf}])
def test_too_many_linked_columns(options):
    with pytest.raises(ValueError, match="above the limit of 256"):
        median(np.zeros((300, 257)), **options)


def test_concrete_input_is_checked_inside_jit():
    with pytest.raises(ValueError, match="x is not finite in row 0"):
        jax.jit(lambda key: sample_median(key, [[np.nan, 1.0]]))(KEY)


def test_pandas_labels_in_another_order():
    x = pd.DataFrame(X, columns=["a", "b"])
    with pytest.raises(ValueError, match="u has the same labels in another order"):
        quantile(x, pd.Series({"b": 0.5, "a": 0}))
    with pytest.raises(ValueError, match="counts has the same labels in another order"):
        sample_median(KEY, x, counts=x["a"].sort_values(ascending=False))


def test_other_bad_arguments():
    with pytest.raises(TypeError, match="key must be a JAX PRNG key"):
        sample_median(0, X)
    with pytest.raises(ValueError, match="key must be one key"):
        sample_median(jax.random.split(KEY), X)
    with pytest.raises(ValueError, match="vector of draw numbers"):
        draw_weights(KEY, 4, 10)
    with pytest.raises(ValueError, match="entry 1 is -1"):
        draw_weights(KEY, 4, [0, -1])
    with pytest.raises(TypeError, match="must be a Posterior"):
        summary(X)
