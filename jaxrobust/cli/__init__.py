"""The ``jaxrobust`` command.

What is slow to import is imported only once a command runs, and JAX only once its input is checked.
"""

import enum
from pathlib import Path
from typing import Annotated

import typer

from jaxrobust.cli import inputs
from jaxrobust.cli import options as o
from jaxrobust.cli.inputs import read
from jaxrobust.cli.output import Output, Report, require_level, require_writable
from jaxrobust.cli.rows import RowOptions
from jaxrobust.cli.running import guarded, with_jax

app = typer.Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False)


class Family(enum.StrEnum):
    """The laws of a regression's errors."""

    t = "t"
    ep = "ep"
    normal = "normal"


class Method(enum.StrEnum):
    """The ways to fit a linear regression."""

    likelihood = "likelihood"
    mm = "mm"


@app.callback()
def main() -> None:
    """Robust Bayesian inference in JAX."""


@app.command()
def median(
    file: o.File,
    columns: o.Columns = None,
    by: o.By = None,
    p: o.Order = 2.0,
    affine: o.Affine = False,
    where: o.Where = None,
    weights: o.Weights = None,
    counts: o.Counts = None,
    clusters: o.Clusters = None,
    prior: o.Prior = None,
    prior_mean: o.PriorMean = None,
    prior_sd: o.PriorSd = None,
    draws: o.Draws = 4000,
    seed: o.Seed = 0,
    x64: o.X64 = False,
    json: o.Json = False,
    out: o.Out = None,
    plot: o.Plot = None,
    level: o.Level = 0.95,
    hpd: o.Hpd = False,
    separator: o.Separator = None,
    decimal: o.Decimal = None,
    encoding: o.Encoding = "utf-8",
    sheet: o.Sheet = None,
    header_row: o.HeaderRow = None,
    na: o.Na = None,
) -> None:
    """Estimate the multivariate median of some columns."""
    with guarded():
        from jaxrobust.cli import measurements

        output = Output(file, json, out, plot, level, hpd)
        table = read(file, separator, decimal, encoding, sheet, header_row, na)
        rows = RowOptions(where, weights, counts, clusters, prior, prior_mean, prior_sd)
        data = measurements.read(table, rows, columns, by, p)
        with with_jax(x64):
            from jaxrobust.cli import location

            output.deliver(location.median(data, seed, affine, draws))


@app.command()
def quantile(
    file: o.File,
    u: Annotated[
        list[str] | None,
        typer.Option(
            "--u",
            "-u",
            help="A direction of norm below 1, as in 0.5,0; repeat it for more. The default is "
            "0.5 each way along each column.",
        ),
    ] = None,
    levels: Annotated[
        str | None, typer.Option(help="For one column, in place of --u: as in 0.1,0.9.")
    ] = None,
    columns: o.Columns = None,
    by: o.By = None,
    p: o.Order = 2.0,
    affine: o.Affine = False,
    where: o.Where = None,
    weights: o.Weights = None,
    counts: o.Counts = None,
    clusters: o.Clusters = None,
    prior: o.Prior = None,
    prior_mean: o.PriorMean = None,
    prior_sd: o.PriorSd = None,
    draws: o.Draws = 4000,
    seed: o.Seed = 0,
    x64: o.X64 = False,
    json: o.Json = False,
    out: o.Out = None,
    plot: o.Plot = None,
    level: o.Level = 0.95,
    hpd: o.Hpd = False,
    separator: o.Separator = None,
    decimal: o.Decimal = None,
    encoding: o.Encoding = "utf-8",
    sheet: o.Sheet = None,
    header_row: o.HeaderRow = None,
    na: o.Na = None,
) -> None:
    """Estimate geometric quantiles of some columns, or ordinary quantiles of one."""
    with guarded():
        from jaxrobust.cli import measurements

        output = Output(file, json, out, plot, level, hpd)
        table = read(file, separator, decimal, encoding, sheet, header_row, na)
        rows = RowOptions(where, weights, counts, clusters, prior, prior_mean, prior_sd)
        data = measurements.read(table, rows, columns, by, p)
        directions = measurements.directions(data, u, levels)
        with with_jax(x64):
            from jaxrobust.cli import location

            output.deliver(location.quantile(data, directions, seed, affine, draws))


