"""Trees, and which of their tensors a conversion applies to."""

import collections
import cProfile
import dataclasses
import types
from typing import Any, NamedTuple

import numpy as np
import pytest
import torch
from support import assert_same
from torch import nn
from torch.nn.utils.rnn import pack_sequence

import tensorferry as ferry


class Pair(NamedTuple):
    left: Any
    right: Any


@dataclasses.dataclass(frozen=True, slots=True)
class Batch:
    images: Any
    note: str = dataclasses.field(init=False, default="kept")


def test_every_container_keeps_its_type_and_other_leaves_pass_through(device):
    x = torch.randn(3)
    state = collections.OrderedDict(w=x)
    state._metadata = {"version": 2}
    others = [None, 3, "text", b"raw", np.float32(2), np.array(["a"]), Batch, range(3)]
    tree = {
        "list": [x, (x, []), {}],
        7: Pair(x, 1),
        "batch": Batch(x),
        "state": state,
        "default": collections.defaultdict(list, a=x),
        "user": collections.UserDict(a=x),
        "proxy": types.MappingProxyType({"a": x}),
        "sorted": torch.sort(x),
        "others": others,
    }
    moved = ferry.to(tree, device, copy=True)

    assert list(moved) == list(tree)
    assert all(type(moved[key]) is type(tree[key]) for key in tree if key != "proxy")
    assert all(new is old for new, old in zip(moved["others"], others, strict=True))
    assert moved["state"]._metadata == {"version": 2}
    assert moved["default"].default_factory is list
    assert moved["batch"].note == "kept"
    found = [moved["list"][1][0], moved[7].left, moved["batch"].images, moved["state"]["w"]]
    for result in found + [moved[key]["a"] for key in ("default", "user", "proxy")]:
        assert result is not x and result.device.type == device
        assert_same(result, x)
    assert tree["user"]["a"] is x and state["w"] is x and tree["batch"].images is x


class Graph:
    """Moves itself, as the batches of graph libraries do."""

    def __init__(self, nodes, label=""):
        self.nodes, self.label, self.moves = nodes, label, 0

    def to(self, device):
        assert isinstance(device, torch.device)
        self.moves += 1
        return Graph(self.nodes.to(device, copy=True))


MOVES = {
    "to": ferry.to,
    "to_async": lambda *given, **how: ferry.to_async(*given, **how).result(),
    "prefetch": lambda tree, device, **how: next(ferry.prefetch([tree], device, **how)),
}


@pytest.mark.parametrize("move", MOVES.values(), ids=MOVES)
def test_the_modules_of_a_tree_move_in_place(device, move):
    first, second = nn.Linear(2, 2), nn.Sequential(nn.Linear(2, 2), nn.BatchNorm1d(2))
    second[0].weight = weight = first.weight
    wanted = weight.detach().double()
    tree = {"model": first, "more": [second, first], "x": torch.ones(3, 2)}
    moved = move(tree, device, dtype="float64")
    assert moved["model"] is first and moved["more"] == [second, first]
    assert first.weight is second[0].weight is weight and weight.device.type == device
    assert_same(weight, wanted)
    assert second(first(moved["x"])).dtype == second[1].running_var.dtype == torch.float64


def test_a_parameter_beside_its_module_stays_that_modules(device):
    model = nn.Linear(2, 2)
    moved = ferry.to([model.weight, model], device, dtype="float16")
    assert moved[0] is model.weight and model.weight.dtype == torch.float16


def test_modules_take_a_cast_only_and_a_failure_changes_none(device):
    tree = {"a": nn.Linear(2, 2), "b": nn.Linear(2, 2), "x": torch.ones(1)}
    with pytest.raises(ferry.Error, match=r'"c\.weight".*meta'):
        ferry.to(tree | {"c": nn.Linear(2, 2, device="meta")}, device, dtype="float16")
    with pytest.raises(ferry.Error, match="a device and a dtype only"):
        ferry.to(tree, device, scale=2)
    assert ferry.to(tree, device, scale=2, only="x")["x"].item() == 2
    ferry.to(tree, device, dtype="float16", only="b")
    assert [tree[key].bias.dtype for key in "ab"] == [torch.float32, torch.float16]
    assert tree["a"].bias.device.type == device


