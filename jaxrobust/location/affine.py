"""Frames whose axes the data choose, so that estimates follow any affine map of the rows."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np

from jaxrobust.core import checks
from jaxrobust.core.backend import host_float64, is_traced
from jaxrobust.location.conditioning import Conditioned, condition, rescale
from jaxrobust_kernels import programs
from jaxrobust_kernels.location import (
    AffineMap,
    Directions,
    Mapped,
    choose_subset,
    map_to_shape,
    map_to_subset,
)
from jaxrobust_kernels.numerics.arrays import Array
from jaxrobust_kernels.numerics.norms import reach

Tree = TypeVar("Tree")


def frame_for(
    x: Array, weights: Array | None, p: float, affine: Array | bool, single: Any = None
) -> Conditioned:
    """The frame that the checked option ``affine`` asks for.

    The subset's rows lose their weight or, given the weight of a ``single`` observation in each
    row, only that.
    """
    if affine is False:
        return condition(x, weights, by_column=p == 1)
    dtype = jnp.result_type(float)
    with _eagerly(x, weights, affine) as precise:
        frame = condition(x, weights)
        dtype, xp = (dtype, np) if precise else (frame.x.dtype, jnp)
        if affine is True:
            counted = np.array(single is not None)
            affine, spanned = _run(
                choose_subset, precise, frame.x, frame.weights, frame.resolution, counted
            )
            _require_span(spanned, x, weights)
            rows = xp.where(spanned, affine, 0)
        else:
            rows = xp.asarray(affine)
            # A repeated row makes the axes singular, and so marks the subset as bad.
            rows = xp.where(((rows >= 0) & (rows < len(x))).all(), rows, 0).astype(np.int32)

        others = xp.isin(xp.arange(len(x)), rows, invert=True)
        left = frame.weights * (others | (frame.weights < 0))  # Bad traced weights must still show.
        if single is not None:
            left = xp.maximum(xp.asarray(weights - single * ~others, frame.x.dtype), 0)
        if not is_traced(left) and not left.any():
            raise ValueError(
                f"affine sets aside rows {rows.tolist()}, and no other row has weight; "
                f"give at least {len(rows) + 1} rows a positive weight."
            )
        scaled = rescale(left)
        mapped = _run(map_to_subset, precise, frame.x, scaled, frame.resolution, rows, reach(dtype))
        if not is_traced(mapped.regular) and not mapped.regular:
            raise ValueError(
                f"affine names rows {rows.tolist()}, which lie in one hyperplane to within the "
                f"rounding of {x.dtype}; choose others, or pass affine=True."
            )
        return _with_map(frame._replace(weights=scaled, subset=rows), mapped, dtype)


def require_shape(n: int, k: int) -> None:
    """Refuse data for which Tyler's shape cannot exist, or would cost too much."""
    checks.require_size("The number of columns of x", k, checks.MAX_LINKED_COLUMNS)
    if n <= k:
        raise ValueError(
            f"A shape for {k} columns needs more rows than that, but x has {n}; use the spatial "
            "median."
        )


def whitened_frame(x: Array, weights: Array | None) -> Conditioned:
    """A frame in which the Hettmansperger-Randles median is about zero, and its shape round."""
    dtype = jnp.result_type(float)
    with _eagerly(x, weights) as precise:
        frame = condition(x, weights)
        dtype = dtype if precise else frame.x.dtype
        mapped = _run(map_to_shape, precise, frame.x, frame.weights, frame.resolution, reach(dtype))
        _require_span(mapped.regular, x, weights)
        return _with_map(frame, mapped, dtype)


def problems(frame: Conditioned, u: Array, p: float) -> Directions:
    """The problems of a frame at directions ``u`` in the data's coordinates."""
    affine_map = frame.affine_map
    if affine_map is None or (not is_traced(u) and not np.asarray(u).any()):
        return frame.directions(u)
    u = u if is_traced(u) else np.asarray(u, np.float64)
    with _eagerly(affine_map.axes, u) as precise:
        return frame.directions(_run(_turn, precise, affine_map, u.reshape(-1, u.shape[-1]), p))


_turn = programs.jit("p")(AffineMap.directions)


@contextlib.contextmanager
def _eagerly(x: Array, *others: Any) -> Iterator[bool]:
    """Compute with concrete arguments at once, even inside ``jit``, so that faults can raise.

    Yields whether ``x`` is concrete host data, for which the block runs in float64.
    """
    if is_traced(x, others):
        yield False
        return
    precise = isinstance(x, np.ndarray)
    with jax.core.eval_context(), host_float64() if precise else contextlib.nullcontext():
        yield precise


def _run(kernel: Callable[..., Tree], precise: bool, *arguments: Any) -> Tree:
    return jax.device_get(kernel(*arguments)) if precise else kernel(*arguments)


def _with_map(frame: Conditioned, mapped: Mapped, dtype: Any) -> Conditioned:
    z, weights, error = (a.astype(dtype) for a in (mapped.z, frame.weights, mapped.resolution))
    return frame._replace(x=z, weights=weights, resolution=error, affine_map=mapped.affine_map)


def _require_span(spanned: Array, x: Array, weights: Array | None) -> None:
    if is_traced(spanned, x, weights) or spanned:
        return
    rows = np.asarray(x) if weights is None else np.asarray(x)[np.asarray(weights) > 0]
    constant = np.flatnonzero((rows == rows[:1]).all(axis=0))
    cause = (
        f"column {constant[0]} is constant; drop it"
        if len(constant)
        else f"its {len(rows)} rows lie in one hyperplane, to within the rounding of {x.dtype}; "
        "drop a column that the others determine"
    )
    raise ValueError(f"An affine-equivariant estimate needs x to have full rank, but {cause}.")
