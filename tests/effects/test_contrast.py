"""Average differences and slopes, against brute force by ``predict`` and against calculus."""

import dataclasses

import jax
import numpy as np
import pandas as pd
import pytest

import jaxrobust as jr
from fits import frame, made_up
from jaxrobust.formulas import expressions, jacobian
from jaxrobust.formulas.columns import Columns
from jaxrobust.formulas.fits import learn

KEY = jax.random.key(0)
DATA = frame().assign(
    flag=lambda d: d["a b"] > 0,
    w=lambda d: d.x**2,
    day=lambda d: pd.Timestamp("2024-01-01") + pd.to_timedelta(d.x * 100, "D"),
)


def fitted(posterior, data):
    return jr.predict(KEY, posterior, data, noise=False)


def values(result):
    (draws,) = result.draws.values()
    return draws


@pytest.mark.parametrize(
    ("formula", "variable", "a", "b", "options"),
    [
        ("y ~ g * x * h", "g", ["north", "west"], "east", {}),
        ("y ~ 0 + h:C(g, contr.sum):bs(x, df=3)", "g", ["north", "west"], "east", {}),
        ("y ~ C(g, contr.treatment('west')) + x", "g", ["east", "north"], "west", {}),
        ("y ~ I(x * (g == 'west')) + h", "g", ["north", "west"], "east", {}),
        ("y ~ C(k) + k:x + offset(k / x)", "k", [10, 11], 9, {}),
        ("y ~ flag * x", "flag", [True], False, {}),
        ("y ~ x + I(x > 3):g", "x", [4], 2.5, {"between": (4, 2.5)}),
    ],
)
def test_differences_are_those_of_predictions(formula, variable, a, b, options):
    posterior = made_up(formula, DATA)
    result = jr.contrast(posterior, DATA, variable, by="h", weights="w", **options)
    at = {v: fitted(posterior, DATA.assign(**{variable: v})) for v in [*a, b]}
    cases = [(h, v) for h in ("off", "on") for v in a]
    expected = [np.average(at[v] - at[b], 1, DATA.w * (h == DATA.h)) for h, v in cases]
    np.testing.assert_allclose(values(result), np.transpose(expected), atol=1e-9)
    labels = tuple(f"difference[{variable}: {v} - {b}, h={h}]" for h, v in cases)
    assert jr.summary(result).labels == labels


@pytest.mark.parametrize(
    "terms",
    [
        "x * g + I(x**2):log(x) + offset(sqrt(x))",
        "poly(x, 3) * h + scale(log(x)):w",
        "bs(x, df=6):h + center(x):w",
        "ns(center(x) ** 3, df=3) + maximum(x - 3, 0)",
        "cr(x, df=4)",
    ],
)
def test_slopes_are_those_of_predictions(terms):
    posterior, inner = made_up(f"y ~ {terms}", DATA), DATA.x.between(1.3, 4.7)
    result = jr.contrast(posterior, DATA, "x", by=["g", "h"], where=inner)
    up, down = (fitted(posterior, DATA[inner].eval(f"x = x + {h}")) for h in (1e-6, -1e-6))
    slopes = pd.DataFrame((up - down).T / 2e-6, DATA.index[inner]).groupby([DATA.g, DATA.h])
    np.testing.assert_allclose(values(result), slopes.mean().T, atol=1e-6)
    assert jr.summary(result).labels[1] == "slope[x, g=east, h=on]"


def test_every_function_has_its_derivative_or_is_a_step():
    data = pd.DataFrame({"y": 1.0, "x": np.linspace(0.11, 0.93, 9)})
    calls = [f"{name}({'x, 1 - x'[: 7 * f.nin - 6]})" for name, f in expressions.FUNCTIONS.items()]
    calls += [f"I(-x {op} (x + 2))" for op in ("+", "-", "*", "/", "**", "//", "%", "<")]
    calls += [
        f"{name}(x{', 3' * (name in ('poly', 'bs', 'ns', 'cr'))})" for name in jacobian.TRANSFORMS
    ]
    steps = []
    for call in calls:
        factor = learn(f"y ~ {call}", None, data)[0].predictors.factors[0]
        try:
            found = jacobian.derivative(factor, Columns(data[1:-1]), "x")
        except jacobian.StepError:
            steps.append(call)
            continue
        up, down = (factor.columns(Columns(data[1:-1] + h)) for h in (1e-6, -1e-6))
        np.testing.assert_allclose(found, (up - down) / 2e-6, atol=1e-7, err_msg=call)
    assert steps == ["floor(x)", "ceil(x)", "sign(x)", *calls[-9:-6]]


def test_slopes_keep_their_digits_at_offsets_and_edges():
    far = DATA.assign(x=DATA.x + 1e9, z=DATA.x + 1e5, u=10 ** (-60 * DATA.x))
    t = far.x - 1e9
    far["y"] = t**3 + 1e-9 * DATA.y
    for terms in "bs(x, df=5)", "poly(x, 3)":
        slopes = values(jr.contrast(made_up(f"y ~ {terms}", far), far, "x", by=np.arange(60)))
        np.testing.assert_allclose(slopes.mean(axis=0), 3 * t**2, rtol=1e-7)
    posterior = made_up("y ~ I(z**2) + log(u)", far)
    coef = posterior.draws["coef"]
    for name, exact in ("z", 2 * far.z.mean() * coef[:, 1]), ("u", (1 / far.u).mean() * coef[:, 2]):
        np.testing.assert_allclose(values(jr.contrast(posterior, far, name))[:, 0], exact, 1e-13)


