"""Decoded weights equal those of the libraries that define their schemes, by every entry point."""

import json
import pathlib
import subprocess

import numpy as np
import pytest
import safetensors.torch
import torch
from support import assert_same, assert_same_dicts

import tensorferry as ferry

gguf = pytest.importorskip("gguf")
Type = gguf.GGMLQuantizationType
DECODED = "Q4_0 Q4_1 Q5_0 Q5_1 Q8_0 Q2_K Q3_K Q4_K Q5_K Q6_K IQ4_NL IQ4_XS MXFP4".split()  # noqa: SIM905
U8, F8, BF16, F32 = torch.uint8, torch.float8_e4m3fn, torch.bfloat16, torch.float32
PATH = "model"
COMMAND = pathlib.Path(ferry.__file__).parent / "bin" / "tensorferry"


def random_bytes(*shape):
    return torch.randint(256, shape, dtype=U8)


def write_gguf(blocks, plain=None):
    """`blocks` maps each name to a type and its bytes."""
    writer = gguf.GGUFWriter(PATH, "test")
    for name, (kind, data) in blocks.items():
        writer.add_tensor(name, data.numpy(), raw_dtype=kind)
    for name, tensor in (plain or {}).items():
        writer.add_tensor(name, tensor.numpy())
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def random_blocks(kind, *shape):
    return kind, random_bytes(*gguf.quant_shape_to_byte_shape(shape, kind))


def finite_blocks(kind, *shape):
    kind, data = random_blocks(kind, *shape)
    data[..., 1::2] &= 0xBF  # each float16 is then under 2
    return kind, data


def dequantize(kind, data):
    with np.errstate(all="ignore"):
        return torch.from_numpy(gguf.dequantize(data.numpy(), kind))


def save(tensors, **options):
    safetensors.torch.save_file(tensors, PATH, **options)


def run(*arguments):
    done = subprocess.run([COMMAND, *arguments], capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stderr
    return done.stdout


@pytest.mark.parametrize("name", DECODED)
def test_any_bytes_give_the_bits_of_the_gguf_package(name, device):
    blocks = random_blocks(Type[name], 3, 100, 1024)
    write_gguf({"w": blocks})
    wanted = dequantize(*blocks)
    wanted[wanted.isnan()] = torch.nan  # processors disagree on which NaN arithmetic gives
    assert_same(ferry.load(PATH, device, dtype=F32)["w"], wanted)
    for dtype in (BF16, torch.float16, torch.float64):
        got = ferry.load(PATH, device, dtype=dtype)["w"].cpu()
        torch.testing.assert_close(got, wanted.to(dtype), rtol=0, atol=0, equal_nan=True)
    assert_same(ferry.load(PATH, device)["w"], blocks[1])


def test_many_tensors_of_all_types_share_chunks(device):
    rows = [1, 2, 3, 50] * 60 + [3000, 1, 5000]
    blocks = {f"{i}": finite_blocks(Type[DECODED[i % 12]], n, 512) for i, n in enumerate(rows)}
    plain = {"norm": torch.randn(512), "ids": torch.arange(9)}
    write_gguf(blocks, plain)
    wanted = {name: dequantize(*stored) for name, stored in blocks.items()}
    assert_same_dicts(ferry.load(PATH, device, dtype=F32), wanted | plain)


@pytest.mark.parametrize("name", ["IQ2_XXS", "IQ3_S", "TQ1_0", "Q8_K"])
def test_a_cast_of_other_blocks_is_refused_by_name(name):
    blocks = {"w": random_blocks(Type[name], 2, 256), "v": finite_blocks(Type.Q8_0, 32)}
    write_gguf(blocks)
    assert_same(ferry.load(PATH)["w"], blocks["w"][1])
    opened = ferry.safe_open(PATH, "pt", dtype=F32)
    assert_same(opened.get_tensor("v"), dequantize(*blocks["v"]))
    for cast in (
        lambda: ferry.load(PATH, dtype=BF16),
        lambda: ferry.load_into({"w": torch.zeros(2, 256)}, PATH, strict=False),
        lambda: ferry.offload_checkpoint(PATH, dtype=BF16),
        lambda: opened.get_slice("w"),
    ):
        with pytest.raises(ferry.Error, match=rf'"w" \({name}\)'):
            cast()
    command = [COMMAND, "convert", PATH, "out.safetensors", "--dtype", "bf16"]
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    assert done.returncode == 1 and name in done.stderr


def test_a_tensor_named_like_a_scale_is_not_applied_to_blocks():
    blocks, gain = finite_blocks(Type.Q4_0, 2, 32), torch.tensor([3.0])
    write_gguf({"l.weight": blocks}, {"l.scale": gain})
    wanted = {"l.weight": dequantize(*blocks).to(BF16), "l.scale": gain.to(BF16)}
    assert_same_dicts(ferry.load(PATH, dtype=BF16), wanted)


# Each of these writes a checkpoint, and gives the name and the true values of its one weight.

E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6])


