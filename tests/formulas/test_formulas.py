"""Formulas, against formulaic's own matrices and against columns built by hand."""

import formulaic
import jax
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import jaxrobust
from fits import frame, made_up
from jaxrobust.formulas import variables
from jaxrobust.formulas.fits import learn
from matrices import columns, design
from optional import polars as pl

KEY = jax.random.key(0)


@pytest.mark.parametrize(
    "formula",
    [
        "y ~ x + I(x**2) + `a b`",
        "y ~ g * h",
        "y ~ 0 + g + g:x",
        "y ~ g:h",
        "y ~ (x + g + h)**3",
        "y ~ g / x - 1",
        "y ~ C(k) * center(x)",
        "y ~ scale(np.log(x)) + {`a b` / x % 2}",
        "y ~ poly(x, 3) * g",
        "y ~ bs(x, df=6) + bs(`a b`, degree=2)",
        "y ~ C(g, contr.treatment('west')) + np.maximum(x, 2) + np.sin(np.pi * x)",
        "y ~ I(center(x) ** 2 * scale(`a b`))",
        "y ~ C(g, contr.sum) * C(h, Sum) + bs(x, knots=[2, 3], lower_bound=0)",
        "y ~ .",
    ],
)
def test_columns_are_formulaics_on_fitted_and_new_rows(formula):
    data = frame()
    expected = formulaic.model_matrix(formula, data).rhs
    new = data[5:9].drop(columns="y")
    for ours, theirs in (
        (columns(formula, data), expected),
        (columns(formula, data, new), expected.model_spec.get_model_matrix(new)),
        (columns(formula, pl.from_pandas(data), new.to_dict("list")), expected[5:9]),
    ):
        theirs = theirs.drop(columns="Intercept", errors="ignore")
        assert list(ours.columns) == list(theirs.columns)
        assert_allclose(ours, theirs, atol=1e-12)


def test_integers_do_not_overflow_and_offsets_keep_their_digits():
    steps = np.arange(20)
    data = pd.DataFrame(
        {"y": steps, "small": (100 + steps).astype("int8"), "time": 1_700_000_000_000 + steps}
    )
    found = columns("y ~ I(small**2) + I(time**2) + I(small**-1) + center(time)", data).to_numpy()
    exact = [
        [(100 + i) ** 2, (1_700_000_000_000 + i) ** 2, 1 / (100 + i), i - 9.5] for i in range(20)
    ]
    assert_allclose(found, np.array(exact, float), rtol=1e-15)
    for moved in data.time, steps * 1e-120, steps * 1e120:
        for term in "poly(t, 4)", "scale(t)", "ns(t, 19)", "cr(t, 20)":
            near, far = (columns(f"y ~ {term}", data.assign(t=t)) for t in (steps, moved))
            assert_allclose(far, near, atol=1e-12)


def test_categories_keep_a_declared_order_and_lose_unused_levels():
    data, order = frame(), ["west", "unused", "north", "east"]
    declared = data.assign(g=pd.Categorical(data.g, order))
    polars = pl.from_pandas(data)
    for table in declared, polars.cast({"g": pl.Enum(order)}):
        assert list(columns("y ~ g", table)) == ["g[T.north]", "g[T.east]"]
    assert list(columns("y ~ g", polars.cast({"g": pl.Categorical}))) == ["g[T.north]", "g[T.west]"]
    assert_array_equal(columns("y ~ C(k)", data, {"k": [11.0, 9.0]}), [[0, 1], [0, 0]])
    found = columns("y ~ I(g == 'east') + C(x > 3)", data)
    assert_array_equal(found, np.c_[data.g == "east", data.x > 3])
    assert found.columns[1] == "C(x > 3)[T.True]"


ODD_NAMES = "a.b,x/y,class,yield,log,2019,o,it's,$ (µg),a~b,area (m²),dose (µg),µg,np.pi"


