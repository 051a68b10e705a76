"""`save` and `save_async`, read back by the safetensors package."""

import contextlib
import fcntl
import json
import os
import pathlib
import random
import signal
import struct
import subprocess
import threading
import time
import weakref

import numpy as np
import pytest
import safetensors.torch
import torch
from support import (
    DTYPES,
    FRAMEWORKS,
    assert_same,
    assert_same_dicts,
    make,
    python,
    random_bits,
    run_python,
)

import tensorferry as ferry

PATH = "m.safetensors"


@contextlib.contextmanager
def saves_held_up():
    """Holds the lock that a save by another process would."""
    with open(f".{PATH}.journal", "wb") as journal:
        fcntl.fcntl(journal, fcntl.F_OFD_SETLK, struct.pack("hhqqi", fcntl.F_WRLCK, 0, 0, 0, 0))
        yield


def test_every_dtype_shape_and_kind_of_sharing(device):
    saved = {str(dtype): random_bits(dtype, 3, 10).to(device) for dtype in DTYPES}
    whole = torch.randn(4, 6, device=device)
    saved |= {"left": whole[:, :3], "right": whole[:, 3:], "whole": whole, "again": whole}
    saved |= {"none": torch.ones(0), "flat": torch.ones(2, 0), "one": torch.tensor(7)}
    ferry.save(saved, PATH, metadata={"größe": "1"})
    assert_same_dicts(safetensors.torch.load_file(PATH), saved)
    assert safetensors.safe_open(PATH, "pt").metadata() == {"format": "pt", "größe": "1"}


@pytest.mark.parametrize("framework", FRAMEWORKS)
def test_a_nested_tree_of_any_framework_with_a_cast(framework, device):
    x = make(framework, np.float32([1.5, 2]), device)
    ferry.save({"layers": [{"w": x}], "raw": b"ab"}, PATH, dtype=torch.bfloat16)
    wanted = {"layers.0.w": torch.tensor([1.5, 2]).bfloat16(), "raw": torch.tensor([97, 98]).byte()}
    assert_same_dicts(safetensors.torch.load_file(PATH), wanted)


@pytest.mark.parametrize(
    ("tensor", "given", "stored"),
    [
        (torch.ones(1), None, {"format": "pt"}),
        (torch.ones(1), {"format": "mlx"}, {"format": "mlx"}),
        (np.ones(1), None, None),
    ],
)
def test_pytorch_tensors_are_marked_as_such(tensor, given, stored):
    ferry.save({"x": tensor}, PATH, metadata=given)
    assert safetensors.safe_open(PATH, "pt").metadata() == stored


def test_the_bytes_are_those_of_safetensors_in_any_order():
    tensors = {f"{name}{dtype}": random_bits(dtype, 2, 4) for dtype in DTYPES for name in "ba"}
    wanted = safetensors.torch.save(tensors, {"format": "pt"})
    for items in (tensors.items(), reversed(tensors.items())):
        ferry.save(dict(items), PATH, durable=False)
        assert pathlib.Path(PATH).read_bytes() == wanted


def test_shards_and_their_index(device):
    model = torch.nn.Sequential(*[torch.nn.Linear(16, 16, bias=False) for _ in range(5)]).to(device)
    ferry.save(model, "model", max_shard_size="2KiB")
    index = json.loads(pathlib.Path("model/model.safetensors.index.json").read_text())
    assert index["metadata"]["total_size"] == 5 * 1024
    assert len(set(index["weight_map"].values())) == 3
    for name, shard in index["weight_map"].items():
        assert_same(safetensors.torch.load_file(f"model/{shard}")[name], model.state_dict()[name])


