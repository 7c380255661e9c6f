"""Draw the README's picture: python docs/images/overview.py."""

from pathlib import Path

import jax
from matplotlib.figure import Figure

import jaxrobust

key, figure = jax.random.key(0), Figure((9.6, 3.5), layout="constrained")
left, right = figure.subplots(1, 2)

iris = jaxrobust.datasets.iris()[["sepal_length", "sepal_width", "species"]]
medians = jaxrobust.sample_group_medians(key, iris, "species")
jaxrobust.plots.regions(medians, iris, "species", ax=left)

school = jaxrobust.datasets.school().dropna()
fit = jaxrobust.sample_formula(key, "expenditure ~ income", school)
jaxrobust.plots.fit(fit, school, ax=right)
right.set_title("Student-t regression sets an outlier aside", loc="left", fontsize="medium")
alaska = tuple(school.loc["Alaska", ["income", "expenditure"]])
right.annotate("Alaska", alaska, (-6, 0), textcoords="offset points", ha="right", va="center")

for axes in left, right:
    axes.spines[["top", "right"]].set_visible(False)
figure.savefig(Path(__file__).with_suffix(".png"), dpi=100)
