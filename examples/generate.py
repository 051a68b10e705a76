"""Continues a text with a language model, in a budget of device memory if one is given.

usage: generate.py [MODEL [BUDGET [HOST_BUDGET]]]
"""

import sys

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from tensorferry.torch import from_pretrained

name = sys.argv[1] if len(sys.argv) > 1 else "HuggingFaceTB/SmolLM2-135M-Instruct"
budgets = dict(zip(("budget", "host_budget"), sys.argv[2:], strict=False))
device = "cuda" if torch.cuda.is_available() else "cpu"

model = from_pretrained(AutoModelForCausalLM, name, device=device, **budgets)
tokenizer = AutoTokenizer.from_pretrained(name)
prompt = tokenizer("The capital of France is", return_tensors="pt").to(device)
print(tokenizer.decode(model.generate(**prompt, max_new_tokens=8, do_sample=False)[0]))
if budgets:
    stream = model.layer_stream
    print(f"{stream.resident_bytes:,} bytes on {device}, {stream.streamed_bytes:,} on the host,")
    print(f"and {stream.checkpoint_bytes:,} in the checkpoint")
