"""Saving trees whose leaves are not all tensors, and `load(tree=True)`."""

import collections
import dataclasses
import enum
import io
import json
import math
import os
import pathlib
import random
import struct
import sys
import types

import numpy as np
import pytest
import safetensors.torch
import torch
from support import (
    FRAMEWORKS,
    as_numpy,
    assert_same,
    assert_same_dicts,
    assert_same_trees,
    make,
    tensor_type,
)

import tensorferry as ferry

PATH = "m.safetensors"
KEY = "tensorferry.tree"
(ODD_NAN,) = struct.unpack(">d", bytes.fromhex("fff8000000000123"))
LEAVES = [None, True, False, 0, -1, 2**53 + 1, -(2**127), 7**9000, 0.1, -0.0, 1.0, 5e-324, 1e300]
LEAVES += [math.inf, -math.inf, math.nan, ODD_NAN, "", 'größe\0\udc80"\\', "tensor", b"", b"\0\xff"]
LEAVES += [bytearray(b"ab"), np.float64(0.1), np.float32("nan"), np.uint64(2**64 - 1), np.True_]
KEYS = [None, True, 2, -(2**63), 0.5, math.inf, "2.5", "a.b", "", b"k", (1, ("x", None))]

Pair = collections.namedtuple("Pair", "left right")


@dataclasses.dataclass(frozen=True, slots=True)
class Progress:
    step: int
    best: object


class Graph:
    def __init__(self, nodes, label):
        self.nodes, self.label = nodes, label


ferry.register_container(
    Graph, lambda g: ({"nodes": g.nodes}, g.label), lambda c, label: Graph(c["nodes"], label)
)


def round_trip(tree, **keywords):
    ferry.save(tree, PATH, durable=False)
    return ferry.load(PATH, tree=True, **keywords)


def test_every_leaf_and_key():
    tree = {"leaves": LEAVES, "keys": {key: at for at, key in enumerate(KEYS)}}
    assert_same_trees(round_trip(tree), tree)
    text = safetensors.safe_open(PATH, "pt").metadata()[KEY]
    json.loads(text, parse_constant=pytest.fail)


def test_every_container():
    x = torch.randn(3)
    tree = [
        *((), [], {}, (x, [x, {0: x}]), torch.Size([2, 3]), Pair(x, 1), np.arange(3)),
        collections.OrderedDict(b=1, a=x),
        collections.Counter({30: 1, 80: 2}),
        collections.defaultdict(list, a=[1]),
        collections.deque([1, x], maxlen=5),
        types.SimpleNamespace(a=1),
        Progress(3, ("loss", 0.5)),
    ]
    got = round_trip(tree)
    assert_same_trees(got, tree)
    assert got[9]["new"] == [] and got[10].maxlen == 5
    graph, stream = round_trip((Graph(x, ("path", 2)), io.BytesIO(b"abc")))
    assert (type(graph), graph.label, stream.getvalue()) == (Graph, ("path", 2), b"abc")
    assert_same(graph.nodes, x)


def test_a_class_that_the_program_lacks_gives_a_standard_container(monkeypatch):
    class Special(dict):
        pass

    ferry.save([Pair(1, 2), Progress(3, 4), Special(a=5)], PATH)
    monkeypatch.delattr(sys.modules[__name__], "Pair")
    monkeypatch.setattr(sys.modules[__name__], "Progress", Graph)
    wanted = [types.SimpleNamespace(left=1, right=2), types.SimpleNamespace(step=3, best=4)]
    assert_same_trees(ferry.load(PATH, tree=True), [*wanted, {"a": 5}])


def random_tree(dice, level):
    if level == 0 or dice.random() < 0.3:
        makers = [lambda: dice.choice(LEAVES), lambda: torch.randn(dice.randrange(3), 2)]
        return dice.choice(makers)()
    children = [random_tree(dice, level - 1) for _ in range(dice.randrange(4))]
    kind = dice.choice([list, tuple, dict, collections.OrderedDict])
    keys = dice.sample([None, 2, "a", "b", b"k", (1, 2)], len(children))
    return kind(zip(keys, children, strict=True) if issubclass(kind, dict) else children)


def test_random_trees():
    dice = random.Random(0)
    for _ in range(60):
        tree = [random_tree(dice, 5)]
        assert_same_trees(round_trip(tree), tree)


