"""Keeping `torch.compile` out of the code that moves weights."""

from collections.abc import Callable
from typing import Any, TypeVar, cast

import torch  # type: ignore[import-not-found, unused-ignore]

_Function = TypeVar("_Function", bound=Callable[..., Any])


def uncompiled(function: _Function) -> _Function:
    """Neither `function` nor anything that it calls is compiled."""
    return cast(_Function, torch.compiler.disable(function))