@pytest.mark.parametrize("name", ODD_NAMES.split(","))
def test_any_column_name_can_be_quoted(name):
    data = frame().rename(columns={"x": name})
    formula, x = f"y ~ `{name}` + I(Q({name!r}) ** 2) + log(`{name}`)", data[name]
    assert variables(formula) == ("y", name)
    assert_allclose(columns(formula, data), np.c_[x, x**2, np.log(x)])
    assert name not in columns(f"y ~ . - `{name}` + log(`{name}`)", data)


def test_names_from_r_and_keywords_need_no_quotes():
    names = {"y": "yield", "x": "Sepal.Length", "k": "class", "a b": "X.1"}
    data = frame()
    found = columns(
        "exp(yield) ~ log(Sepal.Length) + C(`class`) + I(X.1 * 1.e1 * (g == 'east'))",
        data.rename(columns=names),
    )
    assert list(found)[:3] == ["log(Sepal.Length)", "C(`class`)[T.10]", "C(`class`)[T.11]"]
    product = 10 * data["a b"] * (data.g == "east")
    assert_allclose(found, np.c_[np.log(data.x), data.k == 10, data.k == 11, product])


def with_booleans():
    data = frame()
    return data.assign(f=data.h == "on", e=data.k > 9).join(pd.get_dummies(data.g))


def projection(matrix):
    return matrix @ np.linalg.pinv(matrix)


@pytest.mark.parametrize(
    "terms", ["f:x", "0 + f", "f:e", "f:g", "f / x", "f * x", "I(center(x) > 0):k", "e + f:e:x"]
)
def test_booleans_span_what_they_do_in_patsy(terms):
    data = with_booleans()
    expected = np.asarray(pytest.importorskip("patsy").dmatrix(terms, data))
    for table in data, pl.from_pandas(data), data.astype({"f": "boolean", "e": object}):
        found = design(f"y ~ {terms}", table)
        assert found.shape == expected.shape
        assert_allclose(projection(found), projection(expected), atol=1e-10)
    assert_allclose(design(f"y ~ {terms}", data, data[3:4]), found[3:4])


def test_a_boolean_stays_one_column_where_a_second_adds_nothing():
    data = with_booleans()
    found = columns("y ~ f:x", data)
    assert list(found) == ["f[False]:x", "f[True]:x"]
    assert_array_equal(found, np.c_[~data.f * data.x, data.f * data.x])
    for terms in "f + x + f:x", "east + north + west", "east:x + north:x + west:x":
        assert list(columns(f"y ~ {'0 + ' * ('east' in terms)}{terms}", data)) == terms.split(" + ")
    hinge = columns("y ~ x + I(x > 3):I(x - 3)", data)
    assert_allclose(hinge, np.c_[data.x, np.maximum(data.x - 3, 0)])


@pytest.mark.parametrize("cell", [("west", "on"), ("east", "on"), ("east", "off")])
@pytest.mark.parametrize(
    "terms", ["g * h", "0 + g:h", "g / h + x", "g * f", "g * h * bs(x, df=2, degree=1)", "g*h*e"]
)
def test_an_empty_cell_is_named_and_the_rest_is_fitted(terms, cell):
    whole = with_booleans()
    inside = (whole.g == cell[0]) & (whole.h == cell[1])
    data, formula = whole[~inside], f"y ~ {terms}"
    with pytest.warns(jaxrobust.ReliabilityWarning, match=f"no row where g is '{cell[0]}' and"):
        fitted, intercept = learn(formula, None, data)
    found = np.c_[np.ones((len(data), int(intercept))), fitted.arguments(data)[0]]
    expected = formulaic.model_matrix(terms, data).to_numpy(float)
    assert found.shape[1] == np.linalg.matrix_rank(expected)
    assert_allclose(projection(found), projection(expected), atol=1e-9)
    with pytest.raises(ValueError, match=f"g is '{cell[0]}' and .* cannot predict"):
        fitted.arguments(whole[inside].assign(x=3))


