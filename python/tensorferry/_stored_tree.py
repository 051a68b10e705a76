"""A tree as a checkpoint's metadata holds it: JSON that names the tensors and has all the rest.

docs/training.md gives the format. A node is a JSON scalar, or an array that starts with a tag.
"""

import contextlib
import dataclasses
import io
import json
import math
import struct
import sys
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from types import SimpleNamespace
from typing import Any, TypeAlias

from . import _frameworks, _native, _tree
from ._errors import Error, InvalidError, UnsupportedError, abridge, name_clash
from ._values import loaded_class

TREE_KEY = "tensorferry.tree"
# A Writer stores a new one at each save, so that ranks can tell whether they have opened the same.
SAVE_ID_KEY = "tensorferry.save_id"
VERSION = 1
MOST_LEVELS = 64
MOST_MARKS = 4_000_000  # commas and opening brackets, which bound the number of values
MOST_NAME_CHARACTERS = 100_000_000  # of all the names that are joined from keys

Node: TypeAlias = Any
Path: TypeAlias = tuple[str | int, ...]
ABSENT = object()  # in place of a scale that a cast has multiplied into its weight

FRAMEWORKS = ("torch", "numpy", "cupy", "jax", "ferry")
# These are stored as vectors of bytes, since a header has little room.
BYTE_TYPES: dict[str, Callable[[Any], Any]] = {
    "bytes": bytes,
    "bytearray": bytearray,
    "BytesIO": io.BytesIO,
}
_FACTORIES = {kind.__name__: kind for kind in (dict, list, int, float)}
_NUMPY_SCALARS = {"bool", "float16", "float32", "float64"}
_NUMPY_SCALARS |= {f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)}
_LARGEST_PLAIN_INT = 2**53  # which every JSON parser reads exactly
# How many arguments come before a mapping's keys and values.
_MAPPINGS = {"dict": 0, "Counter": 0, "OrderedDict": 1, "defaultdict": 1}


def _class_name(kind: type) -> str:
    return f"{kind.__module__}:{kind.__qualname__}"


def _too_large(text: str) -> bool:
    return sum(map(text.count, ",[{")) > MOST_MARKS


# ---- Storing ----


def _plain_node(value: Any) -> Node:
    """The node of a leaf that is not a tensor, or ABSENT if it has none."""
    kind = type(value)
    if value is None or kind in (bool, str):
        return value
    if kind is int:
        return value if abs(value) <= _LARGEST_PLAIN_INT else ["int", format(value, "x")]
    if kind is float:
        return value if math.isfinite(value) else ["float", struct.pack(">d", value).hex()]
    if isinstance(value, loaded_class("numpy", "generic")) and value.dtype.name in _NUMPY_SCALARS:
        return ["numpy", value.dtype.name, _plain_node(value.item())]
    return ABSENT


def _key_node(key: Any) -> Node:
    if type(key) is tuple:
        nodes = list(map(_key_node, key))
        return ABSENT if any(node is ABSENT for node in nodes) else ["tuple", *nodes]
    if type(key) is bytes:
        return ["bytes", key.hex()]
    return ABSENT if type(key) is int and key.bit_length() > 64 else _plain_node(key)


def _refuse_leaf(leaf: Any, name: str) -> UnsupportedError:
    is_stateful = callable(getattr(leaf, "state_dict", None))
    remedy = "give its state_dict()" if is_stateful else "give a number, a string or bytes"
    return UnsupportedError(
        f'"{name}" is of type {type(leaf).__name__}, which cannot be saved: {remedy}'
    )


