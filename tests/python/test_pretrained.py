"""`from_pretrained`: its sources, its keywords, pipelines, and what it leaves as it was."""

import copy
import io
import json
import pathlib
import threading

import pytest
import torch
from architectures import TEXT, assert_same_models, build, least_budget, outputs, save
from support import assert_same, assert_same_dicts

import tensorferry as ferry
from tensorferry._torch import recipes
from tensorferry._torch.pretrained import load, read_ahead
from tensorferry.torch import from_pretrained

transformers = pytest.importorskip("transformers")

WEIGHTS = "model/model.safetensors"


def both_ways(cls, path, device, **how):
    """With no budget, and with every block read from the checkpoint."""
    torch.manual_seed(1)
    yield from_pretrained(cls, path, device=device, **how)
    budget = least_budget(cls, path, device, host_budget=0, **how)
    torch.manual_seed(1)
    yield from_pretrained(cls, path, device=device, budget=budget, host_budget=0, **how)


def expect_the_library(cls, path, device, inputs, **how):
    torch.manual_seed(1)
    wanted = cls.from_pretrained(path, **how).to(device)
    for got in both_ways(cls, path, device, **how):
        assert_same_models(got, wanted, inputs)
    return wanted


@pytest.fixture
def extracts(monkeypatch):
    """Reads ahead on any device, in small extracts. Notes the checkpoint of each transfer."""
    read, plan = [], recipes.Reads._plan
    monkeypatch.setattr(read_ahead, "_EXTRACT_BYTES", 10_000)
    monkeypatch.setattr(load, "room_on", lambda _: 150_000)
    monkeypatch.setattr(
        recipes.Reads, "_plan", lambda _, c, pairs: read.append(c.name()) or plan(c, pairs)
    )
    return read


@pytest.mark.parametrize("name", ["mixtral", "gpt2", "FluxTransformer2DModel"])
def test_reading_ahead_gives_the_same_model(device, extracts, name):
    cls, inputs = save(name, shard_size="100KB")
    for how in ({}, {"torch_dtype": torch.bfloat16}):
        wanted = cls.from_pretrained("model", **how).to(device)
        extracts.clear()
        assert_same_models(from_pretrained(cls, "model", device=device, **how), wanted, inputs)
        assert len(extracts) > 5


def test_a_failure_to_read_ahead_costs_only_time(device, extracts, monkeypatch):
    def fail(*_):
        raise torch.cuda.OutOfMemoryError

    cls, inputs = save("mixtral")
    fill = read_ahead.read_into
    calls = iter([fill, fill, fail, fill])
    monkeypatch.setattr(read_ahead, "read_into", lambda *args: next(calls)(*args))
    got = from_pretrained(cls, "model", device=device)
    assert_same_models(got, cls.from_pretrained("model").to(device), inputs)
    assert next(calls, None) is None
    assert not [t for t in threading.enumerate() if t.name.startswith("ferry-ahead")]


def test_modules_are_kept_in_float32(device):
    cls, inputs = save("t5")
    model = expect_the_library(cls, "model", device, inputs, dtype="float16")
    assert {p.dtype for p in model.parameters()} == {torch.float16, torch.float32}


def test_missing_and_mismatched_weights_are_made_and_reported_alike(device):
    _, inputs = save("bert")
    cls = transformers.AutoModelForSequenceClassification
    how = {"num_labels": 3, "type_vocab_size": 5, "ignore_mismatched_sizes": True}
    expect_the_library(cls, "model", device, inputs, **how)
    _, report = from_pretrained(cls, "model", device=device, output_loading_info=True, **how)
    assert report == cls.from_pretrained("model", output_loading_info=True, **how)[1]
    assert all(report[f"{kind}_keys"] for kind in ("missing", "unexpected", "mismatched"))


@pytest.mark.parametrize("is_equal", [True, False])
def test_a_pickle_that_holds_both_tied_weights(device, is_equal, monkeypatch):
    cls, model, inputs = build("llama")
    model.config.save_pretrained("model")
    state = model.state_dict()
    if is_equal:
        monkeypatch.delattr("tensorferry._torch.deferred.evaluate")  # neither is read whole
    else:
        state["lm_head.weight"] = torch.randn(32, 99).T
    torch.save(state, "model/pytorch_model.bin")
    expect_the_library(cls, "model", device, inputs)


def test_a_variant_in_a_subfolder(device):
    cls, model, inputs = build("gpt2")
    model.save_pretrained("repository/text")
    model.half().save_pretrained("repository/text", variant="fp16")
    expect_the_library(cls, "repository", device, inputs, subfolder="text", variant="fp16")


