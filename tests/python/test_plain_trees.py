"""Dicts, lists and tuples of ordinary PyTorch tensors, which one native call moves."""

import gc
import sys
import weakref
from collections import OrderedDict, UserDict

import pytest
import torch
from support import DTYPES, assert_same, random_bits
from torch.utils._pytree import tree_flatten

import tensorferry as ferry

NEEDS_EXCHANGE = pytest.mark.skipif(
    not hasattr(torch.Tensor, "__dlpack_c_exchange_api__"), reason="it takes PyTorch 2.10"
)


@pytest.fixture(params=[False, True], ids=["blocking", "non_blocking"])
def move(request, device):
    ferry.to(torch.ones(1), device, copy=True)  # the first call loads what PyTorch's tensors need
    return lambda tree: ferry.to(tree, device, copy=True, non_blocking=request.param)


def count_python_calls(function):
    events = []
    gc.disable()  # a collection would add JAX's callback, and other tests' finalizers
    sys.setprofile(lambda _frame, event, _argument: events.append(event))
    try:
        function()
    finally:
        sys.setprofile(None)
        gc.enable()
    return events.count("call")


def odd_tensors():
    images = torch.rand(2, 3, 4, 5)
    return [
        torch.tensor(3.0),
        torch.empty(0, 4),
        torch.empty(3, 0, dtype=torch.int64),
        torch.arange(20)[3:17:2],
        torch.rand(4, 6).t(),
        torch.rand(4, 1).expand(4, 5),
        torch.rand(6, 8)[:, 2:5],
        images.contiguous(memory_format=torch.channels_last),
        torch.rand(2, 1, 4, 4).to(memory_format=torch.channels_last),
        images.permute(3, 1, 0, 2)[::2],
    ]


@NEEDS_EXCHANGE
def test_the_work_in_python_does_not_grow_with_the_tree(move):
    few, many = ([{"x": torch.rand(size + 1)} for size in range(count)] for count in (2, 100))
    move(few)
    assert count_python_calls(lambda: move(many)) == count_python_calls(lambda: move(few)) < 20


def test_results_are_those_of_a_tree_that_is_not_plain(move):
    tensors = odd_tensors() + [random_bits(dtype, 3, 8) for dtype in DTYPES]
    ordinary = [t for t in tensors if not t.is_complex() and "float4" not in str(t.dtype)]
    for some in (ordinary, tensors, *([tensor] for tensor in tensors)):
        others = move([*some, object()])[:-1]
        for source, result, other in zip(some, move(some), others, strict=True):
            assert_same(result, source)
            assert (result.stride(), result.device) == (other.stride(), other.device)


@NEEDS_EXCHANGE
@pytest.mark.parametrize("container", [OrderedDict, UserDict])
def test_the_leaves_of_other_containers_move_in_one_call_too(move, container):
    tree = container(ids=torch.arange(6), mask=torch.ones(2, 3), length=6)
    moved = move(tree)
    assert type(moved) is container and list(moved) == list(tree) and moved["length"] == 6
    assert moved["ids"] is not tree["ids"]
    assert_same(moved["ids"], tree["ids"])
    assert_same(moved["mask"], tree["mask"])
    not_plain = container(tree, length=object())
    move(not_plain)
    assert count_python_calls(lambda: move(tree)) < count_python_calls(lambda: move(not_plain)) / 2


def test_the_tree_keeps_its_shape_and_its_other_leaves(move):
    sizes = (1, "two", (3.0, None))
    tree = {"b": [torch.rand(3), (torch.rand(2), True), []], 7: {}, "a": sizes, "c": ([1],)}
    before = tree_flatten(tree)
    moved = move(tree)
    leaves, structure = tree_flatten(moved)
    assert structure == before[1] and list(moved) == list(tree)
    for got, source, still in zip(leaves, before[0], tree_flatten(tree)[0], strict=True):
        assert still is source
        if torch.is_tensor(source):
            assert got is not source
            assert_same(got, source)
        else:
            assert got is source
    assert moved["a"] is sizes
    assert moved[7] is not tree[7] and moved["c"][0] is not tree["c"][0]


def test_a_tensor_that_is_there_already_is_returned_itself(device):
    there, here = ferry.to(torch.rand(4), device), torch.rand(5)
    pair = (there, 1)
    moved = ferry.to([pair, here, there[1:]], device)
    assert moved[0] is pair and ferry.to(there, device) is there
    assert (moved[1] is here) == (device == "cpu")
    assert_same(moved[1], here)


def test_each_result_has_a_storage_of_its_own(move):
    results = move([torch.full((size,), float(size)) for size in (8, 8, 3, 8)])
    assert [r.untyped_storage().nbytes() for r in results] == [32, 32, 12, 32]
    assert not any(r._is_view() or r._version for r in results)
    results[0].resize_(5000).fill_(-1)
    assert results[1].eq(8).all()
    with torch.inference_mode():
        assert move([torch.ones(2)])[0].is_inference()


def test_unusual_leaves_among_ordinary_ones(move):
    class Subclass(torch.Tensor):
        pass

    x, learned = torch.rand(4), torch.rand(4, requires_grad=True)
    tied = move([x, torch.rand(2), x, x.view(4)])
    assert tied[0] is tied[2] is tied[3]
    move([x, learned])[1].sum().backward()
    assert learned.grad.eq(1).all()
    assert type(move([x, torch.rand(2).as_subclass(Subclass)])[1]) is Subclass
    assert move([x, torch.eye(3).to_sparse()])[1].is_sparse
    conjugate = torch.randn(3, dtype=torch.complex64).conj()
    for view in (conjugate, conjugate.imag):
        assert_same(move([x, view])[1], view)
    with pytest.raises(ferry.Error, match=r'"b".*meta'):
        move({"a": x, "b": torch.empty(2, device="meta")})


def test_deep_and_circular_trees(move):
    deep = x = torch.rand(2)
    for _ in range(100):
        deep = [deep]
    assert_same(tree_flatten(move(deep))[0][0], x)
    circular = [x]
    circular += [circular, circular]
    with pytest.raises(RecursionError):
        move(circular)


@pytest.mark.parametrize("last", [None, object(), torch.eye(2).to_sparse()], ids=type)
def test_no_reference_is_leaked_or_lost(move, last):
    x, key, text = torch.rand(3), ("key",), str(1e100)
    inner = (text, 2.5)
    tree = {key: [x, inner, (torch.rand(2),)], "last": last}
    watched = [x, key, text, inner, tree, tree[key], x.dtype]
    move(tree)
    gc.collect()
    before = list(map(sys.getrefcount, watched))
    results = [weakref.ref(move(tree)[key][0]) for _ in range(50)]
    gc.collect()
    assert list(map(sys.getrefcount, watched)) == before
    assert not any(result() is not None for result in results)


def test_a_blocking_upload_has_arrived_and_comes_back(gpu):
    ferry.to(torch.ones(1), gpu)
    for count, size in [(3, 100), (100, 1000), (3, 1_000_000)]:
        sources = [torch.rand(size + at) for at in range(count)]
        sources[0] = sources[0].pin_memory()
        results = ferry.to(sources, gpu)
        with torch.cuda.stream(torch.cuda.Stream()):
            for back, source in zip(ferry.to(results, "cpu"), sources, strict=True):
                assert_same(back, source)
