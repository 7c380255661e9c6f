"""A fitted formula, as the plain data that turn any frame into the same columns."""

import dataclasses
import functools
import itertools
import math
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from jaxrobust.core import checks, design
from jaxrobust.core.backend import is_traced
from jaxrobust.core.design import MAX_COEFFICIENTS
from jaxrobust.core.results import warn
from jaxrobust.formulas import expressions, syntax
from jaxrobust.formulas.columns import Categories, Columns
from jaxrobust.formulas.evaluation import Evaluator, State, require_finite
from jaxrobust.formulas.jacobian import LeftSide
from jaxrobust.formulas.offsets import subtract
from jaxrobust.formulas.times import Clock

Product = tuple[tuple[int, bool], ...]
"""The number of each factor in a block of columns, and whether it has a column less."""


@dataclasses.dataclass(frozen=True)
class Factor:
    """One expression of a formula.

    Attributes:
        name: As tables show it.
        code: As ``expressions`` evaluates it.
        state: What its transforms learnt from the fitted rows.
        levels: Its categories, any baseline first; None for numbers.
        width: Its number of columns, if it has several numbers for each row.
        clock: The fields of a ``times.Clock``, if it reads dates or durations.
    """

    name: str
    code: str
    state: State = ()
    levels: tuple[str, ...] | None = None
    width: int | None = None
    clock: tuple[Any, ...] = ()

    @classmethod
    def learn(cls, source: syntax.Source, table: Columns) -> "Factor":
        """The factor as the fitted rows define it."""
        tree = expressions.parse(source.code)
        evaluator = Evaluator(table, clock := Clock.learn(tree, table))
        values = evaluator.value(tree)
        factor = cls(*source, tuple(evaluator.state), clock=tuple(clock) if any(clock) else ())
        if isinstance(values, Categories):
            return dataclasses.replace(factor, levels=values.levels)
        return dataclasses.replace(factor, width=values.shape[1] if values.ndim > 1 else None)

    @property
    def spans_intercept(self) -> bool:
        """Whether its columns sum to one, so that beside an intercept it needs one less."""
        if self.width:
            return expressions.spans_intercept(expressions.parse(self.code))
        return self.levels is not None

    @property
    def sums_to_zero(self) -> bool:
        """Whether it has sum contrasts."""
        return expressions.contrast(expressions.parse(self.code)).sums_to_zero

    @property
    def origin(self) -> str | None:
        """The date from which it counts days, if its values depend on that."""
        clock = Clock(*self.clock)
        counts = clock.dates and clock.needs_origin(expressions.parse(self.code))
        return clock.origin if counts else None

    def labels(self, reduced: bool) -> list[str]:
        """A name for each column, as formulaic would give it."""
        if self.levels is not None:
            if reduced and self.sums_to_zero:
                return [f"{self.name}[S.{level}]" for level in self.levels[:-1]]
            return [f"{self.name}[{'T.' * reduced}{level}]" for level in self.levels[reduced:]]
        if self.width is None:
            return [self.name]
        checks.require_size(f"The number of columns of {self.name}", self.width, MAX_COEFFICIENTS)
        return [f"{self.name}[{j + 1}]" for j in range(reduced, self.width)]

    def coded(self, columns: NDArray[Any], reduced: bool) -> NDArray[Any]:
        """What ``labels`` names, from what ``columns`` gives."""
        if reduced and self.sums_to_zero:
            return np.asarray(columns[:, :-1].astype(np.int8) - columns[:, -1:])
        return columns[:, int(reduced) :]

    def columns(self, table: Columns) -> NDArray[Any]:
        """``(rows, columns)`` numbers, or an indicator of each level."""
        evaluator = Evaluator(table, Clock(*self.clock), self.state)
        tree = expressions.parse(self.code)
        if self.levels is None:
            values = evaluator.value(tree) if self.width else evaluator.numbers(tree)
            assert isinstance(values, np.ndarray)
            require_finite(self.name, values, table)
            return values.reshape(len(table), -1)
        found, places = evaluator.categories(tree), {a: i for i, a in enumerate(self.levels)}
        codes = np.array([places.get(level, -1) for level in found.levels])[found.codes]
        if (codes < 0).any():
            row = codes.argmin()
            raise ValueError(
                f"{self.name} is {found.levels[found.codes[row]]!r} in {table.row(row)}, which the "
                f"fit never saw; its categories are {list(self.levels[:20])}."
            )
        return codes[:, None] == np.arange(len(self.levels))


