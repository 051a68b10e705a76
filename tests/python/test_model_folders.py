"""Folders that transformers, diffusers and peft write and read."""

import json
import os
import pathlib
import shutil
import subprocess

import pytest
import safetensors.torch
import torch
from support import assert_same_dicts

import tensorferry as ferry

transformers = pytest.importorskip("transformers")


def convert(*arguments):
    build = os.environ.get("FERRY_BUILD") or pytest.skip("FERRY_BUILD is not set")
    subprocess.run([f"{build}/tensorferry", "convert", *arguments], check=True)


def files_in(folder):
    paths = pathlib.Path(folder).rglob("*")
    return {str(path.relative_to(folder)): path.read_bytes() for path in paths if path.is_file()}


def t5(**settings):
    sizes = {"vocab_size": 32, "d_model": 8, "d_kv": 4, "d_ff": 8, "num_layers": 1, "num_heads": 2}
    return transformers.T5ForConditionalGeneration(transformers.T5Config(**sizes, **settings))


def load_t5(folder):
    return transformers.T5ForConditionalGeneration.from_pretrained(folder).state_dict()


def autoencoder():
    diffusers = pytest.importorskip("diffusers")
    return diffusers.AutoencoderKL(block_out_channels=(4,), norm_num_groups=2)


def with_lora(model):
    peft = pytest.importorskip("peft")
    return peft.get_peft_model(model, peft.LoraConfig(r=2, init_lora_weights=False))


def test_tied_weights_are_stored_as_transformers_stores_them(device):
    model = t5().to(device)
    model.save_pretrained("m")
    theirs = safetensors.torch.load_file("m/model.safetensors")
    ferry.save(model, "m")
    assert_same_dicts(safetensors.torch.load_file("m/model.safetensors"), theirs)
    assert len(theirs) < len(model.state_dict())

    other = t5()
    assert ferry.load_into(other, "m") == ([], [])
    assert_same_dicts(other.state_dict(), model.state_dict())
    ferry.save(model.state_dict(), "m")
    assert set(ferry.load("m")) == set(model.state_dict())


def test_a_weight_that_was_untied_is_stored():
    model = t5()
    model.lm_head.weight = torch.nn.Parameter(torch.randn_like(model.lm_head.weight))
    ferry.save(model, "m")
    assert ferry.load("m")["lm_head.weight"].equal(model.lm_head.weight)


def test_a_tie_that_transformers_would_not_make_again_is_stored():
    sizes = {"vocab_size": 32, "n_embd": 8, "n_layer": 1, "n_head": 2}
    model = transformers.GPT2LMHeadModel(
        transformers.GPT2Config(**sizes, tie_word_embeddings=False)
    )
    model.lm_head.weight = model.transformer.wte.weight
    model.config.save_pretrained("m")
    ferry.save(model, "m")
    assert_same_dicts(type(model).from_pretrained("m").state_dict(), model.state_dict())


@pytest.mark.parametrize("sizes", [("1KB", "1GB"), ("1GB", "1KB")])
def test_a_folder_that_transformers_saved_to_twice(sizes):
    for size in sizes:
        t5().save_pretrained("m", max_shard_size=size)
    t5().save_pretrained("m", variant="fp16")
    variant = files_in("m")["model.fp16.safetensors"]
    model = t5()
    ferry.load_into(model, "m")
    assert_same_dicts(model.state_dict(), load_t5("m"))

    for size in sizes:
        model = t5()
        ferry.save(model, "m", max_shard_size=size, durable=False)
        assert_same_dicts(load_t5("m"), model.state_dict())
    assert files_in("m")["model.fp16.safetensors"] == variant


@pytest.mark.parametrize("old_size", ["1KB", "1GB"])
@pytest.mark.parametrize("new_size", ["1KB", None])
def test_diffusers_gets_the_new_weights(old_size, new_size):
    old, new = autoencoder(), autoencoder()
    old.save_pretrained("m", max_shard_size=old_size)
    assert_same_dicts(ferry.load("m"), old.state_dict())
    ferry.save(new, "m", max_shard_size=new_size, durable=False)
    convert("m", "copy")
    assert sorted(os.listdir("copy")) == ["config.json", "diffusion_pytorch_model.safetensors"]
    for folder in ("m", "copy"):
        assert_same_dicts(type(new).from_pretrained(folder).state_dict(), new.state_dict())


def test_peft_gets_the_new_weights():
    with_lora(t5()).save_pretrained("m")
    new = {name: tensor + 1 for name, tensor in ferry.load("m").items()}
    ferry.save(new, "m")
    convert("m", "copy")
    assert files_in("copy") == files_in("m")
    peft = pytest.importorskip("peft")
    loaded = peft.PeftModel.from_pretrained(t5(), "copy")
    assert_same_dicts(peft.get_peft_model_state_dict(loaded), new)


