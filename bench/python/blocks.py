"""Times loading cached quantized checkpoints as floats. Rates count the results' bytes.

usage: blocks.py FOLDER [SCHEME...]

Each file has 4 GB or more. A scheme is a type of GGUF's, or fp8, mxfp4 or nvfp4 in safetensors.
The name cpu stands for Q4_K to float32 on the CPU.
"""

import functools
import os
import sys
import tempfile
from collections.abc import Callable
from typing import Any, NamedTuple

import gguf  # type: ignore[import-not-found, unused-ignore]
import numpy as np
import torch  # type: ignore[import-not-found, unused-ignore]
from measure import OURS, Way, link_seconds, race, report

import tensorferry as ferry

FILE_BYTES = 4 * 10**9
WIDE, INNER, NARROW = 4096, 14336, 1024
LAYER = {"q": (WIDE, WIDE), "k": (NARROW, WIDE), "v": (NARROW, WIDE), "o": (WIDE, WIDE)}
LAYER |= {"gate": (INNER, WIDE), "up": (INNER, WIDE), "down": (WIDE, INNER)}
E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6])
RANDOM = np.random.default_rng(0)


class Weight(NamedTuple):
    stored: dict[str, Any]  # by the ending of the name
    decode: Callable[[], Any]  # gives float32, by other means than ours


def random_bytes(*shape: int) -> Any:
    return np.frombuffer(bytearray(RANDOM.bytes(int(np.prod(shape)))), np.uint8).reshape(shape)


def ggml_weight(scheme: str, rows: int, columns: int) -> Weight:
    kind = gguf.GGMLQuantizationType[scheme]
    blocks = random_bytes(*gguf.quant_shape_to_byte_shape((rows, columns), kind))
    blocks[:, 1::2] &= 0xBF  # so that no float16 is infinite or NaN
    return Weight({"": blocks}, lambda: torch.from_numpy(gguf.dequantize(blocks, kind)))


def float8_weight(rows: int, columns: int) -> Weight:
    codes = torch.from_numpy(random_bytes(rows, columns) & 0xFE).view(torch.float8_e4m3fn)
    scale = torch.rand(rows // 128, columns // 128)
    return Weight(
        {"": codes, "_scale_inv": scale},
        lambda: codes.float() * scale.repeat_interleave(128, 0).repeat_interleave(128, 1),
    )


def widen_float4(codes: Any) -> Any:
    return E2M1[torch.stack([codes & 15, codes >> 4], -1).flatten(-2).int()]


def mxfp4_weight(rows: int, columns: int) -> Weight:
    """As gpt-oss stores its experts, which decoding transposes."""
    codes = torch.from_numpy(random_bytes(1, rows, columns // 32, 16))
    scale = torch.randint(118, 128, codes.shape[:-1], dtype=torch.uint8)
    return Weight(
        {"_blocks": codes, "_scales": scale},
        lambda: (widen_float4(codes) * (scale[..., None] - 127.0).exp2()).flatten(-2).mT,
    )


def nvfp4_weight(rows: int, columns: int) -> Weight:
    codes = torch.from_numpy(random_bytes(rows, columns // 2))
    scale, overall = torch.rand(rows, columns // 16).to(torch.float8_e4m3fn), torch.rand(())
    return Weight(
        {"": codes, "_scale": scale, "_scale_2": overall},
        lambda: widen_float4(codes) * (scale.float() * overall).repeat_interleave(16, 1),
    )


SAFETENSORS = {"fp8": float8_weight, "mxfp4": mxfp4_weight, "nvfp4": nvfp4_weight}


def write(path: str, scheme: str) -> tuple[dict[str, Weight], int]:
    """Repeats one layer until the file is large enough. Gives that layer, and the count."""
    make = SAFETENSORS.get(scheme) or functools.partial(ggml_weight, scheme)
    layer = {name: make(*shape) for name, shape in LAYER.items()}
    count = -(-FILE_BYTES // sum(t.nbytes for w in layer.values() for t in w.stored.values()))
    tensors = {
        f"{number}.{name}.weight{ending}": tensor
        for number in range(count)
        for name, weight in layer.items()
        for ending, tensor in weight.stored.items()
    }
    if scheme in SAFETENSORS:
        ferry.save(tensors, path, durable=False)
        return layer, count
    writer = gguf.GGUFWriter(path, "llama")
    for name, blocks in tensors.items():
        writer.add_tensor(name, blocks, raw_dtype=gguf.GGMLQuantizationType[scheme])
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return layer, count


def checker(layer: dict[str, Weight], dtype: Any, device: str) -> Callable[[Any], None]:
    wanted = {name: weight.decode().to(device).to(dtype) for name, weight in layer.items()}

    def check(got: Any) -> None:
        for name, tensor in got.items():
            if not torch.equal(tensor, wanted[name.split(".")[1]]):
                raise SystemExit(f"wrong result: {name}")

    return check


def count_values(layers: int) -> int:
    return layers * sum(rows * columns for rows, columns in LAYER.values())


def to_gpu(path: str, scheme: str) -> None:
    layer, count = write(path, scheme)
    os.sync()
    nbytes = 2 * count_values(count)
    ways: dict[str, Way] = {
        OURS: lambda: ferry.load(path, "cuda", dtype=torch.bfloat16),
        "our load as stored": lambda: ferry.load(path, "cuda"),
    }
    checker(layer, torch.bfloat16, "cuda")(ways[OURS]())
    times = race(ways, rounds=4) | link_seconds(nbytes, is_upload=True)
    report(f"cached {scheme} to bfloat16 on the GPU", times, nbytes)
    torch.cuda.empty_cache()


def to_cpu(path: str) -> None:
    """Only some layers are loaded, for the sake of memory, and fewer by the slow package."""
    layer, _ = write(path, "Q4_K")
    os.sync()
    count = 6
    names = [f"{number}.{name}.weight" for number in range(count) for name in LAYER]
    stored = [tensor for tensor in gguf.GGUFReader(path).tensors if tensor.name.startswith("0.")]
    targets = ferry.load(path, dtype=torch.float32, names=names)
    check = checker(layer, torch.float32, "cpu")

    def fill() -> Any:
        ferry.load_into(targets, path, strict=False)
        return targets

    ways: dict[str, Way] = {
        OURS: lambda: ferry.load(path, dtype=torch.float32, names=names),
        "our load_into": fill,
    }
    times = race(ways, check, 2, 2)
    theirs = {"": lambda: [gguf.dequantize(t.data, t.tensor_type) for t in stored]}
    times["gguf.dequantize"] = race(theirs, None, 1, 3)[""] * count
    report("cached Q4_K to float32 on the CPU", times, 4 * count_values(count))


def main() -> None:
    on_gpu = ["Q4_K", "Q8_0", *SAFETENSORS] if torch.cuda.is_available() else []
    for scheme in sys.argv[2:] or [*on_gpu, "cpu"]:
        with tempfile.TemporaryDirectory(dir=sys.argv[1]) as folder:
            if scheme == "cpu":
                to_cpu(f"{folder}/model.gguf")
            else:
                to_gpu(
                    f"{folder}/model.{'safetensors' if scheme in SAFETENSORS else 'gguf'}", scheme
                )


if __name__ == "__main__":
    main()
