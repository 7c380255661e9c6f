"""Evaluate the arithmetic inside a formula's terms.

A formula may come from a file, so it never reaches ``eval``. Its syntax tree is walked here, and
only the operators and functions in these tables have a meaning.
"""

import ast
import inspect
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from jaxrobust.formulas.columns import Categories, Columns, categories, label
from jaxrobust.formulas.transforms import TRANSFORMS

MAX_LENGTH = 5000
MAX_DEPTH = 60

_UNARY = "abs sqrt cbrt square exp exp2 expm1 log log2 log10 log1p sin cos tan tanh arcsin arctan"
FUNCTIONS: dict[str, np.ufunc] = {
    "I": np.positive,
    **{name: getattr(np, name) for name in _UNARY.split()},
    **{f.__name__: f for f in (np.arcsinh, np.floor, np.ceil, np.sign)},
    **{f.__name__: f for f in (np.minimum, np.maximum, np.power)},
}
_OPERATORS: dict[type, np.ufunc] = {
    ast.Add: np.add,
    ast.Sub: np.subtract,
    ast.Mult: np.multiply,
    ast.Div: np.divide,
    ast.FloorDiv: np.floor_divide,
    ast.Mod: np.mod,
    ast.Pow: np.power,
    ast.USub: np.negative,
    ast.UAdd: np.positive,
    ast.Lt: np.less,
    ast.LtE: np.less_equal,
    ast.Gt: np.greater,
    ast.GtE: np.greater_equal,
    ast.Eq: np.equal,
    ast.NotEq: np.not_equal,
}
State = tuple[tuple[float, ...], ...]
"""What each transform in an expression learnt, innermost first."""


def parse(code: str) -> ast.expr:
    """The syntax tree of an expression."""
    if len(code) > MAX_LENGTH:
        raise ValueError(f"A term has {len(code)} characters, above the limit of {MAX_LENGTH}.")
    try:
        tree = ast.parse(code, mode="eval").body
    except (SyntaxError, RecursionError, MemoryError) as error:
        raise ValueError(f"The term {code!r} cannot be read ({error}).") from None
    level: list[ast.AST] = [tree]
    for _ in range(MAX_DEPTH):
        if not (level := [child for node in level for child in ast.iter_child_nodes(node)]):
            return tree
    raise ValueError(f"A term is nested more than {MAX_DEPTH} deep; add it as a column.")


def _called(node: ast.AST) -> str | None:
    """The name of the function that ``node`` calls, if it is a call."""
    return ast.unparse(node.func).removeprefix("np.") if isinstance(node, ast.Call) else None


def column_name(node: ast.AST) -> str | None:
    """The column that ``node`` stands for, as ``x`` and ``Q("x")`` do."""
    match node:
        case ast.Name(id=name):
            return name
        case ast.Call(func=ast.Name(id="Q"), args=[ast.Constant(value=str(name))], keywords=[]):
            return name
    return None


def category_column(code: str) -> str | None:
    """The column that a categorical factor takes as it is, as ``g`` and ``C(g)`` do."""
    node = parse(code)
    return column_name(
        node.args[0] if isinstance(node, ast.Call) and _called(node) == "C" else node
    )


def as_condition(code: str, table: Columns) -> str | None:
    """An expression without its ``I()``, if it is a comparison or a column of booleans."""
    import pandas

    node = parse(code)
    if isinstance(node, ast.Call) and _called(node) == "I" and node.args:
        node = node.args[0]
    if (name := column_name(node)) is not None:
        holds = pandas.api.types.infer_dtype(table.series(name)) == "boolean"
    else:
        holds = isinstance(node, ast.Compare)
    return ast.unparse(node) if holds else None


def columns_in(node: ast.AST) -> Iterator[str]:
    """The columns that an expression reads."""
    if (name := column_name(node)) is not None:
        yield name
    elif isinstance(node, ast.Call):
        for argument in node.args[:1] if _called(node) == "C" else node.args:
            yield from columns_in(argument)
    elif not isinstance(node, ast.Attribute):
        for child in ast.iter_child_nodes(node):
            yield from columns_in(child)


