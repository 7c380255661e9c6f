import jax
import pytest

jax.config.update("jax_numpy_rank_promotion", "raise")
jax.config.update("jax_num_cpu_devices", 3)


@pytest.fixture
def x64():
    with jax.enable_x64():
        yield


@pytest.fixture(autouse=True, scope="module")
def _release_programs():
    """Every compiled kernel is a memory mapping, and a process may hold only so many."""
    yield
    jax.clear_caches()


@pytest.fixture
def rank_promotion():
    """JAX's default, which NumPyro and users' examples rely on."""
    with jax.numpy_rank_promotion("allow"):
        yield