@app.command()
def regress(
    file: o.File,
    formula: o.Formula,
    method: Annotated[
        Method,
        typer.Option(
            case_sensitive=False,
            help="mm resists outlying predictors too, and takes weights, clusters and a prior.",
        ),
    ] = Method.likelihood,
    family: Annotated[
        Family | None,
        typer.Option(
            case_sensitive=False, help="Student-t (the default), exponential power or normal."
        ),
    ] = None,
    scale: Annotated[str | None, typer.Option(help='Predictors of the log scale: "~ x".')] = None,
    df: Annotated[float | None, typer.Option(help="Fix t's degrees of freedom.")] = None,
    df_min: Annotated[float | None, typer.Option(help="Cut off their prior here.")] = None,
    rounding: Annotated[
        float | None, typer.Option(help="For t: the step to which the response was rounded.")
    ] = None,
    power: Annotated[float | None, typer.Option(help="Fix the power of ep.")] = None,
    censored_below: o.CensoredBelow = None,
    censored_above: o.CensoredAbove = None,
    coef_prior: o.CoefPrior = None,
    contrast: o.Contrast = None,
    by: o.ContrastBy = None,
    where: o.Where = None,
    weights: o.Weights = None,
    counts: o.Counts = None,
    clusters: o.Clusters = None,
    prior: o.Prior = None,
    prior_mean: o.PriorMean = None,
    prior_sd: o.PriorSd = None,
    draws: o.RegressionDraws = None,
    chains: o.Chains = None,
    warmup: o.Warmup = None,
    seed: o.Seed = 0,
    x64: o.X64 = False,
    json: o.Json = False,
    out: o.Out = None,
    plot: o.Plot = None,
    level: o.Level = 0.95,
    hpd: o.Hpd = False,
    separator: o.Separator = None,
    decimal: o.Decimal = None,
    encoding: o.Encoding = "utf-8",
    sheet: o.Sheet = None,
    header_row: o.HeaderRow = None,
    na: o.Na = None,
    day_first: o.DayFirst = None,
) -> None:
    """Fit a linear regression that resists outliers."""
    with guarded():
        from jaxrobust.cli import censoring, laws, variables

        output = Output(file, json, out, plot, level, hpd)
        rows = RowOptions(where, weights, counts, clusters, prior, prior_mean, prior_sd)
        shapes = {"df": df, "df_min": df_min, "rounding": rounding, "power": power}
        if method is Method.mm:
            laws.refuse("likelihood", family=family, scale=scale, chains=chains, warmup=warmup)
            laws.refuse("likelihood", censored_below=censored_below, censored_above=censored_above)
            laws.refuse("likelihood", **shapes, coef_prior=coef_prior or None)
        else:
            laws.refuse("mm", **rows._replace(where=None)._asdict())
        shape = laws.family_options(family := family or Family.t, **shapes)
        limits = censoring.Limits.parse(censored_below, censored_above)
        if family is Family.ep and limits != censoring.Limits():
            raise ValueError("A censored response needs --family t or normal, not ep.")
        table = read(file, separator, decimal, encoding, sheet, header_row, na, day_first)
        effect = variables.Contrast.parse(contrast, by)
        data = variables.read(table, rows, formula, scale, limits, effect)
        priors = laws.coef_priors(coef_prior or [], data.factors)
        with with_jax(x64):
            from jaxrobust.cli import regression

            if method is Method.mm:
                output.deliver(regression.mm(data, seed, draws or 4000))
            else:
                lengths = draws or 1000, chains or 4, 1000 if warmup is None else warmup
                output.deliver(regression.regress(data, family, shape, priors, seed, *lengths))