@pytest.mark.parametrize("move", MOVES.values(), ids=MOVES)
def test_an_object_with_its_own_to_moves_by_it(device, move):
    graph = Graph(torch.randn(3))
    moved = move({"graph": graph, "again": graph, "x": torch.ones(1)}, device)
    assert moved["graph"] is moved["again"] is not graph and graph.moves == 1
    for result in (moved["graph"], move(graph, device)):
        assert result.nodes.device.type == device
        assert_same(result.nodes, graph.nodes)
    with pytest.raises(ferry.Error, match="Graph moves by its own to"):
        move([graph], device, dtype="float16")
    assert move([graph, graph.nodes], device, dtype="float16", only=1)[1].dtype == torch.float16


@pytest.mark.parametrize("leaf", [Graph(torch.ones(1)), nn.Linear(1, 1)])
def test_calls_that_would_skip_an_objects_tensors_refuse_it(leaf):
    with pytest.raises(ferry.Error, match=r"'inner' is a \w+, which hides its tensors"):
        ferry.copy({"inner": leaf}, {"inner": leaf})
    with pytest.raises(ferry.Error, match="hides its tensors"):
        ferry.offload([leaf])


def test_a_registered_container_works_in_every_call(device):
    class Checked(Graph):
        def __init__(self, nodes, label):
            assert torch.is_tensor(nodes)
            super().__init__(nodes, label)

    class Derived(Checked):
        pass

    graph = Derived(torch.randn(3), "kept")
    assert type(ferry.to(graph, device)) is Graph
    ferry.register_container(
        Checked,
        lambda graph: ({"nodes": graph.nodes}, (type(graph), graph.label)),
        lambda children, context: context[0](children["nodes"], context[1]),
    )
    (moved,) = ferry.to([graph], device, dtype="float16", only="0.nodes")
    assert_same(moved.nodes, graph.nodes.half())
    for result in (moved, ferry.offload(graph).restore(device)):
        assert (type(result), result.label, result.nodes.device.type) == (Derived, "kept", device)
    assert_same(ferry.copy(Checked(torch.zeros(3), ""), graph).nodes, graph.nodes)
    ferry.save({"graph": graph}, "m", durable=False)
    assert_same(ferry.load("m")["graph.nodes"], graph.nodes)


def test_a_bad_registration_names_its_cause():
    class Box:
        pass

    with pytest.raises(ferry.Error, match="a class of your own"):
        ferry.register_container(dict, vars, vars)
    with pytest.raises(ferry.Error, match="must be functions"):
        ferry.register_container(Box, vars, None)
    ferry.register_container(Box, vars, vars)
    with pytest.raises(ferry.Error, match="a dict and a context for a Box"):
        ferry.to(Box(), "cpu")


@pytest.mark.parametrize("is_sorted", [True, False])
def test_a_packed_sequence_keeps_its_batch_sizes_on_the_host(device, is_sorted):
    packed = pack_sequence([torch.randn(3, 2), torch.randn(1, 2)], enforce_sorted=is_sorted)
    lstm = nn.LSTM(2, 2).to(device)
    results = [move({"x": packed}, device)["x"] for move in MOVES.values()]
    for result in (*results, ferry.offload(packed).restore(device)):
        assert result.data.device.type == device and result.batch_sizes.is_cpu
        assert_same(lstm(result)[0].data, lstm(packed.to(device))[0].data)
    cast = ferry.to([packed], device, dtype="float16", only=0)[0]
    assert (cast.data.dtype, cast.batch_sizes.dtype) == (torch.float16, torch.int64)


def test_what_is_neither_a_tensor_nor_a_tree_nor_a_value_is_refused():
    assert [ferry.to(value, "cpu") for value in (None, 3, "a")] == [None, 3, "a"]
    with pytest.raises(TypeError, match="set is neither"):
        ferry.to({torch.ones(1)}, "cpu")


def test_a_tensor_that_needs_no_change_is_returned_itself(device):
    x = torch.randn(3, device=device)
    assert ferry.to(x, device, dtype="float32") is x
    assert ferry.to([x], x.device)[0] is x
    assert ferry.to(x, device, copy=True).data_ptr() != x.data_ptr()