def test_a_folder_with_an_adapter(device):
    peft = pytest.importorskip("peft")
    cls, inputs = save("llama")
    config = peft.LoraConfig(target_modules=["q_proj"], init_lora_weights=False)
    peft.get_peft_model(cls.from_pretrained("model"), config).save_pretrained("adapter")
    expect_the_library(cls, "adapter", device, inputs)


@pytest.mark.parametrize(("name", "width"), [("llama", 16), ("qwen3_moe", 16), ("llama", 48)])
def test_a_float8_checkpoint(device, name, width, monkeypatch):
    pytest.importorskip("accelerate")
    cls, inputs = save(name, hidden_size=96, intermediate_size=64)
    if width == 16:  # the other is no power of two, so PyTorch applies its scales
        monkeypatch.delattr(recipes, "evaluate")
    state = ferry.load(WEIGHTS)
    for key in [key for key in state if key.endswith("proj.weight")]:
        grid = [size // (width if size == 96 else 16) for size in state[key].shape]
        state[f"{key}_scale_inv"] = torch.rand(grid).bfloat16()
        state[key] = state[key].to(torch.float8_e4m3fn)
    ferry.save(state, WEIGHTS)
    config = json.loads(pathlib.Path("model/config.json").read_text())
    scheme = {"quant_method": "fp8", "weight_block_size": [16, 16], "dequantize": True}
    pathlib.Path("model/config.json").write_text(
        json.dumps(config | {"quantization_config": scheme})
    )
    wanted = expect_the_library(cls, "model", device, inputs, dtype=torch.bfloat16)
    how = {"device": device, "dtype": torch.bfloat16}
    on_host = from_pretrained(cls, "model", budget=least_budget(cls, "model", **how), **how)
    assert_same_models(on_host, wanted, inputs)


def test_a_third_partys_quantizer_gets_real_tensors(device, monkeypatch):
    from transformers.quantizers import HfQuantizer, auto
    from transformers.utils.quantization_config import QuantizationConfigMixin

    class Config(QuantizationConfigMixin):
        def __init__(self, **_):
            self.quant_method = "rounding"

    class Rounding(HfQuantizer):
        is_trainable = False

        def is_serializable(self, **_):
            return False

        def _process_model_after_weight_loading(self, model, **_):
            for parameter in model.parameters():
                assert type(parameter) is torch.nn.Parameter
                parameter.data = parameter.data.half().float()

    monkeypatch.setitem(auto.AUTO_QUANTIZER_MAPPING, "rounding", Rounding)
    monkeypatch.setitem(auto.AUTO_QUANTIZATION_CONFIG_MAPPING, "rounding", Config)
    cls, inputs = save("llama")
    how = {"quantization_config": Config()}
    wanted = cls.from_pretrained("model", **how).to(device)
    for budget in (None, least_budget(cls, "model", device, **how)):
        got = from_pretrained(cls, "model", device=device, budget=budget, **how)
        assert_same_models(got, wanted, inputs)


def test_a_class_that_changes_its_weights_as_it_loads(device):
    class Adjusted(transformers.LlamaForCausalLM):
        @classmethod
        def from_pretrained(cls, *args, **kwargs):
            model = super().from_pretrained(*args, **kwargs)
            first, second = model.model.layers
            with torch.no_grad():
                first.mlp.up_proj.weight[3:5] *= 2
                first.mlp.down_proj.weight.data = first.mlp.down_proj.weight.tanh() * 3
                second.mlp = copy.deepcopy(first.mlp)
                model.scale = model.model.norm.weight * 2
            return model

    _, inputs = save("llama")
    wanted = expect_the_library(Adjusted, "model", device, inputs)
    scale = from_pretrained(Adjusted, "model", device=device).scale
    assert type(scale) is torch.Tensor
    assert_same(scale, wanted.scale)


@pytest.mark.parametrize("name", ["mixtral", "DiTTransformer2DModel"])
def test_weights_from_a_file_bytes_or_a_url(device, name, isolated, server):
    cls, inputs = save(name)
    wanted = cls.from_pretrained("model").to(device)
    [file] = pathlib.Path("model").glob("*.safetensors")
    server.publish(file, at="/weights")
    more = {"generation_config": wanted.generation_config} if name == "mixtral" else {}
    url = f"{server.url}/weights/{file.name}"
    for got in [
        *both_ways(cls, file, device),
        *both_ways(cls, url, device, config="model"),
        from_pretrained(cls, file.read_bytes(), device=device, config=wanted.config, **more),
    ]:
        assert_same_models(got, wanted, inputs)
        assert got.config._name_or_path in ("model", str(file.parent.absolute()))
    with pytest.raises(ferry.Error, match="pass config="):
        from_pretrained(cls, url, device=device)
    with pytest.raises(ferry.Error, match="would go unnoticed"):
        list(both_ways(cls, io.BytesIO(file.read_bytes()), device, config="model"))


def test_a_hub_url_names_the_revision_and_the_folder(device):
    class Recording(transformers.GPT2LMHeadModel):
        @classmethod
        def from_pretrained(cls, path, **kwargs):
            calls.append((path, kwargs))
            return torch.nn.Linear(1, 1)

    calls = []
    from_pretrained(Recording, "hf://org/name@refs%2Fpr%2F1/text/", device=device)
    assert calls == [("org/name", {"revision": "refs/pr/1", "subfolder": "text"})]
    with pytest.raises(ferry.Error, match="revision= is another"):
        from_pretrained(Recording, "hf://org/name@v1", device=device, revision="v2")


def test_bad_calls_are_refused_and_the_library_is_left_as_it_was(device):
    cls, _ = save("llama")
    before = dict(vars(transformers.PreTrainedModel))
    for how, words in [
        ({"device_map": "auto"}, "device_map= cannot be used"),
        ({"host_budget": "1GB"}, "needs budget="),
        ({"budget": "much"}, "much"),
    ]:
        with pytest.raises(ferry.Error, match=words):
            from_pretrained(cls, "model", device=device, **how)
    with pytest.raises(ferry.Error, match="Linear is not a model class"):
        from_pretrained(torch.nn.Linear, "model", device=device)
    pathlib.Path(WEIGHTS).write_bytes(pathlib.Path(WEIGHTS).read_bytes()[:-8])
    with pytest.raises(Exception, match="deserializing header"):
        from_pretrained(cls, "model", device=device)
    assert dict(vars(transformers.PreTrainedModel)) == before


def test_another_thread_loads_in_the_librarys_own_way(device):
    class Waiting(transformers.LlamaForCausalLM):
        @classmethod
        def from_pretrained(cls, path):
            thread = threading.Thread(target=lambda: others.append(auto.from_pretrained(path)))
            thread.start()
            thread.join()
            return super().from_pretrained(path)

    (auto, _), others = save("llama"), []
    with torch.inference_mode():
        model = from_pretrained(Waiting, "model", device=device)
    for loaded in (model, *others):
        assert {type(p) for p in loaded.parameters()} == {torch.nn.Parameter}
    assert_same_dicts(model.state_dict(), others[0].state_dict())


def test_generating_and_then_saving_under_a_budget(device):
    cls, inputs = save("mixtral", num_hidden_layers=5)
    ids, how = inputs["input_ids"].to(device), {"max_new_tokens": 3, "do_sample": False}
    budget = least_budget(cls, "model", device) * 5 // 2
    model = from_pretrained(cls, "model", device=device, budget=budget, host_budget="120kB")
    stream = model.layer_stream
    assert 0 < stream.streamed_bytes <= 120_000 and stream.checkpoint_bytes > 0
    assert stream.device_bytes <= budget
    wanted = cls.from_pretrained("model").to(device).generate(ids, **how)
    assert torch.equal(model.generate(ids, **how), wanted)
    stream.undo()
    copy.deepcopy(model).save_pretrained("again")
    assert_same_dicts(ferry.load("again"), ferry.load("model"))


def test_diffusers_takes_a_dtype_by_name_and_renames_old_weights(device):
    cls, inputs = save("AutoencoderKL")
    file = "model/diffusion_pytorch_model.safetensors"
    ferry.save({n.replace("to_q", "query"): x for n, x in ferry.load(file).items()}, file)
    wanted = cls.from_pretrained("model", torch_dtype=torch.bfloat16).to(device)
    for how in ({}, {"low_cpu_mem_usage": False}):
        got = from_pretrained(cls, "model", device=device, dtype="bfloat16", **how)
        assert_same_dicts(outputs(got, inputs), outputs(wanted, inputs))
    with pytest.raises(ferry.Error, match="not a dtype"):
        from_pretrained(cls, "model", device=device, dtype="bf17")


def test_a_diffusers_model_with_one_module_under_two_names(device):
    diffusers = pytest.importorskip("diffusers")

    class Twice(diffusers.ModelMixin, diffusers.ConfigMixin):
        @diffusers.configuration_utils.register_to_config
        def __init__(self, width=4):
            super().__init__()
            self.first = self.second = torch.nn.Linear(width, width)

    Twice().save_pretrained("model", safe_serialization=False)
    expect_the_library(Twice, "model", device, None, use_safetensors=False)


def test_a_pipelines_parts_share_the_budgets(device):
    diffusers = pytest.importorskip("diffusers")
    text_encoder = transformers.CLIPTextModel(
        transformers.CLIPTextConfig(**TEXT | {"num_hidden_layers": 12})
    )
    unet, vae = (build(name)[1] for name in ("UNet2DConditionModel", "AutoencoderKL"))
    scheduler = diffusers.DDIMScheduler(steps_offset=1, clip_sample=False)
    diffusers.StableDiffusionPipeline(
        vae, text_encoder, None, unet, scheduler, None, None, requires_safety_checker=False
    ).save_pretrained("pipeline")
    ids = torch.randint(3, 99, (1, 4), device=device)

    @torch.no_grad()
    def draw(pipeline):
        prompt = pipeline.text_encoder(ids)[0]
        how = {"num_inference_steps": 2, "guidance_scale": 1, "output_type": "pt"}
        return pipeline(prompt_embeds=prompt, generator=torch.manual_seed(0), **how).images

    cls, how = diffusers.DiffusionPipeline, {"tokenizer": None}
    wanted = draw(cls.from_pretrained("pipeline", **how).to(device))
    assert_same(draw(from_pretrained(cls, "pipeline", device=device, **how)), wanted)

    budget = sum(-(-p.nbytes // 512) * 512 for p in unet.parameters()) + 150_000
    pipeline = from_pretrained(
        cls, "pipeline", device=device, budget=budget, host_budget=90_000, **how
    )
    assert_same(draw(pipeline), wanted)
    stream = pipeline.layer_stream
    assert stream.device_bytes <= budget and 0 < stream.streamed_bytes <= 90_000
    assert {type(p) for p in pipeline.unet.parameters()} == {torch.nn.Parameter}
    assert "streamed" in repr(list(pipeline.text_encoder.parameters()))
    with pytest.raises(ferry.Error, match="a local folder or from the hub"):
        from_pretrained(cls, "s3://bucket/pipeline", device=device)


@pytest.mark.filterwarnings("ignore:.*upcast_vae", "ignore:__array__")
def test_a_pipeline_that_casts_its_vae_as_it_runs(device):
    diffusers = pytest.importorskip("diffusers")
    more = {"addition_time_embed_dim": 4, "projection_class_embeddings_input_dim": 32}
    unet = build("UNet2DConditionModel", addition_embed_type="text_time", **more)[1]
    absent = dict.fromkeys(["text_encoder", "text_encoder_2", "tokenizer", "tokenizer_2"])
    cls, scheduler = diffusers.StableDiffusionXLPipeline, diffusers.EulerDiscreteScheduler()
    vae = build("AutoencoderKL")[1]
    cls(vae, unet=unet, scheduler=scheduler, **absent).save_pretrained("pipeline")
    prompt = {"prompt_embeds": torch.randn(1, 3, 32), "pooled_prompt_embeds": torch.randn(1, 8)}

    def draw(pipeline):
        how = {"num_inference_steps": 1, "guidance_scale": 1, "output_type": "pt"}
        how |= {name: x.to(device, torch.float16) for name, x in prompt.items()}
        return pipeline(generator=torch.manual_seed(0), **how).images

    how = {"dtype": torch.float16, **absent}
    wanted = cls.from_pretrained("pipeline", **how).to(device)
    for got in both_ways(cls, "pipeline", device, **how):
        for _ in range(2):
            assert_same(draw(got), draw(wanted))
    got.layer_stream.undo()
    assert_same_dicts(got.vae.state_dict(), wanted.vae.state_dict())
    assert got.vae.device.type == "cpu"


def test_gguf_is_left_to_transformers_or_refused(device):
    class Recording(transformers.GPT2LMHeadModel):
        @classmethod
        def from_pretrained(cls, path, **kwargs):
            calls.append((path, kwargs))
            return torch.nn.Linear(1, 1)

    calls, writer = [], pytest.importorskip("gguf").GGUFWriter("m.gguf", "gpt2")
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    from_pretrained(Recording, "m.gguf", device=device)
    assert calls == [(str(pathlib.Path.cwd()), {"gguf_file": "m.gguf"})]
    with pytest.raises(ferry.Error, match="is GGUF"):
        from_pretrained(Recording, pathlib.Path("m.gguf").read_bytes(), device=device, config="x")
