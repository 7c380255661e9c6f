"""Several methods on the same data sets, and the differences between them."""

import collections
import dataclasses
import functools
import itertools
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any, NamedTuple

import jax
import numpy as np

from jaxrobust.core import checks, pytrees
from jaxrobust.core.backend import is_traced
from jaxrobust.core.results import STATIC
from jaxrobust.study import frames
from jaxrobust.study.moments import Moments
from jaxrobust.study.scores import ESTIMATE, INTERVAL, TEST, Rows, Scores, Target, having
from jaxrobust.study.totals import Study, root_slope, terms, total
from jaxrobust_kernels.numerics.arrays import Array, anywhere, namespace

if TYPE_CHECKING:
    import pandas

MAX_METHODS = 100
_SQUARES = "first_squared_error", "second_squared_error"


class Match(NamedTuple):
    """The rows of two methods, by their numbers, that are about the same thing."""

    first: int
    second: int
    first_rows: tuple[int, ...]
    second_rows: tuple[int, ...]


@pytrees.result
@dataclasses.dataclass(frozen=True)
class PairedStudy:
    """How several methods did on the same data sets. ``study[name]`` is one method's ``Study``.

    Attributes:
        differences: The moments of the differences between scores, with an entry for each pair of
            rows in ``matches``.
        methods: The names of ``studies``.
    """

    studies: tuple[Study, ...]
    differences: dict[str, Moments]
    methods: tuple[str, ...] = dataclasses.field(metadata=STATIC)
    matches: tuple[Match, ...] = dataclasses.field(metadata=STATIC)

    def __getitem__(self, method: str) -> Study:
        return self.studies[self._number(method)]

    def __iter__(self) -> Iterator[str]:
        return iter(self.methods)

    def __add__(self, other: "PairedStudy") -> "PairedStudy":
        return jax.tree.map(
            lambda a, b: a + b, self, other, is_leaf=lambda a: isinstance(a, Study | Moments)
        )

    def _number(self, method: str) -> int:
        checks.require_choice("The method", method, self.methods)
        return self.methods.index(method)

    @property
    def num_replicates(self) -> Array:
        """How many data sets each method fitted."""
        return self.studies[0].num_replicates

    @property
    def num_failed(self) -> dict[str, Array]:
        """How many of them each method failed on."""
        return {name: self[name].num_failed for name in self.methods}

    @property
    def replicates(self) -> "pandas.DataFrame":
        """With ``keep=True``, the methods' frames of replicates, with a column ``method``."""
        return self._joined([study.replicates for study in self.studies])

    def to_frame(self) -> "pandas.DataFrame":
        """The methods' tables, with a column ``method``."""
        return self._joined([study.to_frame() for study in self.studies])

    def _joined(self, tables: list["pandas.DataFrame"]) -> "pandas.DataFrame":
        import pandas

        for name, table in zip(self.methods, tables, strict=True):
            table.insert(0, "method", name)
        flags = {name for table in tables for name in table.select_dtypes(bool)}
        joined = pandas.concat(tables, ignore_index=True)
        # A boolean column that some methods lack would be left as one of objects.
        return joined.astype({name: "boolean" for name in flags if joined[name].dtype == object})

    def contrast(self, first: str, second: str) -> "pandas.DataFrame":
        """The ``first`` method's statistics less the ``second``'s, with paired standard errors.

        Coverage and power are over all replicates. Bias and RMSE are over the ``num_pairs`` that
        both methods have defined, and size is over those of them in which both sizes are finite.
        """
        import pandas

        i, j = self._number(first), self._number(second)
        if i == j:
            raise ValueError(f"A contrast needs two different methods, not {first!r} twice.")
        host = frames.on_host(self.differences, self.num_replicates)
        start = 0
        for match in self.matches:
            if {i, j} == {match.first, match.second}:
                break
            start += len(match.first_rows)
        else:
            raise ValueError(f"{first!r} and {second!r} have no quantity in common.")
        part = slice(start, start + len(match.first_rows))
        moments = jax.tree.map(lambda a: a[part].astype(np.float64), host)
        sides = [(match.first, match.first_rows), (match.second, match.second_rows)]
        sides, sign = (sides, 1) if i < j else (sides[::-1], -1)
        one, other = (tuple(self.studies[m].rows[row] for row in rows) for m, rows in sides)
        columns: dict[str, Any] = {
            "quantity": [b[0] if a[1] == TEST else a[0] for a, b in zip(one, other, strict=True)],
            "region": [
                a if a == b else f"{a} vs {b}" for (_, a), (_, b) in zip(one, other, strict=True)
            ],
        }

        def add(name: str, value: Any, error: Any, *kinds: str, joint: bool = True) -> None:
            both = having(one, *kinds, joint=joint) & having(other, *kinds, joint=joint)
            columns[name] = np.where(both, sign * value + 0.0, np.nan)
            columns[f"{name}_se"] = np.where(both, error, np.nan)

        means = {name: (a.mean, a.standard_error) for name, a in moments.items()}
        if all("rejected" in self.studies[m].sums for m in (i, j)):
            add("power", *means["rejected"], INTERVAL, TEST)
        add("coverage", *means["covered"], INTERVAL)
        add("size", *means["size"], INTERVAL)
        add("bias", *means["error"], INTERVAL, ESTIMATE, joint=False)
        add("rmse", *_rmse_difference(moments), INTERVAL, ESTIMATE)
        return pandas.DataFrame(columns | {"num_pairs": moments["error"].count.astype(int)})

    def __repr__(self) -> str:
        if is_traced(self) or np.ndim(self.num_replicates):
            return f"PairedStudy(methods={self.methods})"
        return frames.shown(self.to_frame())


