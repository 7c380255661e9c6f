"""The bisquare's closed forms, against automatic derivatives of its loss."""

import jax
import numpy as np

from jaxrobust_kernels.mm import bisquare

# On both sides of both tuning constants.
RESIDUALS = np.linspace(-6, 6, 97)
SLOPE = jax.grad(bisquare.loss)


def test_weight_is_the_slope_of_the_loss_over_the_residual():
    expected = jax.vmap(SLOPE)(RESIDUALS) / jax.grad(SLOPE)(0.0)
    np.testing.assert_allclose(RESIDUALS * bisquare.weight(RESIDUALS), expected, atol=1e-5)


def test_curvature_is_the_second_derivative_of_the_loss():
    expected = jax.vmap(jax.grad(SLOPE))(RESIDUALS) / jax.grad(SLOPE)(0.0)
    np.testing.assert_allclose(bisquare.curvature(RESIDUALS), expected, atol=1e-5)


def test_scale_terms_are_the_loss_and_its_fall_with_the_log_scale():
    def loss(log_scale, residual):
        return bisquare.loss(residual * jax.numpy.exp(-log_scale), bisquare.S_TUNING)

    values, slopes = jax.vmap(jax.value_and_grad(loss), (None, 0))(0.0, RESIDUALS)
    np.testing.assert_allclose(bisquare.scale_terms(RESIDUALS), [values, -slopes], atol=1e-5)