def test_shared_tensors_stay_shared_and_different_views_do_not(device):
    x = torch.randn(4, 4)
    moved = ferry.to([x, x.detach(), x.t(), x[:2]], device, copy=True)
    assert moved[0] is moved[1]
    assert len({t.data_ptr() for t in moved}) == 3
    assert_same(moved[2], x.t())


def test_a_dtype_for_a_tree_changes_floats_only_and_for_a_tensor_always_applies(device):
    tree = {"x": torch.randn(5), "ids": torch.arange(5), "z": torch.randn(2, dtype=torch.complex64)}
    moved = ferry.to(tree, device, dtype=torch.bfloat16)
    assert_same(moved["x"], tree["x"].bfloat16())
    assert_same(moved["ids"], tree["ids"])
    assert_same(moved["z"], tree["z"])
    assert_same(ferry.to(tree["ids"], device, dtype="float16"), tree["ids"].half())
    assert_same(ferry.to(tree["x"], device, dtype=torch.complex128), tree["x"].cdouble())
    assert_same(ferry.to(tree["z"], device, dtype="complex128"), tree["z"].cdouble())


@pytest.mark.parametrize("dtype", ["float16", "F16", torch.half, np.float16, np.dtype("f2")])
def test_the_ways_to_name_a_dtype(dtype):
    assert ferry.to(torch.ones(1), "cpu", dtype=dtype).dtype == torch.float16


def test_images_are_normalised_and_their_labels_left_alone(device):
    images = torch.randint(256, (2, 5, 7, 3), dtype=torch.uint8).permute(0, 3, 1, 2)
    labels = torch.tensor([3, 900])
    scale, bias = torch.tensor([0.5, 0.25, 2.0]).view(3, 1, 1), [1, 2, 3]
    wanted = images * scale + torch.tensor(bias).view(3, 1, 1)
    x, y = ferry.to((images, labels), device, dtype="float16", scale=scale, bias=bias)
    assert_same(x, wanted.half())
    assert_same(y, labels)
    last = ferry.to(images.permute(0, 2, 3, 1), device, scale=scale, bias=bias, channel_axis=-1)
    assert_same(last, wanted.permute(0, 2, 3, 1))


def test_only_chooses_the_tensors_to_convert(device):
    tree = {"in": {"pixels": torch.ones(2, dtype=torch.uint8)}, "inner": torch.ones(2)}
    with pytest.raises(ferry.Error, match="both uint8 and floats"):
        ferry.to(tree, device, scale=2)
    moved = ferry.to(tree, device, scale=2, only="in")
    assert_same(moved["in"]["pixels"], torch.full((2,), 2.0))
    assert_same(moved["inner"], torch.ones(2))
    assert ferry.to([torch.arange(2)] * 2, device, dtype="int8", only=[1])[1].dtype == torch.int8
    with pytest.raises(ferry.Error, match="only= has 'pixels'"):
        ferry.to(tree, device, scale=2, only=["pixels"])


def test_a_layout_gives_the_physical_shape_and_copy_undoes_it(device):
    x = torch.randn(2, 19, 3, 5)
    nhwc, bias = ferry.to([x, x[0, 0, 0]], device, layout="NHWC")
    assert nhwc.is_contiguous()
    assert_same(nhwc, x.permute(0, 2, 3, 1))
    assert_same(bias, x[0, 0, 0])

    blocked = ferry.to(x, device, layout="NC1HWC0", dtype="float16")
    padded = torch.nn.functional.pad(x, (0, 0, 0, 0, 0, 13)).half()
    assert_same(blocked, padded.view(2, 2, 16, 3, 5).permute(0, 1, 3, 4, 2))
    assert_same(ferry.copy(torch.empty_like(x), blocked, src_layout="NC1HWC0"), x.half().float())
    again = torch.empty_like(blocked)
    assert_same(ferry.copy(again, nhwc, src_layout="NHWC", dst_layout="NC1HWC0"), blocked)

    both = {"src_layout": "NC1HWC0", "dst_layout": "NCHW4"}
    with pytest.raises(ferry.Error, match="shape="):
        ferry.copy(torch.empty(2, 5, 3, 5, 4), blocked, **both)
    fours = ferry.copy(torch.empty(2, 5, 3, 5, 4).half(), blocked, shape=x.shape, **both)
    assert_same(fours, ferry.to(x, "cpu", layout="NCHW4", dtype="float16"))
    with pytest.raises(ferry.Error, match=r"needs a contiguous tensor of \(2, 3, 5, 19\)"):
        ferry.copy(torch.empty_like(x), x, dst_layout="NHWC")
    with pytest.raises(ferry.Error, match="needs a contiguous tensor"):
        ferry.copy(torch.empty_like(x).permute(0, 2, 3, 1), x, dst_layout="NHWC")


