"""Example data."""

from importlib import resources
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    import pandas


def iris() -> "pandas.DataFrame":
    """Four measurements, in centimetres, of 50 flowers from each of three ``species`` of iris.

    Collected by Edgar Anderson (1935), and published by R. A. Fisher (1936) in "The use of
    multiple measurements in taxonomic problems", Annals of Eugenics 7, 179-188. The values are
    Fisher's, as in R's ``datasets`` package.
    """
    return _read("iris.csv")


def school() -> "pandas.DataFrame":
    """Per capita ``expenditure`` on public schools and ``income``, in dollars, by ``state``.

    The 50 US states and Washington DC in 1979; Wisconsin's expenditure is missing. From the US
    Department of Commerce, by way of W. H. Greene's "Econometric Analysis" and the
    ``PublicSchools`` data of R's ``sandwich`` package.
    """
    return _read("school.csv").set_index("state")


def darwin() -> "pandas.DataFrame":
    """The ``difference`` in height, in eighths of an inch, within 15 pairs of maize plants.

    Each is a cross-fertilised plant less its self-fertilised partner. Measured by Charles Darwin
    (1876), analysed by R. A. Fisher (1935), and as in R's ``boot`` package.
    """
    return _read("darwin.csv")


def _read(name: str) -> "pandas.DataFrame":
    import pandas

    with resources.files(__name__).joinpath(name).open() as file:
        return pandas.read_csv(file)