def widen(codes):
    return E2M1[torch.stack([codes & 15, codes >> 4], -1).flatten(-2).int()]


def exponents(*shape):
    return torch.randint(110, 135, shape, dtype=U8)


def k_quants():
    blocks = finite_blocks(Type.Q4_K, 4, 40, 512)
    write_gguf({"l.weight": blocks})
    return "l.weight", dequantize(*blocks)


def block_float8():
    codes, scale = (torch.randn(4, 130, 384) * 50).to(F8), torch.rand(4, 2, 3)
    save({"l.weight": codes, "l.weight_scale_inv": scale})
    full = scale.repeat_interleave(128, 1).repeat_interleave(128, 2)
    return "l.weight", codes.float() * full[:, :130]


def gpt_oss():
    mxfp4 = pytest.importorskip("transformers.integrations.mxfp4")
    blocks, scales = random_bytes(4, 330, 3, 16), exponents(4, 330, 3)
    save({"l.down_proj_blocks": blocks, "l.down_proj_scales": scales})
    return "l.down_proj", mxfp4.convert_moe_packed_tensors(blocks, scales, dtype=F32)


def nvfp4():
    codes, scale, overall = random_bytes(4, 40, 160), torch.rand(4, 40, 20).to(F8), torch.rand(1)
    save({"l.weight_packed": codes, "l.weight_scale": scale, "l.weight_global_scale": overall})
    return "l.weight", widen(codes) * (scale.float() / overall).repeat_interleave(16, -1)


@pytest.fixture(params=[k_quants, block_float8, gpt_oss, nvfp4])
def weight(request):
    return request.param()


s = np.s_
KEYS = [
    s[...], s[1], s[:, 7:33], s[..., 31:290], s[2, 5, 300], s[:, 5:5], s[::-1, ::3, ::-1],
    s[..., 1::2], s[None, :, 39, None, 256:], s[..., 17],
]  # fmt: skip


def part_of(values, key):
    return torch.from_numpy(np.array(values.numpy()[key], order="C"))


def test_load_and_its_slices(weight, device):
    name, values = weight
    assert_same_dicts(ferry.load(PATH, device, dtype=BF16), {name: values.to(BF16)})
    for key in KEYS:
        loaded = ferry.load(PATH, device, dtype=F32, names=[name], slices={name: key})
        assert_same_dicts(loaded, {name: part_of(values, key)})


def test_load_into_strided_targets(weight, device):
    name, values = weight
    for key in KEYS:
        wanted = part_of(values, key).half()
        memory = torch.zeros(*wanted.shape[::-1], 2, dtype=torch.float16, device=device)
        target = memory[..., 0].permute(list(range(wanted.ndim))[::-1])
        assert ferry.load_into({name: target}, PATH, slices={name: key}) == ([], [])
        assert_same(target.contiguous(), wanted)
        assert not memory[..., 1].any()


def test_safe_open(weight, device):
    name, values = weight
    with ferry.safe_open(PATH, "pt", device, dtype=BF16) as file:
        assert file.keys() == [name]
        assert_same_dicts(file.get_tensors(), {name: values.to(BF16)})
        assert_same(file.get_tensor(name), values.to(BF16))
        part = file.get_slice(name)
        assert (part.get_shape(), part.get_dtype()) == (list(values.shape), "BF16")
        for key in (s[1:3, :, 40:100], s[[3, 0, 1], 2]):
            assert_same(part[key], values[key].to(BF16))


def test_offload_checkpoint(weight, device):
    name, values = weight
    handle = ferry.offload_checkpoint(PATH, dtype=BF16)
    assert_same_dicts(handle.restore(device), {name: values.to(BF16)})
    handle = ferry.offload_checkpoint(PATH, dtype=F32, slices={name: s[1:, :, 5:50]})
    assert_same_dicts(handle.restore(device), {name: values[1:, :, 5:50]})


def test_the_command(weight, device):
    name, values = weight
    run("convert", PATH, "out.safetensors", "--dtype", "bfloat16")
    assert_same_dicts(safetensors.torch.load_file("out.safetensors"), {name: values.to(BF16)})
    report = json.loads(
        run("load", PATH, "--device", device, "--dtype", "f32", "--verify", "--json")
    )
    assert (report["cast_tensors"], report["loaded_bytes"]) == (1, values.nbytes)