def test_a_saved_fit_with_an_empty_cell_predicts_the_other_cells_means(tmp_path):
    data = with_booleans().query("not (f and e)")
    with pytest.warns(jaxrobust.ReliabilityWarning, match=r"leaves out f\[T.True\]:e\[T.True\]"):
        jaxrobust.save(made_up("y ~ f * e", data), tmp_path / "fit.nc")
    posterior, means = jaxrobust.load(tmp_path / "fit.nc"), data.groupby(["f", "e"]).y.mean()
    found = jaxrobust.predict(KEY, posterior, means.reset_index(), noise=False)
    assert_allclose(found.mean(axis=0), means, atol=0.03)
    with pytest.raises(ValueError, match="f is 'True' and e is 'True'"):
        jaxrobust.predict(KEY, posterior, {"f": [True], "e": [True]})


def test_an_empty_cell_excuses_no_other_collinearity():
    data = frame().query("not (g == 'west' and h == 'on')")
    with pytest.warns(jaxrobust.ReliabilityWarning), pytest.raises(ValueError, match="collinear"):
        jaxrobust.sample_formula(KEY, "y ~ g * h + I(h == 'on')", data)


@pytest.mark.parametrize(
    ("formula", "message"),
    [
        ("y ~ x + x**2", r"write I\(x\*\*2\)"),
        ("y ~ I(x^2)", "a power is written"),
        ("y ~ xx", "no column 'xx'; did you mean 'x'"),
        ("y ~ log(x - 3)", r"log\(x - 3\) is not finite in row 0"),
        ("y ~ I(log(x - 3) > 0)", "not finite in row 0"),
        ("y ~ I(9**9**9**9 * x)", "not finite"),
        ("y ~ log(g)", "holds categories"),
        ("g ~ x", "must be one column of numbers"),
        ("y + x ~ g", "one response"),
        ("x + g", "no response"),
        ("y ~ x | g", "several parts"),
        ("y ~ x + (", "cannot be read"),
        ("y ~ 2:x", "not a term"),
        ("y ~ C(x)", "a category for every row"),
        ("y ~ C(x > 0)", "one category"),
        ("y ~ I(g == 'East')", "never 'East'"),
        ("y ~ poly(k, 3)", "more than 3 different values"),
        ("y ~ poly(x, 2, raw=True)", "unexpected keyword"),
        ("y ~ C(g, contr.helmert)", "not allowed"),
        ("y ~ ns(k, 6)", "ties make two knots coincide"),
        ("y ~ ns(x, knots=[2, 9])", "strictly between the boundary knots"),
        ("y ~ ns(x, df=5, knots=[2])", "make df=2"),
        ("y ~ ns(x, 3, intercept=True)", "unexpected keyword"),
        ("y ~ ns(x, 3, Boundary.knots=1)", "two different boundary knots"),
        ("y ~ ns(x, 10**9)", "must be a constant"),
        ("y ~ ns(x, 1000000000)", "at most 2000"),
        ("y ~ bs(x, knots=k)", "must be a constant"),
        ("y ~ poly(x, 2, raw=TRUE)", "keyword argument 'raw'"),
        ("y ~ factor(k)", "makes categories"),
        ("y ~ g * offset(x)", "cannot be in an interaction"),
        ("y ~ I(2 * offset(x))", "a term of its own"),
        ("y ~ offset(g)", "holds categories"),
        ("y ~ x + (1|g)", "clusters='g'.*NumPyro"),
        ("y ~ (0 + x | g) + x", "clusters='g'.*NumPyro"),
        ("y ~ x + (1 || h/g)", "clusters='h'.*NumPyro"),
        ("y ~ . - C(g)", "removes nothing"),
        ("y ~ C(g) + x - g", "removes nothing"),
        ("y ~ log(`x`) - log(x)", "removes nothing"),
        ("y ~ x - k", "removes nothing"),
        ("y ~ x + -k", "removes nothing"),
        ("y ~ -k + x", "removes nothing"),
        ("y ~ . - (C(g))", "removes nothing"),
        ("y ~ x + y", "y is the response"),
        ("y ~ I(x.mean())", "not allowed"),
        ("y ~ np.cumsum(x)", "not allowed"),
        ("y ~ I(x[0])", "not allowed"),
        ("y ~ np.log(x, x)", "not allowed"),
        ("y ~ I(" + "-" * 100 + "x)", "nested"),
    ],
)
def test_bad_formulas_are_refused_by_cause(formula, message):
    with pytest.raises(ValueError, match=message):
        jaxrobust.sample_formula(KEY, formula, frame())


