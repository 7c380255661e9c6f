"""Evaluate a term's checked syntax tree on the columns of a frame."""

import ast
import inspect
from typing import Any

import numpy as np
from numpy.typing import NDArray

from jaxrobust.formulas import expressions
from jaxrobust.formulas.columns import Categories, Columns, categories, label
from jaxrobust.formulas.expressions import OPERATORS, called, column_name, constant, parse
from jaxrobust.formulas.transforms import TRANSFORMS

State = tuple[tuple[float, ...], ...]
"""What each transform in an expression learnt, innermost first."""


def as_condition(code: str, table: Columns) -> str | None:
    """An expression without its ``I()``, if it is a comparison or a column of booleans."""
    import pandas

    node = parse(code)
    if isinstance(node, ast.Call) and called(node) == "I":
        node = node.args[0]
    if (name := column_name(node)) is not None:
        holds = pandas.api.types.infer_dtype(table.series(name)) == "boolean"
    else:
        holds = isinstance(node, ast.Compare)
    return ast.unparse(node) if holds else None


class Evaluator:
    """Evaluates one expression on a table. Without a ``state``, its transforms learn one."""

    def __init__(self, table: Columns, state: State | None = None) -> None:
        self.table, self.learning = table, state is None
        self.state, self.used = list(state or ()), 0

    def categories(self, node: ast.expr) -> Categories:
        """The values of an expression as categories, whatever their dtype."""
        if isinstance(node, ast.Call) and called(node) == "C":
            return self.categories(node.args[0])
        if (name := column_name(node)) is not None:
            return categories(self.table.series(name))
        values = self._finite(node)
        return categories(values.astype(bool) if isinstance(node, ast.Compare) else values)

    def value(self, node: ast.expr) -> NDArray[Any] | Categories:
        """Numbers of shape ``(rows,)`` or ``(rows, columns)``, or categories."""
        if isinstance(node, ast.Call) and called(node) == "C":
            return _with_base(self.categories(node), node)
        if (name := column_name(node)) is not None:
            return self.table.values(name)
        if isinstance(node, ast.Call) and (name := called(node)) in TRANSFORMS:
            return self._transform(name, node)
        return self._arithmetic(node)

    def numbers(self, node: ast.expr) -> NDArray[Any]:
        """One number for each row."""
        values = self.value(node)
        if isinstance(values, Categories) or values.ndim > 1:
            what = (
                f"holds categories, such as {values.levels[0]!r}"
                if isinstance(values, Categories)
                else "has several columns"
            )
            raise ValueError(f"{ast.unparse(node)} {what}, where one column of numbers is needed.")
        return values

    def _finite(self, node: ast.expr) -> NDArray[Any]:
        values = self.numbers(node)
        require_finite(ast.unparse(node), values, self.table)
        return values

    def _arithmetic(self, node: ast.expr) -> NDArray[Any]:
        match node:
            case ast.Constant(value=int(number) | float(number)):
                return np.full(len(self.table), float(number))
            case ast.Attribute():
                return np.full(len(self.table), np.pi)
            case ast.Compare(
                ops=[ast.Eq() | ast.NotEq() as test], comparators=[ast.Constant(value=str(text))]
            ):
                codes, levels = self.categories(node.left)
                if self.learning and text not in levels:
                    raise ValueError(f"{ast.unparse(node.left)} is never {text!r}.")
                equal = np.array([level == text for level in levels])[codes]
                return 1.0 * (equal == isinstance(test, ast.Eq))
            case ast.Compare(ops=[test], comparators=[right]):
                return 1.0 * OPERATORS[type(test)](self._finite(node.left), self._finite(right))
        function, operands = expressions.operation(node)
        with np.errstate(all="ignore"):
            return function(*map(self.numbers, operands))

    def _transform(self, name: str, node: ast.Call) -> NDArray[Any]:
        x, (learn, apply) = self._finite(node.args[0]), TRANSFORMS[name]
        try:
            if self.learning:
                options = {str(word.arg): constant(word.value) for word in node.keywords}
                bound = inspect.signature(learn).bind(x, *map(constant, node.args[1:]), **options)
                self.state.append(tuple(learn(*bound.args, **bound.kwargs).tolist()))
            self.used += 1
            with np.errstate(all="ignore"):
                return apply(x, np.array(self.state[self.used - 1], np.float64))
        except (TypeError, ValueError) as error:
            raise ValueError(f"In {ast.unparse(node)}: {error}") from None


def require_finite(name: str, values: NDArray[Any], table: Columns) -> None:
    """Refuse a term that has no value in some row."""
    if not (finite := np.isfinite(values).reshape(len(table), -1).all(axis=1)).all():
        raise ValueError(
            f"{name} is not finite in {table.row(finite.argmin())}; drop that row, or change "
            "the term."
        )


def _with_base(found: Categories, node: ast.Call) -> Categories:
    """``found``, with the baseline that the call of ``C`` names in front."""
    if (base := expressions.contrast(node).base) is None:
        return found
    if (name := label(base)) not in found.levels:
        raise ValueError(f"The baseline {name!r} is not among {found.levels[:20]}.")
    order = sorted(range(len(found.levels)), key=lambda i: found.levels[i] != name)
    return Categories(np.argsort(order)[found.codes], tuple(found.levels[i] for i in order))
