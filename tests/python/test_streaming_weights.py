"""Reading, keeping, saving and changing the weights of a streamed module."""

import contextlib
import copy
import ctypes
import pickle
import types
from pathlib import Path

import pytest
import safetensors.torch
import torch
from torch import nn

import tensorferry as ferry
from tensorferry._torch.streaming import store
from tensorferry.torch import save_file, stream_layers

WIDTH = 128
LAYER_BYTES = 4 * WIDTH * (WIDTH + 1)
ONE_BUFFER, TWO_BUFFERS, ALL_RESIDENT = int(2.1 * LAYER_BYTES), 5 * LAYER_BYTES, "1GB"
BUDGETS = pytest.mark.parametrize("budget", [ONE_BUFFER, TWO_BUFFERS, ALL_RESIDENT])
MODES = pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode, torch.enable_grad])


def layers(kind=nn.Linear):
    return nn.Sequential(*(kind(WIDTH, WIDTH) for _ in range(8)))


def assert_values(got, wanted):
    assert got.keys() == wanted.keys()
    for name, tensor in wanted.items():
        assert got[name].dtype == tensor.dtype
        assert torch.equal(got[name].cpu(), tensor.cpu()), name


def expect_as_resident(model, budget, device, use):
    """`use` gives the same tensors with and without streaming, and leaves the same weights."""
    x = torch.randn(3, 7, WIDTH, device=device).transpose(0, 1)
    reference = copy.deepcopy(model).to(device)
    wanted = [use(reference, x).detach().clone() for _ in range(3)]
    with stream_layers(model, budget, device):
        for tensor in wanted:
            assert torch.equal(use(model, x), tensor)
        assert_values(model.state_dict(), reference.state_dict())
    assert_values(model.state_dict(), reference.state_dict())
    assert all(type(parameter) is nn.Parameter for parameter in model.parameters())


# Saving


@pytest.mark.filterwarnings("ignore:TypedStorage")
@pytest.mark.parametrize("budget", [ONE_BUFFER, ALL_RESIDENT])
@pytest.mark.parametrize("save", [ferry.save, save_file, safetensors.torch.save_file])
def test_a_save_has_the_true_values_or_is_refused(device, budget, save):
    model, path = layers(), Path("weights.safetensors")
    earlier, wanted = dict(model.named_parameters()), copy.deepcopy(model.state_dict())
    save(earlier, path)
    with stream_layers(model, budget, device):
        for tensors in (earlier, model.state_dict(), {n: p.data for n, p in earlier.items()}):
            with contextlib.suppress(ferry.Error):
                save(tensors, path)
            assert_values(ferry.load(path), wanted)


@BUDGETS
def test_pickles_and_copies_have_the_true_values(device, budget):
    model = layers()
    model[7].half()
    earlier, wanted = dict(model.named_parameters()), copy.deepcopy(model.state_dict())
    with stream_layers(model, budget, device):
        for tensors in (earlier, model.state_dict()):
            torch.save(tensors, "weights.pt")
            assert_values(torch.load("weights.pt", weights_only=True), wanted)
            assert_values(copy.deepcopy(tensors), wanted)
        assert len(pickle.dumps(model[0].bias)) < LAYER_BYTES / 8
        assert model[0].bias.tolist() == wanted["0.bias"].tolist()
        state = model.state_dict()
    assert all(type(tensor) is torch.Tensor for tensor in state.values())
    assert_values(state, wanted)


def test_a_module_outside_shares_a_parameter(device):
    model, outside = layers(), nn.Linear(WIDTH, WIDTH, bias=False)
    outside.weight, x = model[0].weight, torch.randn(2, WIDTH, device=device)
    wanted = nn.functional.linear(x, outside.weight.to(device))
    with stream_layers(model, ONE_BUFFER, device):
        assert torch.equal(outside(x), wanted)
        with pytest.raises(ferry.Error, match="streamed already"):
            stream_layers(outside, ALL_RESIDENT, device)


# Using a weight outside its block

USES = {
    "linear": lambda m, x: nn.functional.linear(m(x).transpose(0, 1), m[0].weight, m[1].bias),
    "matmul": lambda m, x: x @ m[0].weight.T,
    "view": lambda m, x: m[0].weight[:3] + m(x),
    "view as input": lambda m, x: m(m[2].weight[:, :].unsqueeze(0)),
    "itself as input": lambda m, x: m(m[2].weight.contiguous()),
    "all at once": lambda m, x: torch.stack([layer.weight for layer in m]),
    "data": lambda m, x: m[0].weight.data[0] * m(x),
    "number": lambda m, x: x * m[0].bias[0].item(),
}


