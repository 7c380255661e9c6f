"""Packages that a machine may lack. The tests that need one are then skipped, with its name."""

import pytest

NAMES = "h5netcdf", "openpyxl", "polars"


class Package:
    """Stands for a module, and skips the test that first uses it if it is absent."""

    def __init__(self, name):
        self._name = name

    def __getattr__(self, attribute):
        if attribute.startswith(("_", "pytest")):  # Collection looks for these on everything.
            raise AttributeError(attribute)
        return getattr(pytest.importorskip(self._name), attribute)


h5netcdf, openpyxl, polars = map(Package, NAMES)
