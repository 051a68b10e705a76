"""The buffers that blocks pass through, under a prefetcher's rules.

A block is used only after its upload. Its buffer is refilled only after the work that was on the
consumer's stream when the block was given back. On a GPU the host waits for neither.
"""

import contextlib
import functools
from typing import Any, NamedTuple

import torch  # type: ignore[import-not-found, unused-ignore]

from ... import _native, _views
from ..._errors import Error
from ..._ticket import Ticket
from .blocks import Weight


@functools.cache
def _upload_stream(device: Any) -> Any:
    """The library makes it, since PyTorch's first stream comes with a pool that takes 70 MB."""
    return torch.cuda.ExternalStream(_native.lasting_stream(str(device)), device)


def flat(tensor: Any) -> Any:
    """A tensor with no gaps, in the order of its memory."""
    return tensor.as_strided((tensor.numel(),), (1,))


def lay_out(weights: list[Weight], memory: Any) -> dict[Weight, Any]:
    """Each tensor has a storage of its own, so its users can be counted, and it is saved alone."""
    tensors, storage, offset = {}, memory.untyped_storage(), memory.storage_offset()
    for weight in weights:
        like = weight.like
        tensor = torch.empty(0, dtype=like.dtype, device=memory.device)
        part = storage[offset : offset + like.nbytes] if like.nbytes else tensor.untyped_storage()
        tensors[weight] = tensor.set_(part, 0, like.shape, like.stride())
        offset += weight.room
    return tensors


class OffloadedGroup:
    """Weights that were offloaded together. It becomes the `group` of each."""

    def __init__(self, tensors: dict[Weight, Any], compress: bool, device: Any) -> None:
        views = _views.read(list(map(flat, tensors.values())), [w.name for w in tensors])
        is_all_on_host = device.type == "cpu" and all(x.is_cpu for x in tensors.values())
        self.stash = _native.offload(views, compress, "cpu" if is_all_on_host else None, False)[0]
        self.indexes = {weight: index for index, weight in enumerate(tensors)}
        for weight in tensors:
            weight.group = self


class _Restore(NamedTuple):
    stash: _native.Stash
    destinations: tuple[tuple[_native.Views, list[int]]]


def _plan_restores(tensors: dict[Weight, Any]) -> list[_Restore]:
    """Gives a restore for each run of weights that are consecutive in a group."""
    runs: list[tuple[OffloadedGroup, list[Any], list[int]]] = []
    for weight, tensor in tensors.items():
        index = weight.group.indexes[weight]
        if not runs or runs[-1][0] is not weight.group or runs[-1][2][-1] != index - 1:
            runs.append((weight.group, [], []))
        runs[-1][1].append(flat(tensor))
        runs[-1][2].append(index)
    return [_Restore(group.stash, ((_views.read(run, None), at),)) for group, run, at in runs]


def restore(tensors: dict[Weight, Any], options: tuple[int, int, int] = (0, 0, 0)) -> None:
    """Fills each weight's tensor, and waits. `options` are a stream, a workspace and its size."""
    for stash, destinations in _plan_restores(tensors):
        stash.restore(destinations, False, options)


class BlockWeights:
    """The streamed weights that one block uses."""

    def __init__(self, weights: list[Weight]) -> None:
        self.weights = weights
        self.successor = self  # the block that followed it last time


class _Layout(NamedTuple):
    """One block in one buffer."""

    tensors: dict[Weight, Any]
    restores: list[_Restore]


class Buffer:
    def __init__(self, memory: Any) -> None:
        self.memory = memory
        self.block: BlockWeights | None = None
        self.users = 0
        self.layouts: dict[BlockWeights, _Layout] = {}
        self.uploads: list[Ticket[None]] = []
        self.filled: Any = torch.cuda.Event() if memory.is_cuda else None
        self.passed: Any = torch.cuda.Event() if memory.is_cuda else None