@MODES
@pytest.mark.parametrize("budget", [ONE_BUFFER, TWO_BUFFERS])
@pytest.mark.parametrize("use", USES)
def test_a_weight_is_used_outside_its_block(device, budget, mode, use):
    expect_as_resident(layers(), budget, device, mode()(USES[use]))


def test_a_large_weight_outside_its_block_stays_in_the_budget(gpu):
    model, x = layers(), torch.randn(1, WIDTH, device=gpu)
    with stream_layers(model, TWO_BUFFERS, gpu), torch.no_grad():
        for _ in range(2):  # the first pass allocates cuBLAS's workspace
            torch.cuda.reset_peak_memory_stats()
            before = torch.cuda.memory_allocated()
            nn.functional.linear(x, model[0].weight)
        assert torch.cuda.max_memory_allocated() - before < LAYER_BYTES / 2


def test_a_hook_that_is_added_later_reads_weights(device):
    def use(model, x):
        with model[1].register_forward_hook(lambda module, _, output: output * module.bias):
            return model(x)

    expect_as_resident(layers(), ONE_BUFFER, device, use)


def test_blocks_call_each_other_deeply(device):
    class Chain(nn.Linear):
        def forward(self, x, rest):
            return super().forward(rest[0](x, rest[1:]) if rest else x)

    expect_as_resident(layers(Chain), ONE_BUFFER, device, lambda m, x: m[0](x, list(m[1:])))


def test_a_forward_pass_can_have_an_address():
    class Kernel(nn.Module):
        def forward(self, tensor):
            return ctypes.string_at(tensor.data_ptr(), tensor.nbytes)

    model = layers()
    wanted = Kernel()(model[0].weight)
    with stream_layers(model, ONE_BUFFER, "cpu"):
        assert Kernel()(model[0].weight) == wanted
        with pytest.raises(ferry.Error, match=r'"0\.weight" is streamed'):
            model[0].weight.data_ptr()


# Keeping a view

KEEPS = {
    "view": lambda weight: weight[:3],
    "columns": lambda weight: weight[:, 1:4].T,
    "parameter": lambda weight: weight,
    "data": lambda weight: weight.data,
    "bits": lambda weight: weight.view(torch.int32),
}
CARRIERS = {
    "tuple": lambda kept: (kept,),
    "namespace": lambda kept: types.SimpleNamespace(kept=kept),
    "closure": lambda kept: lambda: kept,
}
OPENERS = {"tuple": lambda c: c[0], "namespace": lambda c: c.kept, "closure": lambda c: c()}


@MODES
@pytest.mark.parametrize("carrier", CARRIERS)
@pytest.mark.parametrize("keep", KEEPS)
def test_a_view_outlives_its_block(device, mode, keep, carrier):
    class Leaky(nn.Linear):
        def forward(self):
            return CARRIERS[carrier](KEEPS[keep](self.weight))

    @mode()
    def use(model, _):
        kept = [OPENERS[carrier](carried) for carried in [layer() for layer in model]]
        return torch.stack([tensor * tensor.stride(-1) for tensor in kept])

    expect_as_resident(layers(Leaky), TWO_BUFFERS, device, use)
    if keep == "view":
        expect_as_resident(layers(Leaky), ONE_BUFFER, device, use)


@BUDGETS
def test_a_cached_view_follows_its_weight(device, budget):
    class Caching(nn.Linear):
        def forward(self, x):
            if "transposed" not in vars(self):
                self.transposed = self.weight.T
            return x @ self.transposed

    @torch.no_grad()
    def use(model, x):
        model[0].weight.mul_(1.5)
        return model(x)

    expect_as_resident(layers(Caching), budget, device, use)


def test_a_graph_that_outlives_a_block_keeps_no_weights(device):
    class Caching(nn.Linear):
        def forward(self, x):
            self.cache = super().forward(x)
            addresses.add(self.weight.data_ptr())
            return self.cache

    model, addresses = layers(Caching), set()
    with stream_layers(model, int(1.05 * LAYER_BYTES) * (1 + (device == "cuda")), device):
        model(torch.ones(WIDTH, device=device, requires_grad=True))
        assert len(addresses) == 1
        with pytest.raises(RuntimeError, match="streamed weights are frozen"):
            model[0].cache.sum().backward()


