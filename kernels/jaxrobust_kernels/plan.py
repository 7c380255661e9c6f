"""The one policy for batch sizes, tile sizes and code shapes, which follows the device.

A CPU is fastest when a batch stays in its cache. An accelerator is fastest with few, large
kernels, so its batches are limited by memory alone. A plan changes only the rounding of a result.
"""

import dataclasses
import enum
import os
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.sharding import Mesh

from jaxrobust_kernels import footprint
from jaxrobust_kernels.batching import even_size

VARIABLE = "JAXROBUST_PLAN"
MAX_BYTES = 4 * 10**9  # Of temporaries. Larger batches would not keep an accelerator any busier.

_NARROWING = 16  # How many times narrower the batches for the last few jobs are.
_LAUNCH_ENTRIES = 2**20  # Up to this size, a kernel takes about as long as its launch.
_CACHED_TILE = 2**14
_STORED_ENTRIES = 2**25


class Cost(NamedTuple):
    """What limits a kernel's batch, in terms of the entries that it counts for one job.

    Attributes:
        cached: The entries of a batch that suits a CPU's cache.
        most: The jobs beyond which a CPU gains nothing.
        copies: The floats that an accelerator holds for each entry, with a margin.
    """

    cached: int
    most: int
    copies: int


class Kernel(Cost, enum.Enum):
    """The batched kernels."""

    SECANT = 2**19, 2**11, 4
    NEWTON = 2**13, 2**6, 32
    NEWTON_FOR_ALL = 2**16, 2**8, 32  # Where no fast path has gone before.
    TYLER = 2**15, 2**8, 12
    BISECTION = 2**17, 2**10, 8
    SIMPLEX = 2**15, 2**7, 16
    MM = 2**17, 2**7, 12
    SIGNS = 2**20, 2**20, 8
    RANKS = 2**24, 2**9, 8
    CHAINS = 2**22, 2**22, 4
    PROPOSALS = 2**19, 2**13, 8
    STATISTIC = 2**17, 2**17, 2
    MINIMIZER = 2**17, 2**8, 2
    REPLICATES = 2**14, 2**6, 1


@dataclasses.dataclass(frozen=True)
class Plan:
    """How to shape programs for one kind of device. It is a static argument of the kernels.

    Attributes:
        accelerator: Whether launches, waits and memory traffic matter, rather than a cache.
        capacity: The floats that an accelerator's temporaries may take.
    """

    accelerator: bool
    capacity: int

    def split(self, parts: int) -> "Plan":
        """The plan for each of several programs that run side by side."""
        return Plan(self.accelerator, self.capacity // parts)

    def batch_size(self, kernel: Kernel, entries: int) -> int:
        """How many jobs of so many entries to hold at once."""
        if self.accelerator:
            return max(1, self.capacity // (kernel.copies * entries))
        return max(1, min(kernel.most, kernel.cached // entries))

    def entries(self, function: Callable[..., Any], *arguments: Any) -> int:
        """What a call of anyone's function counts for: its largest array, or all held at once."""
        measure = footprint.peak if self.accelerator else footprint.largest
        return max(1, measure(jax.make_jaxpr(function)(*arguments)))

    def side_by_side(self, kernel: Kernel, entries: int) -> int:
        """How many programs to run as one, where each alone would fill a CPU's cache."""
        return self.batch_size(kernel, entries) if self.accelerator else 1

    def widths(
        self, kernel: Kernel, entries: int, total: int, batch_size: int | None, sparse: bool = False
    ) -> tuple[int, ...]:
        """The batch sizes for ``drain``. If ``sparse``, most of the jobs are expected to be done.

        An accelerator gets a second, narrow size, so that an estimate or a straggler is cheap.
        """
        wide = min(self.batch_size(kernel, entries), batch_size or total, total)
        if not self.accelerator:
            return (wide,)
        wide = min(wide, -(-total // 4)) if sparse else wide
        narrow = min(wide // _NARROWING, max(1, _LAUNCH_ENTRIES // entries))
        return (wide, narrow) if narrow else (wide,)

    def tile_size(self, num_rows: int) -> int:
        """The rows that a pass sums at a time. On an accelerator this only limits the rounding."""
        halved = num_rows > _CACHED_TILE and not self.accelerator
        return even_size(num_rows, _CACHED_TILE // 2 if halved else _CACHED_TILE)

    @property
    def block_size(self) -> int:
        """The draws that one run of a small job makes, so that any number reuses its program."""
        return 2**12 if self.accelerator else 2**10

    def stored_draws(self, entries: int) -> int:
        """How many draws of so many entries may wait in memory, outside any cache."""
        return max(1, (self.capacity if self.accelerator else _STORED_ENTRIES) // entries)


def choose(*inputs: Any, mesh: Mesh | None = None) -> Plan:
    """The plan for the device on which JAX will work on ``inputs``, unless the environment says."""
    device, name = device_for(*inputs, mesh=mesh), os.environ.get(VARIABLE, "").lower()
    if name not in ("", "cpu", "gpu"):
        raise ValueError(f"{VARIABLE} must be cpu, gpu or unset, not {os.environ[VARIABLE]!r}.")
    # Half of the memory is left for the data, the results and the user's own arrays.
    reported = (device.memory_stats() or {}).get("bytes_limit") or 2 * MAX_BYTES
    capacity = min(reported // 2, MAX_BYTES) // jnp.result_type(float).itemsize
    return Plan((name or device.platform) != "cpu", capacity)


def device_for(*inputs: Any, mesh: Mesh | None = None) -> Any:
    """A device of the mesh, or else that of a committed array, or else the default one.

    A tracer does not know its device.
    """
    if mesh is not None:
        return mesh.local_devices[0]
    for leaf in jax.tree.leaves(inputs):
        if isinstance(leaf, jax.Array) and not isinstance(leaf, jax.core.Tracer) and leaf.committed:
            return next(iter(leaf.sharding.addressable_devices))
    default = jax.config.values["jax_default_device"]
    return default if isinstance(default, jax.Device) else jax.local_devices(backend=default)[0]


def copied_to(device: Any, tree: Any) -> Any:
    """``tree`` on ``device``; or, within ``jax.set_mesh``, wherever that would put it."""
    return jax.device_put(tree, device if jax.sharding.get_abstract_mesh().empty else None)
