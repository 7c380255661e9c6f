"""Calls of users' own functions, which the package traces. Errors are said in the user's terms."""

from collections.abc import Callable
from typing import Any

from jax import errors

from jaxrobust_kernels.jax_modes import in_callers_mode


def call(name: str, function: Callable[..., Any], *arguments: Any) -> Any:
    """Call the user's function that is the argument ``name``."""
    try:
        return in_callers_mode(function, *arguments)
    except (TypeError, IndexError) as error:
        if (cause := _cause(error)) is None:
            raise
        raise TypeError(f"{name} is compiled by JAX, but {cause}") from error


def _cause(error: Exception) -> str | None:
    """What to do about an error that comes of tracing. NumPy and JAX have no class for some."""
    if isinstance(error, errors.TracerArrayConversionError) or "SeedSequence" in str(error):
        return (
            "it hands its arguments to NumPy, SciPy or pandas. Write it with jax.numpy, jax.scipy "
            "and jax.random, or wrap that part in jax.pure_callback."
        )
    needs_value = errors.ConcretizationTypeError | errors.TracerIntegerConversionError
    if isinstance(error, needs_value) or "sequences of concrete values" in str(error):
        return (
            "it needs the value of an argument, as Python's if, float() and math do, or as a "
            "shape. Use jax.numpy, with jnp.where for a choice."
        )
    if isinstance(error, errors.NonConcreteBooleanIndexError):
        return (
            "it selects entries by a mask, so that their number varies. Keep the shape, with "
            "jax.numpy's where(mask, x, 0)."
        )
    return None
