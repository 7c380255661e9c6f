"""Results as pytrees, which ``jax.export`` can serialise too."""

import json
from typing import Any, TypeVar

import jax
import numpy as np

Class = TypeVar("Class", bound=type)


def result(cls: Class) -> Class:
    """Register a dataclass, whose fields are leaves unless they are ``STATIC``."""
    return exportable(jax.tree_util.register_dataclass(cls))


def exportable(cls: Class) -> Class:
    """Let ``jax.export`` serialise a pytree node or a named tuple. Its name is then in files."""
    name = f"jaxrobust.{cls.__name__}"
    if issubclass(cls, tuple):
        jax.export.register_namedtuple_serialization(cls, serialized_name=name)
    else:
        jax.export.register_pytree_node_serialization(
            cls, serialized_name=name, serialize_auxdata=_encode, deserialize_auxdata=_decode
        )
    return cls


def _encode(static: Any) -> bytes:
    from jaxrobust.io import codec

    return json.dumps(codec.encode(static, lambda a: [a.tolist(), a.dtype.name])).encode()


def _decode(text: bytes) -> Any:
    from jaxrobust.io import codec

    return codec.decode(json.loads(bytes(text)), lambda stored: np.array(*stored)[()])
