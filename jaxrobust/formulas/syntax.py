"""What formulaic does for a formula: split it into terms, and choose their contrasts.

It is never shown the data, and evaluates nothing of the user's. Nothing here imports JAX.
"""

import itertools
import keyword
import re
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

from jaxrobust.formulas import expressions
from jaxrobust.formulas.names import StandIns

MAX_ORDER = 4


class Source(NamedTuple):
    """A factor as tables show it, and as a Python expression."""

    name: str
    code: str

    @property
    def is_offset(self) -> bool:
        """Whether it is a call of ``offset``, which is then a term of its own."""
        return self.code.startswith("offset(") and bool(
            expressions.offset_of(expressions.parse(self.code))
        )


Terms = list[tuple[Source, ...]]
"""Products of factors. The intercept is the empty one."""


def parse(
    formula: str, columns: Sequence[str] | None = None, aside: Sequence[str] = ()
) -> tuple[Source | None, Terms]:
    """The response, if any, and the terms. ``.`` is the other ``columns``, but none ``aside``.

    Raises for whatever is wrong with a formula on any data, such as an unknown function.
    """
    import formulaic
    from formulaic.errors import FormulaicError

    if not isinstance(formula, str):
        raise TypeError(f'A formula must be text such as "y ~ x", not {type(formula).__name__}.')
    available = [name for name in columns or () if name not in aside]
    context = {} if columns is None else {"__formulaic_variables_available__": available}
    try:
        _refuse_group_effects(formula)
        _refuse_traps(formula)
        for name in removed(formula):
            if columns and name not in columns:
                raise ValueError(f"There is no column {name!r} to leave out; check its spelling.")
        _refuse_idle_removals(formula)
        names = StandIns(formula)
        parsed: Any = formulaic.Formula(names.formula, _context=context)
    except (FormulaicError, SyntaxError, RecursionError) as error:
        reason = str(error).partition("\n")[0]
        raise ValueError(f"The formula {formula!r} cannot be read: {reason}") from None
    left, right = getattr(parsed, "lhs", None), getattr(parsed, "rhs", parsed)
    if not all(isinstance(side, formulaic.SimpleFormula | None) for side in (left, right)):
        raise ValueError(f"The formula {formula!r} has several parts; | is not supported.")
    terms = [_factors(term, names) for term in right]
    _refuse_stray_offsets(terms, left is not None)
    if left is None:
        return None, terms
    if len(left) != 1 or len(response := _factors(left[0], names)) != 1:
        raise ValueError(f"The formula {formula!r} needs one response; write a sum as I(a + b).")
    if response[0].is_offset:
        raise ValueError(f"{response[0].name} belongs on the right side of the formula.")
    if any(response[0] in term for term in terms):
        raise ValueError(f"{response[0].name} is the response; remove it from the right side.")
    return response[0], terms


def parse_regression(
    formula: str, scale: str | None, columns: Sequence[str], aside: Sequence[str] = ()
) -> tuple[Source, Terms, Terms]:
    """The response, the terms, and those of the scale."""
    response, terms = parse(formula, columns, aside)
    if response is None:
        raise ValueError(f'The formula {formula!r} has no response; write it as "y ~ x".')
    if scale is None:
        return response, terms, []
    others = [name for name in columns if name not in columns_of([response])]
    left, scale_terms = parse(scale, others, aside)
    if left is not None or () not in scale_terms:
        raise ValueError(
            f'scale must have an intercept and no response, as "~ x" has, not {scale!r}.'
        )
    return response, terms, scale_terms


def removed(formula: str) -> list[str]:
    """The names that follow a minus sign."""
    return [
        token.token for token, minus in _signed(formula) if minus and token.kind.value == "name"
    ]


def _signed(formula: str) -> Iterator[tuple[Any, bool]]:
    """Each token, and whether a minus sign, with or without brackets, comes just before it."""
    from formulaic.parser.algos import tokenize

    minus = False
    for token in tokenize(formula):
        yield token, minus
        if token.token != "(":  # Operators in a row make one token.
            minus = token.kind is token.Kind.OPERATOR and token.token.count("-") % 2 == 1


def _refuse_idle_removals(formula: str) -> None:
    """A minus sign removes only a term of the same spelling, and otherwise does nothing."""
    added: set[str] = set()
    for token, minus in _signed(formula):
        spelling, kind = re.sub(r"""[\s'"]""", "", token.token), token.kind.value
        if kind == "operator" and "~" in spelling:
            added.clear()
        if not minus:
            added.add(spelling)
        elif kind in ("name", "python") and not (
            spelling in added or (kind == "name" and "." in added)
        ):
            raise ValueError(
                f"- {token.token} removes nothing, since no term before it is spelt so. To leave a "
                "column out of . give its bare name; for arithmetic, use I(), as in I(a - b)."
            )


