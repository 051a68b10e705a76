"""Telling whether an iterable draws from a global random generator."""

import pickle
import random
import sys
from typing import Any

from ._values import loaded_class


def global_state() -> bytes:
    """Bytes that change with each draw from Python's, NumPy's or PyTorch's global generator."""
    states: list[Any] = [random.getstate()]
    if numpy_random := sys.modules.get("numpy.random"):
        states.append(numpy_random.get_state(legacy=False))
    if torch := sys.modules.get("torch"):
        states.append(torch.get_rng_state().tolist())
        if torch.cuda.is_initialized():
            states += [gpu.get_state().tolist() for gpu in torch.cuda.default_generators]
    return pickle.dumps(states)


def runs_transforms_here(iterable: object) -> bool:
    """Whether it is a DataLoader without workers, whose transforms may draw for some items only."""
    loader_type = loaded_class("torch.utils.data", "DataLoader")
    return isinstance(iterable, loader_type) and getattr(iterable, "num_workers", None) == 0
