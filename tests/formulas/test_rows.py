"""Offsets and dropped rows, against fits to data that were prepared by hand."""

import dataclasses
import functools

import jax
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import jaxrobust
from fits import frame, made_up
from jaxrobust.formulas.fits import learn
from optional import polars as pl

KEY = jax.random.key(0)
FITS = {
    "likelihood": functools.partial(jaxrobust.sample_formula, KEY),
    "mm": functools.partial(jaxrobust.sample_formula, KEY, method="mm"),
    "quantile": functools.partial(jaxrobust.sample_quantile_formula, KEY, levels=[0.25, 0.75]),
}


def dropping(message):
    return pytest.warns(jaxrobust.ReliabilityWarning, match=message)


def test_offsets_add_up_and_reach_predictions():
    data = frame()
    posterior = made_up("y ~ offset(log(x)) + offset(2 * k)", data)
    expected = (np.log(data.x) + 2 * data.k).to_numpy()
    assert posterior.formula.variables == ("x", "k")
    assert_allclose(posterior.formula.offsets(data), expected)
    assert_allclose(posterior.formula.arguments(data)[1], data.y - expected)
    assert_array_equal(posterior.formula.responses(data), data.y)
    fitted = jaxrobust.predict(KEY, posterior, data[["k", "x"]], noise=False)
    assert_allclose(fitted, posterior.draws["coef"] + expected[None])
    assert not made_up("y ~ x", data).formula.offsets(data).any()


def test_an_offset_hides_no_ties():
    rng = np.random.default_rng(0)
    before, change = rng.uniform(1e2, 1e6, 60).round(1), rng.choice([0.1, 0.2, 0.3], 60)
    data = {"before": before, "after": (before + change).round(1)}
    assert len(np.unique(data["after"] - before)) > 3
    assert_array_equal(learn("after ~ offset(before)", None, data)[0].arguments(data)[1], change)
    with pytest.raises(ValueError, match=r"no scale.*response less its offset"):
        FITS["mm"]("after ~ offset(before)", data | {"after": (before + 0.3).round(1)})


def test_an_offset_is_refused_in_the_scale_and_with_a_prior_on_rows():
    with pytest.raises(ValueError, match="cannot be in scale="):
        FITS["likelihood"]("y ~ x", frame(), scale="~ offset(k)")
    prior = jaxrobust.DirichletProcess(1.0, lambda key, shape: jax.random.normal(key, (*shape, 2)))
    with pytest.raises(ValueError, match=r"prior= does not go with offset\(\)"):
        FITS["quantile"]("y ~ x + offset(k)", frame(), prior=prior)


@pytest.mark.slow
@pytest.mark.parametrize("kind", FITS)
def test_a_fit_with_an_offset_is_that_of_the_difference(kind):
    data = frame().assign(y=lambda a: a.y + 10 * a.k)
    ours, theirs = FITS[kind]("y ~ x + offset(10 * k)", data), FITS[kind]("I(y - 10 * k) ~ x", data)
    assert_allclose(ours.draws["coef"], theirs.draws["coef"], atol=1e-9)
    gaps = np.subtract(*(jaxrobust.predict(KEY, a, data, noise=False) for a in (ours, theirs)))
    assert_allclose(gaps, np.broadcast_to(10 * data.k, gaps.shape), rtol=1e-6)
    functions = [lambda *a: jaxrobust.leverage(*a)[["distance", "residual"]]]
    if kind != "quantile":
        functions.append(jaxrobust.outlier_weights)
    if kind == "likelihood":
        functions += [jaxrobust.log_likelihood, lambda *a: jaxrobust.loo(*a).elpd]
        with pytest.raises(ValueError, match="no scale to estimate: less the offset"):
            FITS[kind]("I(1e6 * k + x) ~ x + offset(1e6 * k)", data)
    for function in functions:
        assert_allclose(function(ours, data), function(theirs, data), atol=1e-6)


def test_a_formula_fit_is_the_fit_of_the_columns_of_its_complete_rows():
    whole, formula = jaxrobust.datasets.school().assign(unused=np.nan), "expenditure ~ log(income)"
    with dropping(r"Dropped 1 of 51 rows .*'expenditure' in 1\. .*row 49 .*Wisconsin"):
        by_formula = jaxrobust.sample_formula(KEY, formula, whole, missing="drop")
    school = whole.drop("Wisconsin")
    x, y = np.log(school.income), school.expenditure
    by_arrays = jaxrobust.sample_regression(KEY, x, y)
    assert_array_equal(by_formula.draws["coef"], by_arrays.draws["coef"])
    for function in jaxrobust.log_likelihood, jaxrobust.outlier_weights:
        assert_array_equal(function(by_formula, school), function(by_arrays, x, y))
    assert jaxrobust.summary(by_formula).labels[1] == "coef[log(income)]"
    assert list(by_formula.to_arviz().posterior.coefficient) == ["intercept", "log(income)"]

    assert (by_formula.num_rows, by_formula.formula.num_dropped) == (50, 1)
    assert_array_equal(by_formula.formula.complete(whole), whole.index != "Wisconsin")
    assert by_formula.formula.complete(whole[["income"]]).all()
    assert learn(formula, None, school)[0].complete(whole).all()

    for function in (
        jaxrobust.log_likelihood,
        functools.partial(jaxrobust.contrast, variable="income"),
    ):
        function(by_formula, whole)
        with dropping(r"Left out 1 of 5 rows .*\['expenditure'\].*row 3 .*Wisconsin"):
            function(by_formula, whole[-5:])
        with pytest.raises(ValueError, match=r"Every row is left out .*'expenditure'"):
            function(by_formula, whole.assign(expenditure=np.nan))


