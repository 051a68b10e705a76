"""The buffers that blocks pass through, under a prefetcher's rules.

A block is used only after its upload. Its buffer is refilled only after the work that was on the
consumer's stream when the block was given back. On a GPU the host waits for neither, unless the
block is read from a checkpoint: then it must know that the read has succeeded.
"""

import contextlib
import dataclasses
import functools
from typing import Any, NamedTuple

import torch  # type: ignore[import-not-found, unused-ignore]

from ... import _native
from ..._errors import Error
from ..._ticket import Ticket
from ..recipes import Reads
from .blocks import Weight
from .experts import Choice
from .groups import Destinations, Upload, lay_out, restore


@functools.cache
def _upload_stream(device: Any) -> Any:
    """The library makes it, since PyTorch's first stream comes with a pool that takes 70 MB."""
    return torch.cuda.ExternalStream(_native.lasting_stream(str(device)), device)


def is_in_backward() -> bool:
    """Also while gradient checkpointing runs a block again."""
    return bool(torch._C._current_graph_task_id() != -1)


class BlockWeights:
    """The streamed weights that one block uses."""

    def __init__(self, weights: list[Weight], is_experts: bool = False) -> None:
        self.weights, self.is_experts = weights, is_experts
        self.is_fused = any(weight.experts for weight in weights)
        # The run that followed its own last time, in the forward pass and in the backward pass.
        self.successors = {False: Run(self, False), True: Run(self, True)}


class Run(NamedTuple):
    block: BlockWeights
    is_backward: bool

    def successor(self) -> "Run":
        return self.block.successors[self.is_backward]


@dataclasses.dataclass
class _Layout:
    """One block in one buffer."""

    tensors: dict[Weight, Any]
    destinations: Destinations  # the same memory, so that no upload counts as a tensor's user
    whole: Upload | None = None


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
        self._is_sparse = False  # whether the last experts that ran could not have been foreseen
        if workspace.is_cuda:  # the allocator's last user of this memory may still be at work
            self._stream = _upload_stream(self._device)
            self._stream.wait_stream(torch.cuda.current_stream(self._device))
            workspace.record_stream(self._stream)
            self._restore_options = (self._stream.cuda_stream, workspace.data_ptr(), len(workspace))

    def take(self, block: BlockWeights, choice: Choice | None = None) -> Buffer | None:
        """Gives the block's buffer, ready for the current stream, or None if all are in use.

        With a `choice`, the buffer may lack the other experts.
        """
        run = Run(block, is_in_backward())
        buffer = next((b for b in self._buffers if b.block is block), None)
        if buffer is None:
            free = [buffer for buffer in self._buffers if buffer.users == 0]
            if not free:
                return None
            buffer = min(free, key=lambda buffer: buffer.block is run.successor().block)
            self._fill(buffer, block, choice)
        self._await_reads(buffer)
        if buffer.filled is not None:
            torch.cuda.current_stream(self._device).wait_event(buffer.filled)
        else:
            self._await_uploads(buffer)
        if self._last is not None and self._last != run:
            if block.is_experts:
                self._is_sparse = self._last.successor() != run
            self._last.block.successors[self._last.is_backward] = run
        if block.is_fused:
            self._is_sparse = choice is not None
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
            is_in_doubt = block.is_experts and self._is_sparse
            if not is_in_doubt and all(buffer.block is not block for buffer in self._buffers):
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

    def _on_upload_stream(self) -> contextlib.AbstractContextManager[Any]:
        return contextlib.nullcontext() if self._stream is None else torch.cuda.stream(self._stream)

    def _plan(self, buffer: Buffer, block: BlockWeights, choice: Choice | None) -> Upload:
        if block not in buffer.layouts:
            tensors, destinations = (lay_out(block.weights, buffer.memory) for _ in range(2))
            buffer.layouts[block] = _Layout(tensors, Destinations(destinations))
        layout = buffer.layouts[block]
        if choice is None and layout.whole is not None:
            return layout.whole
        # Reads follow the upload stream, on which `_fill` waits for the buffer's last user.
        with self._on_upload_stream():
            if choice is None:
                layout.whole = layout.destinations.plan()
                return layout.whole
            if choice.needs_zeros:
                layout.destinations.zero_experts()
            return layout.destinations.plan(choice.experts)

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

    def _fill(self, buffer: Buffer, block: BlockWeights, choice: Choice | None = None) -> None:
        buffer.block = None
        self._abandon_reads(buffer)
        if self._stream is None:
            self._abandon_uploads(buffer)
        else:
            self._stream.wait_event(buffer.passed)
            buffer.uploads = [upload for upload in buffer.uploads if not upload.done()]
        with torch.inference_mode(False):
            restores, buffer.reads = self._plan(buffer, block, choice)
        buffer.reads.start()
        for stash, views in restores:
            (work,) = stash.restore(views, True, self._restore_options)
            buffer.uploads.append(Ticket(work, "streaming a block", lambda: None))
        if buffer.filled is not None:
            buffer.filled.record(self._stream)
        buffer.block = block if choice is None else None
