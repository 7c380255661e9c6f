"""Errors in users' own functions, which the package traces, said in the user's terms."""

import contextlib
from collections.abc import Iterator

from jax import errors


@contextlib.contextmanager
def tracing(name: str) -> Iterator[None]:
    """Around a call of the user's function that is the argument ``name``."""
    try:
        yield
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