@pytest.mark.parametrize(
    ("tensors", "keywords", "words"),
    [
        ({"seen": {3}}, {}, '"seen".*set'),
        (torch.ones(1), {}, "need names"),
        ({"a.b": b"1", "a": {"b": b"2"}}, {}, "several leaves"),
        ({"a\0b": b"1"}, {}, "NUL"),
        ({"z": np.ones(1, complex)}, {}, '"z".*complex128'),
        ({}, {"metadata": {"step": 3}}, "must be a string"),
        ({}, {"max_shard_size": 0}, "positive size"),
        ({}, {"max_shard_size": "5 parsecs"}, "parsecs"),
        ({}, {"dtype": "uint8"}, "must be a float"),
        ({"a": b"12", "b": b"34"}, {"max_shard_size": 2}, "give a folder"),
    ],
)
def test_a_refused_save_leaves_the_old_file(tensors, keywords, words):
    ferry.save({"old": b"1"}, PATH, durable=False)
    for save in (ferry.save, ferry.save_async):
        with pytest.raises(ferry.Error, match=words):
            save(tensors, PATH, **keywords)
    assert os.listdir() == [PATH] and list(ferry.load(PATH)) == ["old"]


def test_the_file_holds_the_values_from_before_a_late_change(device):
    x = torch.ones(1 << 20, device=device)
    with saves_held_up():
        ticket = ferry.save_async({"x": x}, PATH)
        x.zero_()
        assert not ticket.done()
        with pytest.raises(TimeoutError, match=PATH):
            ticket.result(timeout=0.01)
    assert ticket.result() is None and ferry.load(PATH)["x"].eq(1).all()


def test_a_late_failure_is_raised_and_a_cancelled_save_writes_nothing():
    with saves_held_up():
        cancelled, failing = (ferry.save_async({"x": b"1"}, PATH) for _ in range(2))
        cancelled.cancel()
        with pytest.raises(ferry.Error, match="cancelled"):
            cancelled.result()
        os.mkdir(PATH)
    with pytest.raises(OSError, match="cannot put in place"):
        failing.result()
    assert failing.done()


@pytest.mark.parametrize("keeping", ["ticket = ", ""])
def test_a_failure_that_nobody_asks_for_becomes_a_warning(keeping):
    done = run_python(f"""
        import resource
        resource.setrlimit(resource.RLIMIT_FSIZE, (9999, 9999))
        {keeping}ferry.save_async({{"x": np.ones(9999)}}, "m")
    """)
    assert done.stderr.count("the save to m failed") == 1


def test_ctrl_c_interrupts_a_save_while_other_threads_run():
    with saves_held_up(), pytest.raises(KeyboardInterrupt):
        threading.Timer(0.05, signal.raise_signal, [signal.SIGINT]).start()
        ferry.save({"x": b"1"}, PATH)
    assert not os.path.exists(PATH)


@pytest.mark.parametrize("save", ["ferry.save(*saved)", "ferry.save_async(*saved).result()"])
@pytest.mark.parametrize("then", ["pass", "sys.exit()", "os._exit(0)"])
def test_a_sigterm_handler_saves_to_the_path_that_is_being_saved(save, then):
    run_python(f"""
        import os, signal, sys, threading
        saved = {{"last": np.ones(3)}}, "m"
        def on_sigterm(*_):
            {save}
            {then}
        def preempt():
            while not os.path.exists("m/.model.safetensors.journal"):
                pass
            signal.raise_signal(signal.SIGTERM)
        signal.signal(signal.SIGTERM, on_sigterm)
        threading.Thread(target=preempt, daemon=True).start()
        ferry.save({{str(i): np.ones(100) for i in range(3000)}}, "m", max_shard_size=1)
    """)
    assert list(ferry.load("m")) == ["last"] and os.listdir("m") == ["model.safetensors"]


def test_many_saves_and_many_shards_need_few_descriptors():
    run_python("""
        import os, resource
        resource.setrlimit(resource.RLIMIT_NOFILE, (64, 64))
        for step in range(200):
            ticket = ferry.save_async({"step": np.array(step)}, "steps", durable=False)
        ticket.result()
        assert ferry.load("steps", framework="numpy")["step"] == 199

        for step in range(2):
            tensors = {str(i): np.full(2, i + step) for i in range(200)}
            ferry.save(tensors, "shards", max_shard_size=1, durable=False)
            np.testing.assert_equal(ferry.load("shards", framework="numpy"), tensors)
            assert len(os.listdir("shards")) == 201
    """)


