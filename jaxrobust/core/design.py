"""The predictors of a linear model: checked, named and whitened."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxrobust.core import checks
from jaxrobust.core.backend import is_traced, rearranged
from jaxrobust.core.ranges import MAX_COEFFICIENTS as MAX_COEFFICIENTS
from jaxrobust_kernels.numerics.arrays import Array, anywhere, linalg, namespace
from jaxrobust_kernels.numerics.linalg import matmul

INTERCEPT = "intercept"


class Design(NamedTuple):
    """Predictors and an orthogonal basis of their span. NumPy float64 unless they were traced.

    Attributes:
        basis: ``(n, k)``, with orthogonal columns whose mean square is one. With an intercept the
            first column is all ones. None where only the way back is kept.
        centre: ``(k,)``: what was subtracted from each column; zero without an intercept.
        mixing: ``(k, k)``: ``basis`` is ``(columns - centre) @ mixing``, where ``columns`` are the
            predictors with the intercept's ones in front.
        valid: False if traced predictors were not finite or not of full rank.
    """

    basis: Array | None
    centre: Array
    mixing: Array
    valid: Array

    def coefficients(self, whitened: Array) -> Array:
        """Coefficients of the predictors as given, from those of ``basis``; ``(..., k)``."""
        xp = namespace(whitened, self.mixing)
        centred = matmul(whitened, self.mixing.T)
        first = centred[..., :1] - matmul(centred, self.centre[:, None])
        return xp.concatenate([first, centred[..., 1:]], axis=-1)

    def fit(self, coef: Array, centre: Array, size: Array) -> Array:
        """The same for one fit, to responses less their ``centre`` and over their ``size``."""
        return centre * (np.arange(len(coef)) == 0) + size * self.coefficients(coef[None])[0]


def response(y: Any, where: Array | None = None) -> Array:
    """A vector of responses, finite ``where`` kept."""
    if y is None:
        raise TypeError("y must hold the responses, not None.")
    array, _ = checks.data(y, "y", where)
    if array.shape[1] != 1:
        raise ValueError(f"y must have shape (rows,), not {array.shape}; fit one response at once.")
    return rearranged(lambda a: a[:, 0], array)


def predictors(
    name: str, x: Any, n: int, where: Array | None = None
) -> tuple[Array, tuple[str, ...] | None]:
    """Predictors for ``n`` responses, finite ``where`` kept, and their names. None has none."""
    if x is None:
        return np.zeros((n, 0)), None
    array, names = checks.data(x, name, where)
    if len(array) != n:
        raise ValueError(f"{name} has {len(array)} rows but y has {n}; give one row per response.")
    return array, names


def regression_rows(
    x: Any, y: Any, where: Array | None, intercept: bool
) -> tuple[Array, Array, tuple[str, ...] | None]:
    """Checked predictors, the responses as a table of one column, and the predictors' names."""
    y = response(y, where)
    x, names = predictors("x", x, len(y), where)
    labels(names, x.shape[1], intercept)
    return x, rearranged(lambda a: a[:, None], y), names


def dtype_of(*arrays: Array) -> Any:
    """The float to solve in: that of any JAX arrays, but at least float32; or else JAX's own."""
    floats = [
        jnp.promote_types(a.dtype, "float32") if jnp.issubdtype(a.dtype, jnp.floating) else float
        for a in arrays
        if isinstance(a, jax.Array)
    ]
    return jnp.result_type(*(jnp.result_type(a) for a in floats or [float]))


def precision(given: Any) -> Array:
    """The relative rounding of an array as it was given, or of each column of a data frame."""
    if hasattr(given, "columns"):
        return np.array([precision(given[column])[0] for column in dict.fromkeys(given.columns)])
    dtype = getattr(given.to_numpy() if hasattr(given, "to_numpy") else given, "dtype", np.float64)
    return np.array(
        [jnp.finfo(dtype if jnp.issubdtype(dtype, jnp.floating) else np.float64).eps], float
    )


def labels(names: tuple[str, ...] | None, width: int, intercept: bool) -> tuple[str, ...]:
    """A name for each coefficient of ``width`` predictors, the intercept's first."""
    names = names or tuple(f"x{j}" for j in range(width))
    if intercept and INTERCEPT in names:
        raise ValueError(f"x has a column named {INTERCEPT!r}; drop it, or pass intercept=False.")
    return (INTERCEPT,) * intercept + names


