"""Loading the models of transformers and diffusers. It imports PyTorch."""

from .load import from_pretrained

__all__ = ["from_pretrained"]
