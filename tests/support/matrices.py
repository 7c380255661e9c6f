"""The columns that a formula learns from one frame, for the rows of another."""

import numpy as np

from jaxrobust.formulas.fits import learn


def columns(formula, data, new=None):
    return learn(formula, None, data)[0].arguments(data if new is None else new, False)[0]


def design(formula, data, new=None):
    fitted, intercept = learn(formula, None, data)
    x = fitted.arguments(data if new is None else new, False)[0]
    return np.c_[np.ones((len(x), int(intercept))), x]