# Writing


def swap_data(layer):
    old = layer.weight.data
    layer.weight.data = old * 2
    layer.bias.data = layer.bias + old[0]


def keep_detached(layer):
    old = layer.weight.detach()
    layer.weight.data = layer.weight * 2
    layer.bias.add_(old[0])


def add_to_data(layer):
    layer.weight.data += 0.01


def assign(layer):
    layer.weight = nn.Parameter(layer.weight * 2)


def assign_view(layer):
    layer.weight = nn.Parameter(layer.weight.data.T)


def transpose_data(layer):
    layer.weight.data = layer.weight.data.T


def load(layer, **how):
    layer.load_state_dict({name: x * 2 for name, x in layer.state_dict().items()}, **how)


WRITES = {
    "in place": lambda layer: layer.weight.mul_(2),
    "view": lambda layer: layer.weight[3].zero_().add_(layer.bias.add_(1)),
    "composite view": lambda layer: layer.weight.flatten()[:9].add_(layer.weight.T[0, 9]),
    "data": lambda layer: layer.weight.data.mul_(2),
    "view of data": lambda layer: layer.weight.data[:, 1].add_(1),
    "state dict": lambda layer: layer.state_dict()["weight"][0].add_(1),
    "out": lambda layer: torch.add(layer.bias, 1, out=layer.bias),
    "foreach": lambda layer: torch._foreach_mul_(list(layer.parameters()), 2),
    "load": load,
    "load and assign": lambda layer: load(layer, assign=True),
    **{
        write.__name__: write
        for write in (swap_data, keep_detached, add_to_data, assign, assign_view, transpose_data)
    },
}


@pytest.mark.parametrize(
    ("budget", "mode"),
    [
        (ONE_BUFFER, torch.no_grad),
        (TWO_BUFFERS, torch.inference_mode),
        (ALL_RESIDENT, torch.no_grad),
    ],
)
@pytest.mark.parametrize("write", WRITES)
def test_a_write_between_passes_is_kept(device, budget, mode, write):
    @mode()
    def use(model, x):
        for layer in model[:3]:
            WRITES[write](layer)
        return model(x)

    expect_as_resident(layers(), budget, device, use)


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("write", WRITES)
def test_a_write_inside_a_block_is_kept(device, mode, write):
    class Writing(nn.Linear):
        def forward(self, x):
            WRITES[write](self)
            return super().forward(x)

    expect_as_resident(layers(Writing), TWO_BUFFERS, device, mode()(lambda m, x: m(x)))


def test_a_returned_view_is_written(device):
    class Table(nn.Linear):
        def forward(self):
            return self.weight[:2]

    use = torch.no_grad()(lambda model, _: model[0]().add_(1) + model[1]())
    expect_as_resident(layers(Table), ONE_BUFFER, device, use)


@BUDGETS
def test_a_layer_casts_itself_as_it_runs(device, budget):
    class Casting(nn.Linear):
        def forward(self, x):
            return nn.Linear.forward(self.double(), x.double())

    expect_as_resident(layers(Casting), budget, device, torch.no_grad()(lambda m, x: m(x)))


def test_other_weights_are_tried_and_put_back(device):
    def use(model, x):
        others = {name: p * 2 for name, p in model.named_parameters()}
        return torch.func.functional_call(model, others, x) + model(x)

    expect_as_resident(layers(), ONE_BUFFER, device, torch.no_grad()(use))


def test_what_cannot_be_kept_is_refused(device):
    model = layers()
    wanted = copy.deepcopy(model.state_dict())
    with stream_layers(model, ONE_BUFFER, device), torch.no_grad():
        weight, plain = model[0].weight, nn.Parameter(torch.zeros(1, device=device))
        plain.data = weight  # PyTorch tells nobody of this
        uses = [weight.t_, lambda: weight.set_(plain), weight.storage]
        if hasattr(torch._C, "_set_storage_data_ptr_access_error_msg"):  # 2.4 cannot guard reads
            uses.append(plain.sum)
        for use in uses:
            with pytest.raises(RuntimeError, match="undo the streaming"):
                use()
        with pytest.raises(ValueError, match="read-only"):
            weight.numpy(force=True)[0] = 1
    assert_values(model.state_dict(), wanted)