class Evaluator:
    """Evaluates one expression on a table. Without a ``state``, its transforms learn one."""

    def __init__(self, table: Columns, state: State | None = None) -> None:
        self.table, self.learning = table, state is None
        self.state, self.used = list(state or ()), 0

    def categories(self, node: ast.expr) -> Categories:
        """The values of an expression as categories, whatever their dtype."""
        if isinstance(node, ast.Call) and _called(node) == "C" and node.args:
            return self.categories(node.args[0])
        if (name := column_name(node)) is not None:
            return categories(self.table.series(name))
        values = self._finite(node)
        return categories(values.astype(bool) if isinstance(node, ast.Compare) else values)

    def value(self, node: ast.expr) -> NDArray[Any] | Categories:
        """Numbers of shape ``(rows,)`` or ``(rows, columns)``, or categories."""
        if isinstance(node, ast.Call) and _called(node) == "C":
            return _with_base(self.categories(node) if node.args else None, node)
        if (name := column_name(node)) is not None:
            return self.table.values(name)
        if isinstance(node, ast.Call) and (name := _called(node)) in TRANSFORMS and node.args:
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
        operands: Sequence[ast.expr]
        match node:
            case ast.Constant(value=int(number) | float(number)) if abs(number) < 1e308:
                return np.full(len(self.table), float(number))
            case ast.Attribute(value=ast.Name(id="np"), attr="pi"):
                return np.full(len(self.table), np.pi)
            case ast.Compare(
                ops=[ast.Eq() | ast.NotEq() as test], comparators=[ast.Constant(value=str(text))]
            ):
                codes, levels = self.categories(node.left)
                if self.learning and text not in levels:
                    raise ValueError(f"{ast.unparse(node.left)} is never {text!r}.")
                equal = np.array([level == text for level in levels])[codes]
                return 1.0 * (equal == isinstance(test, ast.Eq))
            case ast.Compare(ops=[test], comparators=[right]) if type(test) in _OPERATORS:
                return 1.0 * _OPERATORS[type(test)](self._finite(node.left), self._finite(right))
            case ast.BinOp(op=ast.BitXor()):
                raise ValueError(f"{ast.unparse(node)} has ^, but a power is written **.")
            case ast.BinOp():
                function, operands = _OPERATORS.get(type(node.op)), (node.left, node.right)
            case ast.UnaryOp():
                function, operands = _OPERATORS.get(type(node.op)), (node.operand,)
            case ast.Call(keywords=[]):
                function, operands = FUNCTIONS.get(_called(node) or ""), node.args
            case _:
                function, operands = None, ()
        if function is None or function.nin != len(operands):
            raise ValueError(
                f"{ast.unparse(node)} is not allowed in a formula, which takes arithmetic, "
                f"comparisons and the functions C, Q, {', '.join([*TRANSFORMS, *FUNCTIONS])}. "
                "Add anything else to the frame as a column."
            )
        with np.errstate(all="ignore"):
            return function(*map(self.numbers, operands))

    def _transform(self, name: str, node: ast.Call) -> NDArray[Any]:
        x, (learn, apply) = self._finite(node.args[0]), TRANSFORMS[name]
        try:
            if self.learning:
                options = {str(word.arg): _constant(word.value) for word in node.keywords}
                bound = inspect.signature(learn).bind(x, *map(_constant, node.args[1:]), **options)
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


def _constant(node: ast.expr) -> Any:
    match node:
        case ast.Constant(value=value):
            return value
        case ast.UnaryOp(op=ast.USub(), operand=ast.Constant(value=int(value) | float(value))):
            return -value
    raise ValueError(f"{ast.unparse(node)} must be a constant.")


def _with_base(found: Categories | None, node: ast.Call) -> Categories:
    """``found``, with the baseline that the call of ``C`` names in front."""
    match [*node.args[1:], *(word.value for word in node.keywords)]:
        case [] if found:
            return found
        case [
            ast.Call(args=[base], keywords=[])
            | ast.Call(
                args=[], keywords=[ast.keyword(arg="base" | "reference", value=base)]
            ) as call
        ] if found and _called(call) in ("contr.treatment", "Treatment"):
            if (name := label(_constant(base))) not in found.levels:
                raise ValueError(f"The baseline {name!r} is not among {found.levels[:20]}.")
            order = sorted(range(len(found.levels)), key=lambda i: found.levels[i] != name)
            return Categories(np.argsort(order)[found.codes], tuple(found.levels[i] for i in order))
    raise ValueError(
        f"{ast.unparse(node)} is not allowed in a formula; write C(g), or "
        "C(g, contr.treatment('a')) to choose the baseline."
    )
