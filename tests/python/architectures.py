"""Tiny models of transformers and diffusers, and comparing two loads of one."""

import re

import pytest
import torch
from support import assert_same_dicts
from torch.utils._pytree import tree_leaves

import tensorferry as ferry
from tensorferry.torch import from_pretrained

LAYERS = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2}
ENCODER = {**LAYERS, "num_attention_heads": 2}
TEXT = {**ENCODER, "vocab_size": 99, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
DECODER = {**TEXT, "num_key_value_heads": 2, "head_dim": 16}
EXPERTS = {**DECODER, "num_experts_per_tok": 2}
SPARSE = {**EXPERTS, "num_experts": 4, "moe_intermediate_size": 16}
IMAGE = {**ENCODER, "image_size": 16, "patch_size": 8}
T5 = {"vocab_size": 99, "d_model": 32, "d_kv": 16, "d_ff": 32, "num_layers": 2, "num_heads": 2}
T5 |= {"decoder_start_token_id": 0}
SEQ2SEQ = {"vocab_size": 99, "d_model": 32, "pad_token_id": 0, "decoder_start_token_id": 1} | {
    f"{side}_{name}": value
    for side in ("encoder", "decoder")
    for name, value in {"layers": 2, "ffn_dim": 32, "attention_heads": 2}.items()
}
WAVE = {"conv_dim": (8, 8), "conv_stride": (4, 2), "conv_kernel": (8, 4)}
WAVE |= {"num_conv_pos_embeddings": 8, "num_conv_pos_embedding_groups": 2}
WHISPER = {"num_mel_bins": 8, "max_source_positions": 8, "bos_token_id": 1, "eos_token_id": 2}
STATE = {"vocab_size": 99, "hidden_size": 32, "num_hidden_layers": 2, "state_size": 8}


def text():
    return {"input_ids": torch.randint(3, 99, (2, 8))}


def two_texts():
    return {**text(), "decoder_input_ids": torch.randint(3, 99, (2, 4))}


def image():
    return {"pixel_values": torch.randn(1, 3, 16, 16)}


def speech():
    return {"input_features": torch.randn(1, 8, 16), "decoder_input_ids": torch.tensor([[1, 5]])}


CAUSAL, SEQUENCES = "AutoModelForCausalLM", "AutoModelForSeq2SeqLM"
# By model type: the auto class, the config and the inputs.
TRANSFORMERS = {
    "llama": (CAUSAL, {**DECODER, "tie_word_embeddings": True}, text),
    "qwen3": (CAUSAL, DECODER, text),
    "gemma2": (CAUSAL, DECODER, text),
    "phi3": (CAUSAL, DECODER, text),
    "gpt2": (
        CAUSAL,
        {"vocab_size": 99, "n_embd": 32, "n_layer": 4, "n_head": 2, "n_positions": 64},
        text,
    ),
    "gpt_neox": (CAUSAL, TEXT, text),
    "opt": (
        CAUSAL,
        {**TEXT, "ffn_dim": 32, "word_embed_proj_dim": 32, "max_position_embeddings": 64},
        text,
    ),
    "mixtral": (CAUSAL, {**EXPERTS, "num_local_experts": 4}, text),
    "qwen2_moe": (CAUSAL, {**SPARSE, "shared_expert_intermediate_size": 16}, text),
    "qwen3_moe": (CAUSAL, SPARSE, text),
    "gpt_oss": (CAUSAL, {**EXPERTS, "num_local_experts": 4}, text),
    "mamba": (CAUSAL, STATE, text),
    "mamba2": (
        CAUSAL,
        {**STATE, "num_heads": 4, "head_dim": 16, "n_groups": 1, "chunk_size": 4},
        text,
    ),
    "bert": ("AutoModelForMaskedLM", TEXT, text),
    "roberta": ("AutoModelForSequenceClassification", TEXT, text),
    "modernbert": ("AutoModel", {**TEXT, "cls_token_id": 1, "sep_token_id": 2}, text),
    "t5": (SEQUENCES, T5, two_texts),
    "bart": (SEQUENCES, SEQ2SEQ, two_texts),
    "vit": ("AutoModelForImageClassification", IMAGE, image),
    "dinov2": ("AutoModel", IMAGE, image),
    "resnet": (
        "AutoModel",
        {"embedding_size": 8, "hidden_sizes": [16, 16, 16], "depths": [1, 1, 1]},
        image,
    ),
    "clip": (
        "AutoModel",
        {"text_config": TEXT, "vision_config": IMAGE, "projection_dim": 8},
        lambda: text() | image(),
    ),
    "whisper": ("AutoModelForSpeechSeq2Seq", SEQ2SEQ | WHISPER, speech),
    "wav2vec2": ("AutoModelForCTC", TEXT | WAVE, lambda: {"input_values": torch.randn(1, 200)}),
}

LEVELS = {"block_out_channels": (8, 8), "norm_num_groups": 4, "layers_per_block": 1}
HEADS = {"num_attention_heads": 2, "attention_head_dim": 8, "in_channels": 4, "num_layers": 2}


def latents(name):
    return {name: torch.randn(1, 4, 8, 8), "timestep": torch.tensor([1])}


def prompt():
    return {"encoder_hidden_states": torch.randn(1, 3, 32)}


def flux():
    return prompt() | {
        "hidden_states": torch.randn(1, 4, 4),
        "pooled_projections": torch.randn(1, 8),
        "timestep": torch.tensor([0.5]),
        "img_ids": torch.zeros(4, 3),
        "txt_ids": torch.zeros(3, 3),
    }


# By class: the config and the inputs.
DIFFUSERS = {
    "UNet2DConditionModel": (
        LEVELS
        | {"down_block_types": ("CrossAttnDownBlock2D", "DownBlock2D"), "sample_size": 8}
        | {"up_block_types": ("UpBlock2D", "CrossAttnUpBlock2D")}
        | {"cross_attention_dim": 32, "attention_head_dim": 2},
        lambda: latents("sample") | prompt(),
    ),
    "AutoencoderKL": (
        LEVELS
        | {"down_block_types": ("DownEncoderBlock2D",) * 2}
        | {"up_block_types": ("UpDecoderBlock2D",) * 2},
        lambda: {"sample": torch.randn(1, 3, 8, 8)},
    ),
    "DiTTransformer2DModel": (
        {**HEADS, "sample_size": 8, "num_embeds_ada_norm": 10},
        lambda: latents("hidden_states") | {"class_labels": torch.tensor([1])},
    ),
    "SD3Transformer2DModel": (
        {**HEADS, "sample_size": 8, "joint_attention_dim": 32, "caption_projection_dim": 16}
        | {"pooled_projection_dim": 8, "out_channels": 4, "pos_embed_max_size": 8},
        lambda: latents("hidden_states") | prompt() | {"pooled_projections": torch.randn(1, 8)},
    ),
    "FluxTransformer2DModel": (
        {**HEADS, "num_single_layers": 2, "joint_attention_dim": 32, "pooled_projection_dim": 8}
        | {"axes_dims_rope": (2, 2, 4)},
        flux,
    ),
}


def build(name, **changes):
    """Gives the class to load it by, a model with no constant weight, and inputs."""
    if name in DIFFUSERS:
        config, inputs = DIFFUSERS[name]
        cls = getattr(pytest.importorskip("diffusers"), name)
        model = cls(**config | changes)
    else:
        transformers = pytest.importorskip("transformers")
        auto, config, inputs = TRANSFORMERS[name]
        cls = getattr(transformers, auto)
        model = cls.from_config(transformers.AutoConfig.for_model(name, **config | changes))
    with torch.no_grad():
        for parameter in model.parameters():
            parameter += torch.randn_like(parameter) / 50
    return cls, model, inputs()


def save(name, path="model", shard_size="1GB", **changes):
    cls, model, inputs = build(name, **changes)
    model.save_pretrained(path, max_shard_size=shard_size)
    return cls, inputs


def least_budget(cls, path, device, **how):
    with pytest.raises(ferry.Error, match="the minimum is") as refusal:
        from_pretrained(cls, path, device=device, budget=1, **how)
    return int(re.search(r"minimum is (\d+)", str(refusal.value))[1])


def tensors_of(model):
    parameters = model.named_parameters(remove_duplicate=False)
    return {**dict(parameters), **dict(model.named_buffers(remove_duplicate=False))}


def describe(model):
    """All but the values. A tie shows as the first name of each tensor."""
    firsts = {}
    tensors = {
        name: (firsts.setdefault(id(x), name), x.device, x.requires_grad, x.is_contiguous())
        for name, x in tensors_of(model).items()
    }
    modules = {
        name: (type(module).__name__, module.training) for name, module in model.named_modules()
    }
    return tensors, modules, getattr(model, "generation_config", None), model.dtype


@torch.no_grad()
def outputs(model, inputs):
    inputs = {
        name: x.to(model.device, model.dtype if x.is_floating_point() else None)
        for name, x in inputs.items()
    }
    leaves = tree_leaves(model(**inputs))
    results = {str(i): x.contiguous() for i, x in enumerate(leaves) if torch.is_tensor(x)}
    assert results
    return results


def assert_same_models(got, wanted, inputs=None):
    for ours, theirs in zip(describe(got), describe(wanted), strict=True):
        assert ours == theirs, f"{ours} is not {theirs}"
    values = [{n: x.detach().clone() for n, x in tensors_of(m).items()} for m in (got, wanted)]
    assert_same_dicts(*values)
    for _ in range(0 if inputs is None else 2):
        assert_same_dicts(outputs(got, inputs), outputs(wanted, inputs))