def whiten(
    name: str,
    x: Array,
    names: tuple[str, ...] | None,
    intercept: bool,
    eps: Array | float = 0.0,
    present: Array | None = None,
) -> Design:
    """Orthogonalise predictors, in float64 if they are concrete. Raises if those lack full rank.

    ``eps`` is their ``precision``, if they were given in a narrower dtype than ``x`` has. Rows
    that are not ``present`` must be copies of others, and are zero in the basis. Concrete
    predictors count as all present if that mask is traced.
    """
    if present is None or (is_traced(present) and not is_traced(x)):
        present = np.ones(len(x), bool)
    n, k = len(x) if is_traced(present) else present.sum(), x.shape[1] + intercept
    if k == 0:
        raise ValueError("There is nothing to fit: x is None and intercept is False.")
    checks.require_size(f"The number of coefficients of {name}", k, MAX_COEFFICIENTS)
    if n <= k:
        raise ValueError(
            f"There are too few rows: {k} coefficients of {name} need more than {k}, not {n}."
        )
    floating = jnp.issubdtype(x.dtype, jnp.floating)
    if is_traced(x):
        x = x.astype(jnp.promote_types(x.dtype, "float32") if floating else float)
        return _orthogonalise(x, present, intercept, float(jnp.finfo(x.dtype).eps))[0]
    eps = np.maximum(eps, precision(x))
    design, independent = _orthogonalise(np.asarray(x, np.float64), present, intercept, eps)
    if not independent.all():
        raise ValueError(_explain(name, np.asarray(x), names, intercept, int(independent.argmin())))
    return design


def independent(x: Array, intercept: bool, eps: Array) -> Array:
    """Whether each concrete predictor adds more than its rounding to the ones before it."""
    if not x.size:
        return np.ones(0, bool)
    return _orthogonalise(x, np.ones(len(x), bool), intercept, eps)[1]


@anywhere("intercept")
def _orthogonalise(
    x: Array, present: Array, intercept: bool, eps: Array | float
) -> tuple[Design, Array]:
    """The design, and whether each predictor adds more than rounding to the ones before it."""
    xp, width, kept = namespace(x), x.shape[1], present[:, None].astype(x.dtype)
    n = kept.sum()
    largest = xp.abs(x).max(axis=0)
    centre = xp.zeros(width, x.dtype)
    if intercept:  # Subtracting a row first is exact for a constant column.
        centre = x[0] + ((x - x[:1]) * kept / n).sum(axis=0)
    centred = (x - centre[None]) * kept
    size = xp.abs(centred).max(axis=0)
    size = xp.where(size > 0, size, 1)
    ones = xp.ones(int(intercept), x.dtype)
    columns = xp.concatenate([kept * ones[None], centred / size[None]], axis=1)
    r = linalg(xp).qr(columns, mode="r") / n**0.5
    diagonal = xp.diagonal(r)
    # Unit triangular, so that it has an inverse whatever the rank.
    safe = xp.where(xp.abs(diagonal) > xp.finfo(x.dtype).eps ** 2, diagonal, 1)
    inverse = linalg(xp).inv(xp.triu(r / safe[:, None], 1) + xp.eye(len(r), dtype=x.dtype))
    # What is left of a column inherits the rounding of each column that was taken out of it.
    rounding = xp.concatenate([xp.finfo(x.dtype).eps * ones, eps * xp.maximum(largest / size, 1)])
    independent = xp.abs(diagonal) > 4 * matmul(rounding, xp.abs(inverse))
    mixing = inverse / safe[None]
    if intercept:
        first = xp.arange(len(r)) == 0
        mixing = xp.where(first[None] & first[:, None], 1, mixing)
    basis = matmul(columns, mixing)
    # The factorisation's own rounding, which grows with the rows, shows as lost orthogonality.
    independent &= xp.abs(xp.triu(matmul(basis.T, basis)) / n - xp.eye(len(r))).max(axis=0) < 0.05
    design = Design(
        basis,
        xp.concatenate([0 * ones, centre]),
        mixing / xp.concatenate([ones, size])[:, None],
        independent.all() & xp.isfinite(x).all() & (n > len(r)),
    )
    return design, independent[int(intercept) :]


def _explain(name: str, x: Array, names: tuple[str, ...] | None, intercept: bool, j: int) -> str:
    column = f"Column {repr(names[j]) if names else j} of {name}"
    if not x[:, j].any():
        return f"{column} is all zero; drop it."
    if intercept and (x[:, j] == x[0, j]).all():
        remedy = "drop it, or pass intercept=False" if name == "x" else "drop it"
        return f"{column} is constant, like the intercept; {remedy}."
    others = "the intercept and the columns before it" if intercept else "the columns before it"
    return (
        f"{column} is collinear with {others}, to within its rounding; drop it, or "
        "centre the columns before taking powers and products."
    )
