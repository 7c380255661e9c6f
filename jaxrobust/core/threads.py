"""Keep NumPy's BLAS on one thread for work that consists of many small calls.

Its idle threads spin for a while after each call. That slows the calls themselves, by tens of times
on a busy machine, and takes cores from the compiled program that follows.
"""

import contextlib
import functools
import threading
from collections.abc import Iterator
from typing import Any

_MOST_OPERATIONS = 10**9  # In the largest call. Beyond it, threads gain more than they cost.

_lock = threading.Lock()
_limits: list[Any] = []  # One for each caller within the block. The first holds the old setting.


@functools.cache
def _controller() -> Any:
    from threadpoolctl import ThreadpoolController

    return ThreadpoolController()


@contextlib.contextmanager
def blas_for(operations: float) -> Iterator[None]:
    """The setting is the whole process's, so the last of overlapping callers restores it."""
    if operations > _MOST_OPERATIONS:
        yield
        return
    with _lock:
        _limits.append(None if _limits else _controller().limit(limits=1, user_api="blas"))
    try:
        yield
    finally:
        with _lock:
            if first := _limits.pop():
                first.restore_original_limits()
