"""Running a PyTorch module that is larger than its device's memory. It imports PyTorch."""

from .model import LayerStream, stream_layers

__all__ = ["LayerStream", "stream_layers"]
