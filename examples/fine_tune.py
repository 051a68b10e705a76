"""Trains a LoRA adapter on a model that does not fit in its budget, and saves it to adapter/.

usage: fine_tune.py [MODEL BUDGET]
"""

import sys

import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM, AutoTokenizer

from tensorferry.torch import from_pretrained

name, budget = sys.argv[1:] or ["HuggingFaceTB/SmolLM2-135M-Instruct", "200MB"]
device = "cuda" if torch.cuda.is_available() else "cpu"
dtype = "bfloat16" if device == "cuda" else "float32"

base = from_pretrained(AutoModelForCausalLM, name, device=device, dtype=dtype, budget=budget)
model = get_peft_model(base, LoraConfig(target_modules="all-linear")).train()
optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], lr=1e-3)

text = "The ferry leaves the north pier at seven, and returns before dark."
ids = AutoTokenizer.from_pretrained(name)(text, return_tensors="pt").input_ids.to(device)
for step in range(5):
    loss = model(input_ids=ids, labels=ids).loss
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    print(f"step {step}: loss {loss.item():.3f}")
model.save_pretrained("adapter")
