"""The writer, reader and stager of torch.distributed.checkpoint. dcp_ranks.py has the ranks."""

import gc
import io
import json
import os
import pathlib
import pickle
import random
import subprocess
import sys

import numpy as np
import pytest
import safetensors.torch
import torch
import torch.distributed.checkpoint as dcp
from support import DTYPES, assert_same, assert_same_dicts, assert_same_trees, random_bits, stall

import tensorferry as ferry
from tensorferry.torch.dcp import Reader, Stager, Writer

RANKS = pathlib.Path(__file__).with_name("dcp_ranks.py")
pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is")


def save(state, path="m", **keywords):
    dcp.save(state, storage_writer=Writer(path, durable=False), **keywords)


def load(state, path="m", **keywords):
    dcp.load(state, storage_reader=Reader(path), **keywords)
    return state


def refusal(words):
    return pytest.raises(dcp.CheckpointException, match=words)


@pytest.mark.parametrize(
    ("backend", "place"), [("gloo", "cpu"), ("gloo", "cuda"), ("nccl", "cuda")]
)
def test_ranks(request, backend, place):
    if place == "cuda":
        request.getfixturevalue("gpu")
    limit = 3600 if os.environ.get("FERRY_LONG_TESTS") else 300
    command = [sys.executable, RANKS, backend, place]
    done = subprocess.run(command, capture_output=True, text=True, timeout=limit, check=False)
    assert done.returncode == 0, done.stderr


def test_every_dtype_and_shape(device):
    state = {str(dtype): random_bits(dtype, 3, 10).to(device) for dtype in DTYPES}
    whole = torch.randn(4, 6, device=device)
    state |= {"turned": whole.T, "none": torch.ones(2, 0), "one": torch.tensor(7)}
    for staged in (state, Stager().stage(state)):
        save(staged)
        assert_same_dicts(load({name: torch.empty_like(x) for name, x in state.items()}), state)
        assert_same_dicts(ferry.load("m"), state)


def test_values_are_stored_with_no_pickle(monkeypatch):
    def state(n):
        return {
            "groups": [{"lr": 0.1 * n, "betas": (0.9, n), "params": [n, 1]}],
            "random": {"python": random.Random(n).getstate(), "numpy": np.full(3, n)},
            "mixed": [n, torch.full((2,), n), (torch.full((1,), n), b"%d" % n)],
            "best": float("inf") * n,
        }

    with monkeypatch.context() as patch:
        patch.setattr(torch, "save", None)
        save(state(1))
    assert_same_trees(load(state(2)), state(1))
    assert_same_trees(ferry.load("m", tree=True), state(1))
    shard = "model-00001-of-00001.safetensors"
    assert sorted(os.listdir("m")) == [shard, "model.safetensors.index.json"]
    assert_same(safetensors.torch.load_file(f"m/{shard}")["mixed.1"], torch.full((2,), 1))


def test_a_stream_of_bytes_is_never_unpickled():
    harmful = pickle.dumps(type("Exit", (), {"__reduce__": lambda _: (sys.exit, ())})())
    save({"stream": io.BytesIO(harmful), "bytes": harmful})
    got = load({"stream": None, "bytes": None})
    assert got["stream"].getvalue() == got["bytes"] == harmful


def test_a_state_with_no_tensors():
    for state in ({}, {"step": 3}):
        save(state)
        assert ferry.load("m", tree=True) == load(dict.fromkeys(state)) == state
        assert os.listdir("m") == ["model.safetensors.index.json"]


def test_a_tree_whose_integer_keys_became_strings_is_refused():
    def state(value):
        return {"optimizers": [{"state": {0: {"step": torch.tensor(value)}}}]}

    save(state(3))
    with pytest.raises(ferry.Error, match=r'"optimizers\.0\.state\.0" was a number or a string'):
        ferry.load("m", tree=True)
    assert_same_trees(load(state(0)), state(3))
    assert list(ferry.load("m")) == ["optimizers.0.state.0.step"]


def test_names_that_no_tree_could_hold_stay_flat():
    class Renaming(dcp.DefaultSavePlanner):
        def set_up_planner(self, state_dict, storage_meta=None, is_coordinator=False):
            """As when one rank has a value where another has a dict."""
            super().set_up_planner(state_dict, storage_meta, is_coordinator)
            self.mappings["a.b"] = ("a", "b")

    save({"a": 1, "a.b": 2}, planner=Renaming())
    assert ferry.load("m", tree=True) == load({"a": 0, "a.b": 0}) == {"a": 1, "a.b": 2}


def test_the_reader_takes_any_checkpoint(device):
    state = {"model": {"w": torch.randn(3, 2)}, "groups": [{"lr": 0.5, "ids": [1, 2]}]}
    ferry.save(state, "tree.safetensors")
    torch.save({"model": state["model"]}, "weights.pt")
    target = {"model": {"w": torch.empty(3, 2, device=device)}, "groups": [{"lr": 0, "ids": []}]}
    assert_same_trees(load(target, "tree.safetensors"), state)
    target = {"model": {"w": torch.empty(2, 3, dtype=torch.bfloat16, device=device).T}}
    assert_same(load(target, "weights.pt")["model"]["w"], state["model"]["w"].bfloat16())


def test_tied_and_overlapping_targets(device):
    def tied(whole):
        return {"embed": whole, "head": whole.detach(), "part": whole[1:], "alone": whole.clone()}

    state = tied(torch.randn(3, 2, device=device))
    save(state)
    assert_same_dicts(load(tied(torch.empty(3, 2, device=device))), state)
    save(state | {"head": torch.zeros(3, 2)})
    with refusal("'embed' and 'head' share memory"):
        load(tied(torch.empty(3, 2, device=device)))


