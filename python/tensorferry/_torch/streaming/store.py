"""Where each weight's values are: offloaded, or in a copy on the device.

A copy holds a weight's true values for as long as any tensor shares its memory. Once none does,
the copy is offloaded again if it was written, and dropped. So a view may be kept, or written, at
any time.
"""

import contextlib
import threading
import weakref
from collections import Counter, defaultdict
from collections.abc import Iterator
from typing import Any, NoReturn

import torch  # type: ignore[import-not-found, unused-ignore]
from torch._functorch.pyfunctorch import (  # type: ignore[import-not-found, unused-ignore]
    temporarily_clear_interpreter_stack,
)
from torch.utils._python_dispatch import (  # type: ignore[import-not-found, unused-ignore]
    _disable_current_modes,
)

from ..._errors import InvalidError, UnsupportedError, about
from ..._frameworks.torch import is_tracing
from ..recipes import Reads
from ..storage import form_of
from .absent import StreamedWeight
from .blocks import Weight
from .experts import Choice
from .fingerprint import fingerprint
from .gradients import freeze
from .groups import CheckpointGroup, OffloadedGroup, lay_out, restore
from .parameters import Original, exchange, hollow_out, tensor_like
from .ring import BlockWeights, Buffer, Ring

_OWN_REFERENCES = 2  # to a copy's storage: its tensor, and the storage's Python object


@contextlib.contextmanager
def outside_transforms() -> Iterator[None]:
    """Hides how weights come and go from `vmap` and its like, to which they are constants.

    It also hides that from dispatch modes: selective checkpointing needs the same operators twice.
    """
    with contextlib.ExitStack() as stack:
        if torch._C._are_functorch_transforms_active():
            stack.enter_context(temporarily_clear_interpreter_stack())
        if torch._C._len_torch_dispatch_stack() > 0 and not is_tracing():
            stack.enter_context(_disable_current_modes())
        yield


class DeviceCopy:
    def __init__(self, weight: Weight, tensor: Any, buffer: Buffer | None = None) -> None:
        self.weight, self.tensor = weight, tensor
        self.buffer = buffer  # which is not refilled while the copy is in it
        self.is_dirty = self.has_run = self.has_uncounted_write = False
        self._storage = tensor.untyped_storage()
        self._versions = {id(tensor): (tensor, tensor._version)}
        self._fingerprint: Any = None

    def watch(self, tensor: Any) -> None:
        self._versions.setdefault(id(tensor), (tensor, tensor._version))

    def watch_memory(self) -> None:
        """Makes `was_written` look at the values too, for which it waits for the device."""
        if self._fingerprint is None and not self._is_known_written():
            self._fingerprint = fingerprint(self.tensor)

    def was_written(self) -> bool:
        if not self._is_known_written() and self._fingerprint is not None:
            self.has_uncounted_write = not torch.equal(self._fingerprint, fingerprint(self.tensor))
        return self._is_known_written()

    def _is_known_written(self) -> bool:
        is_counted = any(x._version != was for x, was in self._versions.values())
        return is_counted or self.is_dirty or self.has_uncounted_write

    def is_shared(self) -> bool:
        return bool(torch._C._storage_Use_Count(self._storage._cdata) > _OWN_REFERENCES)

    def is_in(self, storage: int) -> bool:
        return bool(self._storage._cdata == storage)

    def is_same_as(self, tensor: Any) -> bool:
        return bool(tensor.data_ptr() == self.tensor.data_ptr()) and self.weight.fits(tensor)


