"""Errors in users' own functions, which the package traces, said in the user's terms."""

import contextlib
from collections.abc import Iterator

import jax


@contextlib.contextmanager
def tracing(name: str) -> Iterator[None]:
    """Around a call of the user's function that is the argument ``name``."""
    try:
        yield
    except jax.errors.TracerArrayConversionError as error:
        raise TypeError(
            f"{name} is compiled by JAX, but it hands its arguments to NumPy, SciPy or pandas. "
            "Write it with jax.numpy, jax.scipy and jax.random, or wrap that part in "
            "jax.pure_callback."
        ) from error
    except (jax.errors.ConcretizationTypeError, jax.errors.TracerIntegerConversionError) as error:
        raise TypeError(
            f"{name} is compiled by JAX, but it needs the value of an argument, as Python's if, "
            "float() and math do, or as a shape. Use jax.numpy, with jnp.where for a choice."
        ) from error
    except jax.errors.NonConcreteBooleanIndexError as error:
        raise TypeError(
            f"{name} is compiled by JAX, but it selects entries by a mask, so that their number "
            "varies. Keep the shape, with jax.numpy's where(mask, x, 0)."
        ) from error