# Writes that raise no version


def write_by_address(weight):
    view = weight[5]
    if view.is_cuda:
        return view.data.fill_(2)
    return ctypes.memset(view.data_ptr(), 1, 1)


UNCOUNTED_WRITES = {
    "the data of a row": lambda weight: weight[1].data.add_(1),
    "the last element": lambda weight: weight.view(-1)[-1].data.add_(1),
    "two columns change places": lambda weight: weight[:, :4].data.copy_(weight[:, [2, 3, 0, 1]]),
    "two rows change places": lambda weight: weight.data[:2].data.copy_(weight[[1, 0]]),
    "a view that no schema declares": lambda weight: torch.einsum("ii->i", weight).data.add_(1),
    "an address": write_by_address,
}


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("write", UNCOUNTED_WRITES)
def test_an_uncounted_write_outside_a_block_is_kept(device, mode, write):
    @mode()
    def use(model, x):
        model(x)
        UNCOUNTED_WRITES[write](model[2].weight)
        return model(x)

    expect_as_resident(layers(), TWO_BUFFERS, device, use)


@pytest.mark.parametrize("count", [1, 3, 64, 1000, 1 << 20])
def test_a_checksum_sees_signs_and_each_end(device, count):
    weight = torch.randn(count + 1, dtype=torch.float64, device=device).view(torch.float32)[1:]
    for part in (weight[::2], weight[:1], weight[-1:]):  # the first is each word's top bit
        before = store.fingerprint(weight)
        assert torch.equal(store.fingerprint(weight), before)
        part.view(torch.int32).bitwise_xor_(-(1 << 31))
        assert not torch.equal(store.fingerprint(weight), before)
    aligned = torch.randn(count, dtype=torch.float64, device=device)
    assert not torch.equal(store.fingerprint(aligned), store.fingerprint(-aligned))


@torch.library.custom_op("tests::write_undeclared", mutates_args=())
def write_undeclared(weight: torch.Tensor) -> torch.Tensor:
    weight[0].data.add_(1)
    return weight.sum()


def test_a_custom_operator_writes_without_declaring_it(device):
    use = torch.no_grad()(lambda model, x: model(x) * write_undeclared(model[2].weight))
    expect_as_resident(layers(), TWO_BUFFERS, device, use)


def test_a_view_that_a_later_run_keeps_is_written(device):
    class Keeping(nn.Linear):
        def forward(self, x, views):
            views.append(self.weight[0])
            return super().forward(x)

    @torch.no_grad()
    def use(model, x):
        views = []
        for layer in model:
            layer(x, types.SimpleNamespace(append=id))
            layer(x, views)
            views.pop().data.add_(1)
        return model[2](x, views)

    expect_as_resident(layers(Keeping), TWO_BUFFERS, device, use)


def test_checksums_end_once_runs_only_read(device, monkeypatch):
    class Initialising(nn.Linear):
        def forward(self, x):
            if passes == 0:
                self.weight.mul_(2)
            return super().forward(x)

    model, x = layers(Initialising), torch.randn(2, WIDTH, device=device)
    with stream_layers(model, TWO_BUFFERS, device), torch.no_grad():
        for passes in range(4):
            view = model[3].weight[0] if passes == 1 else None
            if passes == 3:
                monkeypatch.setattr(store, "fingerprint", lambda _: pytest.fail("a checksum"))
            model(x)
            del view


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("write", UNCOUNTED_WRITES)
def test_an_uncounted_write_by_a_block_is_kept(device, mode, write):
    class Writing(nn.Linear):
        def forward(self, x):
            UNCOUNTED_WRITES[write](self.weight)
            return super().forward(x)

    expect_as_resident(layers(Writing), TWO_BUFFERS, device, mode()(lambda model, x: model(x)))


def test_a_weight_that_is_only_read_stays_in_its_checkpoint(device):
    ferry.save(layers(), "model.safetensors")
    with torch.device("meta"):
        model = layers()
    with stream_layers(model, TWO_BUFFERS, device, checkpoint="model.safetensors", host_budget=0):
        streamed = sum("streamed" in repr(layer.weight) for layer in model)
        for layer in model:
            model(layer.weight.T.data)
    assert sum(layer.weight.is_meta for layer in model) == streamed > 0
