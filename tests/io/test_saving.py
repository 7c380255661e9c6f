"""What is saved comes back whole, and a file can make nothing run."""

import collections
import dataclasses
import importlib
import json
import pkgutil
import shutil
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pytest
import xarray
from numpy.testing import assert_allclose, assert_array_equal

import jaxrobust
from fits import frame, made_up
from jaxrobust import ExponentialPower, Normal, Posterior, ReliabilityWarning, StudentT
from jaxrobust.distributions import JeffreysDf, JeffreysPower
from jaxrobust.io import codec
from jaxrobust.regression.scored import checked_rows
from optional import h5netcdf

KEY = jax.random.key(0)
STORED = Path(__file__).parents[1] / "reference" / "saved-format-1"


@pytest.fixture
def path(tmp_path):
    return tmp_path / "fit.nc"


def reloaded(posterior, path):
    jaxrobust.save(posterior, path)
    return jaxrobust.load(path)


def assert_same(ours, theirs):
    assert jax.tree.structure(ours) == jax.tree.structure(theirs)
    for a, b in zip(jax.tree.leaves(ours), jax.tree.leaves(theirs), strict=True):
        assert isinstance(a, jax.Array) == isinstance(b, jax.Array)
        assert_array_equal(a, b, strict=True)


def bare(draws):
    return Posterior(draws, np.zeros(6, "int32"), None, 2, 10, None)


@pytest.mark.parametrize(
    "family", [StudentT(rounding=0.5), ExponentialPower(power_max=9), Normal()]
)
def test_a_regression_predicts_as_before(family, path):
    data = frame().rename(columns={"x": "x/\n$é"})
    posterior = made_up("y ~ poly(Q('x/\\n$é'), 2) + g", data, "~ bs(`a b`)", family)
    loaded = reloaded(posterior, path)
    assert_same(loaded, posterior)
    assert_array_equal(*(jaxrobust.outlier_weights(a, data) for a in (loaded, posterior)))


def test_a_median_gives_the_same_region(path):
    x = jaxrobust.datasets.iris().iloc[:50, :2].set_axis(["chain", "a/b\0\x1b"], axis=1)
    posterior = jaxrobust.sample_median(KEY, x)
    loaded = reloaded(posterior, path)
    assert_same(loaded, posterior)
    assert_same(*map(jaxrobust.confidence_region, (loaded, posterior)))


@pytest.mark.slow
def test_every_kind_of_posterior_comes_back(path):
    iris = jaxrobust.datasets.iris()
    x = iris.iloc[:50, :2]
    groups = jaxrobust.sample_group_medians(KEY, iris.iloc[:, :2], iris.species)
    for posterior in [
        groups,
        jaxrobust.difference(groups, between=("virginica", "setosa")),
        jaxrobust.sample_median(KEY, jnp.asarray(x), affine=True),
        jaxrobust.sample_hr_median(KEY, x),
        jaxrobust.sample_contours(KEY, x, 0.5, directions=8).posterior,
        jaxrobust.sample_depth(KEY, x, [5.0, 3.0]),
        jaxrobust.sample_quantile_formula(KEY, "petal_width ~ petal_length", iris, [0.1, 0.9]),
        jaxrobust.bayesian_bootstrap(KEY, lambda a, w: {"m": [w @ a, w[0]]}, x.to_numpy()),
    ]:
        assert_same(reloaded(posterior, path), posterior)


def test_every_model_class_has_a_tag():
    found = set()
    for module in pkgutil.walk_packages(jaxrobust.__path__, "jaxrobust."):
        if not module.name.endswith("__main__"):
            members = vars(importlib.import_module(module.name)).items()
            found |= {a for name, a in members if name.endswith("Model") and isinstance(a, type)}
    assert found
    assert {a for a in found if not a.__subclasses__()} <= set(map(codec.class_of, codec.CLASSES))


