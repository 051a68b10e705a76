"""Training an adapter on a streamed model."""

import copy
import functools
import inspect

import pytest
import torch
from architectures import least_budget, save
from support import assert_same, assert_same_dicts
from torch import nn
from torch.utils.checkpoint import checkpoint

import tensorferry as ferry
from tensorferry._torch.streaming import ring
from tensorferry.torch import from_pretrained, stream_layers

WIDTH, DEPTH = 128, 6
BUDGET = 400_000  # two buffers and the adapters


class Adapted(nn.Module):
    def __init__(self):
        super().__init__()
        self.up = nn.Linear(WIDTH, WIDTH).requires_grad_(False)
        self.down = nn.Linear(WIDTH, WIDTH).requires_grad_(False)
        self.shift = nn.Parameter(torch.randn(WIDTH))

    def forward(self, x):
        return x + self.down(self.up(x + self.shift).tanh())


@pytest.fixture
def nets(device):
    net = nn.Sequential(*(Adapted() for _ in range(DEPTH)))
    return net, copy.deepcopy(net).to(device)


def gradients(model):
    found = {name: p.grad for name, p in model.named_parameters() if p.requires_grad}
    assert found
    return found


def loss_of(net, device, is_reentrant=None):
    x = torch.linspace(-1, 1, 3 * WIDTH, device=device).view(3, WIDTH).requires_grad_()
    for layer in net:
        x = layer(x) if is_reentrant is None else checkpoint(layer, x, use_reentrant=is_reentrant)
    return x.square().sum()


def test_selective_checkpointing_gives_the_same_gradients(nets, device):
    contexts = getattr(torch.utils.checkpoint, "create_selective_checkpoint_contexts", None)
    if contexts is None:
        pytest.skip("this PyTorch has no selective checkpointing")
    saving = functools.partial(contexts, [torch.ops.aten.addmm.default])
    how = {"use_reentrant": False, "context_fn": saving}
    if "respect_saved_tensors_hooks" in inspect.signature(checkpoint).parameters:
        how["respect_saved_tensors_hooks"] = False
    with stream_layers(nets[0], BUDGET, device, train=True):
        for net in nets:
            x = torch.linspace(-1, 1, 3 * WIDTH, device=device).view(3, WIDTH)
            for layer in net:
                x = checkpoint(layer, x, **how)
            x.square().sum().backward()
        assert_same_dicts(*map(gradients, nets))


@pytest.mark.parametrize("is_reentrant", [None, False, True])
def test_steps_give_the_same_bits_from_two_buffers(nets, device, is_reentrant, monkeypatch):
    optimizers = [torch.optim.SGD([layer.shift for layer in net], 0.01) for net in nets]
    fills, fill = [], ring.Ring._fill
    monkeypatch.setattr(ring.Ring, "_fill", lambda *args: fills.append(1) or fill(*args))
    monkeypatch.delattr(ring.Ring, "fetch")  # which is for a block that finds no free buffer
    with stream_layers(nets[0], BUDGET, device, train=True) as stream:
        assert stream.device_bytes <= BUDGET
        for _ in range(3):
            fills.clear()
            for net, optimizer in zip(nets, optimizers, strict=True):
                optimizer.zero_grad()
                loss_of(net, device, is_reentrant).backward()
                optimizer.step()
            assert_same_dicts(*map(gradients, nets))
        assert DEPTH < len(fills) <= 2 * DEPTH  # no guess is wrong any more
    assert_same_dicts(*(net.state_dict() for net in nets))


@pytest.mark.skipif(
    not hasattr(torch._C._autograd, "_top_saved_tensors_default_hooks"), reason="PyTorch is too old"
)
def test_gradient_checkpointing_still_drops_activations(nets, device):
    runs = []
    nets[0][2].up.register_forward_hook(lambda *_: runs.append(1))
    with stream_layers(nets[0], BUDGET, device, train=True):
        loss_of(nets[0], device, is_reentrant=False).backward()
    assert len(runs) == 2


def test_second_derivatives_and_a_graph_that_is_used_twice(nets, device):
    with stream_layers(nets[0], BUDGET, device, train=True):
        for net in nets:
            loss = loss_of(net, device)
            [first] = torch.autograd.grad(loss, net[0].shift, create_graph=True)
            (loss + first.square().sum()).backward()
        assert_same_dicts(*map(gradients, nets))


def test_changes_between_the_passes_are_errors(nets, device):
    net = nets[0]
    with stream_layers(net, BUDGET, device, train=True):
        loss = loss_of(net, device)
        net[1].up.weight.mul_(2)
        with pytest.raises(ferry.Error, match=r"1\.up\.weight.* was written between"):
            loss.backward()
        net[2].up.register_forward_hook(lambda _, __, output: output.sigmoid().mul_(2))
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            loss_of(net, device).backward()
        loss = loss_of(net, device)
    with pytest.raises(ferry.Error, match="undone before the backward pass"):
        loss.backward()


def test_an_adapter_in_the_checkpoint_of_a_meta_module(nets, device):
    ferry.save(nets[1], "net.safetensors")
    net = nets[0].to("meta")
    with stream_layers(
        net, BUDGET, device, checkpoint="net.safetensors", host_budget=0, train=True
    ):
        for model in (net, nets[1]):
            loss_of(model, device).backward()
        assert_same_dicts(gradients(net), gradients(nets[1]))
    assert_same(net[0].shift, nets[1][0].shift)


@pytest.mark.parametrize("is_checkpointed", [False, True])
@pytest.mark.parametrize(("name", "targets"), [("llama", "all-linear"), ("t5", ["q", "v"])])
def test_lora_on_a_pretrained_model(device, name, targets, is_checkpointed):
    peft = pytest.importorskip("peft")
    cls, inputs = save(name, num_hidden_layers=4)
    ids, budget = inputs["input_ids"].to(device), least_budget(cls, "model", device) * 2
    streamed = from_pretrained(cls, "model", device=device, budget=budget, host_budget="30kB")
    assert streamed.layer_stream.checkpoint_bytes > 0
    found = []
    for base in (streamed, cls.from_pretrained("model").to(device)):
        torch.manual_seed(0)
        base.set_attn_implementation("eager")  # whose backward pass is deterministic on a GPU
        if is_checkpointed:
            base.gradient_checkpointing_enable()
        config = peft.LoraConfig(target_modules=targets, init_lora_weights=False, lora_dropout=0.1)
        model = peft.get_peft_model(base, config).train()
        for _ in range(2):
            model(input_ids=ids, labels=ids).loss.backward()
        model.save_pretrained(f"adapter{len(found)}")
        found.append(gradients(model))
    assert_same_dicts(*found)
    assert_same_dicts(ferry.load("adapter0"), ferry.load("adapter1"))


def test_blocks_that_are_compiled_later_are_trained_alike(nets, device, monkeypatch):
    torch.compiler.reset()
    monkeypatch.delattr(ring.Ring, "fetch")  # so the graphs must not keep the buffers
    with stream_layers(nets[0], BUDGET, device, train=True):
        for net in nets:
            for layer in net:
                layer.compile(backend="aot_eager")
            loss_of(net, device).backward()
        assert_same_dicts(*map(gradients, nets))
