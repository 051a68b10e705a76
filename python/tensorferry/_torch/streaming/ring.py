"""The buffers that blocks pass through, under a prefetcher's rules.

A block is used only after its upload. Its buffer is refilled only after the work that was on the
consumer's stream when the block was given back. On a GPU the host waits for neither, unless the
block is read from a checkpoint: then it must know that the read has succeeded.
"""

import contextlib
import functools
from typing import Any, NamedTuple

import torch  # type: ignore[import-not-found, unused-ignore]

from ... import _native, _views
from ..._errors import Error
from ..._ticket import Ticket
from ..recipes import Reads
from .blocks import Weight


@functools.cache
def _upload_stream(device: Any) -> Any:
    """The library makes it, since PyTorch's first stream comes with a pool that takes 70 MB."""
    return torch.cuda.ExternalStream(_native.lasting_stream(str(device)), device)


def is_in_backward() -> bool:
    """Also while gradient checkpointing runs a block again."""
    return bool(torch._C._current_graph_task_id() != -1)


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


class CheckpointGroup:
    """Weights that stay in their checkpoint. It becomes the `group` of each."""

    def __init__(self, weights: list[Weight]) -> None:
        for weight in weights:
            weight.group = self


def _plan_reads(tensors: dict[Weight, Any]) -> Reads:
    return Reads(
        (weight.recipe, tensor)
        for weight, tensor in tensors.items()
        if weight.recipe and isinstance(weight.group, CheckpointGroup)
    )


class _Restore(NamedTuple):
    stash: _native.Stash
    destinations: tuple[tuple[_native.Views, list[int]]]


def _plan_restores(tensors: dict[Weight, Any]) -> list[_Restore]:
    """Gives a restore for each run of weights that are consecutive in a group."""
    runs: list[tuple[OffloadedGroup, list[Any], list[int]]] = []
    for weight, tensor in tensors.items():
        if isinstance(weight.group, CheckpointGroup):
            continue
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
    _plan_reads(tensors).run()


class BlockWeights:
    """The streamed weights that one block uses."""

    def __init__(self, weights: list[Weight]) -> None:
        self.weights = weights
        # The run that followed its own last time, in the forward pass and in the backward pass.
        self.successors = {False: Run(self, False), True: Run(self, True)}


class Run(NamedTuple):
    block: BlockWeights
    is_backward: bool

    def successor(self) -> "Run":
        return self.block.successors[self.is_backward]


class _Layout(NamedTuple):
    """One block in one buffer."""

    tensors: dict[Weight, Any]
    restores: list[_Restore]
    reads: Reads


class Buffer:
    def __init__(self, memory: Any) -> None:
        self.memory = memory
        self.block: BlockWeights | None = None
        self.users = 0
        self.layouts: dict[BlockWeights, _Layout] = {}
        self.uploads: list[Ticket[None]] = []
        self.reads: Reads | None = None  # that nobody has waited for yet
        self.filled: Any = torch.cuda.Event() if memory.is_cuda else None
        self.passed: Any = torch.cuda.Event() if memory.is_cuda else None


class Ring:
    def __init__(self, buffers: list[Any], workspace: Any) -> None:
        self._buffers = [Buffer(memory) for memory in buffers]
        self.buffer_bytes = len(buffers[0]) if buffers else 0
        self._device = workspace.device
        self._restore_options: tuple[int, int, int] = (0, 0, 0)
        self._stream: Any = None
        self._last: Run | None = None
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
        self._await_reads(buffer)
        if buffer.filled is not None:
            torch.cuda.current_stream(self._device).wait_event(buffer.filled)
        else:
            self._await_uploads(buffer)
        run = Run(block, is_in_backward())
        if self._last is not None and self._last != run:
            self._last.block.successors[self._last.is_backward] = run
        self._last = run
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
        run = self._last
        while run is not None and len(expected) < len(free):
            run = run.successor()
            expected.append(run.block)
        for block in expected:
            if all(buffer.block is not block for buffer in self._buffers):
                self._fill(next(b for b in free if b.block not in expected), block)

    def close(self) -> None:
        for buffer in self._buffers:
            self._abandon_reads(buffer)
            self._abandon_uploads(buffer)
            if buffer.passed is not None:
                buffer.passed.synchronize()

    def _await_reads(self, buffer: Buffer) -> None:
        if buffer.reads is not None:
            block, buffer.block = buffer.block, None  # after a failure, it is filled anew
            buffer.reads.finish()
            buffer.block, buffer.reads = block, None

    def _abandon_reads(self, buffer: Buffer) -> None:
        if buffer.reads is not None:
            buffer.reads.abandon()
            buffer.reads = None

    def _plan(self, buffer: Buffer, block: BlockWeights) -> _Layout:
        with torch.inference_mode(False):  # twice, so that no upload counts as a tensor's user
            tensors, destinations = (lay_out(block.weights, buffer.memory) for _ in range(2))
            restores = _plan_restores(destinations)
            # Reads follow the upload stream, on which `_fill` waits for the buffer's last user.
            is_read = any(isinstance(weight.group, CheckpointGroup) for weight in block.weights)
            follows = is_read and self._stream is not None
            with torch.cuda.stream(self._stream) if follows else contextlib.nullcontext():
                return _Layout(tensors, restores, _plan_reads(destinations))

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
        self._abandon_reads(buffer)
        if self._stream is None:
            self._abandon_uploads(buffer)
        else:
            self._stream.wait_event(buffer.passed)
            buffer.uploads = [upload for upload in buffer.uploads if not upload.done()]
        if block not in buffer.layouts:
            buffer.layouts[block] = self._plan(buffer, block)
        buffer.reads = buffer.layouts[block].reads
        buffer.reads.start()
        for stash, views in buffer.layouts[block].restores:
            (work,) = stash.restore(views, True, self._restore_options)
            buffer.uploads.append(Ticket(work, "streaming a block", lambda: None))
        if buffer.filled is not None:
            buffer.filled.record(self._stream)
        buffer.block = block
