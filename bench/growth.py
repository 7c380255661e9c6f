"""Time one entry of everything.py at each size and kind of input, and flag what scales badly."""

import jax
import jax.numpy as jnp
import pandas as pd

MAX_EXCESS_GROWTH = 2.5  # Over the job's own, which allows for sorting and for leaving the cache.
MAX_ROUTE_COST = 5
NEGLIGIBLE_SECONDS = 0.25  # No repeat faster than this is flagged for its time.

ROUTES = {
    "numpy": lambda tree: tree,
    "jax": lambda tree: jax.tree.map(jnp.asarray, tree),
    "frame": lambda a: pd.DataFrame(a).add_prefix("c") if a.ndim > 1 else pd.Series(a),
    "command": None,
}


class Timer:
    """Times calls by ``clock``, and counts the programs that they compile."""

    def __init__(self, clock):
        self.clock, self.compiles = clock, 0
        jax.monitoring.register_event_duration_secs_listener(self.listen)

    def listen(self, event, *_, **__):
        self.compiles += event.endswith("backend_compile_duration")

    def seconds(self, call):
        start = self.clock()
        jax.block_until_ready(call())
        return self.clock() - start

    def first_and_repeat(self, call):
        first, self.compiles = self.seconds(call), 0
        repeat = self.seconds(call)
        return first, min(repeat, self.seconds(call)) if repeat < 1 else repeat


def report(each, timer):
    """Print an entry's lines, and return what is wrong with it."""
    (unit, small, usual), flags, largest = each.axis, [], {}
    sizes = (small,) if small == usual else (small, usual, 10 * usual + 1)
    for route in each.routes:
        label, repeats, cells = f"{each.names[0]}, {route}, by {unit}", {}, []
        for size in sizes if route == each.routes[0] else sizes[::2]:
            first, repeats[size] = timer.first_and_repeat(each.build(size, ROUTES[route]))
            cells.append(f"{size}: {first:.2f}, {repeats[size]:.4f}")
            flags += [f"{label}: a repeat compiles"] * (timer.compiles > 0)
        print(f"{label:52}", *(f"{cell:24}" for cell in cells), flush=True)
        largest[route] = repeats[sizes[-1]]
        if largest[route] > NEGLIGIBLE_SECONDS and len(repeats) == 3:
            growth = largest[route] / repeats[usual]
            if growth > MAX_EXCESS_GROWTH * 10**each.power:
                flags.append(f"{label}: grows {growth:.0f}-fold for a job {10**each.power}-fold")
    slowest, ratio = max(largest, key=largest.get), max(largest.values()) / min(largest.values())
    if largest[slowest] > NEGLIGIBLE_SECONDS and ratio > MAX_ROUTE_COST:
        flags.append(f"{each.names[0]}, by {unit}: {slowest} takes {ratio:.0f} times the fastest")
    return list(dict.fromkeys(flags))