class Describer:
    """Makes the nodes of trees, and collects their tensors."""

    def __init__(self) -> None:
        self.tensors: dict[str, Any] = {}
        self.has_values = False  # leaves that only the nodes hold
        # Why some container cannot be rebuilt. Its tensors can still be stored by their names.
        self.obstacle: Error | None = None

    def describe(self, value: Any, name: str | None, level: int = 0) -> Node:
        """`name` is None for a root whose keys begin the names."""
        if (branch := _tree.open_branch(value)) is None:
            return self._leaf(value, name or "")
        if level == MOST_LEVELS:
            raise InvalidError(
                f'"{name}" is over {MOST_LEVELS} levels deep, which is the limit, or holds itself'
            )
        prefix = "" if name is None else f"{name}."
        keys, children, context = branch
        head, has_keys = self._head(value, context, prefix, level)
        node = list(head)
        for key, child in zip(keys, children, strict=True):
            if has_keys:
                node.append(key if type(key) is str else self._key(key, prefix))
            node.append(self.describe(child, f"{prefix}{key}", level + 1))
        return node

    def _leaf(self, leaf: Any, name: str) -> Node:
        if (node := _plain_node(leaf)) is not ABSENT:
            self.has_values = True
            return node
        if isinstance(leaf, io.BytesIO):
            kind, leaf = "BytesIO", leaf.getvalue()
        elif isinstance(leaf, bytes | bytearray):
            kind = "bytes" if isinstance(leaf, bytes) else "bytearray"
        elif (framework := _frameworks.of(leaf)) is not None:
            kind = next((n for n, f in _frameworks.loaded.items() if f is framework), "ferry")
        else:
            raise _refuse_leaf(leaf, name)
        if name in self.tensors:
            raise name_clash([name])
        self.tensors[name] = leaf
        return ["tensor", kind, name]

    def _key(self, key: Any, prefix: str) -> Node:
        if (node := _key_node(key)) is ABSENT:
            self.obstacle = UnsupportedError(
                f'the key of "{prefix}{key}" is of type {type(key).__name__}, which cannot be '
                "saved: give a number, a string or a tuple of those"
            )
        return node

    def _attribute(self, value: Any, name: str, level: int) -> Node:
        """The node of what a container has besides its children."""
        inner = Describer()
        try:
            node = inner.describe(value, name, level + 1)
        except UnsupportedError as error:
            node, inner.obstacle = None, error
        if inner.tensors:
            inner.obstacle = UnsupportedError(
                f'"{name}" holds tensors, which cannot be saved there: make them children of the '
                "container"
            )
        self.obstacle = inner.obstacle or self.obstacle
        return node

    def _head(self, value: Any, context: Any, prefix: str, level: int) -> tuple[list[Node], bool]:
        """A container's tag and arguments, and whether its keys are stored."""
        kind: type = type(value)
        if registered := _tree.registered_class(kind):
            stored = self._attribute(context, f"{prefix}<context>", level)
            return ["registered", _class_name(registered), stored], True
        if isinstance(value, OrderedDict):
            versions = vars(value).get("_metadata")  # as a module's state dict has
            return ["OrderedDict", self._attribute(versions, f"{prefix}_metadata", level)], True
        if isinstance(value, defaultdict) and value.default_factory in _FACTORIES.values():
            return ["defaultdict", value.default_factory.__name__], True  # type: ignore[union-attr]
        if isinstance(value, Mapping):
            return ["Counter" if isinstance(value, Counter) else "dict"], True
        if isinstance(value, tuple):
            if hasattr(value, "_fields"):
                return ["namedtuple", _class_name(kind)], True
            return ["Size" if kind is loaded_class("torch", "Size") else "tuple"], False
        if isinstance(value, deque):
            return ["deque", value.maxlen], False
        if _tree.is_sequence(value):
            return ["list"], False
        if dataclasses.is_dataclass(value):
            return ["dataclass", _class_name(kind)], True
        return ["SimpleNamespace"], True


def as_metadata(root: Node) -> dict[str, str]:
    text = json.dumps({"version": VERSION, "root": root}, separators=(",", ":"))
    if _too_large(text):
        raise InvalidError(
            f"the tree has over {MOST_MARKS} keys and values, which is the limit: "
            "make tensors of its long lists"
        )
    return {TREE_KEY: text}


def take_apart(tree: Any) -> tuple[dict[str, Any], dict[str, str]]:
    """A tree's tensors by name, and the metadata that has the rest. A flat dict needs none."""
    if isinstance(tree, Mapping) and _tree.registered_class(type(tree)) is None:
        kinds = set(map(type, tree.values()))
        are_tensors = all(_frameworks.of_type(k) and k is not bytearray for k in kinds)
        if are_tensors and all(isinstance(key, str) for key in tree):
            return {format(key): tensor for key, tensor in tree.items()}, {}
    if _tree.open_branch(tree) is None:
        raise UnsupportedError(f"tensors need names: give a dict, not a {type(tree).__name__}")
    describer = Describer()
    root = describer.describe(tree, None)
    if describer.obstacle is None:
        return describer.tensors, as_metadata(root)
    if describer.has_values:
        raise describer.obstacle
    return describer.tensors, {}


# ---- Reading ----


def is_tagged(node: Node, *tags: str) -> bool:
    return type(node) is list and node[0] in tags


