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
    import pandas

    with resources.files(__name__).joinpath("iris.csv").open() as file:
        return pandas.read_csv(file)
