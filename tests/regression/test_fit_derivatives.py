"""Derivatives of maximum-likelihood fits."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.flatten_util import ravel_pytree
from numpy.testing import assert_allclose, assert_array_equal

from jaxrobust import ExponentialPower, Normal, StudentT, fit_regression

RNG = np.random.default_rng(0)
X, DX, DY = RNG.normal(size=(3, 60))
X = 50 + 10 * X
ERRORS = {"heavy": RNG.standard_t(1.5, 60), "mild": RNG.logistic(size=60), "flat": RNG.random(60)}
Y = X / 5 + ERRORS["mild"]
slow = pytest.mark.slow


def test_least_squares_has_its_closed_form():
    where = np.arange(60) % 7 > 0

    def ours(x, y):
        fit = fit_regression(x, y, family=Normal(), where=where)
        return fit.estimate["coef"], fit.estimate["scale"], fit.standard_error["coef"]

    def closed(x, y):
        columns, y = np.c_[np.ones(where.sum()), x[where]], y[where]
        inverse = np.linalg.inv(columns.T @ columns)
        coef = inverse @ columns.T @ y
        scale = np.sqrt(np.mean((y - columns @ coef) ** 2))
        return np.r_[coef, scale, scale * np.sqrt(inverse.diagonal())]

    y = np.where(where, Y, np.nan)
    found = ravel_pytree(jax.jvp(ours, (X, y), (DX, DY))[1])[0]
    assert_allclose(found, closed(X + 1e-20j * DX, y + 1e-20j * DY).imag * 1e20, rtol=1e-3)


@slow
@pytest.mark.parametrize("family", [StudentT(), ExponentialPower()], ids=["t", "ep"])
def test_all_numbers_match_finite_differences(family, x64):
    """With the shape inside its range, at its cap, and for EP on the kinks of power 1."""

    def numbers(x, y):
        fit = fit_regression(x, y, family=family, scale_form="sd", shape_max=8)
        ends = bool(fit.at_floor), bool(fit.at_cap)
        return ravel_pytree((fit.estimate, fit.standard_error, fit.log_likelihood))[0], ends

    seen, h = set(), 1e-5
    for errors in ERRORS.values():
        y = X / 5 + errors
        _, found, ends = jax.jvp(numbers, (X, y), (DX, DY), has_aux=True)
        above, below = (numbers(X + step * DX, y + step * DY)[0] for step in (h, -h))
        assert_allclose(found, (above - below) / (2 * h), rtol=1e-5, atol=1e-7)
        seen.add(tuple(map(bool, ends)))
    assert seen == {(False, False), (False, True), (family.law == "ep", False)}


@slow
def test_the_likelihood_falls_as_a_power_of_a_remote_response():
    def logs(factor):
        y = jnp.asarray(Y, float).at[3].set(1e15 * factor)
        return fit_regression(X, y, family=StudentT(3.0)).log_likelihood

    assert_allclose(jax.jvp(logs, (1.0,), (1.0,))[1], -4, rtol=1e-3)


@slow
def test_a_bad_data_set_adds_nothing_to_what_all_share():
    """In reverse mode, with a traced mask and power."""
    ys = np.stack([Y, np.r_[np.nan, Y[1:]], np.r_[np.nan, Y[1:]], X])
    wheres = np.arange(60)[None] >= np.array([[0], [1], [0], [0]])

    def slopes(x, ys, power):
        family = ExponentialPower(power)
        fits = jax.vmap(lambda y, where: fit_regression(x, y, family=family, where=where))
        return fits(ys, wheres).estimate["coef"][:, 1]

    gradient = jax.jit(jax.grad(lambda *a: jnp.nansum(slopes(*a)), (0, 1, 2)))
    by_x, by_y, by_power = gradient(X, ys, 2.5)
    assert_array_equal(by_y[2:], 0)
    assert by_y[1, 0] == 0

    def reweighted_slope(x, y, power):
        coef = np.polyfit(x, y, 1)
        for _ in range(60):
            coef = np.polyfit(x, y, 1, w=abs(y - np.polyval(coef, x)) ** (power / 2 - 1))
        return coef[0]

    def total(h):
        return sum(reweighted_slope((X + h * DX)[i:], (Y + h * DY)[i:], 2.5 + h) for i in (0, 1))

    found = by_x @ DX + by_y.sum(axis=0) @ DY + by_power
    assert_allclose(found, (total(1e-5) - total(-1e-5)) / 2e-5, rtol=2e-3)
