"""Pytrees of rows: the answers of the flattened matrix, in their structure, without a copy."""

import collections
import dataclasses
import tracemalloc

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import jaxrobust
import oracle
from jaxrobust import ReliabilityWarning, Status
from samples import student

slow = pytest.mark.slow
KEY = jax.random.key(0)
N, K = 16, 4200  # Just wide enough to be solved leaf by leaf.
Layer = collections.namedtuple("Layer", "w b")
Row = collections.namedtuple("Row", "a b c")


@jax.tree_util.register_dataclass
@dataclasses.dataclass
class Model:
    first: Layer
    rest: dict


def narrow(x):
    return {"a": x[..., 0], "b": x[..., 1:]}


def wide(x):
    """Leaves that fill blocks, overlap them, share one and are empty."""
    first = Layer(x[..., :1000].reshape(*x.shape[:-1], 10, 100), x[..., 1000])
    return Model(first, {"a": [x[..., 1001:1008], None, x[..., :0]], "b": x[..., 1008:]})


def flat(tree, *leading):
    return np.hstack([np.reshape(a, (np.prod(leading, dtype=int), -1)) for a in leaves(tree)])


def leaves(tree):
    return [np.asarray(a, float) for a in jax.tree.leaves(tree) if a.size]


def assert_solves(tree, x, weights, u=None, tolerance=1e-5):
    """Against the oracle, in a float64 basis of the span of the rows and ``u``."""
    x, u = np.asarray(x, float)[weights > 0], np.zeros(K) if u is None else u
    d = x - np.median(x, axis=0)
    sizes = abs(d).max(axis=1, keepdims=True)
    basis, small = np.linalg.qr(np.c_[(d / np.maximum(1, 1e-9 * sizes / np.median(sizes))).T, u])
    expected = basis @ oracle.solve(small.T[:-1], weights[None, weights > 0], small.T[-1])[0]
    spread = np.median(np.linalg.norm(d - expected[None], axis=1))
    expected += np.median(x, axis=0)
    rounding = np.linalg.norm(np.spacing(expected.astype(jax.tree.leaves(tree)[0].dtype)))
    assert np.linalg.norm(flat(tree)[0] - expected) <= tolerance * spread + rounding


def updates(kind):
    rng, row = np.random.default_rng(0), np.arange(N)[:, None]
    noise, shared = rng.normal(size=(N, K)), rng.normal(size=(1, K))
    return {
        "noise": student(rng, N, K),
        "offset": shared + 1e-3 * noise,
        "huge": np.where(row % 5 == 0, 3e38 * np.sign(shared), 1e-3 * noise),
        "tiny": 1e-25 * noise,
        "colluding": np.where(row % 5 < 2, 100 * shared, noise),
        "copies": np.where(row % 3 == 0, shared / 10, noise),
        "valley": noise + 30 * (row % 2),
        "line": (row**2 % 23 - 9) * rng.integers(-9, 9, (1, K)),
    }[kind].astype(np.float32)


def test_what_is_a_list_of_rows_stays_one_and_the_rest_are_pytrees():
    x = student(np.random.default_rng(0), 20, 3)
    expected = oracle.solve(x, np.ones((1, 20)))[0]
    for rows in list(x), tuple(map(tuple, x)), list(map(Row._make, x)):
        assert_allclose(jaxrobust.median(rows).value, expected, atol=1e-5)
    a, b, c = x.T
    for tree in (
        {"a": a, "b": {"c": x[:, 1:, None]}},
        {"a": list(a), "b": None, "c": x[:, 1:].tolist()},
        Layer(a, (b, c)),
        [a, x[:, 1:]],
        [(a, b), (c, x[:, :0])],
        (x[:, :1], x[:, 1:2], x[:, 2:]),
    ):
        value = jaxrobust.median(tree).value
        assert type(value) is type(tree)
        assert_allclose(flat(value)[0], expected, atol=1e-5)
    assert jaxrobust.median(Layer(a, x[:, 1:, None])).value.b.shape == (2, 1)
    kept = jaxrobust.median({**narrow(x), "kept": np.arange(20) < 9}, where="kept").value
    assert_allclose(flat(kept)[0], oracle.solve(x[:9], np.ones((1, 9)))[0], atol=1e-5)


