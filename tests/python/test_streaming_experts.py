"""Streaming mixtures of experts: those that a call does not use stay where they are."""

import copy

import pytest
import torch
from architectures import assert_same_models, least_budget, outputs, save
from support import assert_same, assert_same_dicts
from test_streaming import minimum_for
from torch import nn

from tensorferry._torch.streaming import ring
from tensorferry.torch import from_pretrained, stream_layers

COUNT = 16
MANY = {"num_hidden_layers": 4, "num_local_experts": COUNT}


@pytest.fixture
def fills(monkeypatch):
    """Notes each upload's block and choice. What it leaves out of its buffer is NaN."""
    noted, fill = [], ring.Ring._fill

    def poison_and_fill(self, buffer, block, choice=None):
        self._abandon_reads(buffer)
        self._abandon_uploads(buffer)
        buffer.memory.fill_(255).sum().item()
        noted.append((block, choice))
        fill(self, buffer, block, choice)

    monkeypatch.setattr(ring.Ring, "_fill", poison_and_fill)
    return noted


def token(number=5):
    return {"input_ids": torch.tensor([[number]])}


def load_aligned(cls, device, **how):
    """Weights that are mapped from a file are unaligned, and some kernels then round otherwise."""
    return copy.deepcopy(cls.from_pretrained("model", **how)).to(device)


def load_both(device, name="mixtral", host_budget=None, **how):
    cls, _ = save(name, **MANY)
    wanted = load_aligned(cls, device, **how)
    budget = least_budget(cls, "model", device, **how) * 5 // 2
    how |= {"budget": budget, "host_budget": host_budget}
    return from_pretrained(cls, "model", device=device, **how), wanted


@pytest.mark.parametrize("host_budget", [None, 0])
@pytest.mark.parametrize(
    ("name", "way"), [("mixtral", "grouped_mm"), ("mixtral", "eager"), ("gpt_oss", "batched_mm")]
)
def test_one_token_brings_in_only_its_experts(device, fills, name, way, host_budget):
    if way == "grouped_mm" and not hasattr(nn.functional, "grouped_mm"):
        pytest.skip("PyTorch is too old")
    model, wanted = load_both(
        device, name, host_budget, experts_implementation=way, dtype="bfloat16"
    )
    prompt = {"input_ids": torch.randint(3, 99, (1, COUNT + 1))}
    for inputs in (prompt, token(5), prompt, token(6), token(7)):
        fills.clear()
        assert_same_dicts(outputs(model, inputs), outputs(wanted, inputs))
    choices = [choice for block, choice in fills if block.is_fused]
    assert len(choices) >= 3 and all(len(choice.experts) == 2 for choice in choices)
    assert_same_models(model, wanted)


def test_only_the_chosen_bytes_are_read_from_a_server(device, isolated, server, tmp_path):
    cls, _ = save("mixtral", **MANY, intermediate_size=512)
    server.publish(tmp_path / "model/model.safetensors", at="/m")
    url, how = f"{server.url}/m/model.safetensors", {"config": "model", "host_budget": 0}
    budget = least_budget(cls, url, device, **how) * 5 // 2
    model = from_pretrained(cls, url, device=device, budget=budget, **how)
    wanted = outputs(load_aligned(cls, device), token())
    for _ in range(2):
        server.sent.clear()
        assert_same_dicts(outputs(model, token()), wanted)
    assert 0 < sum(server.sent) < model.layer_stream.checkpoint_bytes / 6


def test_whatever_else_uses_the_experts_gets_them_all(device, fills):
    model, wanted = load_both(device)
    sums = []
    for each in (model, wanted):
        first, second = (layer.mlp.experts for layer in each.model.layers[:2])
        first.register_forward_hook(lambda m, *_: sums.append(m.down_proj.sum()))
        second.act_fn.register_forward_hook(lambda *_, m=second: sums.append(m.down_proj.sum()))
        with torch.no_grad():
            second.gate_up_proj[3:] *= 2
    assert_same_models(model, wanted, token())
    assert_same(sums[0], sums[len(sums) // 4])


def test_an_interrupted_call_leaves_no_partial_weights(device, fills, monkeypatch):
    def interrupt(self, _):
        kept.append(self.down_proj)
        raise KeyboardInterrupt

    (model, wanted), kept = load_both(device), []
    outputs(model, token())
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(type(model.model.layers[0].mlp.experts), "_apply_gate", interrupt)
        outputs(model, token())
    assert_same_models(model, wanted, token(6))


@pytest.mark.parametrize("is_on_experts", [False, True])
def test_an_adapter_is_trained_through_the_experts(device, is_on_experts):
    peft = pytest.importorskip("peft")
    targets = {"target_parameters": ["experts.down_proj"]} if is_on_experts else {}
    config = peft.LoraConfig(target_modules=["q_proj"], init_lora_weights=False, **targets)
    gradients, ids = [], torch.tensor([[5, 6]], device=device)
    for base in load_both(device):
        torch.manual_seed(0)
        model = peft.get_peft_model(base, copy.deepcopy(config))
        model(ids, labels=ids).loss.backward()
        gradients.append({n: p.grad for n, p in model.named_parameters() if p.requires_grad})
    assert_same_dicts(*gradients)


class Listed(nn.Module):
    def __init__(self):
        super().__init__()
        self.mix = nn.Linear(64, 64)
        self.experts = nn.ModuleList(nn.Linear(64, 64) for _ in range(COUNT))

    def forward(self, x, chosen):
        return sum(self.experts[index](self.mix(x)) for index in chosen).tanh()


def test_experts_that_are_modules_come_in_when_they_are_called(device, fills):
    layers = nn.ModuleList(Listed() for _ in range(3))
    reference, x = copy.deepcopy(layers).to(device), torch.randn(2, 64, device=device)
    with stream_layers(layers, 7 * minimum_for(layers, device), device), torch.no_grad():
        for chosen in (range(COUNT), [3, 9], [7, 12], [1, 14]):
            fills.clear()
            for layer, resident in zip(layers, reference, strict=True):
                assert_same(layer(x, chosen), resident(x, chosen))
    assert 0 < len(fills) <= 2 * len(layers)