def test_pytrees_keep_their_structure_names_and_dtypes(path):
    values = np.arange(12.0).reshape(6, 2)
    draws = {
        "draw": values + 1e9 + 0.1,
        "a/b": [values[:, 0] > 3, (jnp.asarray(values, "bfloat16"), None)],
        "a_b.0": {3: values.astype("int64") + 2**60, -1: np.full(6, np.nan, "float32")},
        ".": np.zeros((6, 0)),
        "status": jnp.asarray(values),
        "status_dim_0": values.astype("float16"),
    }
    for tree in draws, values, (values, values):
        assert_same(reloaded(bare(tree), path), bare(tree))
    own = bare(collections.namedtuple("Line", "slope level")(values, {"b": -values}))
    loaded = reloaded(own, path)
    assert list(loaded.variables()) == list(own.variables()) == ["slope", "level.b"]
    assert_array_equal(loaded.draws["level"]["b"], -values)


def test_priors_keep_their_density(path):
    priors = [
        dist.Gamma(2, 0.1).expand([1]).to_event(1),
        dist.LogNormal(1, 2),
        dist.InverseGamma(2, 3),
        dist.TruncatedNormal(4, 3, low=1),
        dist.TransformedDistribution(dist.Exponential(0.1), dist.transforms.AffineTransform(1, 2)),
        JeffreysDf("jeffreys-rule", 2, 3),
        JeffreysPower(power_max=9),
    ]
    for prior in priors:
        loaded = reloaded(made_up("y ~ x", frame(), family=StudentT(prior=prior)), path)
        assert_same(loaded.model.family.prior, prior)
    odd = made_up("y ~ x", frame(), family=StudentT(prior=dist.FoldedDistribution(dist.Normal())))
    with pytest.warns(ReliabilityWarning, match="only the name"):
        loaded = reloaded(odd, path)
    assert_array_equal(*(jaxrobust.outlier_weights(a, frame()) for a in (loaded, odd)))


def test_the_layout_is_arvizs(path):
    posterior = made_up("y ~ x", frame())
    jaxrobust.save(posterior, path)
    with xarray.open_datatree(path) as tree:
        coef = tree.posterior.coef
        assert coef.dims == ("chain", "draw", "coefficient")
        assert_array_equal(coef.sel(coefficient="x"), posterior.by_chain()["coef"][..., 1])


def test_arviz_summarises_a_posterior_and_its_file(path):
    arviz = pytest.importorskip("arviz")
    posterior = made_up("y ~ x", frame())
    jaxrobust.save(posterior, path)
    expected = jaxrobust.summary(posterior).to_frame().ess_bulk
    for layout in posterior.to_arviz(), arviz.from_netcdf(path):
        found = arviz.summary(layout, round_to="none").ess_bulk
        assert_allclose(found[expected.index], expected, rtol=0.01)


def test_files_of_format_1_still_open():
    pytest.importorskip("h5netcdf")
    posterior = jaxrobust.load(STORED / "regression.nc")
    with xarray.open_datatree(STORED / "regression.nc") as tree:
        coef = tree.posterior.coef.to_numpy().reshape(-1, 4)
    new = {"petal_length": [5.0], "species": ["virginica"], "sepal_width": [3.0]}
    fitted = jaxrobust.predict(KEY, posterior, new, noise=False)
    assert_allclose(fitted[:, 0], coef @ [1, 5 - 3.758, 0, 1])
    assert posterior.model.family.prior.rate == pytest.approx(0.1)
    assert jaxrobust.summary(posterior).labels[-1] == "scale_slope[log(sepal_width)]"
    region = jaxrobust.confidence_region(jaxrobust.load(STORED / "median.nc"))
    assert list(region.contains([[5.0, 3.4], [5.0, 3.0]])) == [True, False]


@pytest.mark.parametrize("folder", ["saved-format-1", "saved-format-2"])
def test_files_with_scale_predictors_answer_as_when_they_were_saved(folder, path):
    folder, iris = STORED.with_name(folder), jaxrobust.datasets.iris()[::50]
    posterior = jaxrobust.load(folder / "scales.nc")
    then = json.loads((folder / "scales.json").read_text())
    x, z = iris[["petal_length"]], iris[["sepal_width", "petal_width"]] * [10, 0.1]
    # The errors and densities are float32, whose last digits vary with the machine.
    assert_allclose(jaxrobust.predict(KEY, posterior, x, scale_x=z)[:5], then["predict"], 1e-5)
    logs = jaxrobust.log_likelihood(posterior, x, iris.sepal_length, scale_x=z)
    assert_allclose(logs[:5], then["log_likelihood"], atol=1e-5)
    assert list(posterior.variables()) == ["coef", "scale", "df", "scale_slope"]
    assert posterior.variables()["scale_slope"].axes[0].labels == tuple(z)
    assert_same(reloaded(posterior, path), posterior)