class Doubling(dcp.DefaultSavePlanner):
    def transform_object(self, item, value):
        return super().transform_object(item, value * 2)


class Buffering(dcp.DefaultLoadPlanner):
    buffer = torch.empty(2)

    def resolve_tensor(self, item):
        return self.buffer

    def commit_tensor(self, item, tensor):
        super().resolve_tensor(item).copy_(tensor + 1)


def test_planners_of_the_users_own():
    save({"a": torch.ones(2), "b": torch.zeros(2), "n": 4}, planner=Doubling())
    got = load({"a": torch.empty(2), "b": torch.empty(2), "n": 0}, planner=Buffering())
    assert (got["a"].tolist(), got["b"].tolist(), got["n"]) == ([3, 3], [1, 1], 8)
    state = {"inner": {"w": torch.randn(2), "n": 1}}
    save(state, planner=dcp.DefaultSavePlanner(flatten_state_dict=False))
    planner = dcp.DefaultLoadPlanner(flatten_state_dict=False, flatten_sharded_tensors=False)
    assert_same_trees(load({"inner": None}, planner=planner), state)


@pytest.mark.parametrize(
    ("state", "words"),
    [
        ({"loader": {"seen": {1}}}, '"loader.seen" is of type set'),
        ({"a": ({len: 1},)}, "key of"),
        ({"a[0:1/2]": torch.ones(1)}, "keeps such names"),
        ({"a": torch.ones(1, device="meta")}, "meta"),
    ],
)
def test_a_refused_save_leaves_the_old_checkpoint_and_keeps_no_other_out(state, words):
    save({"step": 1})
    with refusal(words) as kept:
        save(state)
    assert ferry.load("m", tree=True) == {"step": 1}
    save({"step": 2})
    assert kept and os.listdir("m") == ["model.safetensors.index.json"]


def test_the_cause_of_a_failed_load_is_named():
    with refusal("No such file"):
        load({"w": torch.empty(1)}, "absent")
    with pytest.raises(FileNotFoundError):
        Reader("absent").read_metadata()
    save({"w": torch.ones(4)})
    (shard,) = pathlib.Path("m").glob("*.safetensors")
    os.truncate(shard, shard.stat().st_size - 1)
    with refusal("cut short"):
        load({"w": torch.empty(4)})


def test_a_tree_whose_names_would_fill_the_memory_is_refused():
    root = ["dict", "k" * 1_000_000, ["list", *[["item", 0]] * 100_000]]
    ferry.save({}, "m", metadata={"tensorferry.tree": json.dumps({"version": 1, "root": root})})
    with pytest.raises(ferry.Error, match="characters in all"):
        Reader("m").read_metadata()


def test_a_folder_of_pytorchs_own_writer_is_refused():
    dcp.save({"w": torch.ones(1)}, checkpoint_id="m")
    for call in (save, load):
        with refusal("FileSystemWriter"):
            call({"w": torch.ones(1)})


def test_plain_and_sharded_saves_replace_each_other():
    for step in range(4):
        state = {"a": torch.full((9,), step), "b": torch.full((9,), step), "step": step}
        save(state) if step % 2 else ferry.save(state, "m", max_shard_size=1 if step else None)
        assert_same_trees(ferry.load("m", tree=True), state)
        assert len(os.listdir("m")) == [1, 2, 3, 2][step]
    index = json.loads(pathlib.Path("m/model.safetensors.index.json").read_text())
    assert index["tensorferry"]["version"] == 1


def test_an_async_save_holds_the_values_from_before_a_late_change(device):
    state = {"w": torch.zeros(1 << 20, device=device), "losses": [1.0], "a": np.ones(2)}
    if device == "cuda":
        stall()
    state["w"] += 1
    future = dcp.async_save(state, storage_writer=Writer("m"))
    os.mkdir("elsewhere")
    os.chdir("elsewhere")
    state["w"].zero_(), state["losses"].clear(), state["a"].fill(0)
    future.result()
    wanted = {"w": torch.ones(1 << 20), "losses": [1.0], "a": np.ones(2)}
    assert_same_trees(ferry.load("../m", tree=True), wanted)


def test_the_stagers_memory_is_reused_and_given_back(device):
    state = {"w": torch.randn(1 << 20, device=device)}
    gc.collect()
    before = ferry.stats()["pool_used_bytes"]
    staged = Stager().stage(state)
    address, part = staged["w"].data_ptr(), staged["w"][:3]
    assert staged["w"].is_pinned() == (device == "cuda")
    dcp.save(staged, checkpoint_id="pytorchs")
    del staged
    assert Stager().stage({"w": -state["w"]})["w"].data_ptr() != address
    assert_same(part, state["w"][:3])
    del part
    if torch.__version__ < (2, 11):  # whose save may leave the state in a reference cycle
        gc.collect()
    assert ferry.stats()["pool_used_bytes"] == before


def test_a_save_right_after_another_takes_no_more_memory(device):
    state = {"w": torch.randn(1 << 18, device=device)}
    gc.collect()
    before = ferry.stats()["pool_used_bytes"]
    for _ in range(2):
        dcp.async_save(state, storage_writer=Writer("m", durable=False)).result()
        state_in_a_cycle = Stager().stage(state)
        assert ferry.stats()["pool_used_bytes"] == before + state["w"].nbytes
        save(state_in_a_cycle)
        state_in_a_cycle["itself"] = state_in_a_cycle
        del state_in_a_cycle
    gc.collect()
    assert ferry.stats()["pool_used_bytes"] == before
