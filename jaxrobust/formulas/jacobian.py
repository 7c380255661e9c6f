"""Derivatives of a formula's terms with respect to one column, by the chain rule.

Differences of whole terms would lose their digits at large offsets, leave the domain of a logarithm
or a spline, and take a step for a level stretch.
"""

import ast
import dataclasses
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from jaxrobust.core import pytrees
from jaxrobust.core.results import STATIC
from jaxrobust.formulas import expressions
from jaxrobust.formulas.columns import Categories, Columns
from jaxrobust.formulas.evaluation import Evaluator
from jaxrobust.formulas.times import Clock
from jaxrobust.formulas.transforms import TRANSFORMS

if TYPE_CHECKING:
    from jaxrobust.formulas.encoding import Factor

# A derivative in each operand. At a kink it is the mean of the two sides. The rest have steps.
_PARTIALS: dict[np.ufunc, Callable[..., tuple[Any, ...]]] = {
    np.positive: lambda a: (1,),
    np.negative: lambda a: (-1,),
    np.abs: lambda a: (np.sign(a),),
    np.sqrt: lambda a: (0.5 / np.sqrt(a),),
    np.cbrt: lambda a: (1 / (3 * np.cbrt(a) ** 2),),
    np.square: lambda a: (2 * a,),
    np.exp: lambda a: (np.exp(a),),
    np.exp2: lambda a: (np.log(2) * np.exp2(a),),
    np.expm1: lambda a: (np.exp(a),),
    np.log: lambda a: (1 / a,),
    np.log2: lambda a: (1 / a / np.log(2),),
    np.log10: lambda a: (1 / a / np.log(10),),
    np.log1p: lambda a: (1 / (1 + a),),
    np.sin: lambda a: (np.cos(a),),
    np.cos: lambda a: (-np.sin(a),),
    np.tan: lambda a: (np.cos(a) ** -2,),
    np.tanh: lambda a: (np.cosh(a) ** -2,),
    np.arcsin: lambda a: (((1 - a) * (1 + a)) ** -0.5,),
    np.arctan: lambda a: (np.hypot(1, a) ** -2,),
    np.arcsinh: lambda a: (1 / np.hypot(1, a),),
    np.add: lambda a, b: (1, 1),
    np.subtract: lambda a, b: (1, -1),
    np.multiply: lambda a, b: (b, a),
    np.divide: lambda a, b: (1 / b, -a / b / b),
    np.power: lambda a, b: (b * a ** (b - (b != 0)), a**b * np.log(a + (a == 0))),
    np.minimum: lambda a, b: (np.heaviside(b - a, 0.5), np.heaviside(a - b, 0.5)),
    np.maximum: lambda a, b: (np.heaviside(a - b, 0.5), np.heaviside(b - a, 0.5)),
}
# From the state of each basis: the least distance in x over which it bends.
_RESOLUTIONS: dict[str, Callable[[NDArray[Any]], float]] = {
    "poly": lambda state: state[1],
    "bs": lambda state: np.diff(state[1:]).min(),
    "ns": lambda state: np.diff(state).min(),
    "cr": lambda state: np.diff(state[1 : 1 + int(state[0])]).min(),
}
_STEP = 1e-5  # Of that distance. It balances the errors of truncation and of rounding.


class StepError(ValueError):
    """A term jumps as a column changes, so no derivative describes it."""


class _Recorder(Evaluator):
    """Keeps the value of every node, and lets values be NaN. ``given`` columns replace others."""

    def __init__(
        self, factor: "Factor", table: Columns, given: Mapping[str, NDArray[Any]] | None = None
    ) -> None:
        super().__init__(table, Clock(*factor.clock), factor.state)
        self.given, self.tree = given or {}, expressions.parse(factor.code)
        self.values: dict[ast.expr, Any] = {}
        self.states: dict[ast.expr, NDArray[Any]] = {}

    def column(self, name: str) -> NDArray[Any] | Categories:
        return self.given[name] if name in self.given else super().column(name)

    def value(self, node: ast.expr) -> NDArray[Any] | Categories:
        self.values[node] = super().value(node)
        if expressions.called(node) in TRANSFORMS:
            self.states[node] = np.array(self.state[self.used - 1])
        return self.values[node]

    def _finite(self, node: ast.expr) -> NDArray[Any]:
        return self.numbers(node)

    def derivative(self, variable: str) -> NDArray[Any]:
        """That of the whole expression, as ``(rows, columns)``."""
        self.value(self.tree)
        with np.errstate(all="ignore"):
            return self._slope(self.tree, variable).reshape(len(self.table), -1)

    def _slope(self, node: ast.expr, variable: str) -> NDArray[Any]:
        if variable not in expressions.columns_in(node):
            return np.zeros(len(self.table))
        if expressions.column_name(node) is not None:
            return np.ones(len(self.table))
        if inside := expressions.offset_of(node):
            return self._slope(inside, variable)
        if isinstance(node, ast.Call) and (name := expressions.called(node)) in TRANSFORMS:
            own = _of_transform(name, self.values[node.args[0]], self.states[node])
            return (own.T * self._slope(node.args[0], variable)).T
        if isinstance(node, ast.Compare) or expressions.called(node) == "C":
            raise StepError(ast.unparse(node))
        function, operands = expressions.operation(node)
        if function not in _PARTIALS:
            raise StepError(ast.unparse(node))
        partials = _PARTIALS[function](*(self.values[each] for each in operands))
        slopes = (self._slope(each, variable) for each in operands)
        terms = (np.where(b == 0, 0, a * b) for a, b in zip(partials, slopes, strict=True))
        return sum(terms, np.zeros(len(self.table)))


