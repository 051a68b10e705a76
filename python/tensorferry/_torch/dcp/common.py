"""What the writer and the reader agree on."""

import os
from collections.abc import Sequence
from typing import Any

import torch  # type: ignore[import-not-found, unused-ignore]

from ..._errors import InvalidError
from ..._values import FilePath, Shape


def completed(result: Any) -> Any:
    future: Any = torch.futures.Future()
    future.set_result(result)
    return future


def overrides(planner: Any, default: type, *methods: str) -> bool:
    """Whether any of the planner's methods is not that of PyTorch's default planner."""
    return any(
        getattr(getattr(planner, name, None), "__func__", None) is not getattr(default, name)
        for name in methods
    )


def in_elements(indexes: Sequence[int], dtype: Any) -> Shape:
    """PyTorch counts float4 in pairs."""
    if indexes and "float4" in str(dtype):
        return (*indexes[:-1], 2 * indexes[-1])
    return tuple(indexes)


def refuse_pytorchs_own(folder: FilePath, remedy: str) -> None:
    """With both kinds in a folder, a load would get the older one if it had that one's reader."""
    name = os.fsdecode(folder)
    if os.path.exists(os.path.join(name, ".metadata")):
        raise InvalidError(f"{name} holds a checkpoint of PyTorch's FileSystemWriter: {remedy}")
