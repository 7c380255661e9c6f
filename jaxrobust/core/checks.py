"""Turn arguments into arrays and options, or say what is wrong with them.

Shapes and options are always checked. Array are checked when they are concrete, with NumPy:
inside a caller's ``jit``, ``jax.numpy`` would turn even constants into tracers.
"""

import reprlib
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from numpy.typing import NDArray

from jaxrobust.core import ranges
from jaxrobust.core.backend import is_traced, rearranged
from jaxrobust.core.ranges import MAX_ENTRIES as MAX_ENTRIES
from jaxrobust.core.ranges import MAX_LINKED_COLUMNS as MAX_LINKED_COLUMNS
from jaxrobust.core.ranges import require_size as require_size
from jaxrobust_kernels.numerics.arrays import Array


def numbers(name: str, value: Any) -> Array:
    """A real array. Missing entries become NaN."""
    if not isinstance(value, jax.Array):
        try:
            array = np.asarray(value)
        except jax.errors.TracerArrayConversionError:
            return numbers(name, jnp.asarray(value))
        except ValueError as error:
            raise ValueError(f"{name} is ragged; give every row the same length.") from error
    else:
        array = value  # type: ignore[assignment]
    if not isinstance(array.size, int):
        raise TypeError(
            f"{name} has a symbolic shape; fix its size, and leave rows out with where=."
        )
    require_size(f"The number of entries of {name}", array.size)
    if array.dtype.kind in "mM":
        raise TypeError(f"{name} holds times; subtract an origin and divide by a unit of time.")
    if array.dtype == object and any(isinstance(entry, str) for entry in array.flat):
        raise TypeError(f"{name} must hold real numbers, not text; convert or drop it.")
    if not (array.dtype == object or array.dtype.kind in "biu" or _is_float(array)):
        raise TypeError(f"{name} must hold real numbers, not {array.dtype}; convert or drop it.")
    if isinstance(value, jax.Array):
        return value
    if array.dtype == object and hasattr(value, "isna"):
        array = np.where(value.isna(), np.nan, array)
    try:
        array = array.astype(np.float64, copy=False)
    except (TypeError, ValueError) as error:
        raise TypeError(
            f"{name} must hold real numbers ({error}); convert or drop what is not."
        ) from error
    return np.where(np.ma.getmask(value), np.nan, array) if np.ma.isMaskedArray(value) else array


def _is_float(array: Array) -> bool:
    return bool(jnp.issubdtype(array.dtype, jnp.floating))


def refuse_name(name: str, value: Any) -> None:
    """Refuse the name of a column, where there is no frame."""
    if isinstance(value, str):
        raise TypeError(f"{name} is {value!r}, but there is no data frame to find that column in.")


def by_row(name: str, value: Any, n: int, what: str = "") -> Any:
    """``value``, if it has one entry for each of ``n`` rows."""
    refuse_name(name, value)
    value = jnp.asarray(value) if is_traced(value) else value
    if np.shape(value) != (n,):
        raise ValueError(
            f"{name} must have shape ({n},), one {what}per row, not {np.shape(value)}."
        )
    return value


def labels(name: str, value: Any, n: int, needed: Array | None) -> tuple[NDArray[Any], Any]:
    """Concrete labels, numbered in sorted order, and those labels. A missing one is -1."""
    import pandas

    value = by_row(name, value, n, "label ")
    column = pandas.Series(np.asarray(value) if isinstance(value, jax.Array) else value)
    codes, distinct = pandas.factorize(column, sort=True)
    if (row := first_bad_row(codes < 0, needed, name)) is not None:
        raise ValueError(f"{name} is missing in row {row}; label or drop that row.")
    return codes, distinct


def mask(where: Any) -> Array | None:
    """The option ``where``: a boolean for each row, or None. A bad traced one keeps no row."""
    if where is None:
        return None
    refuse_name("where", where)
    array = numbers("where", where)
    if array.ndim != 1:
        raise ValueError(f"where must have one entry for each row, not shape {array.shape}.")
    if is_traced(array):
        return array if array.dtype == bool else (array == 1) & (array * (array - 1) == 0).all()
    host = np.asarray(array)
    if (bad := (host != 0) & (host != 1)).any():
        raise ValueError(
            f"where must be True or False in each row, but in row {bad.argmax()} it is "
            f"{ranges.describe(host[bad.argmax()])}."
        )
    if not host.any():
        raise ValueError("where is False in every row; keep at least one.")
    return host != 0