def test_missing_rows_and_stray_words_are_errors():
    school = jaxrobust.datasets.school()
    with pytest.raises(
        ValueError, match=r"'expenditure' is missing in row 49 .*Wisconsin.*g=.drop"
    ):
        jaxrobust.sample_formula(KEY, "expenditure ~ income", school)
    with pytest.raises(ValueError, match="'g' is missing in row 1"):
        columns("y ~ g", pl.DataFrame({"y": [1, 2, 3], "g": ["a", None, "b"]}))
    data = frame().astype({"x": object})
    data.loc[7, "x"] = "n.a."
    with pytest.raises(ValueError, match=r"'x' looks numeric.*'n\.a\.' in row 7"):
        columns("y ~ x", data)
    assert columns("y ~ g", frame().assign(x=np.nan)).shape == (60, 2)


def test_new_frames_are_encoded_as_the_fitted_one():
    data = frame()
    posterior = made_up("y ~ center(x) + g", data, scale="~ h")
    new = pl.DataFrame({"h": ["on"], "g": ["west"], "x": [2.0]})
    fitted = jaxrobust.predict(KEY, posterior, new, noise=False)
    assert_allclose(fitted[:, 0], posterior.draws["coef"] @ [1, 2 - data.x.mean(), 0, 1])
    for bad, message in [
        (new.with_columns(g=pl.lit("south")), "'south' in row 0, which the fit never saw"),
        (new.with_columns(x=pl.lit("two")), "holds categories"),
        (new.with_columns(x=float("nan")), "missing in row 0"),
        (new.drop("h"), "no column 'h'"),
    ]:
        with pytest.raises(ValueError, match=message):
            jaxrobust.predict(KEY, posterior, bad)
    with pytest.raises(ValueError, match=r"does not extrapolate.* ns\("):
        columns("y ~ bs(x)", data, {"x": [6.0]})
    with pytest.raises(TypeError, match="one frame"):
        jaxrobust.outlier_weights(posterior, data, data.y)
    level = made_up("y ~ 1", data)
    shapes = [jaxrobust.predict(KEY, level, a, noise=False).shape for a in (None, new[[0, 0]])]
    assert shapes == [(4000, 1), (4000, 2)]


@pytest.mark.slow
def test_formula_fits_compose_and_predict_quantiles():
    data = frame()
    posterior = jaxrobust.sample_quantile_formula(KEY, "y ~ x + h", data, [0.25, 0.75])
    found = jaxrobust.predict(KEY, posterior, {"x": [2, 3], "h": ["on", "off"]})
    assert_allclose(found, posterior.draws["coef"] @ np.array([[1, 2, 1], [1, 3, 0]]).T)

    def fitted(key):
        fit = jaxrobust.sample_formula(key, "y ~ x", data, scale="~ h")
        return jaxrobust.predict(key, fit, data[:2], noise=False), jaxrobust.loo(fit, data).elpd

    (ours, elpd), (eager, expected) = jax.jit(jax.vmap(fitted))(KEY[None]), fitted(KEY)
    assert_allclose(ours[0].mean(axis=0), eager.mean(axis=0), atol=0.15 * eager.std(axis=0).min())
    assert abs(elpd[0] - expected) < 0.5