@dataclasses.dataclass(frozen=True)
class Predictors:
    """The right side of a formula, without its intercept.

    Attributes:
        products: One for each block of columns.
        empty_cells: For each interaction with combinations of categories that no fitted row had:
            the numbers of its categorical factors, and those combinations, by level number.
        left_out: The columns that cannot be estimated without such rows.
    """

    factors: tuple[Factor, ...]
    products: tuple[Product, ...]
    empty_cells: tuple[tuple[tuple[int, ...], tuple[tuple[int, ...], ...]], ...] = ()
    left_out: tuple[str, ...] = ()

    @property
    def variables(self) -> tuple[str, ...]:
        """The columns of a frame that these are made from."""
        return syntax.columns_of(self.factors)

    def labels(self, num_rows: int) -> list[list[str]]:
        """The names of each block's columns. Raises if so many rows would be too large."""
        parts = [[self.factors[i].labels(drop) for i, drop in each] for each in self.products]
        width = sum(math.prod(map(len, each)) for each in parts)
        checks.require_size("The number of columns of the formula", width, MAX_COEFFICIENTS)
        checks.require_size("The number of rows times columns of the formula", width * num_rows)
        return [[":".join(at[::-1]) for at in itertools.product(*each[::-1])] for each in parts]

    def describe(self, crossed: Iterable[int], cell: Iterable[int]) -> str:
        """A combination of categories, in words."""
        pairs = zip((self.factors[i] for i in crossed), cell, strict=True)
        return " and ".join(f"{a.name} is {(a.levels or ())[level]!r}" for a, level in pairs)

    def frame(self, table: Columns) -> Any:
        """The columns as a pandas frame, or None if there are none."""
        import pandas

        if not (names := list(itertools.chain(*self.labels(len(table))))):
            return None
        values = {i: factor.columns(table) for i, factor in enumerate(self.factors)}
        self._refuse_empty_cells(values, table)
        blocks = [self.block(product, values) for product in self.products]
        for product, columns in zip(self.products, blocks, strict=True):
            name = ":".join(self.factors[i].name for i, _ in product)
            require_finite(name, columns, table)
        frame = pandas.DataFrame(np.hstack(blocks, dtype=np.float64), columns=names, copy=False)
        return frame.drop(columns=list(self.left_out))

    def block(self, product: Product, values: Mapping[int, NDArray[Any]]) -> NDArray[Any]:
        """The columns of a product, from those of each factor."""
        coded = (self.factors[i].coded(values[i], reduced) for i, reduced in product)
        with np.errstate(all="ignore"):
            return functools.reduce(_cross, coded)

    def _refuse_empty_cells(self, values: Mapping[int, NDArray[Any]], table: Columns) -> None:
        for crossed, empty in self.empty_cells:
            codes = np.column_stack([values[i].argmax(axis=1) for i in crossed])
            for cell, row in zip(*np.unique(codes, axis=0, return_index=True), strict=True):
                if tuple(cell) in empty:
                    raise ValueError(
                        f"In {table.row(row)}, {self.describe(crossed, cell)}. The fit saw no such "
                        "row, so it cannot predict one; drop the row, or fit without that "
                        "interaction."
                    )


def _cross(first: NDArray[Any], second: NDArray[Any]) -> NDArray[Any]:
    """All products of columns, with those of ``first`` changing fastest."""
    return (second[:, :, None] * first[:, None, :]).reshape(len(first), -1)


