"""Reading checkpoints onto the GPU while the library is still building its model.

Which weight a stored tensor becomes is not known until then. So the tensors wait there as they are
stored, in extracts, and each extract is freed as soon as its weights have been copied out of it.
"""

import concurrent.futures
import contextlib
from collections import defaultdict
from typing import Any, NamedTuple

import torch  # type: ignore[import-not-found, unused-ignore]

from ... import _native
from ..._errors import Error
from ..recipes import Recipe, Stored, sources_of, stored_sizes
from ..streaming.checkpoint import read_into

_EXTRACT_BYTES = 512 << 20
_THREADS = 2  # one keeps the link busy while the other waits for the interpreter


def room_on(device: Any) -> int:
    """Leaves half of a GPU's free memory, since the model may need less than its files hold."""
    return int(torch.cuda.mem_get_info(device)[0]) // 2 if device.type == "cuda" else 0


class _Extract(NamedTuple):
    checkpoint: _native.Checkpoint
    names: list[str]
    future: concurrent.futures.Future[_native.Checkpoint]


class ReadAhead:
    def __init__(self, device: Any, room: int) -> None:
        self._device, self._room = device, room
        self._threads = concurrent.futures.ThreadPoolExecutor(_THREADS, "ferry-ahead")
        self._extracts: dict[int, _Extract] = {}  # by their turns
        if room == 0:  # the engine can still start meanwhile; a failure shows in the first read
            self._threads.submit(_native.warm_up, str(device))

    def add(self, checkpoint: _native.Checkpoint) -> None:
        """Starts to read its tensors in their stored order, for as long as there is room."""
        if self._room == 0:
            return
        batch, batch_bytes = [], 0
        for name, nbytes in stored_sizes(checkpoint, checkpoint.names()).items():
            if nbytes > self._room:
                break
            self._room -= nbytes
            batch.append(name)
            batch_bytes += nbytes
            if batch_bytes >= _EXTRACT_BYTES:
                self._start(checkpoint, batch)
                batch, batch_bytes = [], 0
        if batch:
            self._start(checkpoint, batch)

    def _start(self, checkpoint: _native.Checkpoint, names: list[str]) -> None:
        future = self._threads.submit(checkpoint.extract, names, str(self._device))
        self._extracts[len(self._extracts)] = _Extract(checkpoint, names, future)

    def close(self) -> None:
        """Stops reading, and frees what has been read."""
        self._room = 0
        self._threads.shutdown(cancel_futures=True)
        self._extracts.clear()

    def read_into(self, recipes: dict[Any, Recipe]) -> None:
        """Fills the tensors as `checkpoint.read_into` does, from the extracts where it can."""
        left = dict(recipes)
        with contextlib.suppress(Error, torch.cuda.OutOfMemoryError):  # reading anew may succeed
            self._read_from_extracts(left)
        self.close()
        read_into(left, self._device)

    def _read_from_extracts(self, left: dict[Any, Recipe]) -> None:
        """Removes the tensors that it fills from `left`. Each is filled at its last extract."""
        sources = {tensor: list(sources_of(recipe)) for tensor, recipe in left.items()}
        plain = {s for stored in sources.values() for s in stored if not s.reading.is_decoded}
        turn_of = self._keep_needed(plain)  # the others are decoded as they cross the link
        due: dict[int, list[Any]] = defaultdict(list)
        last_use: dict[int, int] = {}
        for tensor, stored in sources.items():
            if stored and all(source in turn_of for source in stored):
                turns = {turn_of[source] for source in stored}
                due[max(turns)].append(tensor)
                last_use |= {turn: max(*turns, last_use.get(turn, 0)) for turn in turns}
        for now in sorted(due):
            origins = {s: s.checkpoint for tensor in due[now] for s in sources[tensor]}
            try:
                for source in origins:
                    source.checkpoint = self._extracts[turn_of[source]].future.result()
                read_into({tensor: left[tensor] for tensor in due[now]}, self._device)
            finally:
                for source, checkpoint in origins.items():
                    source.checkpoint = checkpoint
            for tensor in due[now]:
                del left[tensor]
            for turn in [turn for turn in self._extracts if last_use.get(turn, -1) <= now]:
                del self._extracts[turn]

    def _keep_needed(self, needed: set[Stored]) -> dict[Stored, int]:
        """Cancels the waiting extracts that hold anything else. Gives the turn of each source."""
        by_name = {(source.checkpoint, source.reading.stored): source for source in needed}
        turn_of: dict[Stored, int] = {}
        for turn, (checkpoint, names, future) in self._extracts.items():
            found = [by_name[checkpoint, name] for name in names if (checkpoint, name) in by_name]
            if len(found) == len(names) or not future.cancel():
                turn_of |= dict.fromkeys(found, turn)
        return turn_of
