"""Layer streaming. On the CPU device, the budget is of host memory."""

import copy
import pickle
import re
import threading
import weakref

import pytest
import torch
from support import assert_same, assert_same_dicts, stall
from torch import nn
from torch.fx.experimental.proxy_tensor import make_fx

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
        stream_layers(net, 1, device, **how)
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
    assert all(p.device.type == device for p in net.parameters())
    stream.undo()
    with stream_layers(net, "1GB", device):
        stream.undo()
        for overlapping in (nn.Sequential(net), net.layers):
            with pytest.raises(ferry.Error, match="streamed already"):
                stream_layers(overlapping, "1GB", device)
    for name, p in net.named_parameters():
        assert p is before[name][0]
        assert (p.device, p.stride(), p.requires_grad) == (*before[name][1:], name != "gain")
    assert net.head.weight is net.embed.weight
    assert net.shift.is_cpu
    assert not any({"forward", "_apply"} & vars(module).keys() for module in net.modules())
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
            (weight @ x).sum().backward,
        ):
            with pytest.raises(RuntimeError, match="streamed weights are frozen"):
                ask()
    with stream_layers(net, "1GB", device), pytest.raises(RuntimeError, match="are frozen"):
        net.layers[0](x).sum().backward()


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


class Scaled(nn.Linear):
    def forward(self, x):
        return super().forward(x) * getattr(self.weight, "scale", 1)


def scaled():
    layer = Scaled(64, 64)
    layer.weight.scale = 2
    return layer


def stack(make):
    return nn.Sequential(*(make() for _ in range(4)))


def sharing():
    shared = nn.Linear(64, 64)
    model = nn.Sequential(shared, *(nn.Linear(64, 64) for _ in range(3)))
    for layer in model[1:]:
        layer.shared = shared
        layer.register_forward_pre_hook(lambda module, inputs: module.shared(*inputs))
    return model


def linear():
    return nn.Linear(64, 64)


@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.parametrize(
    "make",
    [
        lambda: stack(linear),
        lambda: stack(scaled),
        lambda: stack(lambda: nn.utils.weight_norm(linear())),
        lambda: stack(lambda: nn.utils.parametrizations.weight_norm(linear())),
        sharing,
    ],
    ids=["plain", "attributes", "hooks", "parametrized", "nested"],
)
@pytest.mark.parametrize("mode", [torch.no_grad, torch.enable_grad])
def test_layers_choose_the_same_kernels_and_see_the_same_weights(device, make, mode):
    model = make().to(device)
    x = torch.randn(3, 7, 64, device=device).transpose(0, 1)  # matmul asks for requires_grad
    with mode():
        wanted = model(x).detach()
        for budget in (minimum_for(model, device), "1GB"):
            with stream_layers(model, budget, device):
                assert torch.equal(model(x), wanted)


@pytest.mark.filterwarnings("ignore:.*nested tensors")
def test_an_encoder_keeps_its_fast_path(device):
    layer = nn.TransformerEncoderLayer(64, 4, 64, batch_first=True)
    model = nn.TransformerEncoder(layer, 3).to(device).eval()
    x = torch.randn(2, 3, 64, device=device)
    padding = torch.tensor([[False, False, False], [False, True, True]], device=device)
    with torch.no_grad():
        wanted = model(x, src_key_padding_mask=padding)
    with stream_layers(model, minimum_for(model, device), device):
        with torch.no_grad():
            assert torch.equal(model(x, src_key_padding_mask=padding), wanted)
        assert torch.equal(model.requires_grad_(False)(x, src_key_padding_mask=padding), wanted)


@pytest.mark.filterwarnings("ignore::FutureWarning")
def test_transforms_work_and_traces_are_refused(device):
    model, x = stack(linear).to(device), torch.randn(2, 64, device=device)

    @torch.no_grad()
    def transform():
        outside = torch.vmap(lambda row: model(row) @ model[0].weight)(x)
        return torch.stack([outside, *torch.func.jvp(model, (x,), (x,))])

    wanted = transform()
    with stream_layers(model, minimum_for(model, device), device):
        assert torch.equal(transform(), wanted)
        with pytest.raises(ferry.Error, match="cannot be traced"):
            make_fx(model)(x)


def test_tensors_that_cannot_be_offloaded_stay_resident(device):
    class Mixing(nn.Linear):
        def __init__(self):
            super().__init__(64, 64)
            self.mix = nn.Parameter(torch.eye(64).to_sparse() * 2)
            self.none = nn.Parameter(torch.empty(0, 3))
            self.register_buffer("mask", torch.eye(64).to_sparse())

        def forward(self, x):
            return super().forward(x) @ (self.mix * self.mask).to_dense() + self.none.sum()

    model, x = stack(Mixing), torch.randn(2, 64, device=device)
    with torch.no_grad():
        with stream_layers(model, minimum_for(model, device), device):
            got = model(x)
        assert model[0].mix.is_cpu
        assert torch.equal(got, model.to(device)(x))