def strip_prefix(_module, state, *_):
    for name in list(state):
        state[name.removeprefix("old.")] = state.pop(name)


@pytest.mark.parametrize("has_hook", [False, True])
def test_a_module_on_the_meta_device(weight, has_hook, device):
    name, values = weight
    model = torch.nn.ModuleDict({"new": torch.nn.Module()})
    parameter = torch.nn.Parameter(torch.empty(values.shape, dtype=BF16, device="meta"))
    model["new"].register_parameter(name[2:], parameter)
    if has_hook:
        model.register_load_state_dict_pre_hook(strip_prefix)
    report = ferry.load_into(model, PATH, device=device, rename=lambda old: f"new.{old[2:]}")
    assert report == ([], [])
    assert_same_dicts(model.state_dict(), {f"new.{name[2:]}": values.to(BF16)})


def test_blocks_that_a_hook_renames_and_blocks_that_are_tied():
    blocks, other = finite_blocks(Type.Q5_1, 3, 64), finite_blocks(Type.Q5_1, 3, 64)
    write_gguf({"old.weight": blocks})
    layer = torch.nn.Linear(64, 3, bias=False)
    layer.register_load_state_dict_pre_hook(strip_prefix)
    ferry.load_into(layer, PATH)
    assert_same(layer.weight, dequantize(*blocks))

    write_gguf({"a": blocks, "b": blocks, "c": other})
    shared, stored = torch.zeros(3, 64), torch.zeros(3, 48, dtype=U8)
    ferry.load_into({"a": shared, "b": shared, "c": stored}, PATH)
    assert_same_dicts({"a": shared, "c": stored}, {"a": dequantize(*blocks), "c": other[1]})
    with pytest.raises(ValueError, match=r"'a'.*'c'|'c'.*'a'"):
        ferry.load_into({"a": shared, "c": shared}, PATH, strict=False)


def test_the_other_names_of_four_bit_weights(device):
    codes, powers = random_bytes(6, 64), exponents(6, 4)
    mx = widen(codes) * (powers - 127.0).exp2().repeat_interleave(32, -1)
    scale, overall = torch.rand(6, 8).to(F8), torch.rand(())
    nv = widen(codes) * (scale.float() * overall).repeat_interleave(16, -1)
    for stored, name, wanted in (
        ({"w.blocks": codes.view(6, 4, 16), "w.scales": powers}, "w", mx),
        ({"weight_packed": codes, "weight_scale": powers}, "weight", mx),
        ({"weight": codes, "weight_scale": powers}, "weight", mx),
        ({"weight": codes, "weight_scale": scale, "weight_scale_2": overall}, "weight", nv),
    ):
        save(stored)
        assert_same_dicts(ferry.load(PATH), stored)
        assert_same_dicts(ferry.load(PATH, device, dtype=F32), {name: wanted})

    save({"w": torch.ones(1), "w.blocks": codes.view(6, 4, 16), "w.scales": powers})
    assert_same_dicts(ferry.load(PATH, device, dtype=F32), {"w": torch.ones(1), "w.blocks": mx})


def test_deepseeks_experts_agree_with_transformers(device):
    pytest.importorskip("transformers", minversion="5.27")
    from transformers.integrations.finegrained_fp8 import Fp8Dequantize

    codes, scale = random_bytes(6, 64).view(torch.int8), exponents(6, 4).view(torch.float8_e8m0fnu)
    save({"l.weight": codes, "l.scale": scale})
    theirs = Fp8Dequantize(None).convert({"weight": codes, "weight_scale_inv": scale})
    assert_same(ferry.load(PATH, device, dtype=BF16)["l.weight"], theirs["weight"])


def test_four_bit_weights_that_would_be_misread_are_refused():
    stored = {
        "l.weight": random_bytes(128, 32),
        "l.weight_scale": torch.rand(128, 4).to(F8),
        "l.weight_scale_2": torch.rand(()),
    }
    for changes, metadata, words in (
        ({"l.comfy_quant": random_bytes(19)}, None, "ComfyUI"),
        ({}, {"_quantization_metadata": "{}"}, "ComfyUI"),
        ({"l.pre_quant_scale": torch.rand(64)}, None, "pre_quant_scale"),
        ({"l.weight_zero_point": random_bytes(128, 4)}, None, "not all that"),
        ({"l.weight_scale_2": torch.rand(2)}, None, "not one float"),
        ({"l.weight_scale": torch.rand(128, 2).to(F8)}, None, "its shape"),
    ):
        save(stored | changes, metadata=metadata)
        with pytest.raises(ferry.Error, match=words):
            ferry.load(PATH, dtype=BF16)
    with pytest.raises(ferry.Error, match="only by a load or a conversion"):
        ferry.save(stored, "out.safetensors", dtype=BF16)