def first_bad_row(bad: Array, where: Array | None, name: str) -> int | None:
    """The first of the ``bad`` rows of ``name`` that ``where`` is known to keep, if any."""
    if where is not None and len(where) != len(bad):
        raise ValueError(f"where has {len(where)} entries but {name} has {len(bad)} rows.")
    if where is not None:
        bad = bad & (not is_traced(where) and np.asarray(where))
    return int(bad.argmax()) if bad.any() else None


def data(
    x: Any, name: str = "x", where: Array | None = None
) -> tuple[Array, tuple[str, ...] | None]:
    """``(n, k)`` data, finite ``where`` kept, and its column names. A vector is one column."""
    names = None
    if hasattr(x, "to_frame") and getattr(x, "name", None) not in (None, ""):
        x = x.to_frame()
    if hasattr(x, "columns") and len(x.columns):
        names = tuple(map(str, x.columns))
        if len(set(names)) < len(names):
            raise ValueError(
                f"{name} has repeated column names {names}; rename or drop the copies."
            )
        x = np.stack([numbers(f"Column {str(c)!r} of {name}", x[c]) for c in x.columns], axis=1)
    array = numbers(name, x)
    if array.ndim not in (1, 2):
        raise ValueError(
            f"{name} must have shape (rows, columns), not {array.shape}; "
            "jax.vmap maps over data sets."
        )
    if array.size == 0:
        raise ValueError(
            f"{name} is empty, with shape {array.shape}; give at least one row and column."
        )
    array = rearranged(lambda a: a[:, None], array) if array.ndim == 1 else array
    finite = np.ones((len(array), 1), bool) if is_traced(array) else np.isfinite(np.asarray(array))
    bad = np.zeros(len(array), bool) if finite.all() else np.asarray(~finite.all(axis=1))
    if (row := first_bad_row(bad, where, name)) is not None:
        column = finite[row].argmin()
        raise ValueError(
            f"{name} is not finite in row {row}, column "
            f"{repr(names[column]) if names else column} "
            f"({ranges.describe(np.asarray(array)[row, column])}); drop or impute that row."
        )
    return array, names


def require_aligned(x: Any, /, **arguments: Any) -> None:
    """Refuse pandas arguments that carry the labels of ``x`` in another order."""
    for name, value in arguments.items():
        if not (hasattr(x, "axes") and hasattr(value, "axes")):
            continue
        ours, theirs = (a.axes[-1 if name == "u" else 0] for a in (x, value))
        if name == "u":  # Other columns may hold options, such as the weights.
            ours = ours[ours.isin(theirs)]
        if not ours.equals(theirs) and set(ours) == set(theirs):
            raise ValueError(
                f"{name} has the same labels in another order, and would be matched by position; "
                "reindex it, or pass an array."
            )


def require_all_aligned(x: Any, /, **arguments: Any) -> None:
    """The same for a pytree ``x``: against its first labelled leaf, or else the first argument."""
    if labelled := [a for a in arguments.values() if hasattr(a, "axes")]:
        leaves = (a for a in jax.tree.leaves(x) if hasattr(a, "axes"))
        require_aligned(next(leaves, labelled[0]), **arguments)


def weights(name: str, value: Any, n: int, where: Array | None = None) -> Array:
    """One finite weight per row, none negative and not all zero. It is zero outside ``where``."""
    refuse_name(name, value)
    array = by_row(name, numbers(name, value), n)
    if where is not None:
        array = (jnp if is_traced(array, where) else np).where(where, array, 0)
    if not is_traced(array):
        array = np.asarray(array, np.float64)
        ranges.require_weights(name, array)
    return array


def counts(value: Any, n: int, where: Array | None = None) -> Array | None:
    """Whole-number row frequencies, or None. Bad traced counts become NaN."""
    if value is None:
        return None
    array = weights("counts", value, n, where)
    if is_traced(array):
        array = jax.lax.stop_gradient(array * 1.0)
        good = (
            (array >= 0)
            & (array % 1 == 0)
            & (array.sum() > 0)
            & (array.sum() <= ranges.MAX_OBSERVATIONS)
        )
        return jnp.where(good.all(), array, jnp.nan)
    host = np.asarray(array, np.float64)
    ranges.require_counts(host)
    return host