class WeightStore:
    def __init__(self, device: Any, compress: bool) -> None:
        self.device = device
        self.lock = threading.RLock()
        self.ring: Ring | None = None
        self.depth = 0  # of the blocks that are running
        self.originals: dict[int, Original] = {}  # by the id of each parameter
        self._offloaded: list[Weight] = []
        self._compress = compress
        self._copies: list[DeviceCopy] = []  # including those that an assignment has outdated
        self._current: dict[Weight, DeviceCopy] = {}
        self._aliases: dict[Weight, weakref.WeakValueDictionary[int, Any]] = defaultdict(
            weakref.WeakValueDictionary
        )
        self._alone: dict[Weight, BlockWeights] = {}
        self._addressed: dict[Weight, Any] = {}
        self._escaping: set[Weight] = set()  # the weights of which a view has outlived its block
        self._left_alone: set[Weight] = set()  # by some run of their block
        self._always_watched: set[Weight] = set()  # since a run wrote them and raised no version

    def __reduce__(self) -> NoReturn:
        raise UnsupportedError("a streamed module cannot be copied or pickled: undo the streaming")

    # Taking the weights, and giving them back

    def pack(self, weights: list[Weight], buffer: Any) -> int:
        """Puts the weights' values in host memory, and gives their packed size.

        Those that have a recipe are first read into `buffer`.
        """
        read = lay_out([weight for weight in weights if weight.recipe], buffer)
        Reads((weight.recipe, tensor) for weight, tensor in read.items() if weight.recipe).run()
        tensors = {weight: read[weight] if weight.recipe else weight.values() for weight in weights}
        return OffloadedGroup(tensors, self._compress, self.device).stash.nbytes()

    def leave_in_checkpoint(self, weights: list[Weight]) -> None:
        CheckpointGroup(weights)

    def take(self, weights: list[Weight]) -> None:
        """Turns the parameters of weights that have a group into StreamedWeights."""
        self._offloaded += weights
        for weight in weights:
            for parameter in weight.parameters():
                streamed = freeze(StreamedWeight.of(self, weight, parameter))
                self.originals[id(parameter)] = Original(weight, parameter, streamed)

    def close(self) -> None:
        """Restores each parameter on its original device. It can be retried after a failure."""
        if self.ring is not None:
            for copy in self._current.values():
                self._write_back(copy)
            self.ring.close()
            self.ring, self._copies, self._current, self._addressed = None, [], {}, {}
        groups: dict[Any, list[Weight]] = defaultdict(list)
        for weight in self._offloaded:
            groups[weight.group].append(weight)
        groups.pop(None, None)
        while groups:  # one by one, so that the model is never twice in memory
            self._bring_home(groups.popitem()[1])
        moved: dict[object, Any] = {}
        for key, original in list(self.originals.items()):
            now = original.parameter.detach()
            memory = (original.weight, now.data_ptr(), *form_of(now))
            if memory not in moved:
                moved[memory] = original.weight.new_at_home(now)
                with torch.inference_mode(moved[memory].is_inference()):
                    moved[memory].copy_(now)
            original.restore(moved[memory])
            del self.originals[key]

    def _bring_home(self, weights: list[Weight]) -> None:
        tensors = {weight: weight.new_at_home() for weight in weights}
        restore({weight: tensor for weight, tensor in tensors.items() if not tensor.is_meta})
        for weight, tensor in tensors.items():
            for parameter in weight.parameters():
                if id(parameter) in self.originals:
                    self.originals[id(parameter)].restore(tensor)
                    del self.originals[id(parameter)]
            self._settle_aliases(weight, tensor)
            weight.group = weight.recipe = None

    # Copies on the device. These need the lock.

    @contextlib.contextmanager
    def in_use(self) -> Iterator[None]:
        with self.lock, outside_transforms():
            self.collect()
            try:
                yield
            finally:
                self.collect()

    def bring_in_block(self, block: BlockWeights) -> list[DeviceCopy]:
        """The copies last until the next `collect`, and then for as long as they are shared."""
        if missing := [weight for weight in block.weights if weight not in self._current]:
            ring = self._open_ring(missing[0])
            with torch.inference_mode(False):
                if (buffer := ring.take(block)) is None:
                    self._fetch(missing)
                else:
                    try:
                        self._add_from(buffer, block, missing)
                    finally:
                        ring.give_back(buffer)
        return [self._current[weight] for weight in block.weights]

    def bring_in_to_run(self, block: BlockWeights) -> list[DeviceCopy]:
        """Watching memory would stall every pass, so it ends once a run has left a weight alone."""
        copies = self.bring_in_block(block)
        for copy in copies:
            copy.has_run = True
            if copy.weight not in self._left_alone or copy.weight in self._always_watched:
                copy.watch_memory()
        return copies

    def end_run(self, block: BlockWeights) -> None:
        """Drops the block's copies. One that stays has a view, through which it may be written."""
        self.collect()
        for weight in block.weights:
            if weight in self._current:
                self._current[weight].watch_memory()

    def bring_in_experts(self, block: BlockWeights, choice: Choice) -> list[DeviceCopy]:
        """The copies may lack the other experts, so they never become current: no other use of the
        weights finds them.
        """
        ring = self._open_ring(block.weights[0])
        is_in = any(weight in self._current for weight in block.weights)
        if is_in or (buffer := ring.take(block, choice)) is None:
            return self.bring_in_to_run(block)
        copies = [
            DeviceCopy(w, tensor, buffer) for w, tensor in buffer.layouts[block].tensors.items()
        ]
        buffer.users += len(copies)
        self._copies += copies
        ring.give_back(buffer)
        return copies

    def bring_in(self, weight: Weight) -> DeviceCopy:
        """Brings in a weight for use outside its block. Only a large one is worth a buffer."""
        if 2 * weight.room >= self._open_ring(weight).buffer_bytes:
            return self.bring_in_block(self._alone.setdefault(weight, BlockWeights([weight])))[0]
        if weight not in self._current:
            with torch.inference_mode(False):
                self._fetch([weight])
        return self._current[weight]

    def copy_under(self, tensor: Any) -> DeviceCopy | None:
        """The copy of which `tensor` is a view, if any."""
        if type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__:
            return None
        if not torch._C._has_storage(tensor):
            return None
        storage = tensor.untyped_storage()._cdata
        return next((copy for copy in self._current.values() if copy.is_in(storage)), None)

    def collect(self) -> None:
        """Drops the copies that nobody uses."""
        unused = {copy for copy in self._copies if not copy.is_shared()}
        if not unused:
            return
        for copy in unused:
            if self._current.get(copy.weight) is copy:
                self._write_back(copy)
                del self._current[copy.weight]
        self._copies = [copy for copy in self._copies if copy not in unused]
        for buffer, count in Counter(copy.buffer for copy in unused).items():
            if buffer is not None and self.ring is not None:
                self.ring.give_back(buffer, count)

    def begin_outermost_block(self) -> None:
        """Notes the weights whose views still hold a buffer. They will get their own memory."""
        self._addressed.clear()
        self.collect()
        self._escaping.update(copy.weight for copy in self._copies if copy.buffer is not None)

    def move_out(self, copy: DeviceCopy, tensor: Any) -> None:
        """Makes `tensor`, a clone, the weight's copy, unless the old one is still in use."""
        if self._current.get(copy.weight) is copy and not copy.is_shared():
            moved = self._add(DeviceCopy(copy.weight, tensor))
            moved.is_dirty, moved.has_run = copy.was_written(), copy.has_run

    def _open_ring(self, weight: Weight) -> Ring:
        if self.ring is None:
            raise InvalidError(f"{about(weight.name)} has no values: undo the streaming again")
        return self.ring

    def _add(self, copy: DeviceCopy) -> DeviceCopy:
        self._copies.append(copy)
        self._current[copy.weight] = copy
        return copy

    def _add_from(self, buffer: Buffer, block: BlockWeights, weights: list[Weight]) -> None:
        tensors = buffer.layouts[block].tensors
        for weight in weights:
            if weight in self._escaping:
                self._add(DeviceCopy(weight, tensors[weight].clone()))
            else:
                buffer.users += 1
                self._add(DeviceCopy(weight, tensors[weight], buffer))

    def _fetch(self, weights: list[Weight]) -> None:
        tensors = {weight: torch.empty_like(weight.like, device=self.device) for weight in weights}
        self._open_ring(weights[0]).fetch(tensors)
        for weight, tensor in tensors.items():
            self._add(DeviceCopy(weight, tensor))

    def _write_back(self, copy: DeviceCopy) -> None:
        was_written = copy.was_written()
        if copy.has_run and not was_written:
            self._left_alone.add(copy.weight)
        elif copy.has_run and copy.has_uncounted_write:
            self._always_watched.add(copy.weight)
        if was_written:
            copy.weight.keep_values()
            OffloadedGroup({copy.weight: copy.tensor}, self._compress, self.device)
            self._open_ring(copy.weight).forget(copy.weight)

    # What a StreamedWeight asks for

    def is_parameter(self, tensor: Any) -> bool:
        return id(tensor) in self.originals

    def read(self, weight: Weight) -> Any:
        """The values, in a new tensor on the host."""
        with self.lock, torch.inference_mode(False):
            tensor = torch.empty_like(weight.like, device="cpu")
            if weight in self._current:
                return tensor.copy_(self._current[weight].tensor)
            restore({weight: tensor})
            return tensor

    def memory_of(self, weight: Weight) -> Any:
        """A plain tensor on the device, which may be written by any means."""
        with self.in_use():
            copy = self.bring_in(weight)
            copy.watch_memory()
            return copy.tensor.detach()

    def address_of(self, weight: Weight) -> int:
        """The address of a copy on the device, which lasts until the next block begins."""
        with self.in_use():
            self._addressed[weight] = self.memory_of(weight)
            return int(self._addressed[weight].data_ptr())

    def new_alias(self, weight: Weight, parameter: Any = None) -> Any:
        alias = StreamedWeight.of(self, weight, parameter)
        self._aliases[weight][id(alias)] = alias
        return alias

    def turn_into_alias(self, weight: Weight, parameter: Any) -> None:
        """Frees the memory of a parameter that was made for one run of a block, and is kept."""
        hollow_out(freeze(parameter), freeze(StreamedWeight.of(self, weight, parameter)))
        self._aliases[weight][id(parameter)] = parameter

    def assign(self, weight: Weight, parameter: Any, tensor: Any) -> None:
        """Does `parameter.data = tensor`. A tensor of another form stays resident."""
        if weight in self._current and self._current[weight].is_same_as(tensor):
            return
        weight.keep_values()
        if not weight.fits(tensor) or tensor.device != self.device or weight.is_tied():
            self.originals[id(parameter)].make_resident(tensor)
            weight.places = [place for place in weight.places if place[2] is not parameter]
            return
        with torch.inference_mode(False):
            if self._aliases[weight]:  # they keep the old values
                self._settle_aliases(weight, self.bring_in(weight).tensor.clone())
            weight.was_assigned_inference = tensor.is_inference()
            tensor = tensor.detach().clone() if tensor.is_inference() else tensor.detach()
        self._add(DeviceCopy(weight, tensor)).is_dirty = True

    def _settle_aliases(self, weight: Weight, tensor: Any) -> None:
        """Turns the weight's aliases into plain tensors with the memory of `tensor`."""
        for alias in list(self._aliases.pop(weight, {}).values()):
            kind = torch.nn.Parameter if isinstance(alias, torch.nn.Parameter) else torch.Tensor
            exchange(alias, tensor_like(alias, kind, tensor, alias.requires_grad))