def test_dates_count_in_days():
    by_day, by_x = made_up("y ~ poly(day, 2)", DATA), made_up("y ~ poly(x, 2)", DATA)
    per_day = values(jr.contrast(by_day, DATA, "day"))
    np.testing.assert_allclose(100 * per_day, values(jr.contrast(by_x, DATA, "x")), atol=1e-8)
    gap = jr.contrast(by_day, DATA, "day", between=("2024-10-27", pd.Timestamp("2024-07-19")))
    expected = jr.contrast(by_x, DATA, "x", between=(3, 2))
    np.testing.assert_allclose(values(gap), values(expected), atol=1e-8)


def test_all_pairs_test_what_the_baseline_does():
    posterior = made_up("y ~ g + x", DATA)
    pairs, plain = (jr.contrast(posterior, DATA, "g", between=a) for a in ("pairs", None))
    assert jr.summary(pairs).labels[2] == "difference[g: west - north]"
    tests = jr.location_test(pairs), jr.location_test(plain)
    assert tests[0].df == tests[1].df == 2
    assert tests[0].statistic == pytest.approx(tests[1].statistic, rel=1e-4)


def test_an_empty_cell_leaves_out_what_needs_it():
    data = DATA[(DATA.g != "west") | (DATA.h != "on")]
    with pytest.warns(jr.ReliabilityWarning):
        posterior = made_up("y ~ g * h", data)
    with pytest.warns(jr.ReliabilityWarning, match="'g: west - east, h=on'"):
        result = jr.contrast(posterior, data, "g", by="h")
    ends = [fitted(posterior, {"g": [g], "h": ["off"]}) for g in ("west", "east")]
    assert values(result).shape == (4000, 3)
    np.testing.assert_allclose(values(result)[:, [1]], ends[0] - ends[1], atol=1e-12)
    with pytest.raises(ValueError, match="never saw"):
        jr.contrast(posterior, data, "h")


def test_without_a_formula_a_column_has_its_coefficient():
    posterior = dataclasses.replace(made_up("y ~ x + flag", DATA), formula=None)
    coef = posterior.draws["coef"]
    for data, variable, options, label, expected in [
        (DATA, "flag", {}, "difference[flag: True - False]", coef[:, 2]),
        (DATA, "x", {"by": "h"}, "slope[x, h=off]", coef[:, 1]),
        (np.ones((3, 2)), 0, {"between": (1, 3)}, "difference[x: 1 - 3]", -2 * coef[:, 1]),
    ]:
        result = jr.contrast(posterior, data, variable, **options)
        assert jr.summary(result).labels[0] == label
        np.testing.assert_allclose(values(result)[:, 0], expected)


@pytest.mark.parametrize(
    ("terms", "variable", "options", "message"),
    [
        ("x + I(x > 3)", "x", {}, "step in x, from x > 3"),
        ("C(floor(x))", "x", {}, "step in x"),
        ("sqrt(k - 9)", "k", {}, "slope of sqrt.* not finite in row"),
        ("bs(x, df=4)", "x", {"between": (9, 2)}, "With x set to 9"),
        ("x", "w", {}, r"one of \['x'\]"),
        ("x", "x", {"between": "pairs"}, "two different values"),
        ("g", "g", {"between": ("east", "south")}, "two of"),
        ("g", "g", {"by": "hh"}, "no column 'hh'"),
        ("g", "g", {"by": [1, 2]}, "one per row"),
        ("g", "g", {"weights": "y"}, "negative"),
    ],
)
def test_refusals(terms, variable, options, message):
    with pytest.raises(ValueError, match=message):
        jr.contrast(made_up(f"y ~ {terms}", DATA), DATA, variable, **options)


def test_it_is_traced_and_flags_terms_that_cancel_in_float32():
    far = DATA.assign(x=DATA.x + 2e6)
    posterior = made_up("y ~ x * h", DATA)
    coef = posterior.draws["coef"].copy()
    coef[:, [0, 2]] -= 2e6 * coef[:, [1, 3]]
    shifted = dataclasses.replace(posterior, draws={**posterior.draws, "coef": coef})
    both = jax.tree.map(lambda *a: np.stack(a), posterior, posterior)
    batch = jax.jit(jax.vmap(lambda one: jr.contrast(one, DATA, "h")))(both)
    exact = jr.contrast(shifted, far, "h")
    np.testing.assert_allclose(values(batch)[1], values(exact), atol=1e-5)
    assert batch.ok.all()
    single = jax.tree.map(lambda a: a.astype(np.float32), shifted.draws)
    with pytest.warns(jr.ReliabilityWarning, match="LOW_PRECISION"):
        jr.contrast(dataclasses.replace(shifted, draws=jax.device_put(single)), far, "h")