def test_convert_brings_what_the_model_needs_and_no_other_weights():
    model = t5()
    model.save_pretrained("m")
    wanted = ["tokenizer.json", "spiece.model", "additional_chat_templates/tools.jinja"]
    unwanted = [".gitattributes", "optimizer.pt", "model.fp16.safetensors", "step-1/config.json"]
    for name in [*wanted, *unwanted, "step-1/model.safetensors"]:
        pathlib.Path("m", name).parent.mkdir(exist_ok=True)
        pathlib.Path("m", name).write_text(name)
    pathlib.Path("m/__init__.py").touch()
    shutil.move("m/tokenizer.json", "blob")
    os.symlink("../blob", "m/tokenizer.json")

    convert("m", "out/copy", "--max-shard-size", "1KB")
    original = files_in("m")
    kept = [*wanted, "__init__.py", "config.json", "generation_config.json"]
    copied = {n: data for n, data in files_in("out/copy").items() if not n.startswith("model-")}
    assert copied.pop("model.safetensors.index.json")
    assert copied == {name: original[name] for name in kept}
    assert_same_dicts(load_t5("out/copy"), model.state_dict())

    pathlib.Path("out/copy/spiece.model").write_text("edited")
    convert("m", "out/copy")
    assert files_in("out/copy")["spiece.model"] == b"edited"
    convert("m", "m")
    assert files_in("m") == original


def test_convert_takes_a_version_number_for_no_extension():
    t5().save_pretrained("m")
    for name in ("T5-1.1-small", "t5-v1.1", "t5.fp32"):
        convert("m", name)
        assert files_in(name) == files_in("m")
    convert("m", "t5-1.1.sft")
    assert os.path.isfile("t5-1.1.sft")


def test_convert_brings_an_adapter_that_is_stored_beside_its_model():
    t5().save_pretrained("m")
    with_lora(t5()).save_pretrained("m")
    convert("m", "copy")
    assert files_in("copy") == files_in("m")


def test_an_adapter_beside_a_pickled_model_stays_an_adapter():
    os.mkdir("m")
    ferry.save({"x": torch.ones(2)}, "m/adapter_model.safetensors")
    pathlib.Path("m/pytorch_model.fp16.bin").touch()
    convert("m", "copy")
    assert os.listdir("copy") == ["adapter_model.safetensors"]


@pytest.mark.parametrize("config", [None, {"transformers_weights": "own.safetensors"}])
def test_convert_keeps_a_name_that_is_not_a_librarys(config):
    os.mkdir("m")
    ferry.save({"x": torch.ones(2)}, "m/own.safetensors")
    if config:
        pathlib.Path("m/config.json").write_text(json.dumps(config))
    for _ in range(2):
        convert("m", "copy")
        assert files_in("copy") == files_in("m")


def test_a_dequantized_model_is_no_longer_configured_as_quantized():
    codes = torch.tensor([[448.0, -224.0]]).to(torch.float8_e4m3fn)
    ferry.save({"a.weight": codes, "a.weight_scale": torch.tensor(0.5)}, "m")
    config = {"limit": float("inf"), "quantization_config": {"quant_method": "fp8"}}
    pathlib.Path("m/config.json").write_text(json.dumps(config))
    convert("m", "same")
    assert files_in("same") == files_in("m")
    convert("m", "wide", "--dtype", "bf16")
    config["former_quantization"] = config.pop("quantization_config")
    assert json.loads(files_in("wide")["config.json"]) == config


@pytest.mark.parametrize("part", [None, "text_config"])
def test_convert_refuses_a_folder_whose_config_would_misread_the_weights(part, capfd):
    codes = torch.tensor([[448.0, -224.0]]).to(torch.float8_e4m3fn)
    ferry.save({"a.weight": codes, "a.weight_scale": torch.tensor(0.5)}, "narrow")
    config = {"quantization_config": {"quant_method": "fp8"}}
    pathlib.Path("narrow/config.json").write_text(json.dumps({part: config} if part else config))
    for _ in range(2):
        convert("narrow", "wide", "--dtype", "bf16")
    before = files_in(".")
    for folders in (("narrow", "wide"), ("wide", "narrow")):
        with pytest.raises(subprocess.CalledProcessError):
            convert(*folders)
        assert "quantization_config" in capfd.readouterr().err
    assert files_in(".") == before


def test_a_pipeline_is_saved_to_by_its_models_folders():
    autoencoder().save_pretrained("pipeline/vae")
    pathlib.Path("pipeline/model_index.json").write_text("{}")
    before, new = files_in("pipeline"), autoencoder()
    with pytest.raises(ValueError, match="subfolder"):
        ferry.save(new, "pipeline")
    assert files_in("pipeline") == before
    ferry.save(new, "pipeline/vae")
    assert_same_dicts(type(new).from_pretrained("pipeline/vae").state_dict(), new.state_dict())
