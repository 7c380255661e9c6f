"""Averages of a formula's columns over rows, as one variable is set to a value or is nudged."""

import itertools
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from jaxrobust.formulas import jacobian, syntax
from jaxrobust.formulas.columns import Columns
from jaxrobust.formulas.encoding import Factor, Formula, Product
from jaxrobust.formulas.evaluation import require_finite

Values = Mapping[int, NDArray[Any]]
"""The columns of factors, by their numbers. Those that are the same in every row may have one."""


class Groups(NamedTuple):
    """Rows in groups, none of which is empty.

    Attributes:
        labels: For each group, what it has in each column that defines it.
        codes: The group of each row.
        first: A row of each group.
        shares: ``(groups, rows)``, sparse: the weights of each group's average.
    """

    labels: list[tuple[str, ...]]
    codes: NDArray[Any]
    first: NDArray[Any]
    shares: Any

    def mean(self, values: NDArray[Any]) -> NDArray[Any]:
        """Of ``(rows, columns)``. Digits beside an offset are kept, and a constant is exact."""
        values = np.asarray(values, np.float64)
        if len(values) == 1:
            return values.repeat(len(self.labels), axis=0)
        origins = values[self.first]
        return origins + self.shares @ (values - origins[self.codes])


def reads(factor: Factor, variable: str) -> bool:
    """Whether a factor is made from that column."""
    return variable in syntax.columns_of([factor])


class Averages:
    """The part of the fitted values that a variable enters, averaged within groups.

    Each result has a row for each group: a column for each coefficient but the intercept, and then
    the offset. It is NaN for a group with rows in a cell of which the fit saw none.
    """

    def __init__(self, formula: Formula, table: Columns, variable: str, groups: Groups) -> None:
        self.table, self.variable, self.groups = table, variable, groups
        self.predictors = predictors = formula.predictors
        self.changing = {i: a for i, a in enumerate(predictors.factors) if reads(a, variable)}
        self.offsets = [a for a in formula.offset_terms if reads(a, variable)]
        self.products = [a for a in predictors.products if any(i in self.changing for i, _ in a)]
        self.names = predictors.labels(len(table))
        needed = {i for product in self.products for i, _ in product}
        needed |= {i for crossed, _ in predictors.empty_cells for i in crossed}
        self.fixed = {
            i: predictors.factors[i].columns(table) for i in sorted(needed - self.changing.keys())
        }

    def at(self, value: Any) -> NDArray[Any]:
        """With the variable set to ``value`` in every row."""
        values = self.fixed | {i: self._set(a, value) for i, a in self.changing.items()}
        blocks = {product: self._mean(product, values) for product in self.products}
        return self._joined(blocks, [self._set(a, value) for a in self.offsets], values)

    def slopes(self) -> NDArray[Any]:
        """The derivatives with respect to the variable."""
        slopes = {i: self._derivative(factor) for i, factor in self.changing.items()}
        values = self.fixed | {i: a.columns(self.table) for i, a in self.changing.items()}
        blocks = {
            product: sum(
                self._mean(product, values | {i: slopes[i]}) for i, _ in product if i in slopes
            )
            for product in self.products
        }
        for offset in self.offsets:
            offset.columns(self.table)  # A logarithm has a derivative where it has no value.
        return self._joined(blocks, [*map(self._derivative, self.offsets)], values)

    def _set(self, factor: Factor, value: Any) -> NDArray[Any]:
        others = [name for name in syntax.columns_of([factor]) if name != self.variable]
        columns = {name: self.table.series(name).reset_index(drop=True) for name in others}
        columns[self.variable] = [value] * (len(self.table) if others else 1)
        try:
            return factor.columns(Columns(columns))
        except ValueError as error:
            raise ValueError(f"With {self.variable} set to {value!r}: {error}") from None

    def _derivative(self, factor: Factor) -> NDArray[Any]:
        try:
            slopes = jacobian.derivative(factor, self.table, self.variable)
        except jacobian.StepError as error:
            raise ValueError(
                f"The fit has a step in {self.variable}, from {error}, which a slope would miss. "
                "Compare two values with between=(a, b), or write a bend as maximum(x - c, 0)."
            ) from None
        require_finite(f"The slope of {factor.name}", slopes, self.table)
        return slopes

    def _mean(self, product: Product, values: Values) -> NDArray[Any]:
        """That of a block. Factors with one row multiply it afterwards, to spare the rows' work."""
        varying = tuple(part for part in product if len(values[part[0]]) > 1)
        block = self.predictors.block(varying, values) if varying else np.ones((1, 1))
        mean, done = self.groups.mean(block), 1  # The first factor's columns change fastest.
        for i, reduced in product:
            row = self.predictors.factors[i].coded(values[i][:1], reduced)
            if (i, reduced) not in varying:
                mean = (mean.reshape(len(mean), -1, 1, done) * row.T).reshape(len(mean), -1)
            done *= row.size
        return mean

    def _joined(
        self, blocks: Mapping[Product, Any], offsets: list[NDArray[Any]], values: Values
    ) -> NDArray[Any]:
        count, predictors = len(self.groups.labels), self.predictors
        parts = [
            blocks[product] if product in blocks else np.zeros((count, len(names)))
            for product, names in zip(predictors.products, self.names, strict=True)
        ]
        parts.append(sum(map(self.groups.mean, offsets), np.zeros((count, 1))))
        left_out = set(predictors.left_out)
        kept = [name not in left_out for name in itertools.chain(*self.names)]
        joined = np.hstack(parts)[:, [*kept, True]]
        for crossed, empty in predictors.empty_cells:
            sizes = [values[i].shape[1] for i in crossed]
            cells = np.ravel_multi_index([values[i].argmax(axis=1) for i in crossed], sizes)
            unseen = np.isin(cells, np.ravel_multi_index(tuple(np.array(empty).T), sizes))
            joined[self.groups.mean(unseen[:, None])[:, 0] > 0] = np.nan
        return joined
