"""Moves tensors between files, host memory and GPUs at the speed of the link.

A tree is a tensor, or any nesting of dicts, lists, tuples and dataclasses. `register_container`
adds other classes. A tensor is one of PyTorch, NumPy, CuPy or JAX, or any DLPack or buffer object.
"""

from . import _native
from . import numpy as numpy
from . import torch as torch
from ._copy import copy, copy_async
from ._errors import BusyError, CancelledError, Error, SafetensorError
from ._load import LoadReport, load, load_into
from ._load_iter import load_iter
from ._native import Tensor
from ._offload import Offloaded, offload, offload_async, offload_checkpoint
from ._park import Parked, park
from ._prefetch import Prefetcher, prefetch
from ._quantize import quantize, quantize_async, unquantize, unquantize_async
from ._raw import TensorSpec, deserialize, serialize, serialize_file
from ._safe_open import safe_open
from ._save import save, save_async
from ._settings import configure, stats, trim, warm_up
from ._ticket import Ticket
from ._to import to, to_async
from ._tree import register_container
from ._values import Layout

__version__: str = _native.VERSION

__all__ = [
    "BusyError",
    "CancelledError",
    "Error",
    "Layout",
    "LoadReport",
    "Offloaded",
    "Parked",
    "Prefetcher",
    "SafetensorError",
    "Tensor",
    "TensorSpec",
    "Ticket",
    "configure",
    "copy",
    "copy_async",
    "deserialize",
    "load",
    "load_into",
    "load_iter",
    "offload",
    "offload_async",
    "offload_checkpoint",
    "park",
    "prefetch",
    "quantize",
    "quantize_async",
    "register_container",
    "safe_open",
    "save",
    "save_async",
    "serialize",
    "serialize_file",
    "stats",
    "to",
    "to_async",
    "trim",
    "unquantize",
    "unquantize_async",
    "warm_up",
]
