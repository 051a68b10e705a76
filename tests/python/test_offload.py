"""Offloading from Python. The C tests see to the packing itself."""

import pickle
import weakref

import numpy as np
import pytest
import torch
from support import (
    DTYPES,
    FRAMEWORKS,
    as_numpy,
    assert_same,
    assert_same_dicts,
    make,
    random_bits,
    stall,
    tensor_type,
)

import tensorferry as ferry


def weights(*shape, device="cpu"):
    return (torch.randn(shape) * 0.02).to(device, torch.bfloat16)


def test_weights_shrink_and_come_back_any_number_of_times(device):
    tree = {"layers": [weights(700, 1000, device=device), weights(9, device=device)], "step": 3}
    wanted = [x.clone() for x in tree["layers"]]
    handle, raw = ferry.offload(tree), ferry.offload(tree, compress=False)
    source = weakref.ref(tree["layers"][0])
    del tree
    assert source() is None
    assert handle.unpacked_nbytes == 1_400_018
    assert (handle.nbytes < 0.71 * raw.nbytes, raw.nbytes) == (True, 1_400_032)
    for back in (handle.restore(), handle.restore_async(device).result(), raw.restore()):
        assert back["step"] == 3
        for got, x in zip(back["layers"], wanted, strict=True):
            assert got.device == x.device
            assert_same(got, x)
    assert handle.restore("cpu")["layers"][0].is_cpu


def test_every_dtype_and_odd_shapes(device):
    tree = {str(dtype): random_bits(dtype, 5, 6).to(device) for dtype in DTYPES}
    tree["wide"] = torch.randn(3, dtype=torch.complex128, device=device).conj()
    tree |= {"scalar": torch.tensor(1.5), "empty": torch.empty(0, 3, device=device)}
    tree |= {"turned": weights(40, 300, device=device).T, "repeated": torch.ones(1).expand(4)}
    back = ferry.offload_async(tree).result().restore()
    assert_same_dicts(back, {name: x.contiguous() for name, x in tree.items()})
    assert back["scalar"].is_cpu


@pytest.mark.parametrize("framework", FRAMEWORKS)
def test_a_result_is_of_its_sources_framework(device, framework):
    values = np.random.default_rng(0).standard_normal((50, 300), np.float32)
    handle = ferry.offload(make(framework, values, device))
    assert isinstance(handle.restore(), tensor_type(framework))
    assert np.array_equal(as_numpy(handle.restore()), values)
    assert np.array_equal(handle.restore("cpu", framework="numpy"), values)


def test_tied_tensors_are_kept_once(device):
    x = weights(100, 100, device=device)
    handle = ferry.offload({"a": x, "b": x.detach()})
    assert handle.unpacked_nbytes == x.nbytes
    back = handle.restore()
    assert back["a"] is back["b"]
    for into in (dict.fromkeys("ab", torch.empty_like(x)), {k: torch.empty_like(x) for k in "ab"}):
        assert_same_dicts(handle.restore(into=into), {"a": x, "b": x})


def test_a_view_in_another_framework_is_kept_once_and_keeps_its_type(device):
    x = torch.randn(40, 50)
    tree = {"other": torch.ones(3), "x": x, "view": x.numpy(), "again": x.numpy()}
    handle = ferry.offload(tree)
    assert handle.unpacked_nbytes == 12 + x.nbytes
    for back in (handle.restore(), handle.restore_async().result()):
        assert_same(back["x"], x)
        assert isinstance(back["view"], np.ndarray)
        assert np.array_equal(back["view"], tree["view"])
        assert back["again"] is back["view"]
    back = handle.restore(device, framework="torch")
    assert back["view"] is back["x"]
    wanted = x.clone()
    x.zero_()
    assert_same(handle.restore(into=tree)["x"], wanted)


def test_into_tensors_of_other_strides_dtypes_and_places(device):
    tree = {name: weights(30, 500, device=device) for name in "abc"}
    into = {
        "c": torch.empty(30, 500, device=device),
        "b": torch.empty(500, 30, dtype=torch.bfloat16, device=device).T,
        "a": torch.empty(30, 500, dtype=torch.bfloat16),
    }
    assert ferry.offload(tree).restore_async(into=into).result() is into
    for name, x in tree.items():
        assert torch.equal(into[name].to(x), x)


