"""Size classes: the few numbers of rows and draws that untraced calls are padded to.

Compiling a sampler takes seconds, and a small fit milliseconds. So a job is padded generously while
the extra work is small beside a compile, and little or not at all when it is large.
"""

import numpy as np
from numpy.typing import NDArray

_SMALLEST = 32, 128  # The classes below those that double.
_FEW_ROWS, _SOME_ROWS, _MANY_ROWS = 2**9, 2**12, 2**17
_FINE_CLASSES = 16  # In each doubling, so that padding is at most 6.25%.
_SPARE_SECONDS = 0.25
_SPARE_SECONDS_FOR_FEW = 2.0
_MOST_BLOCKS = 16
_BLOCK_SECONDS = 2.0
_MOST_SHARED_WORK, _SPARE_SECONDS_TO_SHARE = 2, 0.05  # For groups that are padded to one size.


def _spare_seconds(num_rows: int) -> float:
    return _SPARE_SECONDS_FOR_FEW if num_rows <= _FEW_ROWS else _SPARE_SECONDS


def doubled(num_rows: int) -> int:
    """The least power of two that holds so many rows."""
    return 1 << (num_rows - 1).bit_length()


def padded_rows(num_rows: int, seconds_per_row: float) -> int | None:
    """The class of so many rows, or None for a job that should run as it is.

    ``seconds_per_row`` is about what one more row adds to the whole job on a CPU.
    """
    step = max(doubled(num_rows) // (2 * _FINE_CLASSES), 1)
    classes = [-(-num_rows // step) * step] if num_rows <= _MANY_ROWS else []
    if num_rows <= _SOME_ROWS:
        coarse = *_SMALLEST, doubled(num_rows)
        classes.insert(0, next(size for size in coarse if size >= num_rows))
    affordable = num_rows + _spare_seconds(num_rows) / seconds_per_row
    return next((size for size in classes if size <= affordable), None)


def draws_in_blocks(num_draws: int, block: int, num_rows: int, seconds_per_draw: float) -> bool:
    """Whether to make the draws in whole blocks, by running one program again and again."""
    surplus = -num_draws % block * seconds_per_draw
    small = num_rows <= _SOME_ROWS and num_draws <= _MOST_BLOCKS * block
    return small and surplus <= _spare_seconds(num_rows)


def long_job_block(num_draws: int, least: int, seconds: float) -> int:
    """The draws in each equal block of a job of so many ``seconds``, so that it can be followed.

    Each block solves for the estimate again, so none has much fewer than ``least`` draws.
    """
    blocks = max(1, min(round(num_draws / least), int(seconds / _BLOCK_SECONDS)))
    return -(-num_draws // blocks)


def sharing_a_program(num_rows: NDArray[np.int_], seconds_per_row: float) -> int:
    """How many of some jobs, in falling order of their rows, to pad to the size of the first."""
    padded, given = num_rows[0] * np.arange(1, len(num_rows) + 1), np.cumsum(num_rows)
    cheap = (padded - _MOST_SHARED_WORK * given) * seconds_per_row <= _SPARE_SECONDS_TO_SHARE
    return int(np.flatnonzero(cheap)[-1]) + 1
