"""Stand-ins for the column names that Python cannot parse, such as ``yield`` or ``area (m²)``."""

import keyword
import re

_TEXT = r"""'(?:\\.|[^'\\])*'|"(?:\\.|[^"\\])*\""""
_NAME = re.compile(rf"{_TEXT}|`[^`]+`|(?<![\w.])[^\W\d][\w.]*+(?!\s*\()")
_SYNTAX = re.compile(r"""True|False|None|and|or|not|if|else|for|in|is|(np\.|contr\.|['"]).*""")
_KEYWORD = re.compile(r"\s*=(?!=)")
_STAND_IN = re.compile(r"_column\d+_")


class StandIns:
    """Replaces the odd names inside a formula's functions by identifiers, and puts them back.

    Attributes:
        formula: The formula with stand-ins.
    """

    def __init__(self, formula: str) -> None:
        from formulaic.parser.algos import tokenize

        self._stand_ins: dict[str, str] = {}  # By the name as it was typed.
        self._code: dict[str, str] = {}  # By the stand-in.
        self.formula, done = "", 0
        for token in tokenize(formula):
            if token.kind is token.Kind.PYTHON:
                start, end = token.source_start, token.source_end + 1
                self.formula += formula[done:start] + _NAME.sub(self._replace, formula[start:end])
                done = end
        self.formula += formula[done:]

    def _replace(self, found: re.Match[str]) -> str:
        word = found[0]
        if _SYNTAX.fullmatch(word) or (word.isidentifier() and not keyword.iskeyword(word)):
            return word
        stand_in = self._stand_ins.setdefault(word, f"_column{len(self._stand_ins)}_")
        is_option = _KEYWORD.match(found.string, found.end())  # Such as R's Boundary.knots.
        self._code[stand_in] = word.replace(".", "_") if is_option else f"Q({word.strip('`')!r})"
        return stand_in

    def as_typed(self, text: str) -> str:
        """Part of ``formula``, with its names as the user wrote them."""
        typed = {stand_in: word for word, stand_in in self._stand_ins.items()}
        return _STAND_IN.sub(lambda found: typed.get(found[0], found[0]), text)

    def as_code(self, text: str) -> str:
        """Part of ``formula``, with ``Q('name')`` for each column's stand-in."""
        return _STAND_IN.sub(lambda found: self._code.get(found[0], found[0]), text)