def test_negative_strides_and_unaligned_arrays():
    def unaligned():
        return np.zeros(4 * 6000 + 1, np.uint8)[1:].view(np.float32).reshape(20, 300)

    values = unaligned()
    values[:] = np.random.default_rng(0).standard_normal(values.shape)
    tree = {"reversed": values[::-1, ::-1], "unaligned": values}
    handle = ferry.offload_async(tree).result()
    into = {"reversed": unaligned(), "unaligned": np.zeros((40, 300))[::-2]}
    for back in (handle.restore(), handle.restore_async(into=into).result()):
        assert all(np.array_equal(back[name], tree[name]) for name in tree)


def test_into_conjugate_and_big_endian_tensors():
    z, x = torch.randn(5, dtype=torch.complex64), torch.randn(5)
    into = [torch.zeros_like(z).conj(), np.zeros(5, ">f8")]
    ferry.offload([z, x]).restore_async(into=into)  # the ticket is dropped
    assert_same(into[0], z)
    assert np.array_equal(into[1], x.numpy())


@pytest.mark.parametrize("is_async", [False, True])
def test_tied_tensors_into_separate_destinations(device, is_async):
    layer = [weights(30, 50, device=device), weights(7, device=device), torch.tensor(2.5)]
    tree = [*layer, torch.empty(0, 2), *layer, random_bits(DTYPES[-1], 3, 8), layer[1], layer[0]]
    into = [torch.empty_like(x) for x in tree]
    into[4], into[9] = torch.empty(50, 30, device=device).T, torch.empty(30, 50).double()
    handle = ferry.offload(tree)
    back = handle.restore_async(into=into).result() if is_async else handle.restore(into=into)
    for got, x in zip(back, tree, strict=True):
        assert_same(got, x.to(got.dtype))


@pytest.mark.parametrize(
    ("third", "words"),
    [
        (lambda memory: memory[2:6], "overlap"),
        (lambda memory: memory[8:].view(torch.complex64), "cast"),
        (lambda memory: torch.zeros(4, dtype=torch.complex128), "cannot cast float32 to complex"),
    ],
)
def test_a_refusal_of_one_tied_destination_changes_no_other(third, words):
    memory = torch.zeros(16)
    handle = ferry.offload([torch.ones(4)] * 3)
    for restore in (handle.restore, handle.restore_async):
        with pytest.raises(ferry.Error, match=words):
            restore(into=[memory[:4], memory[4:8], third(memory)])
        assert not memory.any()


def is_cancelled_in_time(start):
    ticket = start()
    ticket.cancel()
    try:
        ticket.result()
    except ferry.CancelledError:
        return True
    return False


def test_strides_and_casts_go_on_in_the_background_and_can_be_cancelled():
    x = torch.ones(1, dtype=torch.bfloat16).expand(65, 1 << 20)  # more than one window
    handle = ferry.offload([x, x])
    cast, turned = (
        torch.empty(x.shape, dtype=torch.uint8),
        torch.empty(x.shape[::-1], dtype=x.dtype),
    )
    for start in (
        lambda: ferry.offload_async(x),
        lambda: handle.restore_async(into=[cast, cast]),
        lambda: handle.restore_async(into=[turned.T, cast]),
    ):
        assert any(is_cancelled_in_time(start) for _ in range(20))
    handle.restore_async(into=[cast, cast]).result()
    assert cast.min() == cast.max() == 1


def test_a_container_is_rebuilt_only_once_its_values_have_arrived():
    class Summed:
        def __init__(self, x):
            self.x, self.total = x, x.sum()

    ferry.register_container(Summed, lambda s: ({"x": s.x}, None), lambda c, _: Summed(c["x"]))
    summed = Summed(torch.randint(100, (5000,)))
    handle = ferry.offload(summed)
    assert handle.restore().total == handle.restore_async().result().total == summed.total


def test_destinations_are_matched_by_name_whatever_their_order_and_nesting(device):
    a, b, c = (weights(50, device=device) for _ in range(3))
    handle = ferry.offload({"a": a, "in": {"b": b, "c": c}})
    x, y, z = (torch.empty_like(a) for _ in range(3))
    for into in (
        {"a": x, "in": {"b": y, "c": z}},
        {"a": x, "in": {"c": z, "b": y}},
        {"in.c": z, "a": x, "in.b": y, "step": 3},
    ):
        torch._foreach_zero_([x, y, z])
        handle.restore(into=into)
        assert_same(torch.stack([x, y, z]), torch.stack([a, b, c]))
    with pytest.raises(ferry.Error, match=r"the destination lacks 'in\.c'"):
        handle.restore(into={"a": x, "in": {"b": y, "d": z}})