class Ring:
    def __init__(self, buffers: list[Any], workspace: Any) -> None:
        self._buffers = [Buffer(memory) for memory in buffers]
        self.buffer_bytes = len(buffers[0]) if buffers else 0
        self._device = workspace.device
        self._restore_options: tuple[int, int, int] = (0, 0, 0)
        self._stream: Any = None
        self._last: BlockWeights | None = None
        if workspace.is_cuda:  # the allocator's last user of this memory may still be at work
            self._stream = _upload_stream(self._device)
            self._stream.wait_stream(torch.cuda.current_stream(self._device))
            workspace.record_stream(self._stream)
            self._restore_options = (self._stream.cuda_stream, workspace.data_ptr(), len(workspace))

    def take(self, block: BlockWeights) -> Buffer | None:
        """Gives the block's buffer, ready for the current stream, or None if all are in use."""
        buffer = next((b for b in self._buffers if b.block is block), None)
        if buffer is None:
            buffer = next((b for b in self._buffers if b.users == 0), None)
            if buffer is None:
                return None
            self._fill(buffer, block)
        if buffer.filled is not None:
            torch.cuda.current_stream(self._device).wait_event(buffer.filled)
        else:
            self._await_uploads(buffer)
        if self._last is not None and self._last is not block:
            self._last.successor = block
        self._last = block
        buffer.users += 1
        return buffer

    def give_back(self, buffer: Buffer, users: int = 1) -> None:
        if buffer.passed is not None:
            stream = torch.cuda.current_stream(self._device)
            stream.wait_event(buffer.passed)  # an earlier user may have had another stream
            buffer.passed.record(stream)
        buffer.users -= users

    def fetch(self, tensors: dict[Weight, Any]) -> None:
        """Fills tensors that are in no buffer, and waits."""
        if self._stream is not None:  # the allocator's last user of their memory may be at work
            self._stream.wait_stream(torch.cuda.current_stream(self._device))
        restore(tensors, self._restore_options)

    def forget(self, weight: Weight) -> None:
        """The weight has new values, so the buffers' copies of it are out of date."""
        for buffer in self._buffers:
            buffer.layouts = {b: x for b, x in buffer.layouts.items() if weight not in x.tensors}
            if buffer.block not in buffer.layouts:
                buffer.block = None

    def look_ahead(self) -> None:
        """Fills the free buffers with the blocks that are likely to be next."""
        free = [buffer for buffer in self._buffers if buffer.users == 0]
        expected: list[BlockWeights] = []
        while self._last is not None and len(expected) < len(free):
            expected.append((expected[-1] if expected else self._last).successor)
        for block in expected:
            if all(buffer.block is not block for buffer in self._buffers):
                self._fill(next(b for b in free if b.block not in expected), block)

    def close(self) -> None:
        for buffer in self._buffers:
            self._abandon_uploads(buffer)
            if buffer.passed is not None:
                buffer.passed.synchronize()

    def _await_uploads(self, buffer: Buffer) -> None:
        block, buffer.block = buffer.block, None  # after a failure, it is filled anew
        for upload in buffer.uploads:
            upload.result()
        buffer.block, buffer.uploads = block, []

    def _abandon_uploads(self, buffer: Buffer) -> None:
        """Waits for uploads whose results nobody will read, and ignores their failures."""
        for upload in buffer.uploads:
            with contextlib.suppress(Error):
                upload.result()
        buffer.uploads = []

    def _fill(self, buffer: Buffer, block: BlockWeights) -> None:
        buffer.block = None
        if self._stream is None:
            self._abandon_uploads(buffer)
        else:
            self._stream.wait_event(buffer.passed)
            buffer.uploads = [upload for upload in buffer.uploads if not upload.done()]
        if block not in buffer.layouts:
            with torch.inference_mode(False):  # twice, so that no upload counts as a tensor's user
                tensors, destinations = (lay_out(block.weights, buffer.memory) for _ in range(2))
            buffer.layouts[block] = _Layout(tensors, _plan_restores(destinations))
        for stash, views in buffer.layouts[block].restores:
            (work,) = stash.restore(views, True, self._restore_options)
            buffer.uploads.append(Ticket(work, "streaming a block", lambda: None))
        if buffer.filled is not None:
            buffer.filled.record(self._stream)
        buffer.block = block
