"""Visits each tensor of a checkpoint on the GPU, or the CPU if there is none, in 256 MB.

usage: iterate_weights.py [PATH]
"""

import sys

import torch

import tensorferry as ferry

path = sys.argv[1] if len(sys.argv) > 1 else "hf://HuggingFaceTB/SmolLM2-135M-Instruct"
device = "cuda" if torch.cuda.is_available() else "cpu"

for name, tensor in ferry.load_iter(path, device, budget="256MB"):
    print(f"{name}: {tuple(tensor.shape)}, norm {tensor.float().norm().item():.2f}")