def _rmse_difference(moments: dict[str, Moments]) -> tuple[Array, Array]:
    """The difference between two RMSEs, and its standard error by the delta method.

    For squared errors x and y, and the slopes a and b of the roots of their means,
    var(ax - by) = ab var(x - y) + (a - b)(a var(x) - b var(y)). Unlike the usual form, with a
    covariance, this does not cancel when the methods are nearly the same.
    """
    x, y, difference = (moments[name] for name in (*_SQUARES, "squared_error"))
    with np.errstate(all="ignore"):
        roots = x.mean**0.5, y.mean**0.5
        a, b = map(root_slope, roots)
        own = a * x.standard_error**2 - b * y.standard_error**2
        variance = a * b * difference.standard_error**2 + (a - b) * own
        return 2 * difference.mean * root_slope(roots[0] + roots[1]), np.maximum(variance, 0) ** 0.5


def _match(*methods: tuple[Rows, tuple[Target, ...]]) -> list[tuple[int, int]]:
    """Rows with one target. Among several joint regions the label decides; a test goes with all."""
    (rows, _), (others, _) = methods
    if TEST in (rows[0][1], others[0][1]):
        return list(itertools.product(range(len(rows)), range(len(others))))
    ours, theirs = places = [collections.defaultdict[Target, list[int]](list) for _ in methods]
    for place, (_, targets) in zip(places, methods, strict=True):
        for row, target in enumerate(targets):
            place[target].append(row)
    return [
        (i, j)
        for target, own in ours.items()
        for i, j in itertools.product(own, theirs[target])
        if rows[i][1] == others[j][1] or len(own) == len(theirs[target]) == 1
    ]


@functools.lru_cache(8)
def _matches(*methods: tuple[Rows, tuple[Target, ...]]) -> tuple[Match, ...]:
    return tuple(
        Match(i, j, *zip(*pairs, strict=True))
        for i, j in itertools.combinations(range(len(methods)), 2)
        if (pairs := _match(methods[i], methods[j]))
    )


@anywhere("methods")
def paired_total(
    scores: tuple[Scores, ...], counted: Array, methods: tuple[str, ...]
) -> PairedStudy:
    """Add up each method's stacked ``scores``, and their differences, where ``counted``."""
    xp, matches = namespace(scores), _matches(*((a.rows, a.targets) for a in scores))
    # With all methods' rows side by side, every pair is worked out at once.
    starts = np.cumsum([0, *(len(a.rows) for a in scores)])
    first = np.array([starts[m.first] + row for m in matches for row in m.first_rows], int)
    second = np.array([starts[m.second] + row for m in matches for row in m.second_rows], int)
    found, differences = [terms(a, counted) for a in scores], {}
    dtype = found[0]["error"][0].dtype
    for name in dict.fromkeys(name for own in found for name in own):
        # A method that tests nothing still needs columns, which no contrast shows.
        parts = zip(*(own.get(name, own["covered"]) for own in found), strict=True)
        values, present = (xp.concatenate(part, axis=1) for part in parts)
        sides = [values[:, rows].astype(dtype) for rows in (first, second)]
        both = present[:, first] & present[:, second]
        differences[name] = Moments.of(sides[0] - sides[1], both)
        if name == "squared_error":
            differences |= {n: Moments.of(a, both) for n, a in zip(_SQUARES, sides, strict=True)}
    return PairedStudy(tuple(total(a, counted) for a in scores), differences, methods, matches)