def test_a_converted_gpt_oss_is_the_model_that_transformers_dequantizes():
    transformers = pytest.importorskip("transformers", minversion="5")
    config = transformers.GptOssConfig(
        vocab_size=32, hidden_size=64, intermediate_size=96, num_hidden_layers=1, head_dim=16,
        num_attention_heads=2, num_key_value_heads=1, num_local_experts=4, dtype=BF16,
    )  # fmt: skip
    model = transformers.GptOssForCausalLM(config).to(BF16)
    state = dict(model.state_dict())
    for name in [name for name in state if name.endswith(("gate_up_proj", "down_proj"))]:
        experts, inputs, outputs = state.pop(name).shape
        state[f"{name}_blocks"] = random_bytes(experts, outputs, inputs // 32, 16)
        state[f"{name}_scales"] = exponents(experts, outputs, inputs // 32)
    ferry.save(state, "quantized")
    config.quantization_config = {"quant_method": "mxfp4"}
    config.save_pretrained("quantized")
    theirs = transformers.GptOssForCausalLM.from_pretrained(
        "quantized", quantization_config=transformers.Mxfp4Config(dequantize=True), dtype=BF16
    ).state_dict()

    assert ferry.load_into(model, "quantized") == ([], [])
    assert_same_dicts(model.state_dict(), theirs)
    run("convert", "quantized", "plain", "--dtype", "bfloat16")
    assert_same_dicts(transformers.GptOssForCausalLM.from_pretrained("plain").state_dict(), theirs)


def test_over_http(weight, server, device):
    name, values = weight
    url = server.publish(pathlib.Path(PATH))
    for key in (s[...], s[1:3, 3:30, 31:290], s[..., 1::2]):
        loaded = ferry.load(url, device, dtype=F32, slices={name: key})
        assert_same_dicts(loaded, {name: part_of(values, key)})
    run("convert", url, "out.safetensors", "--dtype", "float32")
    assert_same_dicts(safetensors.torch.load_file("out.safetensors"), {name: values})
    with open(PATH, "rb") as file:
        for source in (file, file.read()):
            assert_same_dicts(ferry.load(source, device, dtype=F32), {name: values})


def test_only_the_blocks_and_scales_of_a_slice_are_fetched(server):
    codes, powers = random_bytes(4096, 2048), exponents(4096, 128)
    save({"weight": codes, "weight_scale": powers})
    with ferry.safe_open(server.publish(pathlib.Path(PATH)), "pt", dtype=F32) as file:
        server.sent.clear()
        part = file.get_slice("weight")[3000:3010]
    assert sorted(server.sent) == [10 * 128, 10 * 2048]
    scales = (powers[3000:3010] - 127.0).exp2().repeat_interleave(32, -1)
    assert_same(part, widen(codes[3000:3010]) * scales)


def test_float8_with_the_strides_of_a_pytorch_file(device):
    codes, scale = (torch.randn(384, 256) * 50).to(F8), torch.rand(3, 2)
    values = codes.float() * scale.repeat_interleave(128, 0).repeat_interleave(128, 1)
    torch.save({"w": codes.T, "w_scale": scale.T, "v": codes.T, "v_scale": scale[0, 1]}, PATH)
    wanted = {"w": values.T, "v": codes.T.float() * scale[0, 1]}
    assert_same_dicts(ferry.load(PATH, device, dtype=F32), wanted)
    target = torch.zeros(100, 300, device=device)
    ferry.load_into({"w": target}, PATH, strict=False, slices={"w": s[100:200, 50:350]})
    assert_same(target, wanted["w"][100:200, 50:350])

    for stored in ((codes.T, scale.T.contiguous()), (codes[:, :128], scale[:, 0, None].clone())):
        torch.save(dict(zip(("w", "w_scale"), stored, strict=True)), PATH)
        with pytest.raises(ferry.Error, match="not stored densely"):
            ferry.load(PATH, dtype=F32)


def test_a_lazy_layer_takes_the_shape_of_the_values():
    blocks = finite_blocks(Type.Q8_0, 3, 64)
    write_gguf({"weight": blocks})
    layer = torch.nn.LazyLinear(3, bias=False)
    ferry.load_into(layer, PATH)
    assert_same(layer.weight, dequantize(*blocks))