@pytest.mark.filterwarnings("ignore::FutureWarning", "ignore::DeprecationWarning")
def test_torchscript_blocks(device):
    model = stack(lambda: torch.jit._script.script(linear())).to(device)
    x = torch.randn(2, 64, device=device)
    with torch.no_grad():
        wanted = model(x)
        for budget in (minimum_for(model, device), "1GB"):
            with stream_layers(model, budget, device):
                assert torch.equal(model(x), wanted)
                assert torch.equal(model(x), wanted)
            assert torch.equal(model(x), wanted)


def test_a_recurrent_layer_gives_the_same_bits(device):
    model = nn.ModuleList(nn.LSTM(64, 64) for _ in range(3)).to(device)
    x = torch.randn(2, 64, device=device)
    run = torch.no_grad()(lambda: torch.stack([layer(x)[0] for layer in model]))
    wanted = run()
    for budget in (minimum_for(model, device), "1GB"):
        with stream_layers(model, budget, device):
            assert torch.equal(run(), wanted)
            assert torch.equal(run(), wanted)
        assert torch.equal(run(), wanted)


def test_autocast_keeps_no_casts_of_streamed_weights():
    class Casts(torch.utils._python_dispatch.TorchDispatchMode):
        count = 0

        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            self.count += func is torch.ops.aten._to_copy.default and args[0].shape == (64, 64)
            return func(*args, **(kwargs or {}))

    model = stack(linear)
    stream = stream_layers(model, minimum_for(model, "cpu"), "cpu")
    with stream, torch.no_grad(), torch.autocast("cpu"), Casts() as casts:
        model(model(torch.ones(1, 64)))
    assert casts.count == 8


def test_a_module_made_in_inference_mode(device):
    with torch.inference_mode():
        model, x = stack(linear).to(device), torch.randn(3, 7, 64, device=device).transpose(0, 1)
        wanted = model(x)
    for budget in (minimum_for(model, device), "1GB"):
        with torch.no_grad():
            with stream_layers(model, budget, device):
                assert torch.equal(model(x), wanted)
            assert torch.equal(model(x), wanted)


@pytest.mark.parametrize("budget", [4 * LAYER_BYTES, "1GB"])
def test_casts_moves_and_copies_are_refused_whole(net, device, budget):
    reference = copy.deepcopy(net).to(device)
    with stream_layers(net, budget, device):
        with torch.inference_mode():
            assert net.to(device).float() is net
        for change in (
            net.half,
            net.layers.double,
            lambda: nn.Sequential(net).to("meta"),
            lambda: copy.deepcopy(net),
            lambda: pickle.dumps(net),
        ):
            with pytest.raises(ferry.Error, match="undo the streaming"):
                change()
        expect_same_logits(net, reference, device)
    expect_same_logits(net.to(device), reference, device)


def test_undo_frees_the_memory_that_a_recurrent_layer_has_seen():
    model = nn.ModuleList(nn.LSTM(64, 64) for _ in range(3))
    seen = []
    model[0].register_forward_hook(
        lambda layer, *_: seen.append(weakref.ref(layer.weight_ih_l0.untyped_storage()))
    )
    with stream_layers(model, minimum_for(model, "cpu"), "cpu"), torch.no_grad():
        model[0](torch.ones(2, 64))
        assert seen[0]() is not None
    assert seen[0]() is None


def test_a_failed_upload_or_undo_can_be_tried_again(net, monkeypatch):
    def fail(*_, **__):
        raise ferry.Error("no luck")

    reference = copy.deepcopy(net)
    with stream_layers(net, minimum_for(net, "cpu"), "cpu") as stream:
        with monkeypatch.context() as patch:
            patch.setattr(ferry.Ticket, "result", fail)
            with pytest.raises(ferry.Error, match="no luck"):
                net.positions(3)
        expect_same_logits(net, reference, "cpu")

        allocations = iter([torch.empty_like] * 3)
        with monkeypatch.context() as patch:
            patch.setattr(torch, "empty_like", lambda *a, **k: next(allocations, fail)(*a, **k))
            with pytest.raises(ferry.Error, match="no luck"):
                stream.undo()
        with pytest.raises(ferry.Error, match="undo the streaming"):
            net(torch.arange(3))
    expect_same_logits(net, reference, "cpu")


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