@dataclasses.dataclass(frozen=True)
class Formula:
    """What a fit remembers of its formula; ``Posterior.formula``.

    Attributes:
        text: The formula as it was given.
        scale_text: That of the scale, or None.
        offset_terms: Those whose coefficient is one.
        required: With ``missing="drop"``, the columns in which a row needed values to be fitted.
        num_dropped: The rows that this left out, but for those that ``where`` left out anyway.
        limits: The option ``censored``, if it held only numbers, names of columns and None.
        num_complete: With ``missing="drop"``, the rows that were left to fit.
    """

    text: str
    scale_text: str | None
    response: Factor
    predictors: Predictors
    scale: Predictors
    offset_terms: tuple[Factor, ...] = ()
    required: tuple[str, ...] = ()
    num_dropped: int = 0
    limits: tuple[float | str | None, ...] | None = None
    num_complete: int | None = None

    @property
    def factors(self) -> tuple[Factor, ...]:
        """All but the response."""
        return self.predictors.factors + self.offset_terms + self.scale.factors

    @property
    def variables(self) -> tuple[str, ...]:
        """The columns that a frame of new rows needs."""
        return syntax.columns_of(self.factors)

    @property
    def origins(self) -> dict[str, str]:
        """For each term that counts days, the date from which it does."""
        return {a.name: origin for a in (self.response, *self.factors) if (origin := a.origin)}

    def arguments(
        self, data: Any, responses: bool = True, where: NDArray[Any] | None = None
    ) -> tuple[Any, NDArray[Any], Any]:
        """``x``, ``y`` less any offset, and ``scale_x``. Without ``responses``, those are zero."""
        table = Columns(data, where)
        y = self.responses(table) if responses else np.zeros(len(table))
        if self.offset_terms:
            y = subtract(y, self.offsets(table))
            require_finite("The response less its offset", y, table)
        return self.predictors.frame(table), y, self.scale.frame(table)

    def offsets(self, data: Any) -> NDArray[Any]:
        """The sum of the ``offset()`` terms for each row of a frame; zero if there are none."""
        table = Columns(data)
        return sum((a.columns(table)[:, 0] for a in self.offset_terms), np.zeros(len(table)))

    def sampled_limits(self, data: Any, given: Iterable[Any]) -> list[Any]:
        """Limits, or names of their columns, as the sampler sees them beside the responses.

        They are rounded, and lose the offset, as those do, so that equal ones stay equal.
        """
        table, name = Columns(data), expressions.column_name(expressions.parse(self.response.code))
        single = name is not None and design.precision(table.series(name))[0] > np.finfo(float).eps

        def one(limit: Any) -> Any:
            if limit is None or is_traced(limit):
                return (
                    limit if limit is None or not self.offset_terms else limit - self.offsets(table)
                )
            limit = np.asarray(table.series(limit) if isinstance(limit, str) else limit)
            limit = limit.astype(np.float32) if single else limit
            return (
                subtract(limit.astype(float), self.offsets(table)) if self.offset_terms else limit
            )

        return [*map(one, given)]

    def complete(self, data: Any) -> NDArray[Any]:
        """Which rows of a frame ``missing="drop"`` keeps; all, for a fit without that option.

        A column that the frame lacks, as new rows may lack the response, drops no row.
        """
        table = Columns(data)
        gaps = [table.missing(name) for name in self.required if table.has(name)]
        return np.asarray(~np.any([np.zeros(len(table), bool), *gaps], axis=0))

    def usable(self, data: Any) -> NDArray[Any]:
        """``complete``, with a warning unless it leaves out the rows that the fit has reported."""
        table, kept = Columns(data), self.complete(data)
        if kept.all() or ((~kept).sum(), kept.sum()) == (self.num_dropped, self.num_complete):
            return kept
        gaps = [name for name in self.required if table.has(name) and table.missing(name).any()]
        cause = f'for missing values in {gaps[:10]}, since the fit had missing="drop"'
        if not kept.any():
            raise ValueError(f"Every row is left out {cause}; remove columns that are not needed.")
        warn(
            f"Left out {(~kept).sum()} of {len(kept)} rows {cause}. The first is "
            f"{table.row(kept.argmin())}."
        )
        return kept

    def without_dropped(self, data: Any) -> Any:
        """The ``usable`` rows of a frame."""
        return Columns(data, self.usable(data)).data if self.required else data

    def responses(self, data: Any) -> NDArray[Any]:
        """The left side of the formula, for each row of a frame."""
        return self.response.columns(Columns(data))[:, 0]

    def left_side(self, data: Any) -> LeftSide:
        """The same for the ``complete`` rows, as a function of the columns that it reads."""
        table = Columns(self.without_dropped(data))
        return LeftSide.read(self.response, table, self.variables)

    def numbers(self, data: Any) -> NDArray[Any]:
        """A column for each numeric factor of the fit, without interactions or categories."""
        table, factors = Columns(data), self.predictors.factors
        single = [a for a in factors if a.levels is None and a.width is None]
        # The variables behind a basis, such as a spline's, stand in for it.
        clocks = {name: a.clock for a in factors if a.width for name in syntax.columns_of([a])}
        columns = [
            Evaluator(table, Clock(*clocks[name])).column(name)
            for name in sorted(clocks.keys() - set(syntax.columns_of(single)))
        ]
        columns += [factor.columns(table) for factor in single]
        numeric = [a for a in columns if isinstance(a, np.ndarray)]
        return np.column_stack([np.zeros((len(table), 0)), *numeric])

    def meaning(self, var: str) -> dict[str, Any]:
        """What the rows decided about a variable, which must agree if two fits are compared."""
        facts: dict[str, Any] = {}
        terms = {
            "coef": self.predictors.factors + self.offset_terms,
            "scale_slope": self.scale.factors,
        }
        for factor in terms.get(var, ()):
            facts[f"categories of {factor.name}"] = factor.levels
            facts[f"date from which {factor.name} counts days"] = factor.origin
            facts[f"constants that {factor.name} took from the rows"] = factor.state
        return facts

    def __repr__(self) -> str:
        facts = {"scale": self.scale_text, "origins": self.origins, "num_dropped": self.num_dropped}
        extras = "".join(f", {name}={value!r}" for name, value in facts.items() if value)
        return f"Formula({self.text!r}{extras})"
