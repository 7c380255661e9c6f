"""Compile for an H100 that need not be there, and read the structure of the result.

It takes JAX 0.12 or newer with its CUDA plugin, and so Python 3.12.
"""

import functools
import math
import re
from typing import NamedTuple

import jax
from jax.experimental import topologies

# XLA's description of the 80 GB SXM card.
_TARGET = """
platform_name: "CUDA"
device_description_str: "NVIDIA H100 80GB HBM3"
runtime_version { major: 13 }
dnn_version_info { major: 9 minor: 7 }
gpu_device_info {
  cuda_compute_capability { major: 9 }
  core_count: 132  fpus_per_core: 128  clock_rate_ghz: 1.98
  device_memory_size: 80000000000  memory_bandwidth: 3352320000000  l2_cache_size: 52428800
  threads_per_warp: 32  threads_per_block_limit: 1024  threads_per_core_limit: 2048
  registers_per_block_limit: 65536  registers_per_core_limit: 65536
  shared_memory_per_block: 49152  shared_memory_per_block_optin: 232448
  shared_memory_per_core: 233472
  block_dim_limit_x: 2147483647  block_dim_limit_y: 65535  block_dim_limit_z: 65535
}
"""
_NOT_KERNELS = {"parameter", "constant", "tuple", "get-tuple-element", "bitcast", "opt-barrier"}
_INSTRUCTION = re.compile(
    r"%(?P<name>\S+) = (?P<type>\(.*?\)|\S+) (?P<opcode>[\w-]+)\((?P<operands>[^)]*)\)(?P<rest>.*)"
)


@functools.cache
def _card():
    jax.devices()  # This loads the plugin.
    target = {"platform": "cuda", "target_config": _TARGET, "topology": "1x1x1"}
    mesh = jax.sharding.Mesh(topologies.get_topology_desc(**target).devices, "card")
    return jax.NamedSharding(mesh, jax.P())


def compiled(function, *arguments):
    shapes = jax.tree.map(
        lambda a: jax.ShapeDtypeStruct(a.shape, a.dtype, sharding=_card()), arguments
    )
    return jax.jit(function).lower(*shapes).compile()


class Block(NamedTuple):
    """A whole program, a branch, or one turn of a loop.

    Attributes:
        name: JAX's, with its named scopes.
        turns: None if the host must wait for the card to learn whether the block runs (again).
        kernels: For each launch outside the inner blocks, the bytes of its result and operands.
    """

    name: str
    turns: int | None
    kernels: list[list[int]]
    inner: list["Block"]

    def blocks(self, runs=1):
        """Each block within, and how often it runs if every loop of unknown length turns once."""
        yield self, runs
        for block in self.inner:
            yield from block.blocks(runs * (block.turns or 1))

    def traffic(self, least=0):
        """Bytes, if every array of at least ``least`` goes through memory whole."""
        return sum(size for kernel in self.kernels for size in kernel if size >= least)


def _bytes(hlo_type):
    arrays = re.findall(r"[a-z]+(\d*)\[([\d,]*)\]", hlo_type)
    return sum(
        int(bits or 8) // 8 * math.prod(map(int, re.findall(r"\d+", shape)))
        for bits, shape in arrays
    )


def structure(program):
    """The outermost ``Block`` of a compiled program."""
    text = program.as_text()
    bodies = dict(re.findall(r"^(?:ENTRY )?%(\S+) \([^\n]*\{\n(.*?)^\}", text, re.M | re.S))

    def block(computation, name, turns):
        instructions = list(_INSTRUCTION.finditer(bodies[computation]))
        sizes, kernels, inner = {i["name"]: _bytes(i["type"]) for i in instructions}, [], []
        for i in instructions:
            scope = "".join(re.findall(r'op_name="([^"]*)"', i["rest"]))
            if i["opcode"] == "while":
                count = re.search(r'"known_trip_count":\{"n":"(\d+)"', i["rest"])
                body = re.search(r"body=%([\w.-]+)", i["rest"])[1]
                inner.append(block(body, scope, count and int(count[1])))
            elif i["opcode"] == "conditional":
                branches = re.findall(r"%([\w.-]+)", i["rest"].partition("metadata=")[0])
                inner += [block(branch, scope, None) for branch in branches]
            elif i["opcode"] not in _NOT_KERNELS:
                operands = re.findall(r"%([\w.-]+)", i["operands"])
                kernels.append([sizes[array] for array in (i["name"], *operands)])
        return Block(name, turns, kernels, inner)

    return block(re.search(r"^ENTRY %(\S+)", text, re.M)[1], "", 1)