@app.command()
def quantreg(
    file: o.File,
    formula: o.Formula,
    levels: Annotated[str, typer.Option(help="The quantiles, as in 0.1,0.5,0.9.")] = "0.5",
    contrast: o.Contrast = None,
    by: o.ContrastBy = None,
    where: o.Where = None,
    weights: o.Weights = None,
    counts: o.Counts = None,
    clusters: o.Clusters = None,
    prior: o.Prior = None,
    prior_mean: o.PriorMean = None,
    prior_sd: o.PriorSd = None,
    draws: o.Draws = 4000,
    seed: o.Seed = 0,
    x64: o.X64 = False,
    json: o.Json = False,
    out: o.Out = None,
    plot: o.Plot = None,
    level: o.Level = 0.95,
    hpd: o.Hpd = False,
    separator: o.Separator = None,
    decimal: o.Decimal = None,
    encoding: o.Encoding = "utf-8",
    sheet: o.Sheet = None,
    header_row: o.HeaderRow = None,
    na: o.Na = None,
    day_first: o.DayFirst = None,
) -> None:
    """Fit linear regression quantiles."""
    with guarded():
        from jaxrobust.cli import censoring, variables

        output, shares = Output(file, json, out, plot, level, hpd), inputs.levels(levels)
        table = read(file, separator, decimal, encoding, sheet, header_row, na, day_first)
        rows = RowOptions(where, weights, counts, clusters, prior, prior_mean, prior_sd)
        effect = variables.Contrast.parse(contrast, by)
        data = variables.read(table, rows, formula, None, censoring.Limits(), effect)
        with with_jax(x64):
            from jaxrobust.cli import regression

            output.deliver(regression.quantreg(data, shares, seed, draws))


@app.command()
def predict(
    saved: Annotated[Path, typer.Argument(help="A fit from regress or quantreg, with --out.")],
    new: Annotated[Path, typer.Argument(help="A file of rows, which need no response.")],
    seed: o.Seed = 0,
    json: o.Json = False,
    out: o.TableOut = None,
    level: o.Level = 0.95,
    separator: o.Separator = None,
    decimal: o.Decimal = None,
    encoding: o.Encoding = "utf-8",
    sheet: o.Sheet = None,
    header_row: o.HeaderRow = None,
    na: o.Na = None,
    day_first: o.DayFirst = None,
) -> None:
    """Give a saved regression's fitted values, with intervals, for new rows."""
    with guarded():
        from jaxrobust.cli import new_rows

        require_level(level)
        require_writable("--out", out, (".csv", ".json"), saved, new)
        factors = new_rows.needed(saved)
        table = read(new, separator, decimal, encoding, sheet, header_row, na, day_first, False)
        data = new_rows.read(table, factors)
        with with_jax():
            from jaxrobust.cli import prediction

            prediction.deliver(saved, data, seed, level, json, out)


@app.command()
def summary(
    saved: Annotated[Path, typer.Argument(help="A posterior from --out FILE.nc, or from save.")],
    seed: Annotated[int, typer.Option(help="Has no effect: a summary draws nothing.")] = 0,
    json: o.Json = False,
    out: o.Out = None,
    plot: o.Plot = None,
    level: o.Level = 0.95,
    hpd: o.Hpd = False,
) -> None:
    """Print the table of a saved posterior."""
    with guarded():
        output = Output(saved, json, out, plot, level, hpd)
        inputs.require_saved(saved)
        with with_jax():
            from jaxrobust.io.saving import load

            output.deliver(Report(load(saved)))


@app.command()
def demo(
    seed: o.Seed = 0,
    out: Annotated[Path | None, typer.Option(help="A folder to write pictures into.")] = None,
) -> None:
    """Print the spatial median of each iris species, and a robust fit of school spending."""
    with guarded():
        if out:
            out.mkdir(parents=True, exist_ok=True)
        with with_jax():
            from jaxrobust.cli.demo import run

            run(seed, out)


@app.command()
def study(
    config: Annotated[Path, typer.Argument(help="A TOML file, such as configs/quick.toml.")],
    out: Annotated[Path, typer.Option(help="Folder of the results. A second run continues there.")],
    distributed: Annotated[
        bool, typer.Option("--distributed", help="Join the other tasks of a Slurm or MPI job.")
    ] = False,
    coordinator: Annotated[
        str | None, typer.Option(help="HOST:PORT of process 0, to join without a scheduler.")
    ] = None,
    num_processes: Annotated[int | None, typer.Option(min=1, help="With --coordinator.")] = None,
    process_id: Annotated[int | None, typer.Option(min=0, help="With --coordinator.")] = None,
) -> None:
    """Run a grid of coverage studies, and write results.csv and coverage.png.

    A config that names its own simulate and fit runs that code; use only configs that you trust.
    """
    with guarded(reword=False):
        inputs.require_process(coordinator, num_processes, process_id)
        inputs.require_toml(config)
        with with_jax():
            from jaxrobust.cli.study import join, run
            from jaxrobust.study.cells import read

            # The code that a config names may start JAX, after which it is too late to join.
            if distributed or coordinator is not None:
                join(coordinator, num_processes, process_id)
            run(read(config), out)