def test_a_process_does_not_exit_with_a_save_half_done():
    run_python("""
        import multiprocessing
        def save(path):
            ferry.save_async({"x": np.ones(8_000_000)}, path)
        multiprocessing.get_context("fork").Process(target=save, args=["child"]).start()
        save("parent")
    """)
    assert ferry.load("child")["x"].all() and ferry.load("parent")["x"].all()


SAVE_FOR_EVER = """
    import itertools, random
    random.seed({seed})
    for step in itertools.count({seed} * 1000):
        tensors = {{f"t{{i}}": np.full(30_000, step) for i in range(6)}}
        size = random.choice([None, 250_000, 500_000])
        ferry.save(tensors, "model", max_shard_size=size, durable=step % 4 == 0)
        print(step, flush=True)
"""


def read_step():
    tensors = ferry.load("model", framework="numpy")
    (step,) = np.unique(np.stack([tensors[f"t{i}"] for i in range(6)]))
    return step


def test_a_save_killed_at_random_moments_never_loses_the_checkpoint():
    dice = random.Random(0)
    for seed in range(int(os.environ.get("KILLS", "25"))):
        with subprocess.Popen(python(SAVE_FOR_EVER.format(seed=seed)), stdout=subprocess.PIPE) as p:
            first = p.stdout.readline()
            time.sleep(dice.random() * 0.03)
            p.kill()
            last_finished = int((first + p.stdout.read()).split()[-1])
        assert read_step() in (last_finished, last_finished + 1)
    ferry.save({"x": b"1"}, "model")
    assert os.listdir("model") == ["model.safetensors"]


def test_processes_that_save_to_one_path_take_turns():
    code = SAVE_FOR_EVER.replace("itertools.count({seed} * 1000)", "range({seed}, 90, 3)")
    savers = [
        subprocess.Popen(python(code.format(seed=n)), stdout=subprocess.DEVNULL) for n in range(3)
    ]
    assert [saver.wait() for saver in savers] == [0, 0, 0]
    assert read_step() >= 87 and len(os.listdir("model")) in (1, 4, 7)


def test_a_reader_beside_a_saver_always_gets_a_whole_checkpoint():
    with subprocess.Popen(python(SAVE_FOR_EVER.format(seed=0)), stdout=subprocess.PIPE) as saver:
        try:
            saver.stdout.readline()
            steps = [read_step()]
            while steps[-1] < 200 and saver.poll() is None:
                steps.append(read_step())
        finally:
            saver.kill()
    assert steps == sorted(steps) and steps[-1] >= 200


def test_a_child_that_outlives_a_killed_saver_does_not_keep_its_lock():
    code = """
        import os, sys
        while True:
            ticket = ferry.save_async({"x": np.ones(8_000_000)}, "m.safetensors")
            while not ticket.done():
                if os.path.exists(".m.safetensors.journal"):
                    if os.fork() == 0:
                        sys.stdin.read()
                    os._exit(0)
    """
    with subprocess.Popen(python(code), stdin=subprocess.PIPE) as saver:
        assert saver.wait() == 0
        ferry.save_async({"y": b"1"}, PATH).result(timeout=60)
    assert list(ferry.load(PATH)) == ["y"]


def test_a_dropped_save_holds_up_no_other_dropped_ticket():
    source = np.ones(1_000_000)
    freed = threading.Event()
    weakref.finalize(source, freed.set)
    with saves_held_up():
        ferry.save_async({"x": b"1"}, PATH)
        ferry.copy_async(np.empty_like(source), source)
        del source
        assert freed.wait(60)
    ferry.save({}, PATH)
