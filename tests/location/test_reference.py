import json
from pathlib import Path

import numpy as np
import pytest

import jaxrobust
import oracle


def load(name):
    return json.loads((Path(__file__).parents[1] / "reference" / f"{name}.json").read_text())


def check(case):
    x, p = np.array(case["x"]), case["p"]
    weights = case["weights"] and np.array(case["weights"])
    if case["u"] is None:
        u, solution = np.zeros(x.shape[1]), jaxrobust.median(x, weights=weights, p=p)
    else:
        u, solution = np.array(case["u"]), jaxrobust.quantile(x, case["u"], weights=weights, p=p)
    assert solution.ok
    assert solution.residual < 1e-4
    if case["expected"] is None:
        weights = np.ones(len(x)) if weights is None else weights
        assert oracle.objective(x, weights, u, solution.value, p) <= case["objective"] * (1 + 1e-6)
    else:
        assert np.all(np.abs(solution.value - case["expected"]) <= case["atol"])


def cases():
    """Nearly every hard case has a shape of its own to compile, so most wait for the slow run."""
    for case in load("ordinary"):
        yield pytest.param(
            case,
            marks=() if np.shape(case["x"]) == (50, 4) and case["p"] == 2 else pytest.mark.slow,
        )
    for i, case in enumerate(load("hard")):
        yield pytest.param(case, marks=pytest.mark.slow if i % 5 else ())


@pytest.mark.parametrize("case", list(cases()), ids=lambda case: case["name"])
def test_float32(case):
    check(case)


@pytest.mark.slow
@pytest.mark.parametrize("case", load("hard"), ids=lambda case: case["name"])
def test_float64(case, x64):
    check(case)


def test_the_oracle_of_the_other_tests_meets_the_references():
    for case in load("ordinary"):
        weights = np.array([case["weights"] or np.ones(len(case["x"]))])
        value = oracle.solve(case["x"], weights, case["u"], case["p"])[0]
        assert np.all(np.abs(value - case["expected"]) <= 0.01 * np.array(case["atol"]))
