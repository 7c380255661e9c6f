"""Evaluate a term's checked syntax tree on the columns of a frame."""

import ast
import inspect
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from jaxrobust.formulas import expressions, times
from jaxrobust.formulas.columns import Categories, Columns, categories, label
from jaxrobust.formulas.date_patterns import look_like_times
from jaxrobust.formulas.expressions import OPERATORS, called, column_name, constant, parse
from jaxrobust.formulas.times import Clock
from jaxrobust.formulas.transforms import TRANSFORMS, Transform

State = tuple[tuple[float, ...], ...]
"""What each transform in an expression learnt, and each quoted date, innermost first."""

_POSITIONS = (
    "knots",
    "Boundary_knots",
    "lower_bound",
    "upper_bound",
)  # Options that are values of x.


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

    def __init__(self, table: Columns, clock: Clock, state: State | None = None) -> None:
        self.table, self.clock, self.learning = table, clock, state is None
        self.state, self.used = list(state or ()), 0

    def column(self, name: str) -> NDArray[Any] | Categories:
        """A column's values, with dates and durations in days."""
        days = self.clock.read(name, self.table)
        return self.table.values(name) if days is None else days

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
            return self.column(name)
        if inside := expressions.offset_of(node):
            return self.numbers(inside)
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
            dated = isinstance(values, Categories) and look_like_times(values.levels)
            advice = " Convert text to dates with pandas.to_datetime." * dated
            raise ValueError(
                f"{ast.unparse(node)} {what}, where one column of numbers is needed.{advice}"
            )
        return values

    def _finite(self, node: ast.expr) -> NDArray[Any]:
        values = self.numbers(node)
        require_finite(ast.unparse(node), values, self.table)
        return values

    def _arithmetic(self, node: ast.expr) -> NDArray[Any]:
        match node:
            case ast.Constant(value=int(number) | float(number)):
                return np.full(len(self.table), float(number))
            case ast.Constant(value=str(text)):
                instant = self._learnt(lambda: self._quoted(text))
                return np.full(len(self.table), self.clock.since_origin(instant))
            case ast.Attribute():
                return np.full(len(self.table), np.pi)
            case ast.Compare(
                ops=[ast.Eq() | ast.NotEq() as test], comparators=[ast.Constant(value=str(text))]
            ) if not (self.clock.is_date(node.left) and expressions.spells_date(text)):
                codes, levels = self.categories(node.left)
                if self.learning and text not in levels:
                    raise ValueError(f"{ast.unparse(node.left)} is never {text!r}.")
                equal = np.array([level == text for level in levels])[codes]
                return 1.0 * (equal == isinstance(test, ast.Eq))
            case ast.Compare(ops=[test], comparators=[right]):
                sides = self._finite(node.left), self._finite(right)
                self._require_alike(node, [node.left, right])
                return 1.0 * OPERATORS[type(test)](*sides)
        function, operands = expressions.operation(node)
        values = list(map(self.numbers, operands))
        if function in (np.minimum, np.maximum) or (
            function is np.subtract and self.clock.is_date(operands[1])
        ):
            self._require_alike(node, operands)
        with np.errstate(all="ignore"):
            return function(*values)

    def _require_alike(self, node: ast.expr, operands: Sequence[ast.expr]) -> None:
        """A number beside a date would count days from the origin, where a year may be meant."""
        if len(set(map(self.clock.is_date, operands))) > 1:
            raise ValueError(
                f"{ast.unparse(node)} sets a date against a number; quote a date, as in "
                "date > '2024-01-31' or date - '2024-01-31'."
            )

    def _learnt(self, learn: Callable[[], Iterable[float]]) -> tuple[float, ...]:
        """The next entry of the state."""
        if self.learning:
            self.state.append(tuple(map(float, learn())))
        self.used += 1
        return self.state[self.used - 1]

    def _quoted(self, text: str) -> times.Instant:
        if not self.clock.dates:
            raise ValueError(f"{text!r} is a date, but no column of its term holds dates.")
        return self.clock.quoted(text, self.table)

    def _transform(self, name: str, node: ast.Call) -> NDArray[Any]:
        x, transform = self._finite(node.args[0]), TRANSFORMS[name]
        dated = self.clock.is_date(node.args[0])
        try:
            state = np.array(self._learnt(lambda: self._learn(transform, x, node, dated)))
            if transform.domain:
                self._require_within(transform.domain(state), x, dated)
            with np.errstate(all="ignore"):
                return transform.apply(x, state)
        except (TypeError, ValueError) as error:
            raise ValueError(f"In {ast.unparse(node)}: {error}") from None

    def _learn(
        self, transform: Transform, x: NDArray[Any], node: ast.Call, dated: bool
    ) -> NDArray[Any]:
        options = {str(word.arg): constant(word.value) for word in node.keywords}
        bound = inspect.signature(transform.learn).bind(x, *map(constant, node.args[1:]), **options)
        options = dict(zip(bound.signature.parameters, bound.args, strict=False)) | bound.kwargs
        for name in (name for name in _POSITIONS if options.get(name) is not None):
            given = options[name]
            found = [self._position(name, a, dated) for a in np.array(given, object, ndmin=1)]
            options[name] = tuple(found) if isinstance(given, tuple) else found[0]
        return transform.learn(**options)

    def _position(self, option: str, value: Any, dated: bool) -> float:
        if dated and expressions.spells_date(value):
            return self.clock.since_origin(self._quoted(value))
        if dated or type(value) not in (int, float):
            expected = "quoted dates, such as '2024-01-31'" if dated else "numbers"
            raise ValueError(f"{option} takes {expected}, not {value!r}.")
        return float(value)

    def _require_within(self, ends: NDArray[Any], x: NDArray[Any], dated: bool) -> None:
        if (outside := (x < ends[0]) | (x > ends[1])).any():
            row = outside.argmax()
            value, lower, upper = map(self.clock.date if dated else str, [x[row], *ends])
            raise ValueError(
                f"{value} in {self.table.row(row)} lies outside the boundary knots, {lower} and "
                f"{upper}, and bs does not extrapolate. Fit a natural spline, as in ns(x, df=4), "
                "which continues in a straight line."
            )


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
