"""`tensorferry.torch.region`."""

import gc
import pathlib
import runpy
import threading

import pytest
import torch
from support import assert_same, assert_same_dicts, run_python

import tensorferry as ferry
from tensorferry.torch import region

pytestmark = pytest.mark.skipif(torch.__version__ < (2, 8), reason="regions need PyTorch 2.8")

MIB = 1 << 20


def weights(nbytes):
    return torch.empty(nbytes // 2, dtype=torch.bfloat16, device="cuda").normal_(std=0.02)


def assert_parked(tensor):
    with pytest.raises(RuntimeError, match="region that is parked"):
        tensor.clone()


def capture(function, **options):
    side = torch.cuda.Stream()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        function()
    torch.cuda.current_stream().wait_stream(side)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, **options):
        result = function()
    return graph, result


def test_there_is_none_on_the_cpu():
    with pytest.raises(TypeError, match=r"use tensorferry\.park"):
        region("cpu")


@pytest.mark.parametrize("where", ["after", "inside", "in its pool"])
@torch.no_grad()
def test_a_graph_replays_after_a_resume(gpu, where):
    with region() as r:
        layers = [torch.nn.Linear(1024, 1024, device=gpu, dtype=torch.bfloat16) for _ in range(8)]
        model = torch.nn.Sequential(*layers)
        x = torch.randn(64, 1024, device=gpu, dtype=torch.bfloat16)
        if where == "inside":
            graph, y = capture(lambda: model(x))
    if where != "inside":
        graph, y = capture(lambda: model(x), pool=r.pool if where == "in its pool" else None)
    addresses = [p.data_ptr() for p in model.parameters()]
    for _ in range(2):
        r.park()
        assert r.parked_bytes >= 16 * MIB
        assert_parked(layers[0].weight)
        if where == "in its pool":
            with pytest.raises(ValueError, match="the graph is in a region that is parked"):
                graph.replay()
        other = torch.full((2048, 2048), 2.0, device=gpu, dtype=torch.bfloat16)
        assert (other @ other)[0, 0] == 8192  # whose workspace must not have been parked
        r.resume()
        x.normal_()
        graph.replay()
        assert_same(y, model(x))
    assert [p.data_ptr() for p in model.parameters()] == addresses


def test_training_in_a_graph_gives_the_same_bits(gpu):
    def train(parks):
        torch.manual_seed(0)
        with region() as r:
            model = torch.nn.Sequential(torch.nn.Linear(64, 64), torch.nn.Linear(64, 1)).to(gpu)
            optimizer = torch.optim.Adam(model.parameters(), capturable=True, fused=True)
            x = torch.randn(32, 64, device=gpu)

        def step():
            optimizer.zero_grad()
            model(x).square().mean().backward()
            optimizer.step()

        graph, _ = capture(step, pool=r.pool)
        for _ in range(4):
            graph.replay()
            if parks:
                r.park(keep=True)
                assert_parked(model[0].weight)
                r.resume()
        return model.state_dict()

    assert_same_dicts(train(parks=True), train(parks=False))


def test_the_example(gpu, capsys):
    got = runpy.run_path(str(pathlib.Path(__file__).parents[2] / "examples/lend_gpu.py"))
    assert len(capsys.readouterr().out.splitlines()) == 3
    got["generator_memory"].resume()
    assert_same(got["batch"], got["generator"](got["prompts"]))


def test_it_packs_keeps_and_discards(gpu):
    with region() as r:
        frozen, tuned, cache = (weights(16 * MIB) for _ in range(3))
    wanted = frozen.cpu()
    r.park(keep=True, discard=[cache])
    r.park(discard=True)  # which does nothing now
    assert r.parked_bytes == r.device_bytes == 48 * MIB
    assert r.copied_nbytes == r.nbytes <= r.unpacked_nbytes <= r.device_bytes
    assert 20 * MIB < r.copied_nbytes < 23 * MIB
    r.resume()
    assert not cache.any()
    tuned.data[0] = 7
    r.park(keep=True, discard=cache)
    assert 0 < r.copied_nbytes < MIB
    r.resume()
    assert tuned[0] == 7
    assert_same(frozen, wanted)
    r.park(discard=True)
    r.resume()
    assert not frozen.any()


def test_tensors_may_come_and_go_between_parks(gpu):
    with region() as r:
        tensors = [torch.full((1000,), 1.0, device=gpu) for _ in range(3)]
    for value in range(2, 5):
        r.park()
        del tensors[0]
        r.resume()
        with r, r:
            tensors.append(torch.full((1000,), float(value), device=gpu))
    r.park()
    assert r.parked_bytes == r.device_bytes
    assert_parked(tensors[-1])
    r.resume()
    assert [int(tensor.sum()) for tensor in tensors] == [2000, 3000, 4000]


def test_tensors_are_known_after_the_collector_is_frozen(gpu):
    with region() as r:
        tensor = weights(4 * MIB)
    gc.freeze()
    try:
        r.park()
    finally:
        gc.unfreeze()
    assert r.parked_bytes == r.device_bytes
    assert_parked(tensor)


def test_misuse_is_refused(gpu):
    def enter_from_another_thread():
        with pytest.raises(ferry.BusyError, match="another thread"):
            r.__enter__()
        refusals.append(True)

    refusals = []
    with region() as r:
        tensor = torch.ones(5, device=gpu)
        with pytest.raises(ferry.BusyError, match="inside its `with` block"):
            r.park()
        thread = threading.Thread(target=enter_from_another_thread)
        thread.start()
        thread.join()
    assert refusals
    with pytest.raises(TypeError, match="park the region"):
        ferry.park(tensor)
    with pytest.raises(ValueError, match="not in the region"):
        r.park(discard=torch.ones(1, device=gpu))
    r.park()
    with pytest.raises(ValueError, match="resume"), r:
        pass
    with pytest.raises(ValueError, match="parked already"):
        ferry.park(tensor)
    r.resume()
    assert tensor.sum() == 5


def test_dropped_regions_give_their_memory_back(gpu):
    gc.collect()
    torch.cuda.empty_cache()
    before = torch.cuda.memory_reserved()
    for turn in range(70):  # more than can exist at once
        with region() as r:
            tensor = torch.full((MIB,), float(turn), device=gpu)
        if turn % 2:
            r.park()
        else:
            survivor = tensor
    del r, tensor
    torch.cuda.empty_cache()
    assert survivor.eq(68).all()
    del survivor
    torch.cuda.empty_cache()
    assert torch.cuda.memory_reserved() == before


@pytest.mark.parametrize("expandable", [False, True])
def test_a_process_may_end_with_regions_in_any_state(gpu, expandable):
    run_python(f"""
        import os
        os.environ["PYTORCH_CUDA_ALLOC_CONF"] = "expandable_segments:{expandable}"
        import torch
        regions, tensors = [ferry.torch.region() for _ in range(2)], []
        for r in regions:
            with r:
                tensors.append(torch.ones(1 << 20, device="cuda"))
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph, pool=regions[1].pool):
            doubled = tensors[1] * 2
        for r in regions:
            r.park()
            assert r.parked_bytes >= 4 << 20
        regions[1].resume()
        graph.replay()
        assert doubled.sum() == 2 << 20
        ordinary = torch.ones(30 << 20, device="cuda")
        ferry.park(ordinary, keep=True).resume()
        assert ordinary.eq(1).all()
        ferry.park(ordinary)
    """)