def tensors_in(node: Node, level: int = 0) -> Iterator[tuple[str, str]]:
    """Each tensor's name and kind. This also checks the depth, and that every array has a tag."""
    if type(node) is not list:
        return
    if level > 2 * MOST_LEVELS or not node or type(node[0]) is not str:
        raise ValueError("an array has no tag, or is too deep")
    if node[0] == "tensor":
        _, kind, name = node
        if type(name) is not str or not (kind in FRAMEWORKS or kind in BYTE_TYPES):
            raise ValueError("a tensor has no name, or an unknown kind")
        yield name, kind
    for child in node:
        if type(child) is list:
            yield from tensors_in(child, level + 1)


def _find_class(name: str) -> Any:
    """Only among the modules that the program has imported, and with no code of theirs run."""
    module, _, path = name.partition(":")
    found: Any = sys.modules.get(module)
    for part in path.split("."):
        found = vars(found).get(part) if hasattr(found, "__dict__") else None
    return found if isinstance(found, type) and not hasattr(found, "__del__") else object


def _make_namedtuple(name: str, fields: dict[str, Any]) -> Any:
    kind = _find_class(name)
    if issubclass(kind, tuple) and getattr(kind, "_fields", None) == tuple(fields):
        return tuple.__new__(kind, fields.values())
    return SimpleNamespace(**fields)


def _make_dataclass(name: str, fields: dict[str, Any]) -> Any:
    kind = _find_class(name)
    declared = dataclasses.fields(kind) if dataclasses.is_dataclass(kind) else None
    if declared is None or not fields.keys() <= {field.name for field in declared}:
        return SimpleNamespace(**fields)
    made: Any = object.__new__(kind)
    for field, value in fields.items():
        object.__setattr__(made, field, value)  # it may be frozen
    return made


def _build_key(node: Node) -> Any:
    if is_tagged(node, "tuple"):
        return tuple(map(_build_key, node[1:]))
    key = _build_leaf(node)
    if type(key) is int and key.bit_length() > 64:  # such keys can be made to share one hash
        raise ValueError("a key is too large")
    return key


def _build_leaf(node: Node) -> Any:
    match node:
        case None | bool() | int() | float() | str():
            return node
        case ["int", str(digits)]:
            return int(digits, 16)
        case ["float", str(digits)] if len(digits) == 16:
            return struct.unpack(">d", bytes.fromhex(digits))[0]
        case ["bytes", str(digits)]:
            return bytes.fromhex(digits)
        case ["numpy", str(dtype), value] if dtype in _NUMPY_SCALARS:
            _frameworks.named("numpy")
            return sys.modules["numpy"].dtype(dtype).type(_build_leaf(value))
    raise ValueError("a node is of no known form")


def _pairs(nodes: list[Node]) -> Iterator[tuple[Any, Node]]:
    return zip(map(_build_key, nodes[::2]), nodes[1::2], strict=True)


def mapping_items(node: Node) -> Iterable[tuple[Any, Node]] | None:
    """The keys of a mapping, each with its child's node. None for any other node."""
    return _pairs(node[1 + _MAPPINGS[node[0]] :]) if is_tagged(node, *_MAPPINGS) else None


def find_nodes(node: Node, ending: str, path: Path = ()) -> Iterator[tuple[Path, Node]]:
    """The entries of nested mappings whose keys have this ending."""
    for key, child in mapping_items(node) or ():
        if str(key).endswith(ending):
            yield (*path, str(key)), child
        else:
            yield from find_nodes(child, ending, (*path, str(key)))


def _numbered_keys(node: Node, prefix: str = "") -> Iterator[str]:
    """The names whose last key is an integer in a string, in the dicts and lists around items."""
    items = enumerate(node[1:]) if is_tagged(node, "list") else mapping_items(node)
    for key, child in items or ():
        if isinstance(key, str) and key.removeprefix("-").isdecimal():
            yield f"{prefix}{key}"
        yield from _numbered_keys(child, f"{prefix}{key}.")


