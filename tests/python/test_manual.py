"""The Python examples and shell sessions of the README and docs/.

An example that is followed by what it prints runs on its own. Any other has a test here, which
gives it the names that it takes for granted.
"""

import pathlib
import re
import shutil
import subprocess
import sys
from unittest import mock

import numpy
import pytest
import tokenizers
import torch
import transformers
from architectures import assert_same_models, build, least_budget, save
from servers import Hub
from support import assert_same, assert_same_dicts, assert_same_trees

import tensorferry as ferry
from tensorferry.torch import from_pretrained

ROOT = pathlib.Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
EXAMPLE = re.compile(r"```python\n(.*?)```(?:\s*It prints:\s*```text\n(.*?)```)?", re.DOTALL)
FOUND = {
    f"{page.stem}_{number}": example
    for page in PAGES
    for number, example in enumerate(EXAMPLE.findall(page.read_text()), 1)
}
EXAMPLES = {name: code for name, (code, _) in FOUND.items()}
OUTPUTS = {name: output for name, (_, output) in FOUND.items() if output}


@pytest.fixture
def run(device):
    def run_example(name, **given):
        has_imports = "import tensorferry as ferry" in EXAMPLES[name]
        names = given if has_imports else {"ferry": ferry, "numpy": numpy, "torch": torch, **given}
        exec(EXAMPLES[name].replace('"cuda"', f'"{device}"'), names)  # noqa: S102
        return names

    return run_example


@pytest.fixture
def stored():
    state = {"wq": torch.randn(4, 3000), "lm_head.weight": torch.randn(5, 5)}
    pathlib.Path("path/to").mkdir(parents=True)
    ferry.save(state, "path/to/model")
    return state


def test_each_example_is_run():
    named = re.findall(r'run\(\s*"(\w+)"', pathlib.Path(__file__).read_text())
    assert {*named, *OUTPUTS} == set(EXAMPLES)


@pytest.mark.parametrize("name", OUTPUTS)
def test_what_a_program_prints(run, name, capsys):
    run(name)
    assert capsys.readouterr().out == OUTPUTS[name]


def test_the_session_with_the_command():
    """Three dots in its output stand for the rest of a time or a device."""
    weights = {"embed.weight": torch.ones(1000, 64), "head.weight": torch.ones(10, 64)}
    torch.save({**weights, "step": 7}, "model.pt")
    [session] = re.findall(
        r"```console\n(.*?)```", (ROOT / "docs/command.md").read_text(), re.DOTALL
    )
    for step in session.split("$ ")[1:]:
        command, output = step.split("\n", 1)
        printed = subprocess.check_output([sys.executable, "-m", *command.split()], text=True)
        assert re.fullmatch(".+".join(map(re.escape, output.split("..."))), printed), printed


def test_the_training_loop(run):
    def plain(loader, device):
        return ([tensor.to(device) for tensor in batch] for batch in loader)

    with mock.patch.object(ferry, "prefetch", plain):
        wanted = run("loops_1")["model"].state_dict()
    torch.manual_seed(0)
    assert_same_dicts(run("loops_1")["model"].state_dict(), wanted)
    assert_same_dicts(ferry.load("checkpoint", tree=True)["model"], wanted)


def test_the_readme(run, stored, device):
    batch = {"x": torch.randn(3)}
    moved = run("README_1", batch=batch)["batch"]
    assert moved["x"].device.type == device
    assert_same_dicts(moved, batch)
    assert_same_dicts(ferry.load("checkpoint"), stored)


def test_sources(run, stored, isolated, server, monkeypatch):
    folder = pathlib.Path("path/to/model")
    server.publish(folder / "model.safetensors", at="/bucket/models/llama")
    listing = b"<ListBucketResult><Contents><Key>models/llama/model.safetensors</Key></Contents>"
    server.files["/bucket/"] = listing + b"</ListBucketResult>"
    monkeypatch.setenv("AWS_ENDPOINT_URL", server.url)
    with Hub(server) as hub:
        hub.commit("org/name", folder)
        monkeypatch.setenv("HF_ENDPOINT", hub.url)
        got = run("sources_1")
    assert_same_dicts(got["state"], {name: tensor.bfloat16() for name, tensor in stored.items()})
    assert_same_dicts(got["part"], {"wq": stored["wq"][:2]})


def test_quantizing(run):
    got = run("compression_1")
    assert (got["packed"].numel(), got["gradient"].nbytes) == (8_704, 262_144)


