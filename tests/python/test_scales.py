"""A cast applies a quantized weight's scale, or is refused. It never rounds a scale."""

import json
import pathlib
import re
import subprocess

import numpy as np
import pytest
import safetensors.torch
import torch
from support import assert_same, assert_same_dicts

import tensorferry as ferry

PATH = "m.safetensors"
F8, BF16 = torch.float8_e4m3fn, torch.bfloat16
COMMAND = pathlib.Path(ferry.__file__).parent / "bin" / "tensorferry"


def codes(*shape, dtype=F8):
    return (torch.randn(shape) * 50).to(dtype)


def scales(*shape):
    return torch.rand(shape) / 100 + 1e-4


def integers(dtype, *shape):
    return torch.randint(100, shape).to(dtype)


def write(tensors):
    ferry.save(tensors, PATH)
    return tensors


def dequantize(weight, scale, blocks):
    """In float32, with a scale for each block of the shape `blocks`."""
    pairs = list(zip(weight.shape, blocks, strict=True))
    full = scale.float().reshape([-(-size // block) for size, block in pairs])
    for axis, (size, block) in enumerate(pairs):
        full = full.repeat_interleave(block, axis).narrow(axis, 0, size)
    return weight.float() * full


def run(*arguments):
    return subprocess.run([COMMAND, *arguments], capture_output=True, text=True, check=False)


@pytest.fixture
def small():
    weight = torch.tensor([[448.0, -224.0]]).to(F8)
    return write({"weight": weight, "weight_scale": torch.tensor(0.5 / 448)})


TRUE_VALUES = {"weight": torch.tensor([[0.5, -0.25]], dtype=BF16)}


def test_a_scale_is_applied_and_then_gone(small, device):
    assert_same_dicts(ferry.load(PATH, device, dtype=BF16), TRUE_VALUES)
    assert_same_dicts(ferry.load(PATH, device, dtype=BF16, names=["weight"]), TRUE_VALUES)
    on_device = {name: tensor.to(device) for name, tensor in small.items()}
    ferry.save(on_device, "now.safetensors", dtype=BF16)
    ferry.save_async(on_device, "later.safetensors", dtype=BF16).result()
    assert run("convert", PATH, "out.safetensors", "--dtype", "bfloat16").returncode == 0
    for name in ("now", "later", "out"):
        assert_same_dicts(safetensors.torch.load_file(f"{name}.safetensors"), TRUE_VALUES)


def test_a_scale_is_never_cast(small):
    assert_same_dicts(ferry.load(PATH), small)
    assert_same_dicts(ferry.load(PATH, dtype=F8), small)
    assert_same(
        ferry.load(PATH, dtype=BF16, names="weight_scale")["weight_scale"], small["weight_scale"]
    )
    assert run("convert", PATH, "out.safetensors", "--dtype", "float8_e4m3fn").returncode == 0
    assert_same_dicts(safetensors.torch.load_file("out.safetensors"), small)
    with pytest.raises(ferry.Error, match="weight_scale"):
        ferry.load(PATH, dtype=torch.float8_e5m2)


@pytest.mark.parametrize(
    ("weight_name", "scale_name", "shape", "scale_shape", "blocks"),
    [
        ("a.weight", "a.weight_scale", (6, 8), (1,), (6, 8)),
        ("a.weight", "a.weight_scale", (6, 8), (6, 1), (1, 8)),
        ("a.weight", "a.weight_scale", (8, 8), (8,), (1, 8)),
        ("a.weight", "a.weight_scale", (6, 64), (6, 4), (1, 16)),
        ("a.weight", "a.weight_scale_inv", (256, 384), (2, 3), (128, 128)),
        ("a.weight", "a.weight_scale_inv", (576, 192), (5, 2), (128, 128)),
        ("a.weight", "a.scale", (130, 100), (2, 1), (128, 128)),
        ("a.weight", "a.scale_weight", (4, 3, 2, 2), (), (4, 3, 2, 2)),
        ("a.weight", "a.qscale_weight", (6, 8), (), (6, 8)),
        ("e.down_proj", "e.down_proj_scale_inv", (3, 200, 256), (3, 2, 2), (1, 128, 128)),
        ("e.gate_up_proj", "e.gate_up_proj_scale", (3, 6, 8), (3, 1, 8), (1, 6, 1)),
        ("e.up_proj", "e.up_proj_weight_scale", (3, 6, 8), (3,), (1, 6, 8)),
    ],
)
def test_float8_conventions(weight_name, scale_name, shape, scale_shape, blocks, device):
    weight, scale = codes(*shape), scales(*scale_shape)
    write({weight_name: weight, scale_name: scale})
    for dtype in (torch.float32, BF16):
        wanted = {weight_name: dequantize(weight, scale, blocks).to(dtype)}
        assert_same_dicts(ferry.load(PATH, device, dtype=dtype), wanted)


@pytest.mark.parametrize("scale_dtype", ["bfloat16", "float16", "float8_e8m0fnu"])
def test_scales_of_other_dtypes(scale_dtype):
    scale_dtype = getattr(torch, scale_dtype, None) or pytest.skip("PyTorch is too old")
    weight, scale = codes(130, 256, dtype=torch.float8_e5m2), scales(2, 2).to(scale_dtype)
    write({"weight": weight, "weight_scale_inv": scale})
    wanted = dequantize(weight, scale, (128, 128))
    assert_same(ferry.load(PATH, dtype=torch.float32)["weight"], wanted)


def test_blocks_agree_with_transformers():
    pytest.importorskip("transformers", minversion="5.27")
    from transformers.integrations.finegrained_fp8 import Fp8Dequantize

    weight, scale = codes(256, 384), scales(2, 3)
    write({"weight": weight, "weight_scale_inv": scale})
    theirs = Fp8Dequantize(None).convert({"weight": weight, "weight_scale_inv": scale})
    assert_same(ferry.load(PATH, dtype=torch.float32)["weight"], next(iter(theirs.values())))


def test_slices_get_their_own_scales(device):
    weight, scale = codes(2, 300, 400), scales(2, 3, 4)
    write({"w": weight, "w_scale_inv": scale})
    whole = dequantize(weight, scale, (1, 128, 128)).numpy()
    s = np.s_
    for key in (
        s[1], s[:, 128:256], s[..., 100:399], s[:, 127:129, 255:], s[1, 200, 300], s[:, 5:5],
        s[::-1, ::2, 1::64], s[0, 299:3:-4, ::3], s[None, :, 130, None, ::-1], s[:, ::200, 399],
    ):  # fmt: skip
        part = ferry.load(PATH, device, dtype=torch.float32, slices={"w": key})["w"]
        assert_same(part, torch.from_numpy(np.array(whole[key], order="C")))


def test_a_large_ragged_weight_whose_scale_is_in_another_shard(device):
    weight, scale = codes(2100, 1100), scales(17, 9)
    ferry.save({"l.weight": weight, "l.weight_scale_inv": scale}, "model", max_shard_size=1000)
    config = {"hidden_size": 4, "quantization_config": {"quant_method": "fp8"}}
    pathlib.Path("model/config.json").write_text(json.dumps(config))
    wanted = {"l.weight": dequantize(weight, scale, (128, 128)).to(BF16)}
    assert_same_dicts(ferry.load("model", device, dtype=BF16), wanted)

    assert run("convert", "model", "plain", "--dtype", "bfloat16").returncode == 0
    assert_same_dicts(ferry.load("plain"), wanted)
    assert "quantization_config" not in json.loads(pathlib.Path("plain/config.json").read_text())
    done = run("load", "model", "--device", device, "--dtype", "bfloat16", "--verify", "--json")
    report = json.loads(done.stdout)
    assert (report["applied_scales"], report["loaded_bytes"]) == (1, weight.numel() * 2)


def test_activation_scales_stay_and_ordinary_parameters_are_cast():
    kept = {"a.input_scale": scales(), "attn.k_scale": scales(1), "b.weight_scale": scales(4, 1)}
    ordinary = {
        "a.logit_scale": scales(),
        "norm.scale": scales(4),
        "gain.weight": scales(4),
        "gain.scale": scales(4),
        "plain.weight": codes(4, 4),
        "plain.scale": codes(4),
        "ids_scale": scales(),
    }
    ids = {"ids": integers(torch.int32, 4)}
    write({"a.weight": codes(4, 4), "a.weight_scale": scales(), **kept, **ordinary, **ids})
    loaded = ferry.load(PATH, dtype=BF16)
    assert loaded.pop("a.weight").dtype == BF16
    assert_same_dicts(loaded, kept | ids | {name: t.to(BF16) for name, t in ordinary.items()})


U8, I8, I32 = torch.uint8, torch.int8, torch.int32
REFUSED = {
    "GPTQ": ("l.scales", {"l.qweight": I32, "l.qzeros": I32, "l.scales": torch.float16}),
    "compressed-tensors": ("l.weight_scale", {"l.weight_packed": I32, "l.weight_scale": BF16}),
    "int8": ("l.weight_scale", {"l.weight": I8, "l.weight_scale": torch.float32}),
    "nf4": ("l.weight.absmax", {"l.weight": U8, "l.weight.absmax": torch.float32}),
    "nf4 as floats": ("l.weight.absmax", {"l.weight": torch.float16, "l.weight.absmax": U8}),
    "LLM.int8": ("l.SCB", {"l.weight": I8, "l.SCB": torch.float32}),
    "MXFP4": ("e.up_scales", {"e.up_blocks": U8, "e.up_scales": U8}),
    "MXFP8": ("l.weight_scale", {"l.weight": F8, "l.weight_scale": U8}),
    "NVFP4": ("l.weight_scale", {"l.weight": U8, "l.weight_scale": F8, "l.weight_scale_2": BF16}),
    "MLX": ("l.scales", {"l.weight": torch.uint32, "l.scales": BF16, "l.biases": BF16}),
    "HQQ": ("l.scale", {"l.W_q": U8, "l.scale": BF16, "l.zero": BF16}),
    "Quanto": ("l.weight._scale", {"l.weight._data": F8, "l.weight._scale": BF16}),
    "fnuz": ("l.weight_scale", {"l.weight": torch.float8_e4m3fnuz, "l.weight_scale": BF16}),
    "zero point": (
        "l.weight_zero_point",
        {"l.weight": F8, "l.weight_scale": BF16, "l.weight_zero_point": F8},
    ),
    "under its weight": ("l.weight.scale", {"l.weight": F8, "l.weight.scale": BF16}),
    "private": ("l.weight._scale", {"l.weight": F8, "l.weight._scale": BF16}),
    "inverse": ("l.weight.scale_inv", {"l.weight": F8, "l.weight.scale_inv": BF16}),
    "in place of weight": ("l.w13_scale", {"l.w13_weight": F8, "l.w13_scale": BF16}),
    "ModelOpt": ("l.weight_quantizer._scale", {"l.weight": F8, "l.weight_quantizer._scale": BF16}),
    "Flax": ("l.scale", {"l.kernel": F8, "l.scale": BF16}),
    "Haiku": ("l.scale", {"l.w": F8, "l.scale": BF16}),
    "unknown": ("l.dequant_scale", {"l.weight": F8, "l.dequant_scale": torch.float32}),
}


@pytest.mark.parametrize("scheme", REFUSED)
def test_other_schemes_load_as_stored_and_refuse_a_cast(scheme):
    scale_name, dtypes = REFUSED[scheme]
    stored = write({name: integers(dtype, 4, 4) for name, dtype in dtypes.items()})
    weight_name = next(iter(stored))
    assert_same_dicts(ferry.load(PATH), stored)
    for cast in (
        lambda: ferry.load(PATH, dtype=BF16),
        lambda: ferry.save(stored, "out.safetensors", dtype=BF16),
        lambda: ferry.load_into({weight_name: torch.zeros(4, 4)}, PATH),
    ):
        with pytest.raises(ferry.Error, match=re.escape(f'"{scale_name}"')):
            cast()
    done = run("convert", PATH, "out.safetensors", "--dtype", "bfloat16")
    assert done.returncode == 1 and scale_name in done.stderr
    assert not pathlib.Path("out.safetensors").exists()


def test_to_leaves_codes_that_are_packed_into_floats():
    quantized = {
        "l.weight": scales(4, 1).to(BF16),
        "l.weight.absmax": scales(2),
        "l.weight.quant_state.bitsandbytes__nf4": integers(U8, 4),
    }
    moved = ferry.to(quantized | {"l.bias": scales(4)}, "cpu", dtype=torch.float16)
    assert moved.pop("l.bias").dtype == torch.float16
    assert_same_dicts(moved, quantized)


@pytest.mark.parametrize("scale_shape", [(3,), (12,), (2, 2), (4, 12, 1)])
def test_a_shape_that_leaves_the_blocks_in_doubt_is_refused(scale_shape):
    write({"weight": codes(4, 12), "weight_scale": scales(*scale_shape)})
    with pytest.raises(ferry.Error, match=r'"weight_scale".*its shape'):
        ferry.load(PATH, dtype=BF16)


def test_load_into_applies_a_scale_that_has_no_target(small, device):
    targets = {"w": torch.zeros(1, 2, dtype=BF16, device=device)}
    assert ferry.load_into(targets, PATH, rename={"weight": "w"}) == ([], [])
    assert_same(targets["w"], TRUE_VALUES["weight"])

    both = {"weight": torch.zeros(1, 2), "weight_scale": torch.zeros((), dtype=torch.float64)}
    ferry.load_into(both, PATH)
    assert_same_dicts(both, {name: small[name].to(t.dtype) for name, t in both.items()})


def test_load_into_neither_rounds_a_scale_nor_hides_one_that_it_did_not_apply(small):
    targets = {"weight": torch.zeros(1, 2, dtype=F8)}
    assert ferry.load_into(targets, PATH, strict=False).unexpected == ["weight_scale"]
    targets = {"weight": torch.zeros(1, 2), "weight_scale": torch.zeros((), dtype=BF16)}
    with pytest.raises(ferry.Error, match=r'"weight_scale".*round'):
        ferry.load_into(targets, PATH)
    assert not targets["weight"].any()


def strip_prefix(_module, state, *_):
    for name in list(state):
        state[name.removeprefix("old.")] = state.pop(name)


@pytest.mark.parametrize("is_meta", [False, True])
@pytest.mark.parametrize("prefix", ["", "old."])
def test_a_module_gets_true_values(prefix, is_meta, device):
    weight, scale = codes(3, 4), scales(3, 1)
    stored = {"0.weight": weight, "0.weight_scale": scale, "0.input_scale": scales()}
    write({prefix + name: tensor for name, tensor in stored.items()})
    model = torch.nn.Sequential(torch.nn.Linear(4, 3, False, "meta" if is_meta else device, BF16))
    if prefix:
        model.register_load_state_dict_pre_hook(strip_prefix)
    assert ferry.load_into(model, PATH, device=device) == ([], [])
    assert_same(model[0].weight, (weight.float() * scale).to(BF16))


def test_a_scale_that_a_hook_rewrites_is_left_to_the_module(small):
    def invert(_module, state, *_):
        state["weight_scale"] = 1 / state["weight_scale"]

    layer = torch.nn.Linear(2, 1, bias=False)
    layer.register_buffer("weight_scale", torch.zeros(()))
    layer.register_load_state_dict_pre_hook(invert)
    ferry.load_into(layer, PATH)
    assert_same(layer.weight, small["weight"].float())
    assert_same(layer.weight_scale, 1 / small["weight_scale"])


def test_tied_weights_are_compared_with_their_scales():
    weight, target = codes(3, 4), torch.zeros(3, 4)
    write({"a": weight, "b": weight.clone(), "a_scale": scales(), "b_scale": scales()})
    with pytest.raises(ValueError, match=r"'a'.*'b'|'b'.*'a'"):
        ferry.load_into({"a": target, "b": target}, PATH)


def test_moving_a_tree_or_a_module_rounds_no_scale(small, device):
    wanted = {"weight": small["weight"].to(BF16), "weight_scale": small["weight_scale"]}
    assert_same_dicts(ferry.to(small, device, dtype=BF16), wanted)
    layer = torch.nn.Module()
    layer.weight = torch.nn.Parameter(small["weight"], requires_grad=False)
    layer.register_buffer("weight_scale", small["weight_scale"])
    assert_same_dicts(ferry.to(layer, device, dtype=BF16).state_dict(), wanted)
