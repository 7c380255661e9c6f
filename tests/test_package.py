"""What a new user meets: the import, the command and the examples."""

import doctest
import importlib
import os
import pkgutil
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import jaxrobust
import oracle

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def python(*arguments, cwd):
    # The checkout's own folders serve where the package is not installed.
    path = os.pathsep.join(os.path.abspath(entry) for entry in sys.path)
    command, env = [sys.executable, *arguments], {**os.environ, "PYTHONPATH": path}
    return subprocess.run(command, cwd=cwd, env=env, capture_output=True, text=True, check=True)


def test_import_is_lazy_and_changes_no_setting(tmp_path):
    script = """
import sys, jaxrobust
print("jax" in sys.modules)
import jax
before = dict(jax.config.values)
print(all(getattr(jaxrobust, name) for name in jaxrobust.__all__), before == jax.config.values)
print("pandas" in sys.modules)
"""
    assert python("-c", script, cwd=tmp_path).stdout.split() == ["False", "True", "True", "False"]


def test_the_demo_brackets_each_species_median_and_singles_out_alaska(tmp_path):
    output = python("-m", "jaxrobust", "demo", cwd=tmp_path).stdout
    (first, weight), (_, following), _ = (line.rsplit(None, 1) for line in output.splitlines()[-3:])
    assert first == "Alaska"
    assert float(weight) < float(following) / 2
    for species, rows in jaxrobust.datasets.iris().groupby("species"):
        expected = oracle.solve(rows.iloc[:, :4], np.ones((1, 50)))[0]
        lines = output[output.index(f"\n{species}") :].splitlines()[3:7]
        median, _, sd, lower, upper = np.array([line.split()[1:] for line in lines], float).T
        assert np.all(
            (lower < expected) & (expected < upper) & (np.abs(median - expected) < sd / 2)
        )


def test_the_manual_has_no_broken_link_and_lists_every_export():
    for page in PAGES:
        for link in re.findall(r"\]\(([\w./-]+)[#)]", page.read_text()):
            assert (page.parent / link).exists(), page.name
    listed = re.findall(r"`(\w+)[`(]", (ROOT / "docs" / "api.md").read_text())
    assert set(jaxrobust.__all__) <= set(listed)


@pytest.mark.parametrize(
    "page",
    [pytest.param(page, marks=() if page.parent == ROOT else pytest.mark.slow) for page in PAGES],
    ids=lambda page: page.name,
)
def test_examples_in_the_manual(page, rank_promotion):
    text = page.read_text()
    examples = "\n".join(re.findall(r"```python\n(.*?)```", text, flags=re.DOTALL))
    test = doctest.DocTestParser().get_doctest(examples, {}, page.name, str(page), 0)
    assert bool(test.examples) == bool(examples)
    assert not doctest.DocTestRunner(optionflags=doctest.NORMALIZE_WHITESPACE).run(test).failed


@pytest.mark.slow
def test_examples_in_docstrings(rank_promotion):
    names = [m.name for m in pkgutil.walk_packages(jaxrobust.__path__, "jaxrobust.")]
    results = [doctest.testmod(importlib.import_module(n)) for n in names if "__main__" not in n]
    assert sum(result.attempted for result in results)
    assert not sum(result.failed for result in results)