def directions(value: Any, k: int, p: float) -> Array:
    """Directions of shape ``(k,)`` or ``(m, k)``, inside the unit ball of the dual norm."""
    u = numbers("u", value)
    if u.ndim not in (1, 2) or u.shape[-1] != k or u.size == 0:
        raise ValueError(
            f"u must have shape ({k},) or (m, {k}) with m >= 1, to match the columns of x, "
            f"not {u.shape}."
        )
    if not is_traced(u):
        ranges.require_directions(np.asarray(u, np.float64).reshape(-1, k), p)
    return u


def subset(value: Any, n: int, k: int, where: Array | None) -> Array | bool:
    """The option ``affine``: a static boolean, or k + 1 different rows that ``where`` keeps."""
    if isinstance(value, list | tuple) and is_traced(value):
        value = jnp.asarray(value)
    rows = value if is_traced(value) else np.asarray(value)
    if rows.ndim == 0 and rows.dtype == bool:
        _require_static("affine", value)
        if not value:
            return False
    elif rows.ndim == 0 or (rows.size and rows.dtype.kind not in "iu"):
        raise TypeError(
            f"affine must be False, True or {k + 1} integer row numbers, not {reprlib.repr(value)}."
        )
    require_size("The number of columns with affine", k, MAX_LINKED_COLUMNS)
    if n < k + 2:
        raise ValueError(
            f"affine sets {k + 1} rows aside for {k} columns, so x needs at least {k + 2} rows, "
            f"not {n}."
        )
    if rows.ndim == 0:
        return True
    if rows.shape != (k + 1,):
        raise ValueError(
            f"affine must have shape ({k + 1},), one more than the columns of x, not {rows.shape}."
        )
    if not is_traced(rows):
        if (outside := (rows < 0) | (rows >= n)).any():
            raise ValueError(
                f"affine holds row {rows[outside.argmax()]}, but rows go by position, from 0 to "
                f"{n - 1}."
            )
        if len(set(rows.tolist())) <= k:
            raise ValueError(f"affine repeats a row in {rows.tolist()}; give different rows.")
    if where is None:
        return rows
    if is_traced(rows, where):
        return jnp.where(jnp.asarray(where)[rows].all(), rows, 0)  # Repeats mark it as bad.
    if not (kept := where[rows]).all():
        raise ValueError(f"affine holds row {rows[kept.argmin()]}, which where leaves out.")
    return rows


def _require_static(name: str, value: Any) -> None:
    if is_traced(value):
        raise TypeError(
            f"{name} must be static, but it is traced; pass a Python number, by closure or "
            "through static_argnames."
        )


def real(name: str, value: Any) -> float:
    """A static real number."""
    _require_static(name, value)
    if np.ndim(value) or np.asarray(value).dtype.kind not in "iuf":
        raise TypeError(f"{name} must be one real number, not {value!r}.")
    return float(value)


def level(value: Any) -> float:
    """A static probability for an interval or region to hold."""
    if not 0 < (share := real("level", value)) < 1:
        raise ValueError(f"level must lie strictly between 0 and 1, not {share}; 0.95 is 95%.")
    return share


def require_choice(name: str, value: Any, choices: tuple[Any, ...]) -> None:
    """Refuse an option that is not one of ``choices``."""
    if not (isinstance(value, str | bool | np.bool_) and value in choices):
        raise ValueError(f"{name} must be one of {', '.join(map(repr, choices))}, not {value!r}.")


def norm_order(value: Any, k: int = 1) -> float:
    """A static ``p`` from 1 to infinity, for data with ``k`` columns."""
    p = real("p", value)
    ranges.require_norm_order(p, k)
    return p


def positive_integer(name: str, value: Any, least: int = 1) -> int:
    """A static count of at least ``least``."""
    _require_static(name, value)
    return ranges.positive_integer(name, value, least)


def key(value: Any) -> jax.Array:
    """One typed PRNG key, from a typed or a raw one."""
    dtype = getattr(value, "dtype", None)
    if dtype == np.uint32 and np.ndim(value):
        value = jax.random.wrap_key_data(value)
    elif dtype is None or not jnp.issubdtype(dtype, jax.dtypes.prng_key):
        raise TypeError(
            f"key must be a JAX PRNG key, such as jax.random.key(0), not {type(value).__name__}."
        )
    if value.shape:
        raise ValueError(f"key must be one key, not {value.shape} of them; use jax.vmap for many.")
    return value
