"""Layer streaming. On the CPU device, the budget is of host memory."""

import copy
import re
import threading

import pytest
import torch
from support import assert_same, assert_same_dicts, stall
from torch import nn

import tensorferry as ferry
from tensorferry.torch import stream_layers

WIDTH = 256
LAYER_BYTES = 4 * WIDTH * (WIDTH + 1)


class Positions(nn.Module):
    def __init__(self):
        super().__init__()
        self.table = nn.Parameter(torch.randn(WIDTH, WIDTH))

    def forward(self, count):
        return self.table[:count]


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.gain = nn.Parameter(torch.rand(WIDTH))
        self.register_buffer("shift", torch.rand(WIDTH))
        self.positions = Positions()
        self.embed = nn.Embedding(WIDTH, WIDTH)
        self.layers = nn.ModuleList(nn.Linear(WIDTH, WIDTH) for _ in range(8))
        self.layers[3].weight = nn.Parameter(torch.randn(WIDTH, WIDTH).T / 16)
        self.head = nn.Linear(WIDTH, WIDTH, bias=False)
        self.head.weight = self.embed.weight

    def forward(self, ids, order=range(8), between=int):
        positions = self.positions(len(ids))
        x = self.embed(ids) * self.gain + self.shift
        for index in order:
            x = self.layers[index](x).tanh()
            between()
        return {"logits": self.head(x + positions)}


@pytest.fixture
def net():
    return Net()


def expect_same_logits(net, reference, device, **how):
    ids = torch.randint(WIDTH, (5,), device=device)
    with torch.inference_mode():
        assert_same(net(ids, **how)["logits"], reference(ids, **how)["logits"])


def minimum_for(net, device, **how):
    with pytest.raises(ferry.Error, match="the minimum is") as refusal:
        stream_layers(net, LAYER_BYTES - 1, device, **how)
    return int(re.search(r"minimum is (\d+)", str(refusal.value))[1])


@pytest.mark.parametrize("layers", [0, 2, 5, 20])
@pytest.mark.parametrize("compress", [True, False])
def test_any_budget_and_any_order_of_blocks(net, device, layers, compress):
    reference = copy.deepcopy(net).to(device)
    minimum = minimum_for(net, device)
    assert minimum < 2.1 * LAYER_BYTES
    budget = minimum + layers * LAYER_BYTES
    with stream_layers(net, budget, device, compress=compress) as stream:
        assert stream.device_bytes <= budget
        assert (stream.streamed_bytes == 0) == (layers == 20)
        assert stream.resident_bytes > (layers - 4) / 2 * LAYER_BYTES
        for order in (range(8), range(8), [7, 2, 2, 5, 0, 2], [], range(0, 8, 2), range(8)):
            expect_same_logits(net, reference, device, order=order)


def test_undo_gives_back_the_same_parameters(net, device):
    net.layers[1].to(device)
    net.gain.requires_grad_(False)
    before = {name: (p, p.device, p.stride()) for name, p in net.named_parameters()}
    state = copy.deepcopy(net.state_dict())
    stream = stream_layers(net, 5 * LAYER_BYTES, device)
    assert all(p.device.type == device and not p.requires_grad for p in net.parameters())
    with pytest.raises(ferry.Error, match="streamed already"):
        stream_layers(nn.Sequential(net), "1GB", device)
    stream.undo()
    stream.undo()
    for name, p in net.named_parameters():
        assert p is before[name][0]
        assert (p.device, p.stride(), p.requires_grad) == (*before[name][1:], name != "gain")
    assert net.head.weight is net.embed.weight
    assert net.shift.is_cpu
    assert not any("forward" in vars(module) for module in net.modules())
    contiguous = [{n: x.contiguous() for n, x in d.items()} for d in (net.state_dict(), state)]
    assert_same_dicts(*contiguous)


@pytest.mark.parametrize("failure", [ValueError, KeyboardInterrupt])
def test_an_exception_inside_a_block(net, device, failure):
    class Trap:
        @classmethod
        def __torch_function__(cls, *_, **__):
            raise failure

    reference = copy.deepcopy(net).to(device)
    with stream_layers(net, minimum_for(net, device), device):
        for layer in net.layers[2:5]:
            with pytest.raises(failure):
                layer(Trap())
            assert "streamed" in repr(layer.weight)
        expect_same_logits(net, reference, device)


