import os
import tempfile

import jax
import pytest

import optional

os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # Workers share one GPU.
jax.config.update("jax_numpy_rank_promotion", "raise")
jax.config.update("jax_num_cpu_devices", 3)


def pytest_configure(config):
    """Compiling is most of the suite's time, so its files and workers share what they compile."""
    name = "JAX_COMPILATION_CACHE_DIR"
    if name not in os.environ:
        folder = tempfile.TemporaryDirectory()
        config.add_cleanup(folder.cleanup)
        os.environ[name] = folder.name
    jax.config.update("jax_compilation_cache_dir", os.environ[name])
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.1)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call():
    """The package and pandas import some of the optional packages only when they need them."""
    try:
        return (yield)
    except ModuleNotFoundError as error:
        if error.name in optional.NAMES:
            pytest.importorskip(error.name)
        raise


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
