"""`park` and `resume`."""

import contextlib
import copy
import gc
import io
import pathlib
import pickle
import resource
import threading
import types
import weakref

import numpy as np
import pytest
import torch
from support import DTYPES, assert_same, assert_same_dicts, random_bits, stall

import tensorferry as ferry
from tensorferry._torch.parking import storages

pytestmark = pytest.mark.skipif(torch.__version__ < (2, 6), reason="parking needs PyTorch 2.6")

MIB = 1 << 20


class Net(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.embed = torch.nn.Embedding(50, 32)
        self.body = torch.nn.Sequential(
            torch.nn.Linear(32, 32), torch.nn.BatchNorm1d(32), torch.nn.Dropout(0.1)
        )
        self.head = torch.nn.Linear(32, 50, bias=False)
        self.head.weight = self.embed.weight

    def forward(self, ids):
        return self.head(self.body(self.embed(ids)))


def weights(device, nbytes):
    return (torch.randn(nbytes // 2, device=device) * 0.02).bfloat16()


def copies(tensors):
    return {name: tensor.detach().clone() for name, tensor in tensors.items()}


def process_bytes(field):
    return int(pathlib.Path("/proc/self/statm").read_text().split()[field]) * resource.getpagesize()


def resident_bytes():
    return process_bytes(1)


def assert_parked(tensor):
    with pytest.raises(RuntimeError, match="is parked"):
        tensor.clone()


def train(device, pause):
    """`pause` is called between steps, and between the forward and the backward pass."""
    torch.manual_seed(0)
    model = Net().to(device)
    optimizer = torch.optim.AdamW(model.parameters(), 0.01, fused=True)
    for step in range(6):
        ids = torch.randperm(50, device=device)[:16]
        loss = model(ids).square().mean()
        if step % 2:
            pause(model, optimizer)
        loss.backward()
        optimizer.step()
        pause(model, optimizer)
        optimizer.zero_grad(set_to_none=step % 3 == 0)
    moments = {
        f"{at}.{k}": x for at, s in enumerate(optimizer.state.values()) for k, x in s.items()
    }
    return model.state_dict() | moments


@pytest.mark.parametrize("keep", [False, True])
def test_a_run_that_is_parked_between_steps_gives_the_same_bits(device, keep):
    def pause(model, optimizer):
        with ferry.park([model, optimizer], keep=keep):
            assert_parked(model.head.weight)
            for state in optimizer.state.values():
                assert_parked(state["exp_avg"])
            torch.full((1 << 16,), float("nan"), device=device)  # takes the freed memory

    assert_same_dicts(train(device, pause), train(device, lambda *_: None))


def test_views_and_ties_survive_even_those_that_were_not_given(device):
    model = Net().to(device)
    model(torch.arange(4, device=device)).sum().backward()
    parameters, wanted = list(model.parameters()), copies(model.state_dict())
    gradient = model.embed.weight.grad.clone()
    column, version = model.embed.weight.detach()[:, 3], model.embed.weight._version
    handle = ferry.park(model)
    assert_parked(column)
    assert_parked(model.embed.weight.grad)
    row = model.head.weight.detach()[7]
    handle.resume()
    handle.resume()

    assert all(a is b for a, b in zip(model.parameters(), parameters, strict=True))
    assert model.embed.weight._version == version
    assert_same_dicts(model.state_dict(), wanted)
    assert_same(model.embed.weight.grad, gradient)
    column.fill_(5)
    assert row[3] == model.head.weight[0, 3] == 5


@pytest.mark.filterwarnings("ignore:Sparse CSR")
def test_every_dtype_and_layout_comes_back(device):
    tensors = {str(dtype): random_bits(dtype, 3, 701).to(device) for dtype in DTYPES}
    tensors |= {
        "turned": weights(device, 6000).view(30, 100).T[2:],
        "scalar": torch.tensor(3.0, device=device),
        "empty": torch.empty(0, 3, device=device),
        "conjugate": torch.randn(5, dtype=torch.complex128, device=device).conj(),
    }
    dense = torch.eye(4, device=device)
    sparse = [dense.to_sparse(), dense.to_sparse_csr()]
    wanted = copies(tensors)
    with ferry.park([tensors, sparse, torch.empty(3, device="meta"), "text", None]):
        assert_parked(tensors["turned"])
        assert_parked(sparse[1].values())
    assert_same_dicts(tensors, wanted)
    for matrix in sparse:
        assert_same(matrix.to_dense(), dense)


def test_tensors_are_found_in_other_objects_and_in_wrappers(device):
    from torch.testing._internal.two_tensor import TwoTensor

    class Layer:
        def __init__(self, cache):
            self.keys, self.cache = torch.ones(4, device=device), cache

    cache = types.SimpleNamespace()
    cache.layers = [Layer(cache)]
    module = torch.nn.Module()
    module.table = torch.ones(3, device=device)
    pair = TwoTensor(torch.ones(2, device=device), torch.ones(2, device=device))
    with ferry.park([cache, module, pair]) as handle:
        assert handle.unpacked_nbytes == 4 * (4 + 3 + 2 + 2)
        assert_parked(pair.b)
    assert cache.layers[0].keys.sum() + module.table.sum() + pair.b.sum() == 9


def test_an_optimizer_is_its_state_even_if_it_is_wrapped(device):
    weight = torch.nn.Parameter(torch.ones(10, device=device))
    wrapper = torch.optim.SGD([weight])
    wrapper.inner = torch.optim.SGD([weight], momentum=0.9)
    weight.grad = torch.ones_like(weight)
    wrapper.inner.step()
    with ferry.park(wrapper) as handle:
        assert handle.unpacked_nbytes == 40
        assert_parked(wrapper.inner.state[weight]["momentum_buffer"])
        assert weight.grad.sum() == 10


USES = [
    "x + 1",
    "x[1].sum()",
    "x @ x.T",
    "repr(x)",
    "x.tolist()",
    "x.cpu().numpy()",
    "x.data_ptr()",
    "x.zero_()",
    "x.copy_(other)",
    "other.copy_(x)",
    "torch.add(other, 1, out=x)",
    "torch.cat([other, x])",
    "torch._foreach_add_([x], 1)",
    "torch.from_dlpack(x)",
    "x.is_shared()",
    "x.untyped_storage().new()",
    "x.untyped_storage().clone()",
    "copy.deepcopy(x)",
    "pickle.dumps(x)",
    "torch.save(x, io.BytesIO())",
    "ferry.to(x, 'cpu', copy=True)",
    "ferry.to({'a': x}, 'cpu', dtype='float16')",
    "ferry.copy(x, other)",
    "ferry.save({'a': x}, 'a.safetensors')",
    "ferry.offload(x)",
]


@pytest.mark.parametrize("use", USES)
def test_using_a_parked_tensor_is_an_error_that_names_it(device, use):
    x = torch.randn(4, 8, device=device)
    other = x.clone()
    names = {"copy": copy, "io": io, "pickle": pickle, "torch": torch, "ferry": ferry}
    with ferry.park({"w": x}), pytest.raises(Exception, match=r'("w"|storage) is parked'):
        eval(use, names, {"x": x, "other": other})
    assert_same(x, other)


def test_weights_are_packed_and_their_memory_is_freed(device):
    def used():
        return torch.cuda.memory_reserved() if device == "cuda" else resident_bytes()

    tensors = [weights(device, MIB).repeat(40)]
    wanted = tensors[0].clone()
    ferry.park(tensors).resume()
    before = used()
    with ferry.park(tensors) as handle:
        assert handle.unpacked_nbytes == 40 * MIB
        assert handle.copied_nbytes == handle.nbytes < 0.72 * 40 * MIB
        assert before - used() >= (40 if device == "cuda" else 8) * MIB
    assert used() < before + 4 * MIB
    assert_same(tensors[0], wanted)


def test_only_what_has_changed_is_copied_again(device):
    frozen, tuned = weights(device, 3 * MIB), weights(device, 2 * MIB)

    def copied():
        wanted = tuned.clone()
        with ferry.park([frozen, tuned], keep=True) as handle:
            pass
        assert_same(tuned, wanted)
        return handle.copied_nbytes

    assert copied() > 3 * MIB
    assert copied() == 0
    version = tuned._version
    tuned.data.view(torch.int16)[-1] ^= 1
    assert tuned._version == version
    assert MIB / 2 < copied() < MIB
    ferry.trim()
    assert copied() > 3 * MIB

    with ferry.park([frozen, tuned]) as handle:  # uses what was kept, and then gives it back
        assert handle.copied_nbytes == 0
    assert copied() > 3 * MIB


def test_tensors_that_were_kept_together_can_be_parked_apart(device):
    tensors = {"a": weights(device, 9000), "b": weights(device, 7000)}
    wanted = copies(tensors)
    ferry.park(tensors, keep=True).resume()
    with ferry.park(tensors["a"], keep=True), ferry.park(tensors["b"], keep=True):
        pass
    with ferry.park(tensors, keep=True):
        pass
    assert_same_dicts(tensors, wanted)


def test_kept_memory_goes_with_its_tensors(device):
    tensor = weights(device, MIB).repeat(40)
    ferry.park(tensor, keep=True).resume()
    before = resident_bytes()
    del tensor
    assert before - resident_bytes() > 24 * MIB


def test_what_is_discarded_comes_back_as_zeros(device):
    def ones():
        return torch.ones(100, device=device)

    shared, flat, halved, extra = ones(), ones(), ones(), ones()
    tree = {
        "cache": {"keys": ones(), "values": ones()},
        "cached": ones(),
        "tied": [shared, shared],
        "parts": flat.split(50),
        "half": halved[:50],
        "by_object": ones(),
    }
    discard = ["cache", "tied.0", "parts.*", "half", tree["by_object"], extra]
    with ferry.park(tree, discard=discard) as handle:
        assert handle.unpacked_nbytes == 3 * 400
        assert_parked(extra)
    zeroed = [*tree["cache"].values(), flat, tree["by_object"], extra]
    assert not any(tensor.any() for tensor in zeroed)
    assert all(tensor.all() for tensor in (tree["cached"], shared, halved))


def test_discarding_a_cache_spares_the_model_that_it_refers_to(device):
    class Cache:
        def __init__(self, model):
            self.model, self.keys = model, torch.ones(5, device=device)

    model = Net().to(device)
    wanted, cache = copies(model.state_dict()), Cache(model)
    ferry.park(model, discard=cache).resume()
    ferry.park({"model": model, "cache": cache}, discard="cache").resume()
    assert not cache.keys.any()
    assert_same_dicts(model.state_dict(), wanted)


def test_discarding_a_module_spares_what_it_shares_with_one_that_is_kept(device):
    class Holder:
        def __init__(self, held):
            self.held = held

    model, draft = Net().to(device), Net().to(device)
    draft.embed.weight = model.embed.weight
    shared = Holder(torch.ones(3, device=device))
    holders = [Holder(shared), Holder(shared)]
    wanted = copies(model.state_dict())
    ferry.park([draft, model, holders], discard=[draft, holders[0]]).resume()
    assert not draft.body[0].weight.any()
    assert shared.held.all()
    assert_same_dicts(model.state_dict(), wanted)


def test_gradients_can_be_discarded_by_name(device):
    model = Net().to(device)
    model(torch.arange(4, device=device)).sum().backward()
    wanted = copies(model.state_dict())
    ferry.park(model, discard="*.grad").resume()
    assert not any(p.grad.any() for p in model.parameters())
    assert_same_dicts(model.state_dict(), wanted)
    with pytest.raises(ValueError, match=r"'cashe', but the tensors are: 'embed\.weight'"):
        ferry.park(model, discard="cashe")


def test_a_dropped_handle_loses_nothing(device):
    tensors = [torch.ones(9, device=device), torch.ones(9, device=device)]
    handle = weakref.ref(ferry.park(tensors))
    gc.collect()
    with pytest.raises(ValueError, match='"1" is parked already'):
        ferry.park([torch.ones(1, device=device), tensors[0]])
    del tensors[0]
    assert ferry.park(tensors) is handle()
    ferry.park(tensors).resume()
    assert tensors[0].sum() == 9
    assert handle() is None

    handle = weakref.ref(ferry.park(tensors))
    tensors.clear()
    assert handle() is None


def test_a_handle_is_for_one_use(device):
    with ferry.park(torch.ones(3, device=device)) as handle:
        assert handle.is_parked
        with pytest.raises(TypeError, match="cannot be pickled"):
            copy.copy(handle)
    with pytest.raises(ValueError, match="call park"), handle:
        pass


def test_memory_that_pytorch_cannot_free_is_refused():
    exported = torch.ones(3)
    array = exported.numpy()
    fine = torch.ones(3)
    for foreign in (exported, torch.from_numpy(np.ones(3)), torch.ones(3).share_memory_()):
        with pytest.raises(TypeError, match='"bad" shares its memory'):
            ferry.park({"fine": fine, "bad": foreign})
    with pytest.raises(TypeError, match=r"numpy\.ndarray, and only PyTorch's"):
        ferry.park([fine, array])
    assert fine.sum() == array.sum() == 3


def test_copies_that_are_under_way_end_first(device):
    source, target = weights("cpu", MIB).repeat(16), torch.zeros(8 * MIB, device=device).bfloat16()
    if device == "cuda":
        stall()
    ticket = ferry.copy_async(target, source)
    ferry.park(target).resume()
    ticket.result()
    assert_same(target, source)


def test_threads_may_resume_at_once(device):
    tensor = weights(device, 4 * MIB)
    wanted, handle = tensor.clone(), ferry.park(tensor)
    threads = [threading.Thread(target=handle.resume) for _ in range(3)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert_same(tensor, wanted)


@pytest.mark.parametrize("at", range(3))
def test_an_interrupt_leaves_nothing_half_parked(device, monkeypatch, at):
    tensors = {name: weights(device, 1000) for name in "abc"}
    wanted, swap, calls = copies(tensors), storages.find_swap(), iter(range(100))

    def interrupted(a, b):
        swap(a, b)
        if next(calls) == at:
            raise KeyboardInterrupt

    monkeypatch.setattr(storages, "find_swap", lambda: interrupted)
    with pytest.raises(KeyboardInterrupt):
        ferry.park(tensors)
    assert_same_dicts(tensors, wanted)

    handle, calls = ferry.park(tensors), iter(range(100))
    with pytest.raises(KeyboardInterrupt):
        handle.resume()
    handle.resume()
    assert_same_dicts(tensors, wanted)


def test_running_out_of_host_memory_loses_nothing():
    def with_little_room(call):
        limits = resource.getrlimit(resource.RLIMIT_AS)
        room = process_bytes(0) + 16 * MIB
        resource.setrlimit(resource.RLIMIT_AS, (room, limits[1]))
        try:
            free_heap = []  # which earlier tests have left, and the limit does not cover
            with contextlib.suppress(RuntimeError):
                while True:
                    free_heap.append(torch.empty(32 * MIB, dtype=torch.uint8))
            with pytest.raises(MemoryError):
                call()
        finally:
            resource.setrlimit(resource.RLIMIT_AS, limits)

    tensors = {"small": weights("cpu", 1000), "large": weights("cpu", MIB).repeat(80)}
    wanted = copies(tensors)
    ferry.warm_up("cpu")
    with_little_room(lambda: ferry.park(tensors))
    assert_same_dicts(tensors, wanted)
    handle = ferry.park(tensors)
    with_little_room(handle.resume)
    assert_parked(tensors["small"])
    handle.resume()
    assert_same_dicts(tensors, wanted)


def test_running_out_of_gpu_memory_loses_nothing(gpu):
    tensors = {name: weights(gpu, 64 * MIB) for name in "abcd"}
    wanted = ferry.to(tensors, "cpu")
    handle = ferry.park(tensors)
    reserved = torch.cuda.memory_reserved()
    torch.cuda.set_per_process_memory_fraction(
        (reserved + 150 * MIB) / torch.cuda.mem_get_info()[1]
    )
    try:
        with pytest.raises(MemoryError, match="still parked"):
            handle.resume()
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)
    assert torch.cuda.memory_reserved() == reserved
    assert_parked(tensors["a"])
    handle.resume()
    assert_same_dicts(tensors, wanted)


def test_beside_gpu_tensors_those_on_the_host_stay(gpu):
    tree = [torch.ones(5, device=gpu), torch.ones(3), np.ones(3)]
    with ferry.park(tree) as handle:
        assert handle.unpacked_nbytes == 20
        assert tree[1].sum() == 3


def test_a_park_waits_for_other_streams_and_is_refused_in_a_capture(gpu):
    tensor, side = torch.zeros(MIB, device=gpu), torch.cuda.Stream()
    torch.cuda.synchronize()
    with torch.cuda.stream(side):
        stall()
        tensor.fill_(3)
    ferry.park(tensor).resume()
    assert tensor.eq(3).all()
    with torch.cuda.graph(torch.cuda.CUDAGraph()):
        tensor.add_(1)
        with pytest.raises(TypeError, match="capture"):
            ferry.park(tensor)
