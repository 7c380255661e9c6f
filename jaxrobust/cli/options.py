"""The options that several commands share."""

from pathlib import Path
from typing import Annotated, Any

import typer


def _in(panel: str, text: str, *names: str, **settings: Any) -> Any:
    return typer.Option(*names, help=text, rich_help_panel=panel, **settings)


File = Annotated[Path, typer.Argument(help="A CSV, TSV, xlsx or Parquet file.")]
Formula = Annotated[str, typer.Argument(help='Such as "y ~ x + I(x**2) + group".')]

Columns = Annotated[
    str | None,
    typer.Option(help="Names, as in a,b. The default is every column of numbers but identifiers."),
]
By = Annotated[str | None, typer.Option(help="Columns of groups to fit one by one, as in a,b.")]
Order = Annotated[float, typer.Option("--p", help="Order of the norm, from 1 to inf.")]
Affine = Annotated[
    bool, typer.Option("--affine", help="Make the answer independent of the columns' units.")
]

Where = Annotated[str | None, _in("Rows", "A column of true and false; only true rows are used.")]
Weights = Annotated[str | None, _in("Rows", "A column of sampling weights, on any scale.")]
Counts = Annotated[str | None, _in("Rows", "A column: the observations that each row stands for.")]
Clusters = Annotated[
    str | None, _in("Rows", "A column of labels, shared by rows that are related.")
]

Prior = Annotated[float | None, _in("Prior", "The rows that a normal prior guess is worth.")]
PriorMean = Annotated[str | None, _in("Prior", "Its mean in each column, as in 5,3.")]
PriorSd = Annotated[str | None, _in("Prior", "Its standard deviations, likewise.")]
CoefPrior = Annotated[
    list[str] | None,
    _in(
        "Prior",
        'For a likelihood: as in "x=normal(0, 10)", or student_t(3, 0, 10), cauchy or laplace. '
        "Repeat it for more coefficients.",
    ),
]

Contrast = Annotated[
    str | None, _in("Contrast", "A predictor, for its average differences or its average slope.")
]
ContrastBy = Annotated[str | None, _in("Contrast", "Columns of groups to average in, as in a,b.")]

_LIMIT = "a number or a column, on the scale of the formula's left side."
CensoredBelow = Annotated[str | None, _in("Censoring", f"The lower detection limit: {_LIMIT}")]
CensoredAbove = Annotated[str | None, _in("Censoring", "The upper one, likewise.")]

Seed = Annotated[int, _in("Sampling", "Seed of the draws.", min=0, max=2**32 - 1)]
Draws = Annotated[int, _in("Sampling", "Number of draws.", min=10)]
RegressionDraws = Annotated[
    int | None, _in("Sampling", "Number of draws: 1000 in each chain, or 4000 for mm.", min=10)
]
Chains = Annotated[int | None, _in("Sampling", "Number of Markov chains; 4 by default.", min=1)]
Warmup = Annotated[
    int | None, _in("Sampling", "Steps that each chain discards first; 1000 by default.", min=0)
]
X64 = Annotated[bool, _in("Sampling", "Compute in double precision.", "--x64")]

Json = Annotated[bool, _in("Output", "Print JSON in place of the table.", "--json")]
Out = Annotated[
    Path | None, _in("Output", "Write the posterior (.nc) or the table (.csv or .json).")
]
TableOut = Annotated[Path | None, _in("Output", "Write the table (.csv or .json).")]
Plot = Annotated[Path | None, _in("Output", "Write a picture (.png, .pdf or .svg).")]
Level = Annotated[float, _in("Output", "Probability that each interval holds.")]
Hpd = Annotated[bool, _in("Output", "Give the shortest intervals, not equal-tailed ones.", "--hpd")]

Separator = Annotated[str | None, _in("Reading", "What parts the fields: a character, or tab.")]
Decimal = Annotated[str | None, _in("Reading", "The decimal mark. The other may part thousands.")]
Encoding = Annotated[str, _in("Reading", "That of a text file, such as cp1252.")]
Sheet = Annotated[str | None, _in("Reading", "The name of a workbook's sheet.")]
HeaderRow = Annotated[int | None, _in("Reading", "Number of the row of column names.", min=1)]
Na = Annotated[
    list[str] | None,
    _in("Reading", "Words for a missing value, as in NA,-999. Give '' to keep NA as a label."),
]
DayFirst = Annotated[
    bool | None,
    _in("Reading", "How to read a date such as 03/01/2020.", "--day-first/--month-first"),
]
