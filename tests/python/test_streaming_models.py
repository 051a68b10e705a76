"""Tiny models of other libraries, streamed in the least budget."""

import copy
import pathlib
import re

import pytest
import torch
from support import assert_same_dicts
from torch.utils._pytree import tree_leaves

import tensorferry as ferry
from tensorferry.torch import stream_layers

transformers = pytest.importorskip("transformers")

TEXT = {"vocab_size": 99, "hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 3}
DECODER = {**TEXT, "num_attention_heads": 2, "num_key_value_heads": 2}
T5 = {"vocab_size": 99, "d_model": 32, "d_kv": 16, "d_ff": 32, "num_layers": 2, "num_heads": 2}
SEQ2SEQ = {"d_model": 32, "encoder_layers": 2, "decoder_layers": 2, "encoder_ffn_dim": 32}


def streamed_in_the_least(model, device):
    with pytest.raises(ferry.Error, match="the minimum is") as refusal:
        stream_layers(model, 1, device)
    stream = stream_layers(
        model, int(re.search(r"minimum is (\d+)", str(refusal.value))[1]), device
    )
    assert stream.streamed_bytes > 0
    return stream


def expect_the_same_bits(model, device, **inputs):
    @torch.no_grad()
    def run(model):
        leaves = tree_leaves([model(**inputs), model(**inputs)])
        return {str(i): x.contiguous() for i, x in enumerate(leaves) if torch.is_tensor(x)}

    inputs = {name: x.to(device) for name, x in inputs.items()}
    reference = copy.deepcopy(model.eval()).to(device)
    with streamed_in_the_least(model, device):
        assert_same_dicts(run(model), run(reference))
    assert_same_dicts(model.state_dict(), reference.cpu().state_dict())


def tokens():
    return torch.randint(3, 99, (2, 8))


def llama():
    config = transformers.LlamaConfig(**DECODER, tie_word_embeddings=True)
    return transformers.LlamaForCausalLM(config).eval()


def test_detr_reads_an_embedding_without_calling_it(device):
    backbone = transformers.ResNetConfig(embedding_size=8, hidden_sizes=[8], depths=[1])
    config = transformers.DetrConfig(
        backbone_config=backbone, decoder_ffn_dim=32, num_queries=5, **SEQ2SEQ
    )
    model = transformers.DetrForObjectDetection(config)
    expect_the_same_bits(model, device, pixel_values=torch.randn(1, 3, 32, 32))


def test_rwkv_rescales_its_weights_in_its_first_pass(device):
    model = transformers.RwkvForCausalLM(transformers.RwkvConfig(**TEXT, rescale_every=1))
    for parameter in model.parameters():
        torch.nn.init.normal_(parameter, std=0.1)
    expect_the_same_bits(model, device, input_ids=tokens()[:, :1])


def test_switch_casts_its_routers_as_it_runs(device):
    config = transformers.SwitchTransformersConfig(
        **T5, num_experts=2, num_sparse_encoder_layers=1, num_sparse_decoder_layers=1
    )
    model = transformers.SwitchTransformersEncoderModel(config).bfloat16()
    expect_the_same_bits(model, device, input_ids=tokens())


def test_t5_shares_an_embedding_three_ways(device):
    model = transformers.T5ForConditionalGeneration(transformers.T5Config(**T5))
    expect_the_same_bits(model, device, input_ids=tokens(), decoder_input_ids=tokens())


def test_a_lora_adapter(device):
    peft = pytest.importorskip("peft")
    config = peft.LoraConfig(target_modules=["q_proj", "embed_tokens"], init_lora_weights=False)
    model = llama()
    model.lm_head.weight = torch.nn.Parameter(model.lm_head.weight.clone())
    model.config.tie_word_embeddings = False
    model, ids = peft.get_peft_model(model, config), tokens().to(device)
    expect_the_same_bits(model, device, input_ids=ids)

    reference = copy.deepcopy(model).to(device)
    with streamed_in_the_least(model, device), torch.no_grad():
        with model.disable_adapter(), reference.disable_adapter():
            assert torch.equal(model(ids).logits, reference(ids).logits)
        model.merge_adapter()
        reference.merge_adapter()
        assert torch.equal(model(ids).logits, reference(ids).logits)


def test_a_diffusion_transformer_calls_into_a_block(device):
    diffusers = pytest.importorskip("diffusers")
    model = diffusers.DiTTransformer2DModel(2, 8, 4, num_layers=2, sample_size=8)
    step = torch.tensor([1])
    inputs = {"hidden_states": torch.randn(1, 4, 8, 8), "timestep": step, "class_labels": step}
    expect_the_same_bits(model, device, **inputs)


def test_generate_with_a_static_cache_compiles_around_the_blocks(device):
    model, ids = llama().to(device), tokens().to(device)
    how = {"max_new_tokens": 4, "do_sample": False, "cache_implementation": "static"}
    wanted = model.generate(ids, disable_compile=True, **how)
    graphs = []
    config = transformers.CompileConfig(
        backend=lambda graph, _: graphs.append(1) or graph, mode=None
    )
    config._compile_all_devices = True
    with streamed_in_the_least(model, device):
        assert torch.equal(model.generate(ids, compile_config=config, **how), wanted)
    assert graphs


@pytest.mark.filterwarnings("ignore:TypedStorage")
@pytest.mark.parametrize("shard_size", ["1GB", "20KB"])
def test_save_pretrained_keeps_a_good_checkpoint(device, shard_size):
    model = llama()
    model.save_pretrained("saved", max_shard_size=shard_size)
    wanted, earlier = ferry.load("saved"), dict(model.named_parameters())
    config = pathlib.Path("saved/config.json").read_text()
    model.config.vocab_size += 1
    with streamed_in_the_least(model, device):
        for state in (None, earlier):
            with pytest.raises(ferry.Error, match="undo the streaming"):
                model.save_pretrained("saved", state_dict=state, max_shard_size=shard_size)
            assert_same_dicts(ferry.load("saved"), wanted)
            assert pathlib.Path("saved/config.json").read_text() == config