def with_gaps():
    data = frame(64).assign(w=np.linspace(1, 2, 64), pair=np.arange(64) // 2, keep=True)
    data = data.astype({"keep": object}).set_axis([f"r{i}" for i in range(64)])
    data.loc["r1", ["x", "y"]] = data.loc["r3", "w"] = data.loc["r5", "x"] = np.nan
    data.loc["r2", "keep"], data.loc[["r4", "r5"], "keep"] = None, False
    return data


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["mm", "quantile"])
def test_options_follow_their_rows_when_others_are_dropped(kind):
    data, options = with_gaps(), {"where": "keep", "weights": "w"}
    complete = data.drop(["r1", "r2", "r3", "r5"])
    expected = FITS[kind]("y ~ center(x)", complete, clusters="pair", **options)
    for table, pairs in (data, list(data.pair)), (pl.from_pandas(data), data.pair.to_numpy()):
        with dropping("Dropped 3 of 62 rows .*'y' in 1, 'x' in 1, 'keep' in 1, 'w' in 1"):
            found = FITS[kind]("y ~ center(x)", table, clusters=pairs, missing="drop", **options)
        assert_array_equal(found.draws["coef"], expected.draws["coef"])
        assert_array_equal(found.formula.complete(table), data.index.isin(complete.index))


def test_errors_name_the_users_rows_after_others_are_dropped():
    data, tenth = with_gaps(), np.arange(64) == 10
    for kind, table, options, message in [
        ("likelihood", data.assign(x=data.x.mask(tenth, np.inf)), {}, "finite in row 10 .*'r10'"),
        ("likelihood", data, {"where": 1 + tenth}, "in row 10 it is 2"),
        ("likelihood", data.assign(y=data.x + 50 * tenth), {}, r"row 10 \(labelled 'r10'\) has y"),
        ("mm", data, {"weights": data.w}, "weights is not finite in row 3"),
        ("quantile", data, {"counts": 1 - 2 * tenth}, "counts is negative in row 10"),
    ]:
        with dropping("Dropped"), pytest.raises(ValueError, match=message):
            FITS[kind]("y ~ x", table, missing="drop", **options)
    with pytest.raises(ValueError, match=r"leaves no row.*'k' in 64"):
        FITS["likelihood"]("y ~ x", data.assign(k=np.nan), scale="~ k", missing="drop")


def test_every_kind_of_term_is_saved(tmp_path):
    data = frame().assign(t=pd.date_range("2020-03-01", periods=60, tz="Europe/Paris"))
    terms = "ns(t, knots='2020-04-01') + I(t > '2020-04-10') + cr(x, 3) + C(g, Sum) + offset(k)"
    posterior = made_up(f"y ~ {terms}", data, "~ t")
    formula = dataclasses.replace(posterior.formula, required=("x",), num_dropped=2)
    jaxrobust.save(dataclasses.replace(posterior, formula=formula), tmp_path / "fit.nc")
    loaded, new = jaxrobust.load(tmp_path / "fit.nc"), data[:3].assign(x=9.0)
    assert {loaded.formula} == {formula}
    assert loaded.formula.origins["t"] == "2020-02-29 23:00:00+00:00"
    assert_array_equal(*(jaxrobust.predict(KEY, a, new, noise=False) for a in (loaded, posterior)))


def test_a_dict_matches_arrays_by_position_and_repeats_single_values():
    data = frame().sample(frac=1, random_state=0)
    posterior = made_up("y ~ x + g", {"y": data.y, "x": data.x.to_numpy(), "g": list(data.g)})
    assert_array_equal(posterior.draws["coef"], made_up("y ~ x + g", data).draws["coef"])
    grid = {"x": [1.0, 2.0], "g": "east"}
    assert_array_equal(
        *(posterior.formula.arguments(a, False)[0] for a in (grid, pd.DataFrame(grid)))
    )
    with pytest.raises(ValueError, match="'x' has 59 rows, but others have 60"):
        FITS["likelihood"]("y ~ x", {"y": data.y, "x": list(data.x[1:])}, missing="drop")
    with pytest.raises(ValueError, match="'g' has no labels"):
        learn("y ~ x + g", None, {"y": data.y, "x": data.x[::-1], "g": list(data.g)})
