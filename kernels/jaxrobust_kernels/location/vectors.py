"""A batch of vectors, held as one array or coordinate by coordinate."""

import dataclasses
import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array

from jaxrobust_kernels.numerics.linalg import matmul
from jaxrobust_kernels.numerics.norms import dual_norm
from jaxrobust_kernels.numerics.reductions import column_sum


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Vectors:
    """The columns of a ``(k, batch)`` array. One number for each is a ``(1, batch)`` array.

    Attributes:
        parts: The array, or its k rows. With rows, all arithmetic is elementwise and of one
            shape, so that a GPU's compiler makes a single kernel of it.
    """

    parts: tuple[Array, ...]

    @staticmethod
    def of(array: Array, apart: bool) -> "Vectors":
        """The columns of ``array``, with their coordinates ``apart`` or together."""
        return Vectors(tuple(jnp.split(array, len(array))) if apart else (array,))

    def like(self, array: Array) -> "Vectors":
        """The columns of ``array``, held in the same way."""
        return Vectors.of(array, len(self.parts) > 1)

    def array(self) -> Array:
        """The ``(k, batch)`` array."""
        return jnp.concatenate(self.parts)

    def map(self, function: Callable[..., Array], *others: "Vectors") -> "Vectors":
        """Apply an elementwise function."""
        return jax.tree.map(function, self, *others)

    def __add__(self, other: "Vectors") -> "Vectors":
        return self.map(jnp.add, other)

    def __sub__(self, other: "Vectors") -> "Vectors":
        return self.map(jnp.subtract, other)

    def __mul__(self, factors: Array) -> "Vectors":
        return self.map(lambda part: part * factors)

    def dot(self, other: "Vectors") -> Array:
        """The inner products."""
        return functools.reduce(jnp.add, map(column_sum, self.map(jnp.multiply, other).parts))

    def dual_norm(self, p: float) -> Array:
        """The q-norms, where 1/p + 1/q = 1, of vectors whose entries are at most of order one."""
        return jnp.sqrt(self.dot(self)) if p == 2 else dual_norm(self.array().T, p)[None]

    def within(self, bounds: Array) -> Array:
        """Whether no coordinate of a vector is larger in size than its entry of ``bounds``."""
        inside = self.map(lambda part, bound: jnp.abs(part) <= bound, self.like(bounds[:, None]))
        return functools.reduce(jnp.logical_and, (a.all(0, keepdims=True) for a in inside.parts))

    def transformed(self, matrix: Array) -> "Vectors":
        """``matrix`` times each vector."""
        if len(self.parts) == 1:
            return Vectors((matmul(matrix, self.parts[0]),))
        return Vectors(tuple(self.like(row[:, None]).dot(self) for row in matrix))
