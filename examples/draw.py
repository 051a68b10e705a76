"""Draws image.png with a diffusion pipeline whose parts share a budget of device memory.

usage: draw.py [PIPELINE BUDGET [PROMPT]]
"""

import sys

import torch
from diffusers import DiffusionPipeline

from tensorferry.torch import from_pretrained

name, budget, *prompt = sys.argv[1:] or ["google/ddpm-cifar10-32", "100MB"]
device = "cuda" if torch.cuda.is_available() else "cpu"

pipeline = from_pretrained(DiffusionPipeline, name, device=device, budget=budget)
pipeline(*prompt, num_inference_steps=20).images[0].save("image.png")
print(f"Drew image.png, with {pipeline.layer_stream.device_bytes:,} bytes of weights on {device}.")