def test_directions_are_flat_or_like_a_row():
    x, u = student(np.random.default_rng(0), 20, 3), np.array([[0.1, 0.5, -0.3], [0.4, 0, 0]])
    expected = jaxrobust.quantile(x, u).value
    for given in u, narrow(u):
        assert_array_equal(flat(jaxrobust.quantile(narrow(x), given).value, 2), expected)
    pair = jaxrobust.quantile([x[:, :1], x[:, 1:]], u.tolist()).value
    assert_array_equal(flat(pair, 2), expected)
    one = jaxrobust.quantile(narrow(x), {"a": 0.1, "b": [0.5, -0.3]})
    assert (one.status.shape, one.value["a"].shape) == ((), ())
    assert_allclose(flat(one.value)[0], expected[0], atol=1e-5)


@pytest.mark.parametrize(
    ("x", "u", "message"),
    [
        ({"a": np.ones(3), "b": [np.ones((4, 2))]}, None, r"x\['b'\]\[0\] has 4 rows but x\['a'\]"),
        (Layer(np.ones(3), 2.0), None, r"x\.b must have a leading axis"),
        ({"a": np.array(["text"])}, None, r"x\['a'\] must hold real numbers"),
        ({"a": None}, None, "x holds no numbers"),
        ([np.ones(3), np.ones(2)], None, "x is ragged"),
        (narrow(np.diag([1, 1, np.inf])), None, r"x\['b'\] is not finite in row 2, entry \[1\]"),
        (wide(np.where(np.eye(N, K, 997), np.nan, 1)), None, r"x\.first\.w is not finite in row 0"),
        (narrow(np.eye(3)), {"a": 0.0}, "u must be flat or have the structure of x"),
        (narrow(np.eye(3)), {"a": 0.0, "b": np.zeros(3)}, r"u\['b'\] must have the shape"),
        (narrow(np.eye(3)), {"a": 0.8, "b": [0.8, 0]}, "u must have a q-norm below 1"),
    ],
)
def test_errors_name_the_leaf(x, u, message):
    with pytest.raises((TypeError, ValueError), match=message):
        jaxrobust.median(x) if u is None else jaxrobust.quantile(x, u)


@pytest.mark.parametrize("place", [np.asarray, pytest.param(jnp.asarray, marks=slow)])
def test_wide_pytrees_match_the_oracle(place):
    kept, weights = np.arange(N) % 4 != 1, np.linspace(1, 2, N)
    for kind in "noise", "offset", "huge", "tiny", "colluding", "copies", "valley":
        x = np.where(kept[:, None], updates(kind), np.nan)
        solution = jaxrobust.median(wide(place(x)), where=kept, weights=weights)
        assert solution.ok
        assert_solves(solution.value, x, weights * kept)
    copies, line = updates("copies"), updates("line")
    assert_array_equal(flat(jaxrobust.median(wide(place(copies))).value)[0], copies[0])
    midpoint = flat(jaxrobust.median(wide(place(line))).value)[0]
    assert_allclose(midpoint, np.median(line, axis=0), atol=1e-4)


@slow
def test_wide_quantiles_and_draws_match_the_oracle():
    x, u = updates("huge"), np.random.default_rng(1).normal(size=(2, K)) / 200
    solution = jaxrobust.quantile(wide(x), wide(u))
    assert_solves(jax.tree.map(lambda a: a[1], solution.value), x, np.ones(N), u[1])
    x, counts = updates("offset"), np.arange(N) % 3
    posterior = jaxrobust.sample_quantile(KEY, wide(x), u[0], counts=counts, num_draws=20)
    assert posterior.ok.all()
    assert_solves(posterior.model.estimate, x, counts, u[0])
    (weights,) = np.asarray(jaxrobust.draw_weights(KEY, N, [7], counts=counts), float)
    assert_solves(jax.tree.map(lambda a: a[7], posterior.draws["quantile"]), x, weights, u[0], 1e-4)


