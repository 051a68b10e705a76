"""Streaming a module from a checkpoint, in three tiers."""

import copy
import gc
import io
import os
import pathlib

import pytest
import torch
from support import assert_same, assert_same_dicts, run_python
from test_streaming import LAYER_BYTES, WIDTH, Net, expect_same_logits
from torch import nn

import tensorferry as ferry
from tensorferry.torch import stream_layers

PATH = "net.safetensors"
BUDGET = 4 * LAYER_BYTES


@pytest.fixture
def reference(device):
    net = Net()
    ferry.save(net, PATH)
    os.utime(PATH, (1, 1))  # so that a write changes the time, however coarse the clock is
    return net.to(device)


def on_meta(build=Net):
    with torch.device("meta"):
        return build()


def from_file(net, device, host_budget=0, checkpoint=PATH, **how):
    return stream_layers(net, BUDGET, device, checkpoint=checkpoint, host_budget=host_budget, **how)


@pytest.mark.parametrize("build", [on_meta, Net])
@pytest.mark.parametrize("host_layers", [0, 3, None])
def test_three_tiers_give_the_same_bits(reference, device, build, host_layers):
    net, host_budget = build(), host_layers and host_layers * LAYER_BYTES
    parameters = list(net.parameters())
    with from_file(net, device, host_budget) as stream:
        for order in (range(8), range(8), [5, 5, 0, 7, 2], range(7, -1, -1)):
            expect_same_logits(net, reference, device, order=order)
        assert 0 < stream.resident_bytes < stream.device_bytes <= BUDGET
        assert (stream.streamed_bytes > 0) == (host_layers != 0)
        assert (stream.checkpoint_bytes > 0) == (host_layers is not None)
        assert host_budget is None or stream.streamed_bytes <= host_budget
    assert list(map(id, net.parameters())) == list(map(id, parameters))
    assert net.head.weight is net.embed.weight
    if build is Net:
        assert_same_dicts(net.state_dict(), reference.state_dict())


def test_undo_drops_only_what_is_unchanged_and_came_from_the_meta_device(reference, device):
    net = on_meta()
    with from_file(net, device), torch.no_grad():
        for model in (net, reference):
            model.layers[0].weight.mul_(2)
        expect_same_logits(net, reference, device)
    assert_same(net.layers[0].weight, reference.layers[0].weight)
    assert_same(net.gain, reference.gain)
    assert net.layers[1].weight.is_meta
    with from_file(net, device):
        assert_same(net.layers[0].weight * 2, reference.layers[0].weight)


