"""Reading the tensors of PyTorch 2.4 to 2.9, which lack DLPack's exchange API."""

from typing import Any

import torch  # type: ignore[import-not-found, unused-ignore]

from .. import _native


def export(tensor: Any) -> Any:
    """A capsule that orders no stream. Floats of a byte or less go as bytes with a name."""
    plain = tensor.detach().resolve_conj().resolve_neg()
    if not (plain.dtype.is_floating_point and plain.dtype.itemsize == 1):
        return torch.to_dlpack(plain)
    name = str(plain.dtype).removeprefix("torch.")
    capsule = torch.to_dlpack(plain.view(torch.uint8))
    return capsule, name.removesuffix("_x2"), name.endswith("_x2")


def follow(views: _native.Views, tensors: list[Any]) -> None:
    for gpu in {tensor.get_device() for tensor in tensors} - {-1}:
        views.follow(gpu, torch.cuda.current_stream(gpu).cuda_stream)


def increment_versions(tensors: list[Any]) -> None:
    for tensor in tensors:
        if not tensor.is_inference():
            torch.autograd.graph.increment_version(tensor)