def test_host_leaves_are_not_copied():
    x = {str(i): np.random.default_rng(i).normal(size=(N, 50_000)).astype("f") for i in range(8)}
    for _ in range(2):  # The first call compiles.
        tracemalloc.start()
        assert jaxrobust.median(x, weights=np.r_[N, np.ones(N - 1)]).residual == 0  # On a row.
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
    assert peak < sum(a.nbytes for a in x.values()) / 3


@slow
def test_one_program_copies_nothing_and_flags_each_data_set_alone():
    def aggregate(tree, kept):
        return jaxrobust.median(tree, where=kept, max_steps=100)

    x = np.stack([updates(kind) for kind in ("huge", "copies", "noise", "noise", "noise")])
    x[:4, 1], x[3] = np.nan, x[3] + 1e6
    kept = np.ones((5, N), bool)
    kept[[0, 1, 3], 1] = False
    tree = wide(jnp.asarray(x))
    tree.rest["a"][0] = tree.rest["a"][0].clip(-1e30, 1e30).astype(jnp.bfloat16)
    program = jax.jit(jax.vmap(aggregate)).lower(tree, kept).compile()
    assert program.memory_analysis().temp_size_in_bytes < x.nbytes / 2
    found = program(tree, kept)
    assert found.status.tolist() == [0, 0, Status.INVALID_INPUT, Status.LOW_PRECISION, 0]
    assert np.isnan(found.value.first.w[2]).all()
    for i in 0, 1, 4:
        value, rows = jax.tree.map(lambda a, i=i: a[i], (found.value, tree))
        assert_solves(value, flat(rows, N), 1.0 * kept[i])


@slow
def test_derivatives_of_a_wide_pytree_match_differences():
    x, rng = updates("noise"), np.random.default_rng(1)
    x[1], kept = np.nan, np.arange(N) != 1
    change, probe = rng.normal(size=x.shape), rng.normal(size=K)

    def projection(tree):
        value = jaxrobust.median(tree, where=kept).value
        return sum(map(jnp.vdot, *map(jax.tree.leaves, (value, wide(probe)))))

    gradient = flat(jax.jit(jax.grad(projection))(wide(jnp.asarray(x))), N)
    moved = (jaxrobust.median(wide(x + h * change), where=kept).value for h in (1e-2, -1e-2))
    expected = np.subtract(*map(flat, moved))[0] @ probe / 2e-2
    assert_allclose(np.vdot(gradient, change), expected, rtol=2e-3)
    assert not gradient[1].any()


def test_a_wide_pytree_keeps_to_its_limits():
    x = updates("colluding")
    loose, tight = (jaxrobust.median(wide(x), tolerance=a) for a in (1e-2, 1e-8))
    assert loose.num_steps < jaxrobust.median(wide(x)).num_steps < tight.num_steps
    assert_solves(loose.value, x, np.ones(N), tolerance=1e-2)
    assert_solves(tight.value, x, np.ones(N), tolerance=1e-8)
    with pytest.warns(ReliabilityWarning, match="NOT_CONVERGED"):
        stopped = jaxrobust.median(wide(updates("huge")), max_steps=2)
    assert stopped.num_steps == 2
    assert_solves(stopped.value, updates("huge"), np.ones(N), tolerance=0.1)


@pytest.mark.parametrize(("p", "length"), [(2, 0), (2, 0.8), pytest.param(1, 0.8, marks=slow)])
def test_each_leaf_has_the_intervals_of_its_columns(p, length, tmp_path):
    x, u = student(np.random.default_rng(0), 20, 3), np.array([0, length, length / 4])
    whole, posterior, other = (
        jaxrobust.sample_quantile(KEY, rows, u, p=p) for rows in (x, narrow(x), narrow(2 * x))
    )
    jaxrobust.save(posterior, tmp_path / "posterior.nc")
    expected, table = map(jaxrobust.summary, (whole, jaxrobust.load(tmp_path / "posterior.nc")))
    assert table.labels == ("quantile.a", "quantile.b[0]", "quantile.b[1]")
    assert_array_equal([table.lower, table.upper], [expected.lower, expected.upper])
    assert_array_equal(jaxrobust.infer(posterior).upper["quantile.b"], expected.upper[1:])
    gap = jaxrobust.difference(other, posterior, var="quantile.b")
    assert jaxrobust.confidence_region(gap).contains(posterior.model.estimate["b"])
