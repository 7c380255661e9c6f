"""What may stand inside a formula's terms. This needs neither the data nor JAX.

A formula may come from a file, so it never reaches ``eval``. Its syntax tree is walked instead, and
only the operators and functions in these tables have a meaning.
"""

import ast
import re
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

MAX_LENGTH = 5000
MAX_DEPTH = 60

_UNARY = "abs sqrt cbrt square exp exp2 expm1 log log2 log10 log1p sin cos tan tanh arcsin arctan"
FUNCTIONS: dict[str, np.ufunc] = {
    "I": np.positive,
    **{name: getattr(np, name) for name in _UNARY.split()},
    **{f.__name__: f for f in (np.arcsinh, np.floor, np.ceil, np.sign)},
    **{f.__name__: f for f in (np.minimum, np.maximum, np.power)},
}
OPERATORS: dict[type, np.ufunc] = {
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
TRANSFORMS = "center", "scale", "poly", "bs", "ns", "cr"
"""The functions that learn from the fitted rows, and take constants after their first argument."""
_OF_OTHER_PACKAGES = {
    "factor": "C(g) makes categories of any column",
    "relevel": "C(g, contr.treatment('a')) chooses the baseline",
    "s": "no smooth is penalised here, but ns(x, 4) is a spline with 4 degrees of freedom",
}
_ISO_DATE = re.compile(r"[0-9]{4}(-[0-9]{1,2}(-[0-9]{1,2}([ T][0-9].*)?)?)?")
_TREATMENT, _SUM = ("contr.treatment", "Treatment"), ("contr.sum", "Sum", "sum")


class Contrast(NamedTuple):
    """How ``C`` codes its categories: so that their effects sum to zero, or against a baseline."""

    sums_to_zero: bool = False
    base: Any = None


def parse(code: str) -> ast.expr:
    """The syntax tree of an expression. Raises unless all of it has a meaning in a formula."""
    if len(code) > MAX_LENGTH:
        raise ValueError(f"A term has {len(code)} characters, above the limit of {MAX_LENGTH}.")
    try:
        tree = ast.parse(code, mode="eval").body
    except (SyntaxError, RecursionError, MemoryError) as error:
        raise ValueError(f"The term {code!r} cannot be read ({error}).") from None
    level: list[ast.AST] = [tree]
    for _ in range(MAX_DEPTH):
        if not (level := [child for node in level for child in ast.iter_child_nodes(node)]):
            _check(offset_of(tree) or tree)
            return tree
    raise ValueError(f"A term is nested more than {MAX_DEPTH} deep; add it as a column.")


def called(node: ast.AST) -> str | None:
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


def offset_of(node: ast.expr) -> ast.expr | None:
    """What is inside ``offset()``, if ``node`` is such a call."""
    match node:
        case ast.Call(func=ast.Name(id="offset"), args=[inside], keywords=[]):
            return inside
    return None


def spells_date(value: Any) -> bool:
    """Whether it is text with the shape of a date in ISO 8601."""
    return isinstance(value, str) and bool(_ISO_DATE.fullmatch(value))


def spans_intercept(node: ast.expr) -> bool:
    """Whether it is a basis whose columns sum to one, as those of categories do."""
    return (
        isinstance(node, ast.Call)
        and called(node) == "cr"
        and not any(word.arg == "constraints" and constant(word.value) for word in node.keywords)
    )


def category_column(code: str) -> str | None:
    """The column that a categorical factor takes as it is, as ``g`` and ``C(g)`` do."""
    node = parse(code)
    return column_name(node.args[0] if isinstance(node, ast.Call) and called(node) == "C" else node)


def columns_in(node: ast.AST) -> Iterator[str]:
    """The columns that an expression reads."""
    if (name := column_name(node)) is not None:
        yield name
    elif isinstance(node, ast.Call):
        for argument in node.args[:1] if called(node) == "C" else node.args:
            yield from columns_in(argument)
    elif not isinstance(node, ast.Attribute):
        for child in ast.iter_child_nodes(node):
            yield from columns_in(child)


def _check(node: ast.expr) -> None:
    operands: Sequence[ast.expr] = ()
    match node:
        case _ if column_name(node) is not None:
            pass
        case ast.Constant(value=int(number) | float(number)) if abs(number) < 1e308:
            pass
        case ast.Attribute(value=ast.Name(id="np"), attr="pi"):
            pass
        case ast.Constant(value=str(text)):
            if not spells_date(text):
                raise ValueError(
                    f"{text!r} is not allowed in a formula, which takes text only after == or !=, "
                    "and dates written like '2024-01-31'."
                )
        case ast.Call() if called(node) == "offset":
            raise ValueError(
                f"{ast.unparse(node)} must be a term of its own with one argument, as in "
                "y ~ x + offset(2 * z)."
            )
        case ast.Compare(ops=[ast.Eq() | ast.NotEq()], comparators=[ast.Constant(value=str())]):
            operands = [node.left]
        case ast.Compare(ops=[test], comparators=[right]) if type(test) in OPERATORS:
            operands = node.left, right
        case ast.Call(args=[first, *_]) if called(node) == "C":
            contrast(node)
            operands = [first]
        case ast.Call(args=[first, *options]) if called(node) in TRANSFORMS:
            for option in [*options, *(word.value for word in node.keywords)]:
                constant(option)
            operands = [first]
        case _:
            _, operands = operation(node)
    for operand in operands:
        _check(operand)


def operation(node: ast.expr) -> tuple[np.ufunc, Sequence[ast.expr]]:
    """The operator or function that ``node`` applies to each row, and its operands."""
    operands: Sequence[ast.expr]
    match node:
        case ast.BinOp(op=ast.BitXor()):
            raise ValueError(f"{ast.unparse(node)} has ^, but a power is written **.")
        case ast.BinOp():
            function, operands = OPERATORS.get(type(node.op)), (node.left, node.right)
        case ast.UnaryOp():
            function, operands = OPERATORS.get(type(node.op)), (node.operand,)
        case ast.Call(keywords=[]):
            function, operands = FUNCTIONS.get(called(node) or ""), node.args
        case _:
            function, operands = None, ()
    if remedy := _OF_OTHER_PACKAGES.get(called(node) or ""):
        raise ValueError(f"{ast.unparse(node)} is not allowed in a formula; {remedy}.")
    if function is None or function.nin != len(operands):
        raise ValueError(
            f"{ast.unparse(node)} is not allowed in a formula, which takes arithmetic, "
            f"comparisons and the functions C, Q, offset, {', '.join([*TRANSFORMS, *FUNCTIONS])}. "
            "Add anything else to the frame as a column."
        )
    return function, operands


def constant(node: ast.expr) -> Any:
    """The value of an option, such as a degree. ``[1, 2]`` and R's ``c(1, 2)`` give a tuple."""
    match node:
        case ast.List(elts=items) | ast.Tuple(elts=items):
            return tuple(map(_scalar, items))
        case ast.Call(func=ast.Name(id="c"), args=items, keywords=[]):
            return tuple(map(_scalar, items))
    return _scalar(node)


def _scalar(node: ast.expr) -> Any:
    match node:
        case ast.Constant(value=None | str() as value):
            return value
        case ast.Constant(value=int(number) | float(number)) if abs(number) < 1e308:
            return number
        case ast.UnaryOp(op=ast.USub(), operand=ast.Constant(value=int() | float()) as operand):
            return -_scalar(operand)
        case ast.Name(id="TRUE" | "FALSE" as word):
            return word == "TRUE"
    raise ValueError(f"{ast.unparse(node)} must be a constant.")


def contrast(node: ast.expr) -> Contrast:
    """The coding that a call of ``C`` names, or else the default one."""
    if not (isinstance(node, ast.Call) and called(node) == "C"):
        return Contrast()
    match [*node.args[1:], *(word.value for word in node.keywords)]:
        case []:
            return Contrast()
        case [ast.Call(func=name, args=[], keywords=[]) | name] if ast.unparse(name) in (
            _TREATMENT + _SUM
        ):
            return Contrast(sums_to_zero=ast.unparse(name) in _SUM)
        case [
            ast.Call(args=[base], keywords=[])
            | ast.Call(
                args=[], keywords=[ast.keyword(arg="base" | "reference", value=base)]
            ) as call
        ] if called(call) in _TREATMENT:
            return Contrast(base=_scalar(base))
    raise ValueError(
        f"{ast.unparse(node)} is not allowed in a formula; write C(g), C(g, contr.sum) for effects "
        "that sum to zero, or C(g, contr.treatment('a')) to choose the baseline."
    )
