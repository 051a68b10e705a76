"""Getting PyTorch's GPUs ready for a park or a resume."""

import contextlib
import math
from collections.abc import Iterable
from typing import Any

import torch  # type: ignore[import-not-found, unused-ignore]

from ... import _native
from ..._errors import Error, UnsupportedError

# Less than this would make the library choose a smaller workspace, or none.
_ROOM_TO_WORK = 512 << 20


def settle(devices: Iterable[Any]) -> int:
    """Waits for all that may be using tensors on these devices. Gives the stream to work on."""
    gpus = sorted({device.index for device in devices if device.type == "cuda"})
    if gpus and torch.cuda.is_current_stream_capturing():
        raise UnsupportedError("nothing can be parked or resumed during a CUDA graph capture")
    for ticket in _native.unfinished_copies():
        with contextlib.suppress(Error):  # its owner will get the error too
            ticket.wait(math.inf)
    for gpu in gpus:
        torch.cuda.synchronize(gpu)
    if any(torch.cuda.mem_get_info(gpu)[0] < _ROOM_TO_WORK for gpu in gpus):
        torch.cuda.empty_cache()
    return int(torch.cuda.current_stream(gpus[0]).cuda_stream) if gpus else 0
