"""The limit on BLAS threads is lifted again, however its callers overlap."""

import contextlib

from threadpoolctl import threadpool_limits

from jaxrobust.core import threads


def most_threads():
    return max(pool["num_threads"] for pool in threads._controller().select(user_api="blas").info())


def test_the_last_caller_to_leave_restores_the_setting():
    with threadpool_limits(2, "blas"):
        first, second = contextlib.ExitStack(), contextlib.ExitStack()
        for caller in first, second:
            caller.enter_context(threads.blas_for(100))
        first.close()
        assert most_threads() == 1
        second.close()
        assert most_threads() == 2
        with threads.blas_for(1e12):
            assert most_threads() == 2