@pytest.mark.parametrize("save", [ferry.save, lambda *a: ferry.save_async(*a).result()])
def test_a_trainers_state(device, save):
    model = torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.BatchNorm1d(4)).to(device)
    optimizer = torch.optim.AdamW(model.parameters())
    schedulers = [
        torch.optim.lr_scheduler.MultiStepLR(optimizer, [2, 5]),
        torch.optim.lr_scheduler.LambdaLR(optimizer, np.cos),
        torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer),
    ]
    model(torch.randn(2, 4, device=device)).sum().backward()
    optimizer.step()
    state = {
        "model": model.state_dict(),
        "optimizer": optimizer.state_dict(),
        "schedulers": [scheduler.state_dict() for scheduler in schedulers],
        "scaler": torch.amp.GradScaler(device).state_dict(),
        "random": [random.getstate(), np.random.get_state(), torch.get_rng_state()],
        "generator": np.random.default_rng(0).bit_generator.state,
    }
    save(state, "checkpoint")
    got = ferry.load("checkpoint", tree=True)
    assert_same_trees(got, state)
    assert got["model"]["0.weight"].is_cpu and got["model"]._metadata == state["model"]._metadata
    flat = safetensors.torch.load_file("checkpoint/model.safetensors")
    assert_same(flat["optimizer.state.0.exp_avg"], state["optimizer"]["state"][0]["exp_avg"])


@pytest.mark.parametrize("framework", FRAMEWORKS)
def test_each_tensor_comes_back_in_its_framework(framework, device):
    x = make(framework, np.float32([1.5, 2]), device)
    got, other = round_trip([x, torch.ones(1)], device=device)
    assert isinstance(got, tensor_type(framework)) and torch.is_tensor(other)
    assert as_numpy(got).tolist() == [1.5, 2]


def test_the_values_are_those_from_before_a_late_change():
    tree = {"losses": [1.0], "raw": bytearray(b"a")}
    ticket = ferry.save_async(tree, PATH)
    tree["losses"].append(2.0)
    tree["raw"][0] = 0
    ticket.result()
    assert ferry.load(PATH, tree=True) == {"losses": [1.0], "raw": b"a"}


def test_the_keywords_of_load(device):
    tree = {
        "model": {"w": torch.randn(4, 2)},
        "rng": torch.ones(2).byte(),
        "a": np.ones(2),
        "b": b"1",
    }
    got = round_trip(tree, device={"model": device, "": "cpu"}, slices={"model.w": slice(1, 3)})
    assert (got["model"]["w"].device.type, got["rng"].device.type) == (device, "cpu")
    assert_same(got["model"]["w"], tree["model"]["w"][1:3])
    got = round_trip(tree, device=device, dtype="float16")
    assert (got["model"]["w"].dtype, got["a"].dtype, got["b"]) == (torch.half, np.float16, b"1")
    got = round_trip(tree, framework="numpy")
    assert (type(got["rng"]), got["b"]) == (np.ndarray, b"1")
    with pytest.raises(ferry.Error, match="not both"):
        round_trip(tree, names=["rng"])


def test_a_scale_that_a_cast_applies_is_left_out():
    codes = torch.ones(2, 2).to(torch.float8_e4m3fn)
    tree = {"layer": {"weight": codes, "weight_scale": torch.tensor(3.0)}, "step": 1}
    wanted = {"layer": {"weight": torch.full((2, 2), 3.0)}, "step": 1}
    assert_same_trees(round_trip(tree, dtype=torch.float32), wanted)
    ferry.save(tree, PATH, dtype=torch.float32)
    assert_same_trees(ferry.load(PATH, tree=True), wanted)


def test_a_flat_dict_of_tensors_stores_no_tree():
    state = torch.nn.BatchNorm1d(2).state_dict()
    assert_same_dicts(round_trip(state), state)
    assert pathlib.Path(PATH).read_bytes() == safetensors.torch.save(state, {"format": "pt"})


def test_tensors_under_keys_that_cannot_be_stored_are_saved_by_name():
    assert list(round_trip({"by": {torch.device("cpu"): torch.ones(1)}})) == ["by.cpu"]


def test_only_the_first_shard_has_the_tree():
    tree = {"parts": [torch.randn(9) for _ in range(3)], "step": 4}
    ferry.save(tree, "m", max_shard_size=1, metadata={"note": "a"})
    shards = sorted(pathlib.Path("m").glob("*.safetensors"))
    keys = [set(safetensors.safe_open(shard, "pt").metadata()) for shard in shards]
    assert keys == [{"format", "note", KEY}, {"format", "note"}, {"format", "note"}]
    assert_same_trees(ferry.load("m", tree=True), tree)
    with pytest.raises(ferry.Error, match=r"lacks 'parts\.1', 'parts\.2'"):
        ferry.load(shards[0], tree=True)


class Counting(torch.nn.Linear):
    extra = None

    def get_extra_state(self):
        return self.extra

    def set_extra_state(self, state):
        self.extra = state


@pytest.mark.parametrize("extra", [3, b"ab", {"seen": torch.ones(2), "count": 3}])
def test_a_modules_extra_state(extra):
    saved, loaded = (torch.nn.Sequential(Counting(2, 2)) for _ in range(2))
    saved[0].extra, loaded[0].extra = extra, {"seen": torch.zeros(2), "count": 0}
    ferry.save(saved, PATH)
    assert ferry.load_into(loaded, PATH) == ([], [])
    assert_same_trees(loaded[0].extra, extra)
    ferry.save({"model": saved.state_dict(), "step": 1}, PATH)
    loaded[0].extra = None
    ferry.load_into(loaded, PATH, rename=lambda name: name.removeprefix("model."))
    assert_same_trees(loaded.state_dict(), saved.state_dict())


