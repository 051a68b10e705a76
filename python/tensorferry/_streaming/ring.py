"""The buffers that blocks pass through, under a prefetcher's rules.

A block is used only after its upload, and its buffer is refilled only after the work that the
consumer's stream had when the block was let go. On a GPU the host waits for neither.
"""

import contextlib
import functools
from typing import Any

import torch  # type: ignore[import-not-found, unused-ignore]

from .. import _native, _views
from .._errors import Error, UnsupportedError
from .._ticket import Ticket
from .absent import barred, present
from .blocks import Weight


@functools.cache
def _upload_stream(device: Any) -> Any:
    """For its first stream PyTorch makes a whole pool, which takes 70 MB of the budget."""
    return torch.cuda.ExternalStream(_native.lasting_stream(str(device)), device)


def flat(tensor: Any) -> Any:
    """A tensor with no gaps, in the order of its memory."""
    return tensor.as_strided((tensor.numel(),), (1,))


def lay_out(weights: list[Weight], memory: Any) -> dict[Weight, Any]:
    tensors, offset = {}, 0
    for weight in weights:
        like = weight.like
        typed = memory[offset : offset + like.nbytes].view(like.dtype)
        tensors[weight] = typed.as_strided(like.shape, like.stride())
        offset += weight.room
    return tensors


class Bundle:
    """Offloaded weights that the same blocks use."""

    def __init__(self, weights: list[Weight], compress: bool, device: Any) -> None:
        self.weights = weights
        dense = [weight.values() for weight in weights]
        views = _views.read(list(map(flat, dense)), [weight.name for weight in weights])
        is_all_on_host = device.type == "cpu" and all(x.is_cpu for x in dense)
        self.stash = _native.offload(views, compress, "cpu" if is_all_on_host else None, False)[0]

    def lots(self, tensors: dict[Weight, Any]) -> tuple[tuple[_native.Views, list[int]]]:
        views = _views.read([flat(tensors[weight]) for weight in self.weights], None)
        return ((views, list(range(len(self.weights)))),)


class Cargo:
    """What one block needs brought in."""

    def __init__(self, bundles: list[Bundle]) -> None:
        self.bundles = bundles
        self.successor = self  # the block that followed it last time


class Buffer:
    def __init__(self, memory: Any) -> None:
        self.memory, self._address, self._size = memory, memory.data_ptr(), len(memory)
        self.cargo: Cargo | None = None
        self.users = 0
        self.parameters: dict[Cargo, dict[Weight, Any]] = {}
        self.lots: dict[Cargo, list[Any]] = {}
        self.uploads: list[Ticket[None]] = []
        self.filled: Any = torch.cuda.Event() if memory.is_cuda else None
        self.passed: Any = torch.cuda.Event() if memory.is_cuda else None

    def keep(self, output: Any) -> Any:
        """A block's output must depend on nothing in the buffer: not as a view, nor by its graph."""
        if output.layout == torch.strided and 0 <= output.data_ptr() - self._address < self._size:
            output = output.clone()
        return barred(output) if output.requires_grad else output


class Ring:
    def __init__(self, buffers: list[Any], workspace: Any) -> None:
        self._buffers = [Buffer(memory) for memory in buffers]
        self._device = workspace.device
        self._route: tuple[int, int, int] = (0, 0, 0)
        self._stream: Any = None
        self._last: Cargo | None = None
        if workspace.is_cuda:  # the allocator's last user of this memory may still be at work
            self._stream = _upload_stream(self._device)
            self._stream.wait_stream(torch.cuda.current_stream(self._device))
            workspace.record_stream(self._stream)
            self._route = (self._stream.cuda_stream, workspace.data_ptr(), len(workspace))

    def take(self, cargo: Cargo) -> Buffer:
        """Gives the buffer, ready for the current stream. It must be given back."""
        buffer = next((b for b in self._buffers if b.cargo is cargo), None)
        if buffer is None:
            buffer = next((b for b in self._buffers if b.users == 0), None)
            if buffer is None:
                raise UnsupportedError(
                    "streamed blocks call each other more deeply than the budget has buffers for: "
                    "name one of them in resident="
                )
            self._fill(buffer, cargo)
        if buffer.filled is not None:
            torch.cuda.current_stream(self._device).wait_event(buffer.filled)
        else:
            self._await_uploads(buffer)
        if self._last is not None and self._last is not cargo:
            self._last.successor = cargo
        self._last = cargo
        buffer.users += 1
        return buffer

    def give_back(self, buffer: Buffer) -> None:
        if buffer.passed is not None:
            stream = torch.cuda.current_stream(self._device)
            stream.wait_event(buffer.passed)  # an earlier user may have had another stream
            buffer.passed.record(stream)
        buffer.users -= 1

    def look_ahead(self) -> None:
        """Fills the free buffers with the blocks that are likely to be next."""
        free = [buffer for buffer in self._buffers if buffer.users == 0]
        expected: list[Cargo] = []
        while self._last is not None and len(expected) < len(free):
            expected.append((expected[-1] if expected else self._last).successor)
        for cargo in expected:
            if all(buffer.cargo is not cargo for buffer in self._buffers):
                self._fill(next(b for b in free if b.cargo not in expected), cargo)

    def close(self) -> None:
        for buffer in self._buffers:
            self._abandon_uploads(buffer)
            if buffer.passed is not None:
                buffer.passed.synchronize()

    def _await_uploads(self, buffer: Buffer) -> None:
        cargo, buffer.cargo = buffer.cargo, None  # after a failure, it is filled anew
        for upload in buffer.uploads:
            upload.result()
        buffer.cargo, buffer.uploads = cargo, []

    def _abandon_uploads(self, buffer: Buffer) -> None:
        """Nobody will read what they wrote, so their failures do not matter."""
        for upload in buffer.uploads:
            with contextlib.suppress(Error):
                upload.result()
        buffer.uploads = []

    def _fill(self, buffer: Buffer, cargo: Cargo) -> None:
        buffer.cargo = None
        if self._stream is None:
            self._abandon_uploads(buffer)
        else:
            self._stream.wait_event(buffer.passed)
            buffer.uploads = [upload for upload in buffer.uploads if not upload.done()]
        if cargo not in buffer.lots:
            self._describe(buffer, cargo)
        for bundle, lots in zip(cargo.bundles, buffer.lots[cargo], strict=True):
            work = bundle.stash.restore(lots, True, self._route)
            assert work is not None
            buffer.uploads.append(Ticket(work, "streaming a block", lambda: None))
        if buffer.filled is not None:
            buffer.filled.record(self._stream)
        buffer.cargo = cargo

    def _describe(self, buffer: Buffer, cargo: Cargo) -> None:
        weights = [weight for bundle in cargo.bundles for weight in bundle.weights]
        with torch.inference_mode(False):
            tensors = lay_out(weights, buffer.memory)
            buffer.parameters[cargo] = {w: present(w, tensor) for w, tensor in tensors.items()}
            buffer.lots[cargo] = [bundle.lots(tensors) for bundle in cargo.bundles]
