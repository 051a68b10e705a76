"""Times loading a cached .bin and an unquantized GGUF of 4 GB, beside torch.load and the link.

usage: formats.py FOLDER [LAYERS]

Without a GPU it loads onto the CPU. The default of 8 layers makes 4 GB.
"""

import functools
import os
import struct
import sys
import tempfile
from typing import Any

import torch  # type: ignore[import-not-found, unused-ignore]
from measure import LINK, OURS, Way, expect_equal, link, llama_state, race, report, seconds

import tensorferry as ferry

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
GGML_BF16, GGUF_STRING, GGUF_ARRAY, GGUF_ALIGNMENT = 30, 8, 9, 32


def write_gguf(state: dict[str, Any], path: str) -> None:
    """With as many tokens and merges as Llama 3 has, since opening must pass over them."""

    def text(string: str) -> bytes:
        return struct.pack("<Q", len(string)) + string.encode()

    lists = {"tokenizer.ggml.tokens": 128_256, "tokenizer.ggml.merges": 280_147}
    parts = [b"GGUF", struct.pack("<IQQ", 3, len(state), len(lists))]
    for key, count in lists.items():
        parts += [text(key), struct.pack("<IIQ", GGUF_ARRAY, GGUF_STRING, count)]
        parts += [text(f"token{number}") for number in range(count)]
    offset = 0
    for name, tensor in state.items():
        axes = tensor.shape[::-1]
        parts += [text(name), struct.pack(f"<I{len(axes)}QIQ", len(axes), *axes, GGML_BF16, offset)]
        offset += tensor.nbytes  # which is a multiple of the alignment
    with open(path, "wb") as file:
        file.write(bytes(-file.write(b"".join(parts)) % GGUF_ALIGNMENT))
        for tensor in state.values():
            file.write(tensor.view(torch.uint8).cpu().numpy())


def by_torch(path: str, mmap: bool, moves_afterwards: bool) -> Any:
    if not moves_afterwards:
        return torch.load(path, DEVICE, weights_only=True, mmap=mmap)
    state = torch.load(path, "cpu", weights_only=True, mmap=mmap)
    return {name: tensor.to(DEVICE, non_blocking=True, copy=True) for name, tensor in state.items()}


def torch_at_its_best(path: str) -> dict[str, Way]:
    """On the CPU, mapping alone reads nothing, and so is no load."""
    ways: dict[str, Way] = {
        "torch.load": functools.partial(by_torch, path, False, False),
        "torch.load, mmap, then to()": functools.partial(by_torch, path, True, True),
    }
    if DEVICE != "cpu":
        ways["torch.load, mmap"] = functools.partial(by_torch, path, True, False)
    best = min(ways, key=lambda name: seconds(ways[name]))
    return {best: ways[best]}


def main() -> None:
    state = llama_state(int(sys.argv[2]) if len(sys.argv) > 2 else 8, DEVICE)
    nbytes = sum(tensor.nbytes for tensor in state.values())
    check = expect_equal(state)
    baseline = {LINK: link(nbytes, True)} if DEVICE != "cpu" else {}
    for name, write in {".bin": torch.save, "GGUF": write_gguf}.items():
        with tempfile.TemporaryDirectory(dir=sys.argv[1]) as folder:
            path = f"{folder}/model"
            write(state, path)
            os.sync()
            times = race({OURS: functools.partial(ferry.load, path, DEVICE)} | baseline, check)
            if write is torch.save:
                times |= race(torch_at_its_best(path), check, 1, 2)
            report(f"a cached {name} to {DEVICE}", times, nbytes)


if __name__ == "__main__":
    main()