def test_a_layout_with_options_packs_bits():
    packed = ferry.to(np.arange(4, dtype="u1"), "cpu", layout=ferry.Layout("ND", bits=4))
    assert packed.tolist() == [0x10, 0x32]


def test_the_weights_of_a_recurrent_layer():
    weights = np.arange(1, 43 * 120 + 1, dtype="f4").reshape(43, 120)
    padded = np.zeros((48, 4, 32), "f4")
    padded[:13, :, :30], padded[16:46, :, :30] = np.split(weights.reshape(43, 4, 30), [13])
    tiles = padded.reshape(3, 16, 8, 16).transpose(0, 2, 3, 1)
    rnn = ferry.Layout("FRACTAL_ZN_RNN", input_size=13, hidden_size=30)
    for layout in (rnn, ferry.Layout("FRACTAL_ZN_LSTM", axes="CN")):
        np.testing.assert_array_equal(ferry.to(weights, "cpu", layout=layout), tiles)
        back = ferry.copy(np.empty_like(weights), tiles.copy(), src_layout=layout)
        np.testing.assert_array_equal(back, weights)


@pytest.mark.parametrize(
    ("keywords", "words"),
    [
        ({"device": "tpu"}, "tpu"),
        ({"device": "cuda:99"}, "(?i)cuda"),
        ({"device": None}, "None"),
        ({"dtype": "float17"}, "float17"),
        ({"dtype": float}, "float"),
        ({"layout": "WXYZ"}, "WXYZ"),
        ({"layout": "NCHW"}, "no tensor of the tree can take the layout"),
        ({"layout": torch.channels_last}, "a layout is a name"),
        ({"scale": [1, 2]}, 'tensor "x"'),
        ({"scale": "2"}, "scale is a number"),
        ({"bias": []}, "bias is a number"),
        ({"framework": "theano"}, "no framework 'theano'"),
    ],
)
def test_bad_arguments_name_their_cause(keywords, words):
    with pytest.raises(ferry.Error, match=words):
        ferry.to({"x": torch.ones(2, 3)}, **{"device": "cpu", **keywords})


def test_only_takes_work_in_proportion_to_the_tree():
    def count_calls(size):
        tree = {f"layer.{index}": np.ones(1) for index in range(size)}
        with cProfile.Profile() as profile:
            moved = ferry.to(tree, "cpu", dtype="float32", only=list(tree)[::2])
        assert [x.dtype for x in moved.values()] == ["float32", "float64"] * (size // 2)
        return sum(entry.callcount for entry in profile.getstats())

    assert count_calls(2000) < 11 * count_calls(200)


def test_the_standard_librarys_other_containers_are_trees(device):
    x = torch.rand(3)
    tree = types.SimpleNamespace(
        queue=collections.deque([x + 1], maxlen=4), items=collections.UserList([x + 2]), step=7
    )
    moved = ferry.to(tree, device, dtype="float64")
    assert_same(moved.queue[0], (x + 1).to(device, torch.float64))
    assert_same(moved.items[0], (x + 2).to(device, torch.float64))
    assert (moved.queue.maxlen, type(moved.items), moved.step) == (4, collections.UserList, 7)
    assert tree.queue[0].dtype == tree.items[0].dtype == torch.float32
    ferry.save({"state": tree.queue}, "m")
    assert list(ferry.load("m")) == ["state.0"]
