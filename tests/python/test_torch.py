"""PyTorch as it is really used: strides, views, gradients, odd tensors and modules."""

import copy
import random

import numpy as np
import pytest
import torch
from support import assert_same, assert_same_dicts
from torch import nn

import tensorferry as ferry


class Tagged(torch.Tensor):
    pass


class Wrapper(torch.Tensor):
    """Keeps its values elsewhere, as DTensor does."""

    def __new__(cls, inner):
        self = cls._make_wrapper_subclass(cls, inner.shape, dtype=inner.dtype, device=inner.device)
        self.inner = inner
        return self

    @classmethod
    def __torch_dispatch__(cls, operator, types, args, kwargs=None):
        return cls(operator(args[0].inner, *args[1:], **(kwargs or {})))


def test_strides_are_kept_as_pytorch_keeps_them(device):
    last = torch.channels_last
    shapes = [(2, 3, 4, 5)]
    if torch.__version__ >= "2.10":  # older ones do not export the stride of an axis of length 1
        shapes.append((8, 4, 1, 1))
    tree = [torch.randn(shape).to(memory_format=last) for shape in shapes * 2]
    tree += [tree[0][:, :, ::2], torch.randn(3, 4).t(), torch.randn(3).expand(4, 3)]
    tree.append(torch.randn(8, 64, 32, 32).to(memory_format=last))
    there = ferry.to(tree, device, copy=True)
    for moved in (
        there,
        ferry.to(there, "cpu", copy=True),
        [ferry.to(t, device, copy=True) for t in tree],
    ):
        for result, source in zip(moved, tree, strict=True):
            assert result.stride() == torch.empty_like(source).stride()
            assert_same(result, source)


def test_results_on_the_host_have_a_storage_each(device):
    moved = ferry.to(list(torch.ones(3, 64, device=device)), "cpu", copy=True, slabs=True)
    assert all(t.untyped_storage().nbytes() == t.nbytes for t in moved)


def test_random_views_there_and_back(device):
    dice = random.Random(1)
    tree = []
    for _ in range(300):
        shape = [dice.choice([0, 1, 1, 2, 3, 8, 8, 8, 16]) for _ in range(dice.randrange(4))]
        whole = torch.randint(100, shape).to(dice.choice([torch.uint8, torch.half, torch.float64]))
        part = whole[tuple(slice(dice.randrange(2), None, dice.choice([1, 1, 2])) for _ in shape)]
        tree += [part.permute(dice.sample(range(len(shape)), len(shape))), whole + 1]
    there = ferry.to(tree, device, copy=True, slabs=True)
    for up, down, source in zip(there, ferry.to(there, "cpu", copy=True), tree, strict=True):
        assert up.data_ptr() % 16 == 0
        assert_same(up, source)
        assert_same(down, source)


def test_conjugate_and_negative_views(device):
    z = torch.randn(4, 3, dtype=torch.complex64)
    for view in (z.conj(), z.conj().imag, z.cdouble().conj().t()):
        assert_same(ferry.to(view, device, copy=True), view)
        assert_same(ferry.to([view], device, copy=True)[0], view)
        assert_same(
            ferry.copy(torch.empty(view.shape, dtype=view.dtype, device=device), view), view
        )
    target = torch.zeros_like(z, device=device)
    ferry.copy(target.conj(), z)
    assert_same(target, z.conj())
    ferry.copy_async(target.conj().imag, z.real).result()
    assert_same(target.imag, -z.real)
    ferry.save({"z": z.conj()}, "z.safetensors")
    assert_same(ferry.load("z.safetensors")["z"], z.conj())


@pytest.mark.parametrize("size", [1024, 100])
def test_slabs_are_small_and_their_tensors_independent(gpu, size):
    tree = list(torch.randn(9000, size))
    moved = ferry.to(tree, gpu, copy=True, slabs=True)
    storages = {t.untyped_storage().data_ptr(): t.untyped_storage().nbytes() for t in moved}
    assert 1 < len(storages) < 20 and max(storages.values()) <= 4 << 20
    assert_same(torch.stack(moved), torch.stack(tree))

    weight = torch.ones(size, device=gpu, requires_grad=True)
    loss = (weight * moved[0]).sum()
    moved[1].add_(1)
    loss.backward()
    assert moved[2].requires_grad_().is_leaf and moved[2]._base is None

    parameters = [nn.Parameter(t, requires_grad=False) for t in tree[:9]]
    for own in (
        ferry.to(tree[:9], gpu, copy=True),
        ferry.to(parameters, gpu, copy=True, slabs=True),
    ):
        assert all(t.untyped_storage().nbytes() == t.nbytes for t in own)


def test_a_gradient_passes_through_a_move(device):
    x = torch.randn(3, requires_grad=True)
    moved = ferry.to({"x": x, "square": x * x, "again": x}, device, dtype="float64")
    total = moved["x"].sum() + moved["again"].sum() + moved["square"].sum()
    (gradient,) = torch.autograd.grad(total, x, create_graph=True)
    torch.testing.assert_close(gradient, 2 + 2 * x)
    assert_same(torch.autograd.grad(gradient.sum(), x)[0], torch.full((3,), 2.0))
    assert ferry.to(x, device, copy=True).grad_fn is not None
    assert ferry.to_async(x, device, copy=True).result().grad_fn is not None
    with torch.no_grad():
        assert not ferry.to(x, device, copy=True).requires_grad
    with torch.autograd.forward_ad.dual_level():
        dual = torch.autograd.forward_ad.make_dual(x.detach(), torch.ones(3))
        assert (
            torch.autograd.forward_ad.unpack_dual(ferry.to(dual, device, copy=True))[1] is not None
        )