def test_a_file_of_format_2_knows_its_data_and_its_empty_cells():
    iris = jaxrobust.datasets.iris()
    posterior = jaxrobust.load(STORED.with_name("saved-format-2") / "scales.nc")
    x, z = iris[["petal_length"]], iris[["sepal_width", "petal_width"]] * [10, 0.1]
    checked_rows(posterior, x, iris.sepal_length, z, fitted=True)
    with pytest.raises(ValueError, match="not the data that were fitted"):
        jaxrobust.loo(posterior, x, 0.8 * iris.sepal_length, scale_x=z)
    posterior = jaxrobust.load(STORED.with_name("saved-format-2") / "empty-cell.nc")
    with pytest.raises(ValueError, match="saw no such row"):
        jaxrobust.predict(KEY, posterior, {"species": ["virginica"], "width": ["wide"]})


def test_a_stored_derived_posterior_keeps_its_allowances():
    table = jaxrobust.summary(jaxrobust.load(STORED.with_name("saved-format-2") / "derived.nc"))
    assert_allclose(
        [table.lower, table.upper], [[1.526056, -np.inf], [1.629241, 0.980392]], atol=1e-6
    )
    assert_allclose(table.effective_rows, 9)


def edited(path, old, new):
    shutil.copy(STORED / "regression.nc", path)
    with h5netcdf.File(path, "a") as file:
        text = file["jaxrobust"].attrs["structure"]
        assert old in text
        file["jaxrobust"].attrs["structure"] = text.replace(old, new)
    return path


def test_a_file_cannot_name_what_is_to_be_run(path):
    for old in '"student t"', '"Gamma"':
        with pytest.raises(ValueError, match="unknown entry"):
            jaxrobust.load(edited(path, old, '"pathlib.Path"'))
    marker = path.with_name("marker")
    code = f'"code": "open({marker.as_posix()!r}, \'w\')"'
    posterior = jaxrobust.load(edited(path, '"code": "center(petal_length)"', code))
    with pytest.raises(ValueError, match="not allowed"):
        jaxrobust.predict(KEY, posterior, jaxrobust.datasets.iris())
    assert not marker.exists()


def test_other_files_are_refused_by_cause(path):
    whole = (STORED / "regression.nc").read_bytes()
    at = whole.index(jaxrobust.load(STORED / "regression.nc").draws["scale"][:2].tobytes())
    for content in b"a,b\n1,2\n", b"", whole[:-2000], whole[:at] + b"12345678" + whole[at + 8 :]:
        path.write_bytes(content)
        with pytest.raises(ValueError, match="damaged, or is not a saved posterior"):
            jaxrobust.load(path)
    for attrs, message in ({}, "did not write it"), ({"jaxrobust_format": 3}, "upgrade"):
        xarray.Dataset(attrs=attrs).to_netcdf(path, engine="h5netcdf")
        with pytest.raises(ValueError, match=message):
            jaxrobust.load(path)


def test_a_failed_save_leaves_the_old_file(path, monkeypatch):
    posterior = bare(np.arange(6.0))
    jaxrobust.save(posterior, path)
    with pytest.raises(ValueError, match="batch"):
        jaxrobust.save(jax.tree.map(lambda a: a[None], posterior), path)
    with pytest.raises(TypeError, match="not data"):
        jaxrobust.save(dataclasses.replace(posterior, model=print), path)

    def fill_the_disk(self, partial, **options):
        partial.write(b"half")
        raise OSError("No space left on device")

    monkeypatch.setattr(xarray.DataTree, "to_netcdf", fill_the_disk)
    with pytest.raises(OSError, match="No space"):
        jaxrobust.save(posterior, path)
    assert list(path.parent.iterdir()) == [path]
    assert_same(jaxrobust.load(path), posterior)