def test_the_module_decides_the_dtype(reference, device):
    net = on_meta().bfloat16()
    with stream_layers(net, BUDGET // 2, device, checkpoint=PATH, host_budget=LAYER_BYTES):
        expect_same_logits(net, reference.bfloat16(), device)


@pytest.mark.parametrize("source", ["file", "url", "file object"])
def test_a_quantized_checkpoint_stays_packed(device, source, isolated, server):
    def build():
        return nn.Sequential(*(nn.Linear(WIDTH, WIDTH) for _ in range(8)))

    state = {f"{i}.weight": torch.randn(WIDTH, WIDTH).to(torch.float8_e4m3fn) for i in range(8)}
    state |= {f"{name}_scale": torch.rand(WIDTH, 1) / 8 for name in state}
    ferry.save(state | {f"{i}.bias": torch.randn(WIDTH) for i in range(8)}, PATH)
    net, reference, x = on_meta(build), build().to(device), torch.randn(2, WIDTH, device=device)
    ferry.load_into(reference, PATH)
    server.publish(pathlib.Path(PATH), at="/m")
    sources = {"file": PATH, "url": f"{server.url}/m/{PATH}"}
    checkpoint = sources.get(source) or io.BytesIO(pathlib.Path(PATH).read_bytes())
    with from_file(net, device, 3 * LAYER_BYTES, checkpoint) as stream, torch.no_grad():
        assert stream.streamed_bytes > 6 * WIDTH * WIDTH and stream.checkpoint_bytes == 0
        os.truncate(PATH, 0)
        server.files.clear()
        assert_same(net(x), reference(x))


def test_gguf_blocks_are_decoded_at_each_pass(device):
    gguf = pytest.importorskip("gguf")
    net = on_meta(lambda: nn.Sequential(*(nn.Linear(WIDTH, WIDTH, bias=False) for _ in range(8))))
    kind, writer = gguf.GGMLQuantizationType.Q4_0, gguf.GGUFWriter("net.gguf", "net")
    x = wanted = torch.randn(2, WIDTH, device=device)
    for name in net.state_dict():
        blocks = gguf.quantize(torch.randn(WIDTH, WIDTH).numpy() / 16, kind)
        writer.add_tensor(name, blocks, raw_dtype=kind)
        weight = torch.from_numpy(gguf.dequantize(blocks, kind)).to(device)
        wanted = nn.functional.linear(wanted, weight.clone())
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    with from_file(net, device, LAYER_BYTES // 2, "net.gguf") as stream, torch.no_grad():
        assert stream.streamed_bytes == 3 * blocks.nbytes < stream.checkpoint_bytes < LAYER_BYTES
        assert_same(net(x), wanted)


def test_a_replaced_or_removed_checkpoint_changes_nothing(reference, device):
    net = on_meta()
    with from_file(net, device):
        ferry.save(Net(), PATH)
        expect_same_logits(net, reference, device)
        os.remove(PATH)
        expect_same_logits(net, reference, device)


@pytest.mark.parametrize("is_cut", [False, True])
def test_a_checkpoint_that_is_written_is_an_error(reference, device, is_cut):
    net = on_meta()
    with from_file(net, device):
        expect_same_logits(net, reference, device)
        with open(PATH, "r+b") as file:
            file.seek(-LAYER_BYTES, os.SEEK_END)
            file.truncate() if is_cut else file.write(bytes(LAYER_BYTES))
        for _ in range(2):
            with pytest.raises(ferry.Error, match=PATH):
                expect_same_logits(net, reference, device)


def test_a_server_is_read_at_each_pass(reference, device, isolated, server):
    server.publish(pathlib.Path(PATH), at="/m")
    net = on_meta()
    with from_file(net, device, checkpoint=f"{server.url}/m/{PATH}"):
        expect_same_logits(net, reference, device)
        ferry.save(Net(), PATH)
        server.publish(pathlib.Path(PATH), at="/m")
        with pytest.raises(ferry.Error, match="changed"):
            expect_same_logits(net, reference, device)


def test_a_mismatch_is_refused_before_anything_changes(reference, device):
    state, net = ferry.load(PATH), Net()
    before = copy.deepcopy(net.state_dict())
    different = torch.zeros(WIDTH, WIDTH)
    for stored, words in [
        ({name: x for name, x in state.items() if name != "gain"}, "it lacks 'gain'"),
        (state | {"shift": torch.zeros(3)}, r"it has \(3,\)"),
        (state | {"embed.weight": different + 1, "head.weight": different}, "head.weight"),
    ]:
        ferry.save(stored, "other.safetensors")
        with pytest.raises(ferry.Error, match=words):
            from_file(net, device, checkpoint="other.safetensors")
    with pytest.raises(ferry.Error, match="no checkpoint to stay in"):
        from_file(net, device, checkpoint=None)
    assert_same_dicts(net.state_dict(), before)
    net.register_buffer("table", torch.empty(2, device="meta"), persistent=False)
    with pytest.raises(ferry.Error, match="build them on the CPU"):
        from_file(net, device)


@pytest.mark.parametrize("when", ["pre", "post"])
def test_a_load_hook_is_refused_and_not_skipped(reference, device, when):
    net = on_meta()
    getattr(net.layers[1], f"register_load_state_dict_{when}_hook")(lambda *_: None)
    with pytest.raises(ferry.Error, match=r"layers\.1 has a hook"):
        from_file(net, device)


def test_a_failed_start_leaves_a_module_that_can_be_streamed(reference, device, monkeypatch):
    def fail(*_):
        raise KeyboardInterrupt

    net = on_meta()
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr("tensorferry._torch.streaming.model.lay_out", fail)
        from_file(net, device, host_budget=2 * LAYER_BYTES)
    with from_file(net, device):
        expect_same_logits(net, reference, device)


def test_the_file_stays_open_only_while_weights_are_in_it(reference, device):
    def is_open():
        gc.collect()
        links = (os.path.realpath(link) for link in pathlib.Path("/proc/self/fd").iterdir())
        return os.path.realpath(PATH) in links

    with from_file(on_meta(), device, host_budget=None):
        assert not is_open()
    with from_file(net := on_meta(), device):
        assert is_open()
    assert not is_open()
    from_file(net, device)
    expect_same_logits(net, reference, device)  # which leaves reads under way
    del net
    assert not is_open()


@pytest.mark.parametrize("how", ["before", "compile", "forward", "module"])
def test_compiled_blocks_share_one_graph(reference, device, how):
    class Layer(nn.Linear):
        def forward(self, x):
            return super().forward(x)

    def backend(graph, _):
        graphs.append(graph)
        return lambda *inputs: runs.append(1) or graph(*inputs)

    torch.compiler.reset()
    net, graphs, runs = on_meta(), [], []
    for layer in net.layers:
        layer.__class__ = Layer
        if how == "before":
            layer.forward = torch.compile(layer.forward, backend=backend)
    with from_file(net, device):
        for index, layer in enumerate(net.layers):
            if how == "compile":
                layer.compile(backend=backend)
            elif how == "forward":
                layer.forward = torch.compile(layer.forward, backend=backend)
            elif how == "module":
                net.layers[index] = torch.compile(layer, backend=backend)
        for _ in range(2):
            expect_same_logits(net, reference, device)
    if torch.__version__ < (2, 5):
        pytest.skip("this PyTorch does not compile a streamed block")
    assert len(runs) == 2 * len(net.layers)
    assert len(graphs) <= 3  # for resident weights, streamed ones, and the transposed one


def test_the_model_is_never_whole_in_memory(device):
    row = torch.randn(1, 1024).expand(1024, 1024)
    ferry.save({f"{i}.weight": row for i in range(100)}, PATH, durable=False)
    run_python(f"""
        import re, torch
        from tensorferry.torch import stream_layers

        def peak():
            return int(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1]) << 10

        with torch.device("meta"):
            net = torch.nn.Sequential(*(torch.nn.Linear(1024, 1024, False) for _ in range(100)))
        x = torch.ones(1, 1024, device="{device}")
        torch.nn.functional.linear(x, x.T @ x)
        ferry.warm_up("{device}")
        before = peak()
        how = dict(checkpoint="{PATH}", host_budget="30MB")
        with stream_layers(net, "30MB", "{device}", **how), torch.no_grad():
            net(x), net(x)
        assert peak() - before < 200e6, peak() - before  # the model has 419 MB
    """)