def test_what_would_lose_a_gradient_is_refused():
    x = torch.ones(3, requires_grad=True)
    for call in (
        lambda: ferry.to({"x": x}, "cpu", scale=2),
        lambda: ferry.to({"x": x}, "cpu", framework="numpy"),
        lambda: ferry.copy({"x": torch.ones(3)}, {"x": x}),
        lambda: ferry.copy({"x": x}, {"x": torch.ones(3)}),
    ):
        with pytest.raises(ferry.Error, match='"x" needs a gradient'):
            call()
    with torch.no_grad():
        assert ferry.copy(x, np.zeros(3)).sum() == 0


def test_autograd_notices_a_copy_over_what_it_saved():
    weight, x = torch.ones(3, requires_grad=True), torch.ones(3)
    loss = (weight * x).sum()
    ferry.copy(x, torch.zeros(3))
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()
    with torch.inference_mode():
        assert ferry.copy(ferry.to([x, x + 1], "cpu", copy=True), [x + 2] * 2)[1][0] == 2


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_odd_tensors_move_through_pytorch(device):
    dense = torch.eye(3)
    tree = {
        "coo": dense.to_sparse(),
        "dense": dense,
        "csr": dense.to_sparse_csr(),
        "tagged": dense.as_subclass(Tagged),
        "wrapper": Wrapper(dense),
        "ids": torch.arange(3).to_sparse(),
    }
    moved = ferry.to(tree, device, dtype="float16")
    assert all(type(moved[k]) is type(t) and moved[k].layout == t.layout for k, t in tree.items())
    assert all(t.device.type == device for t in moved.values())
    assert moved.pop("ids").dtype == torch.int64
    assert_same(moved.pop("wrapper").inner, dense.half())
    for result in moved.values():
        assert_same(result.to_dense().as_subclass(torch.Tensor), dense.half())
    assert ferry.to(tree["coo"], device).is_sparse


@pytest.mark.filterwarnings("ignore")
def test_nested_and_quantized_tensors_move_through_pytorch():
    nested = torch.nested.nested_tensor([torch.ones(2), torch.ones(3)])
    quantized = torch.quantize_per_tensor(torch.ones(2), 0.5, 0, torch.qint8)
    moved = ferry.to([nested, quantized], "cpu", dtype="float16", copy=True)
    assert [part.tolist() for part in moved[0].unbind()] == [[1, 1], [1, 1, 1]]
    assert moved[0].dtype == torch.float16 and moved[1].dequantize().tolist() == [1, 1]


@pytest.mark.parametrize(
    ("make", "words"),
    [
        (lambda: torch.eye(3).to_sparse(), "sparse_coo"),
        (lambda: torch.empty(3, 3, device="meta"), "meta device"),
        (lambda: Wrapper(torch.eye(3)), "Wrapper"),
    ],
)
def test_odd_tensors_get_a_clear_error_elsewhere(make, words):
    odd, dense = {"odd": make()}, {"odd": torch.eye(3)}
    for call in (
        lambda: ferry.copy(dense, odd),
        lambda: ferry.copy(odd, dense),
        lambda: ferry.save(odd, "m"),
        lambda: ferry.to(odd, "cpu", scale=2),
    ):
        with pytest.raises(ferry.Error, match=f'"odd".*{words}'):
            call()


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.rnn = nn.Embedding(9, 4), nn.LSTM(4, 4)
        self.conv, self.norm = nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4)
        self.head = nn.Linear(4, 9)
        self.head.weight = self.embed.weight
        self.head.bias.requires_grad_(False)
        self.conv.to(memory_format=torch.channels_last)

    def forward(self, ids):
        return self.head(self.rnn(self.embed(ids))[0])


@pytest.mark.filterwarnings("error")  # such as that an RNN's weights are not flat
@pytest.mark.parametrize("is_async", [False, True])
def test_a_module_moves_in_place(device, is_async):
    model, ids = Model(), torch.tensor([[1, 2]])
    model(ids).sum().backward()
    wanted = copy.deepcopy(model).to(device, torch.float64)
    gradient, before = model.embed.weight.grad.clone(), list(model.parameters())

    call = ferry.to_async if is_async else ferry.to
    outcome = call(model, device, dtype=torch.float64)
    assert (outcome.result() if is_async else outcome) is model
    assert all(new is old for new, old in zip(model.parameters(), before, strict=True))
    assert all(type(p) is nn.Parameter and p.is_leaf and p.device.type == device for p in before)
    assert model.head.weight is model.embed.weight and not model.head.bias.requires_grad
    assert model.conv.weight.stride() == wanted.conv.weight.stride()
    assert model.norm.weight.untyped_storage().nbytes() == model.norm.weight.nbytes
    assert_same_dicts(model.state_dict(), wanted.state_dict())
    assert_same(model.embed.weight.grad, gradient.double())
    assert_same(model(ids.to(device)), wanted(ids.to(device)))


def test_a_module_changes_once_its_ticket_is_seen_to_be_done():
    model = nn.Linear(2, 2)
    with pytest.warns(RuntimeWarning, match="no effect"):
        ferry.to_async(model, "cpu", dtype="float16")
    ticket = ferry.to_async(model, "cpu", dtype="float16")
    while not ticket.done():
        assert model.weight.dtype == torch.float32
    assert model.weight.dtype == torch.float16


def test_a_module_that_cannot_move_stays_whole():
    model = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2, device="meta"))
    with pytest.raises(ferry.Error, match=r'"1\.weight".*meta device'):
        ferry.to(model, "cpu", dtype="float16")
    with pytest.raises(ferry.Error, match="must be a float"):
        ferry.to(model, "cpu", dtype="int8")
    with pytest.raises(ferry.Error, match="a device and a dtype only"):
        ferry.to(model, "cpu", scale=2)
    assert model[0].weight.dtype == torch.float32