def _refuse_group_effects(formula: str) -> None:
    """Refuse the terms of lme4 and brms, such as ``(1 | g)``."""
    from formulaic.parser.algos import tokenize

    tokens = list(tokenize(formula))
    for i, (bar, group) in enumerate(itertools.pairwise(tokens)):
        before = [token.token for token in tokens[:i]] if "|" in bar.token else []
        inside = before.count("(") > before.count(")") or before[-1:] == ["1"]
        if bar.kind is bar.Kind.OPERATOR and inside:
            raise ValueError(
                f"The formula {formula!r} has a random effect, such as (1 | {group.token}), and "
                "jaxrobust fits no multilevel models. For intervals that allow for dependence "
                f"within groups, leave it out and pass clusters={group.token!r} to "
                'sample_quantile_formula, or to sample_formula with method="mm". For a fixed '
                "effect of each group, use C(). For partial pooling, write the model in NumPyro."
            )


def _refuse_stray_offsets(terms: Terms, has_response: bool) -> None:
    for term in terms:
        for offset in (source for source in term if source.is_offset):
            if len(term) > 1:
                raise ValueError(
                    f"{offset.name} has no coefficient, so it cannot be in an interaction; add it "
                    "as a term of its own."
                )
            if not has_response:
                raise ValueError(
                    f"{offset.name} is taken off the response, so it cannot be in scale=, or in "
                    "any formula without one."
                )


def _refuse_traps(formula: str) -> None:
    """Refuse what formulaic would silently read as something else."""
    from formulaic.parser.algos import tokenize

    if any(token.token == "1" and token.kind.value == "name" for token in tokenize(formula)):
        raise ValueError("`1` would be read as the intercept; write that column as Q('1').")
    tokens = [token.token for token in tokenize(formula)]
    if "~" in tokens and sum(t not in ("(", ")") for t in tokens[: tokens.index("~")]) > 1:
        raise ValueError(f"The formula {formula!r} needs one response; write a sum as I(a + b).")
    opened, group = [], []
    for i, (before, token, after) in enumerate(zip(tokens, tokens[1:], tokens[2:], strict=False)):
        if before == "(":
            opened.append(i)
        elif before == ")" and opened:
            group = tokens[opened.pop() : i + 1]
        if token in ("**", "^") and before == ")" and not {"+", "."} & set(group):
            raise ValueError(f"For a power, write I({''.join(group)}**{after}).")
        if (token == "/" and before in ("0", "1")) or (token in ("*", ":") and before == after):
            raise ValueError(
                f"In a formula, {before}{token}{after} is not arithmetic; put it in I()."
            )
        if token in ("**", "^") and before != ")":
            raise ValueError(
                f"In a formula, {before}{token}{after} means {before} crossed with itself, which "
                f"is {before}. For a power, write I({before}**{after})."
            )
        if token in ("**", "^") and after.isdecimal() and int(after) > MAX_ORDER:
            raise ValueError(f"{token}{after} is above the limit of {token}{MAX_ORDER}.")


def _factors(term: Any, names: StandIns) -> tuple[Source, ...]:
    sources = []
    for factor in term.factors:
        kind, text = factor.eval_method.value, factor.expr
        if kind == "lookup":
            sources.append(Source(text, text if _is_name(text) else f"Q({text!r})"))
        elif kind == "python":
            sources.append(Source(names.as_typed(text), names.as_code(text)))
            expressions.parse(sources[-1].code)
        elif text != "1":
            raise ValueError(f"{text} is not a term; put arithmetic in I(), as in I({text} * x).")
    return tuple(sources)


def _is_name(text: str) -> bool:
    return text.isascii() and text.isidentifier() and not keyword.iskeyword(text)


def variables(formula: str, columns: Iterable[Any] | None = None) -> tuple[str, ...]:
    """The names of the columns that a formula uses, the response's first.

    Args:
        formula: Such as "y ~ x", or "~ x" for the scale.
        columns: Those of the data, which are needed only if the formula has ``.`` for them.

    Example:
        >>> from jaxrobust.formulas import variables
        >>> variables("log(y) ~ x + I(x**2) + C(`plot id`)")
        ('y', 'x', 'plot id')
    """
    response, terms = parse(formula, None if columns is None else list(map(str, columns)))
    return columns_of(itertools.chain([response] if response else [], *terms))


def columns_of(factors: Iterable[Any]) -> tuple[str, ...]:
    """The columns that the ``code`` of some factors reads, in order and once each."""
    trees = (expressions.parse(factor.code) for factor in factors)
    return tuple(dict.fromkeys(name for tree in trees for name in expressions.columns_in(tree)))


def full_rank(
    terms: Sequence[tuple[int, ...]], categorical: Sequence[bool]
) -> tuple[tuple[tuple[int, bool], ...], ...]:
    """Products of ``(factor, drops its baseline)`` that span ``terms`` without redundancy."""
    import formulaic
    import pandas

    sample = pandas.DataFrame(
        {f"f{i}": ["a", "b"] if flag else [1.0, 2.0] for i, flag in enumerate(categorical)},
        index=range(2),
    )
    text = " + ".join(["0", *(":".join(f"f{i}" for i in term) or "1" for term in terms)])
    spec: Any = formulaic.model_matrix(text, sample, context={}).model_spec
    return tuple(
        tuple((int(part.factor.expr[1:]), bool(part.reduced)) for part in product.factors)
        for entry in spec.structure
        for product in entry.scoped_terms
        if product.factors
    )