def _build(node: Node, tensors: Mapping[str, Any]) -> Any:
    def each(nodes: list[Node]) -> list[Any]:
        built = [_build(child, tensors) for child in nodes]
        return [None if child is ABSENT else child for child in built]

    def by_key(nodes: list[Node]) -> dict[Any, Any]:
        built = ((key, _build(child, tensors)) for key, child in _pairs(nodes))
        return {key: child for key, child in built if child is not ABSENT}

    match node:
        case ["tensor", _, name]:
            return tensors.get(name, ABSENT)
        case ["item", value]:
            return _build(value, tensors)
        case ["list", *nodes]:
            return each(nodes)
        case ["tuple", *nodes]:
            return tuple(each(nodes))
        case ["Size", *nodes]:
            _frameworks.named("torch")
            return sys.modules["torch"].Size(each(nodes))
        case ["deque", most, *nodes]:
            return deque(each(nodes), most)
        case ["dict", *nodes]:
            return by_key(nodes)
        case ["Counter", *nodes]:
            return Counter(by_key(nodes))
        case ["defaultdict", str(factory), *nodes] if factory in _FACTORIES:
            return defaultdict(_FACTORIES[factory], by_key(nodes))
        case ["OrderedDict", versions, *nodes]:
            made: Any = OrderedDict(by_key(nodes))
            if versions is not None:
                made._metadata = _build(versions, {})
            return made
        case ["SimpleNamespace", *nodes]:
            return SimpleNamespace(**by_key(nodes))
        case ["namedtuple", str(name), *nodes]:
            return _make_namedtuple(name, by_key(nodes))
        case ["dataclass", str(name), *nodes]:
            return _make_dataclass(name, by_key(nodes))
        case ["registered", str(name), context, *nodes]:
            unflatten = _tree.find_unflatten(lambda kind: _class_name(kind) == name)
            return unflatten(by_key(nodes), _build(context, {})) if unflatten else by_key(nodes)
    return _build_leaf(node)


class StoredTree:
    """A checkpoint's tree. One that was saved with none has a flat dict of its tensors."""

    def __init__(self, checkpoint: _native.Checkpoint) -> None:
        self._name = checkpoint.name()
        self.metadata = checkpoint.metadata() or {}
        names = checkpoint.names()
        if TREE_KEY not in self.metadata:
            self.kinds = dict.fromkeys(names, "torch")
            self.root: Node = ["dict", *(n for name in names for n in (name, torch_node(name)))]
            return
        with self._checking():
            self.root = self._parse(self.metadata[TREE_KEY])
            self.kinds = dict(tensors_in(self.root))
        self._match(names)

    def _parse(self, text: str) -> Node:
        if _too_large(text):
            raise ValueError(f"it has over {MOST_MARKS} keys and values, which is the limit")
        match json.loads(text):
            case {"version": int(version)} if version > VERSION:
                raise UnsupportedError(
                    f"{self._name}: its tree has version {version} of the format, which needs a "
                    "newer TensorFerry"
                )
            case {"version": int(version), "root": list(root)} if version == VERSION:
                return root
        raise ValueError("it has no version or no root")

    def _match(self, names: list[str]) -> None:
        if unlisted := [name for name in names if name not in self.kinds]:
            raise InvalidError(
                f"{self._name}: its tree has no place for {abridge(unlisted)}: load its tensors "
                "without tree=True"
            )
        absent = self.kinds.keys() - names
        if lacking := sorted(name for name in absent if "scale" not in name.rpartition(".")[2]):
            raise InvalidError(
                f"{self._name} lacks {abridge(lacking)}, which its tree has: give the whole "
                "checkpoint, or load without tree=True"
            )
        for name in absent:
            del self.kinds[name]

    @contextlib.contextmanager
    def _checking(self) -> Iterator[None]:
        """Gives a fault in the nodes the checkpoint's name."""
        try:
            yield
        except Error:
            raise
        except (ValueError, TypeError, OverflowError, RecursionError) as error:
            raise InvalidError(f"{self._name}: its tree is malformed: {error}") from error

    def by_name(self, entries: Iterable[tuple[Path, Node]]) -> dict[str, tuple[Path, Node]]:
        """Joins each path by dots. A long key may be in many paths, so their total is limited."""
        named: dict[str, tuple[Path, Node]] = {}
        characters = 0
        with self._checking():
            for path, node in entries:
                name = ".".join(map(str, path))
                if (characters := characters + len(name)) > MOST_NAME_CHARACTERS:
                    raise ValueError(
                        f"its names have over {MOST_NAME_CHARACTERS} characters in all"
                    )
                if name in named:
                    raise name_clash([name])
                named[name] = path, node
        return named

    def refuse_lost_keys(self) -> None:
        """PyTorch's planner makes a string of every key, and an optimizer would ignore those."""
        with self._checking():
            name = next(_numbered_keys(self.root), None) if SAVE_ID_KEY in self.metadata else None
        if name is not None:
            raise UnsupportedError(
                f"{self._name}: torch.distributed.checkpoint did not record whether the last key "
                f'of "{name}" was a number or a string: load it with a Reader, or without tree=True'
            )

    def kinds_in(self, nodes: list[Node]) -> dict[str, str]:
        return {n: kind for node in nodes for n, kind in tensors_in(node) if n in self.kinds}

    def build(self, node: Node, tensors: Mapping[str, Any]) -> Any:
        with self._checking():
            return _build(node, tensors)


def torch_node(name: str) -> Node:
    return ["tensor", "torch", name]