def _of_transform(name: str, x: NDArray[Any], state: NDArray[Any]) -> NDArray[Any]:
    """A basis removes the offset of ``x`` itself, so the parabola through three points will do."""
    if name in ("center", "scale"):
        return np.full(len(x), 1 / state[1])
    transform = TRANSFORMS[name]
    lower, upper = transform.domain(state) if transform.domain else (-np.inf, np.inf)
    step = np.maximum(_STEP * _RESOLUTIONS[name](state), 2 * np.spacing(abs(x)))
    # At an end of the domain, both of the other points lie on the same side.
    first = x + np.where(x - step < lower, 2, -1) * step
    second = x + np.where(x + step > upper, -2, 1) * step
    a, b, here = (first - x)[:, None], (second - x)[:, None], transform.apply(x, state)
    over_a = (transform.apply(first, state) - here) / a
    over_b = (transform.apply(second, state) - here) / b
    return over_a + (over_b - over_a) * (a / (a - b))


def derivative(factor: "Factor", table: Columns, variable: str) -> NDArray[Any]:
    """That of each column of a factor, in each row. Dates and durations count in days.

    Raises:
        StepError: With the part of the factor that jumps.
    """
    if factor.levels is not None:
        raise StepError(factor.name)
    return _Recorder(factor, table).derivative(variable)


@pytrees.result
@dataclasses.dataclass(frozen=True)
class LeftSide:
    """A formula's response at some rows, as a function of the columns that it is made from.

    Attributes:
        values: The response itself, with no offset taken off.
        columns: Those that it reads, under their ``names``; none if any of them is not numeric.
        outcomes: The names that the right side does not read, and that the fit may thus model.
    """

    values: NDArray[Any]
    columns: tuple[NDArray[Any], ...]
    factor: "Factor" = dataclasses.field(metadata=STATIC)
    names: tuple[str, ...] = dataclasses.field(metadata=STATIC)
    outcomes: tuple[str, ...] = dataclasses.field(metadata=STATIC)

    @classmethod
    def read(cls, factor: "Factor", table: Columns, predictors: tuple[str, ...]) -> "LeftSide":
        """That of a table, for a formula with these variables on its right."""
        recorder = _Recorder(factor, table)
        values = recorder.numbers(recorder.tree)
        read = {expressions.column_name(node): a for node, a in recorder.values.items()}
        names = tuple(dict.fromkeys(expressions.columns_in(recorder.tree)))
        names = names if all(name in read for name in names) else ()
        outcomes = tuple(name for name in names if name not in predictors)
        return cls(values, tuple(read[name] for name in names), factor, names, outcomes)

    def column(self, name: str) -> NDArray[Any]:
        """One of the ``columns``, in float64."""
        return np.asarray(self.columns[self.names.index(name)], np.float64)

    def at(self, name: str, values: NDArray[Any]) -> NDArray[Any]:
        """The response if a column had other values; not finite outside its domain."""
        recorder = self._recorder({name: values})
        return recorder.numbers(recorder.tree)

    def slope(self, name: str) -> NDArray[Any]:
        """Its derivative with respect to a column. Raises unless the map is one-to-one."""
        try:
            slope = self._recorder({}).derivative(name)[:, 0]
        except StepError:
            slope = np.full(len(self.values), np.nan)
        signs = np.sign(slope[slope != 0])
        if not (len(signs) and (signs == signs[0]).all() and self._is_ordered(name, signs[0])):
            raise ValueError(
                f"The response {self.factor.name} is not a one-to-one function of {name!r} over "
                "these rows, so it has no Jacobian, and can be compared only with itself."
            )
        return slope

    def _is_ordered(self, name: str, sign: float) -> bool:
        """Whether it turns back only once around the circle of numbers, as ``1 / y`` does too."""
        if len(self.names) > 1:
            return True
        values = sign * self.at(name, np.sort(self.column(name)))
        return bool((np.roll(values, -1) < values).sum() <= 1)

    def _recorder(self, changed: Mapping[str, NDArray[Any]]) -> _Recorder:
        given = {name: self.column(name) for name in self.names} | dict(changed)
        return _Recorder(self.factor, Columns(given), given)