def test_only_some_of_a_kind_need_a_cast_or_share_a_source(device):
    tied, wide = weights(50, device=device), torch.randn(50, device=device)
    tree = [tied, wide, tied, tied, wide.half()]
    first, second, third, fourth = torch.zeros(4, 50, device=device)
    with torch.inference_mode():
        ferry.offload(tree).restore(into=[first, second, third, third, fourth])
        unversioned = torch.zeros(50, device=device)
    for got, x in zip((first, second, third, fourth), (tied, wide, tied, tree[4]), strict=True):
        assert_same(got, x.float())
    assert_same(ferry.offload(wide).restore(into=unversioned), wide)


def test_a_checkpoint_goes_straight_into_the_packed_form(device):
    state = {"w": weights(600, 1000), "ids": torch.arange(7), "b": torch.randn(5000)}
    ferry.save(state, "model", max_shard_size="1MB")
    handle = ferry.offload_checkpoint("model")
    assert handle.nbytes == ferry.offload(state).nbytes
    assert_same_dicts(handle.restore(device), state)
    assert list(ferry.offload_checkpoint("model", names=["b"]).restore()) == ["b"]


@pytest.mark.parametrize(
    ("call", "words"),
    [
        (lambda h, x: h.restore(into={"b": x}), "the destination lacks 'a'"),
        (lambda h, x: h.restore(into={"a": x, "b": x}), "the offloaded tree lacks 'b'"),
        (
            lambda h, x: h.restore(into={"a": x[:2]}),
            r'"a".* as float32 \[4\], but .* float32 \[2\]',
        ),
        (lambda h, x: h.restore(into={"a": x.requires_grad_()}), "needs a gradient"),
        (lambda h, x: h.restore("cpu", into={"a": x}), "leave out device="),
        (lambda h, x: h.restore("tpu"), "not a device"),
        (lambda h, x: ferry.offload(torch.nn.ReLU()), "state_dict"),
        (lambda h, x: ferry.offload({"s": x.to_sparse()}), '"s".*sparse'),
    ],
)
def test_refusals_change_nothing(call, words):
    x = torch.zeros(4)
    with pytest.raises(ferry.Error, match=words):
        call(ferry.offload({"a": torch.ones(4)}), x)
    assert not x.any()


def test_both_follow_the_current_stream(gpu):
    with torch.cuda.stream(torch.cuda.Stream()):
        x, y = torch.zeros(2, 5_000_000, device=gpu)
        for value in (1, 3):  # the first time round loads kernels, which waits
            stall()
            handle = ferry.offload(x.fill_(value))
            stall()
            ticket = handle.restore_async(into=y.fill_(9))
            was_done = ticket.done()
            assert (y == value).all()
        assert not was_done


def test_a_restore_with_casts_strides_and_ties_does_not_wait_for_the_stream(gpu):
    x = weights(300, 500, device=gpu)
    handle = ferry.offload([x, x, x])
    into = [torch.empty_like(x), torch.empty_like(x).float(), x.new_empty(500, 300).T]
    for _ in range(2):  # the first time round loads kernels, which waits
        stall()
        torch._foreach_zero_(into)
        ticket = handle.restore_async(into=into)
        was_done = ticket.done()
        assert all(torch.equal(got.to(x), x) for got in into)
    assert not was_done


def test_many_tensors_of_mixed_kinds_with_ties(device):
    """There are enough bytes that a blocking restore goes in several ranges."""
    tree = [torch.randn(1 + n % 7, 50, device=device).to(DTYPES[9 + n % 3]) for n in range(200)]
    tree[100] = torch.ones(40 << 20, dtype=torch.uint8, device=device)
    tree[0] = tree[0].cpu().float()
    tree += [tree[150], "a leaf", np.arange(5), tree[0].numpy()]
    handle = ferry.offload(tree)
    for got in (handle.restore(), handle.restore_async().result()):
        for restored, original in zip(got[:201], tree, strict=False):
            assert_same(restored, original)
        assert got[200] is got[150]
        assert (got[201], got[202].tolist()) == ("a leaf", [0, 1, 2, 3, 4])
        assert np.array_equal(got[203], tree[203])
    with pytest.raises(ferry.Error, match="cannot be pickled"):
        pickle.dumps(handle)