def holding_itself():
    tree = []
    tree.append(tree)
    return tree


@pytest.mark.parametrize(
    ("tree", "words"),
    [
        ({"a": [1, {"seen": {1}}]}, r'"a\.1\.seen" is of type set'),
        ({"model": torch.nn.Linear(1, 1)}, r'"model" is of type Linear.*state_dict\(\)'),
        ({"a": 1j}, '"a".*complex'),
        ({"a": torch.float32}, '"a".*dtype'),
        ({"a": len}, '"a".*builtin'),
        ({"a": enum.IntEnum("Stage", "warm").warm}, '"a".*Stage'),
        ({"a": np.array(["text"])}, '"a".*dtype'),
        ({"a": {frozenset(): 1}}, 'key of "a.frozenset.*frozenset'),
        ({"a": {2**64: 1}}, 'key of "a.18446744073709551616"'),
        ({"a": Graph(1, len)}, '"a.<context>"'),
        ({1: torch.ones(1), "1": torch.ones(1)}, "several leaves"),
        (holding_itself(), "64 levels"),
        ({"a": "," * 4_000_001}, "over 4000000 keys and values"),
    ],
)
def test_anything_else_is_refused_by_name(tree, words):
    with pytest.raises(ferry.Error, match=words):
        ferry.save(tree, PATH)
    assert os.listdir() == []


def test_the_drop_in_refuses_what_safetensors_refuses():
    for tensors in ({"step": 3}, {"a": {"b": torch.ones(1)}}, {"raw": b"1"}):
        with pytest.raises(ValueError, match="expected a tensor"):
            ferry.torch.save_file(tensors, PATH)


def test_a_pickles_values_are_not_silently_left_out():
    torch.save({"w": torch.ones(1), "step": 3}, "m.pt")
    with pytest.raises(ferry.Error, match="would lack 'step'"):
        ferry.load("m.pt", tree=True)


def load_text(text):
    return ferry.load(safetensors.torch.save({"w": torch.ones(1)}, {KEY: text}), tree=True)


def around(node):
    return f'{{"version":1,"root":["list",["tensor","torch","w"],{node}]}}'


@pytest.mark.parametrize(
    ("text", "words"),
    [
        *((text, "malformed") for text in ("", "[]", '{"version":1}', '{"version":"1","root":[]}')),
        ('{"version":2}', "version 2.*newer TensorFerry"),
        ('{"version":1,"root":["list"]}', "no place for 'w'"),
        (around('["tensor","torch","v"]'), "lacks 'v'"),
        (around('["tensor","os","w"]'), "unknown kind"),
        (around('["list",' * 200 + "1" + "]" * 200), "too deep"),
        (around("[" * 100_000), "malformed"),
        (around("1," * 4_000_000 + "1"), "the limit"),
        (around('["dict",["int","10000000000000000"],1]'), "key is too large"),
        *(
            (around(node), "malformed")
            for node in """[] [1] {} ["set"] ["dict",1] ["dict",["list"],1] ["int","x"] ["deque",-1]
            ["float","00"] ["numpy","object",1] ["numpy","uint8",1e999] ["Size","a"] ["item"]
            ["defaultdict","eval"] ["SimpleNamespace",1,1] ["tensor",[],"w"]""".split()  # noqa: SIM905
        ),
    ],
    ids=lambda value: value[-30:],
)
def test_a_bad_tree_is_refused(text, words):
    with pytest.raises(ferry.Error, match=words):
        load_text(text)


def test_a_tree_imports_and_calls_nothing():
    names = ["antigravity:fly", "subprocess:Popen", "os:system", "builtins:int", ":", "a"]
    for tag in ("dataclass", "namedtuple"):
        for name in names:
            _, got = load_text(around(f'["{tag}","{name}","args","true"]'))
            assert got == types.SimpleNamespace(args="true")
    assert "antigravity" not in sys.modules


def test_a_damaged_tree_loads_or_is_refused():
    ferry.save([Pair(torch.ones(1), 2**70), {(1, b"a"): math.inf}, Progress(1, np.int8(1))], PATH)
    text, dice = safetensors.safe_open(PATH, "pt").metadata()[KEY], random.Random(0)
    parts, refused = text.replace(",", " , ").replace("[", "[ ").replace("]", " ]").split(), 0
    for _ in range(1000):
        damaged = list(parts)
        damaged[dice.randrange(len(parts))] = dice.choice([*parts, "null", "[]", "-1"])
        data = safetensors.torch.save({"0.left": torch.ones(1)}, {KEY: "".join(damaged)})
        try:
            ferry.load(data, tree=True)
        except ferry.Error:
            refused += 1
    assert 500 < refused < 1000