def test_the_hook(run, device, tmp_path):
    torch.distributed.init_process_group("gloo", f"file://{tmp_path}/store", rank=0, world_size=1)
    try:
        model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(4, 4).to(device))
        state = run("compression_2", model=model, rank=0)["state"]
        state.load_state_dict(model, ferry.load("residuals-0.safetensors"))
        model(torch.ones(4, device=device)).sum().backward()
        assert model.module.bias.grad.tolist() == [1] * 4
    finally:
        torch.distributed.destroy_process_group()


def test_streaming(run, device):
    got = run("streaming_1")
    assert_same(got["output"], got["model"].to(device)(torch.ones(512, device=device)).detach())


def test_generating_within_a_budget(run, device):
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"  # as a local folder, which needs no network
    cls, _ = save("llama", name)
    words = tokenizers.models.WordLevel({"?": 0, "France": 1}, unk_token="?")
    tokenizer = tokenizers.Tokenizer(words)
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, model_input_names=["input_ids"]
    ).save_pretrained(name)
    got = run("models_1")
    wanted = cls.from_pretrained(name, dtype=torch.bfloat16).to(device)
    assert_same(got["tokens"], wanted.generate(**got["prompt"], max_new_tokens=4))


def test_from_pretrained(run, device):
    diffusers = pytest.importorskip("diffusers")
    cls, inputs = save("llama", "org/name")
    wanted = cls.from_pretrained("org/name", dtype=torch.bfloat16).to(device)

    vae, transformer = (build(name)[1] for name in ("AutoencoderKL", "DiTTransformer2DModel"))
    diffusers.DiTPipeline(transformer, vae, diffusers.DDIMScheduler()).save_pretrained("pipeline")
    given = {"DiffusionPipeline": diffusers.DiffusionPipeline, "path": "pipeline"}
    got = run("README_2", AutoModelForCausalLM=cls, **given)
    assert_same_models(got["model"], wanted, inputs)
    assert_same_dicts(got["pipe"].vae.state_dict(), vae.state_dict())
    assert run("models_2", from_pretrained=from_pretrained, **given)["stream"].resident_bytes > 0


def test_fine_tuning(run, device):
    cls, inputs = save("llama")
    given = {"from_pretrained": from_pretrained, "peft": pytest.importorskip("peft")}
    given |= {
        "budget": least_budget(cls, "model", device),
        "tokens": inputs["input_ids"].to(device),
    }
    model = run("models_3", AutoModelForCausalLM=cls, path="model", **given)["model"]
    assert any(p.grad.any() for p in model.parameters() if p.requires_grad)
    assert ferry.load("adapter")


def test_iterating(run, stored, device):
    parameters = {name: torch.empty_like(x, device=device) for name, x in stored.items()}
    run("models_4", path="path/to/model", parameters=parameters)
    assert_same_dicts(parameters, stored)


def test_resuming(run):
    def train():
        got = run("training_1")
        got["ticket"].result()
        return ferry.load("checkpoint", tree=True)

    wanted = train()
    shutil.rmtree("checkpoint")
    save_async = ferry.save_async

    def stop_after_step_20(state, path):
        save_async(state, path).result()
        if state["step"] == 20:
            raise KeyboardInterrupt

    with (
        mock.patch.object(ferry, "save_async", stop_after_step_20),
        pytest.raises(KeyboardInterrupt),
    ):
        run("training_1")
    assert_same_trees(train(), wanted)


def test_saving_from_ranks(run, device, tmp_path):
    torch.distributed.init_process_group("gloo", f"file://{tmp_path}/store", rank=0, world_size=1)
    try:
        model = torch.nn.Linear(4, 4).to(device)
        got = run("training_2", model=model, optimizer=torch.optim.AdamW(model.parameters()))
    finally:
        torch.distributed.destroy_process_group()
    assert_same_dicts(got["whole"]["model"], model.state_dict())
    assert got["whole"]["step"] == 100


@pytest.mark.skipif(torch.__version__ < (2, 6), reason="parking needs PyTorch 2.6")
def test_parking(run):
    got = run("parking_1")
    assert got["parked"].unpacked_nbytes >= 3 * got["model"].weight.nbytes
    assert got["model"].weight.isfinite().all()


@pytest.mark.skipif(torch.__version__ < (2, 8), reason="regions need PyTorch 2.8")
def test_a_region(run, device):
    if device == "cpu":
        pytest.skip("a region is GPU memory")
    got = run("parking_2")
    assert_same(got["y"], got["weight"])