def test_streamed_weights_are_frozen_and_say_so(net, device):
    with stream_layers(net, minimum_for(net, device), device):
        weight = net.layers[0].weight
        assert (weight.shape, weight.dtype) == ((WIDTH, WIDTH), torch.float32)
        x = torch.ones(WIDTH, device=device, requires_grad=True)
        for ask in (
            net.requires_grad_,
            lambda: setattr(weight, "requires_grad", True),
            net(torch.arange(3, device=device))["logits"].sum().backward,
            net.layers[0](x).sum().backward,
        ):
            with pytest.raises(RuntimeError, match="streamed weights are frozen"):
                ask()
        with pytest.raises(ferry.Error, match=r'"layers\.0\.weight" is streamed.*resident='):
            weight @ x


def test_choosing_blocks_and_residents(net, device):
    reference = copy.deepcopy(net).to(device)
    how = {"blocks": net.layers, "resident": ["layers.7", "layers.0.bias"]}
    with stream_layers(net, minimum_for(net, device, **how), device, **how):
        for name in ("head.weight", "layers.7.weight", "layers.0.bias"):
            assert_same(net.get_parameter(name), reference.get_parameter(name))
        expect_same_logits(net, reference, device)
    for wrong, words in (({"resident": "layer"}, "'layer'"), ({"blocks": [nn.ReLU()]}, "no part")):
        with pytest.raises(ferry.Error, match=words):
            stream_layers(net, "1GB", device, **wrong)
    with pytest.raises(ferry.Error, match="meta device"):
        stream_layers(net.to("meta"), "1GB", device)


def test_a_failure_to_start_leaves_the_module_whole(net, device):
    state = copy.deepcopy(net.state_dict())
    ferry.trim()
    ferry.configure(pinned_cap_bytes=3 * LAYER_BYTES)
    try:
        with pytest.raises(MemoryError, match="pinned pool"):
            stream_layers(net, 3 * LAYER_BYTES, device)
    finally:
        ferry.configure(pinned_cap_bytes=0)
    assert all(torch.equal(x, state[name]) for name, x in net.state_dict().items())


def test_threads_take_turns(net, device):
    reference = copy.deepcopy(net).to(device)
    done = []

    def run():
        for _ in range(10):
            expect_same_logits(net, reference, device)
        done.append(True)

    with stream_layers(net, 4 * LAYER_BYTES, device):
        threads = [threading.Thread(target=run) for _ in range(3)]
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join()
    assert len(done) == 3


def test_a_buffer_is_not_refilled_under_a_slow_stream(net, gpu):
    reference = copy.deepcopy(net).to(gpu)
    with stream_layers(net, 4 * LAYER_BYTES, gpu), torch.cuda.stream(torch.cuda.Stream()):
        for _ in range(3):
            expect_same_logits(net, reference, gpu, between=lambda: stall(3))


def test_a_transformers_model_in_its_budget(device):
    transformers = pytest.importorskip("transformers")
    width, layers = (1024, 12) if device == "cuda" else (64, 6)
    config = transformers.LlamaConfig(
        vocab_size=2000,
        hidden_size=width,
        intermediate_size=3 * width,
        num_hidden_layers=layers,
        num_attention_heads=4,
        tie_word_embeddings=True,
    )
    with torch.device(device):
        model = transformers.LlamaForCausalLM(config).bfloat16().eval()
    ids = torch.randint(2000, (1, 16), device=device)
    with torch.no_grad():
        wanted = model(ids).logits, model.generate(ids, max_new_tokens=4, do_sample=False)
    budget = sum(p.nbytes for p in model.parameters()) // 2

    model.cpu()
    if device == "cuda":
        ferry.warm_up(device)
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats()
        allocated, free = torch.cuda.memory_allocated(), torch.cuda.mem_get_info()[0]
    with stream_layers(model, budget, device) as stream, torch.no_grad():
        assert stream.streamed_bytes > budget * 0.7
        assert_same(model(ids).logits, wanted[0])
        assert torch.equal(model.generate(ids, max_new_tokens=4, do_sample=False), wanted[1])
        if device == "cuda":
            assert torch.cuda.max_memory_allocated() - allocated <= budget
            assert free - torch.cuda.mem_get_info()[0] <= budget
