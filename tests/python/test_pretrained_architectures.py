"""`from_pretrained` gives each library's own bits, for many tiny models and a few real ones."""

import os
import pathlib
import subprocess
import sys

import pytest
import torch
from architectures import DIFFUSERS, TRANSFORMERS, assert_same_models, least_budget, save

from tensorferry._torch import recipes
from tensorferry.torch import from_pretrained

transformers = pytest.importorskip("transformers")

SMALL_LLAMA, PIPELINE = "HuggingFaceTB/SmolLM2-135M-Instruct", "google/ddpm-cifar10-32"
LONG = pytest.mark.skipif(not os.environ.get("FERRY_LONG_TESTS"), reason="make test-models runs it")


@pytest.mark.parametrize("name", [*TRANSFORMERS, *DIFFUSERS])
def test_a_tiny_model_in_each_tier(name, device, monkeypatch):
    is_odd = len(name) % 2 == 1  # so that half are sharded and cast
    cls, inputs = save(name, shard_size="20KB" if is_odd else "1GB")
    keyword = "torch_dtype" if name in DIFFUSERS else "dtype"
    how = {keyword: torch.bfloat16} if is_odd else {}
    wanted = cls.from_pretrained("model", **how).to(device)
    monkeypatch.delattr(recipes, "evaluate")  # every weight must go straight into place
    assert_same_models(from_pretrained(cls, "model", device=device, **how), wanted, inputs)

    how |= {"device": device, "budget": least_budget(cls, "model", device, host_budget=0, **how)}
    on_host = from_pretrained(cls, "model", **how)
    assert on_host.layer_stream.streamed_bytes > on_host.layer_stream.checkpoint_bytes == 0
    assert_same_models(on_host, wanted, inputs)
    in_file = from_pretrained(cls, "model", host_budget=0, **how)
    assert in_file.layer_stream.checkpoint_bytes > in_file.layer_stream.streamed_bytes == 0
    assert_same_models(in_file, wanted, inputs)


def fetch(name, *patterns):
    hub = pytest.importorskip("huggingface_hub")
    try:
        return hub.snapshot_download(name, allow_patterns=list(patterns), etag_timeout=5)
    except Exception as error:  # noqa: BLE001 (each HTTP client has its own)
        pytest.skip(f"{name} cannot be fetched: {type(error).__name__}")


@LONG
@pytest.mark.parametrize(
    ("name", "auto"),
    [
        ("distilbert/distilgpt2", "AutoModelForCausalLM"),
        (SMALL_LLAMA, "AutoModelForCausalLM"),
        ("google-t5/t5-small", "AutoModelForSeq2SeqLM"),
    ],
)
def test_a_real_model_generates_the_same_tokens(name, auto, device):
    fetch(name, "config.json", "generation_config.json", "model.safetensors")
    cls, ids = getattr(transformers, auto), torch.tensor([[464, 3139, 286, 4881]], device=device)
    wanted = cls.from_pretrained(name).to(device)
    how = {"max_new_tokens": 4, "do_sample": False}
    tokens = wanted.generate(ids, **how)
    budgets = {"budget": least_budget(cls, name, device) * 5 // 4, "host_budget": "50MB"}
    for path, limits in [(name, {}), (f"hf://{name}@main", budgets)]:
        got = from_pretrained(cls, path, device=device, **limits)
        assert_same_models(got, wanted)
        assert torch.equal(got.generate(ids, **how), tokens)
    assert got.layer_stream.checkpoint_bytes > 0


@LONG
def test_a_real_pipeline_draws_the_same_image(device):
    diffusers = pytest.importorskip("diffusers")
    folder = fetch(PIPELINE, "*.json", "*.safetensors")

    def draw(pipeline):
        return pipeline(generator=torch.manual_seed(0), num_inference_steps=2, output_type="np")[0]

    cls = diffusers.DiffusionPipeline
    wanted = draw(cls.from_pretrained(folder).to(device))
    for limits in ({}, {"budget": least_budget(cls, folder, device), "host_budget": "30MB"}):
        assert (draw(from_pretrained(cls, folder, device=device, **limits)) == wanted).all()


@LONG
@pytest.mark.parametrize(
    ("command", "words"),
    [
        (["generate.py"], "Paris"),
        (["generate.py", SMALL_LLAMA, "100MB", "50MB"], "Paris"),
        (["fine_tune.py"], "step 4"),
        (["iterate_weights.py"], "model.norm.weight: (576,)"),
        (["draw.py"], "Drew image.png"),
    ],
)
def test_an_example_runs(command, words):
    pytest.importorskip("peft")
    pytest.importorskip("diffusers")
    fetch(PIPELINE if command == ["draw.py"] else SMALL_LLAMA, "*.json")
    script = pathlib.Path(__file__).parents[2] / "examples" / command[0]
    assert words in subprocess.check_output([sys.executable, script, *command[1:]], text=True)
