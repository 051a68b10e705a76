"""Times conversions beside PyTorch's, on the same tensors."""

import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import torch  # type: ignore[import-not-found, unused-ignore]
from measure import OURS, Way, race, report

import tensorferry as ferry


@dataclass
class Work:
    name: str
    whole: torch.Tensor
    view: Callable[[torch.Tensor], torch.Tensor]
    dtype: torch.dtype
    normalises: bool = False


SCALE = 1 / (255 * torch.tensor([0.229, 0.224, 0.225], dtype=torch.float64))
BIAS = -255 * SCALE * torch.tensor([0.485, 0.456, 0.406], dtype=torch.float64)


def list_work() -> Iterator[Work]:
    f32, u8 = torch.float32, torch.uint8
    floats = torch.randn(1 << 28)
    pixels = torch.randint(256, (32 << 20, 4), dtype=u8)
    images = torch.randint(256, (256, 224, 224, 3), dtype=u8)
    nchw = floats[: 1 << 26].view(64, 256, 64, 64)
    six = floats[: 10 * 12 * 14 * 18 * 30 * 34].view(10, 12, 14, 18, 30, 34)
    yield Work("1 GiB f32 to bf16", floats, lambda t: t, torch.bfloat16)
    yield Work("NCHW to NHWC, f32", nchw, lambda t: t.permute(0, 2, 3, 1), f32)
    yield Work("NCHW to NHWC, f16", nchw.half(), lambda t: t.permute(0, 2, 3, 1), torch.float16)
    yield Work("u8 images to f16", images, lambda t: t.permute(0, 3, 1, 2), torch.float16, True)
    yield Work("rows of 3 bytes in 4", pixels, lambda t: t[:, :3], u8)
    yield Work("every other f32", floats[: 1 << 26], lambda t: t[::2], f32)
    yield Work("rank 6 permuted", six, lambda t: t.permute(3, 0, 5, 1, 4, 2), f32)


def our_way(dst: torch.Tensor, src: torch.Tensor, normalises: bool) -> Way:
    """Only `to` scales, so that way also allocates its result."""
    if not normalises:
        return lambda: ferry.copy(dst, src)
    scale, bias = SCALE.tolist(), BIAS.tolist()
    return lambda: ferry.to(src, dst.device, dtype=dst.dtype, layout="NCHW", scale=scale, bias=bias)


def their_ways(dst: torch.Tensor, src: torch.Tensor, normalises: bool) -> dict[str, Way]:
    """Converts in one call, before crossing, or after. The fastest is the one that counts."""

    def converter(device: torch.device) -> Callable[[torch.Tensor, torch.Tensor], object]:
        scale, bias = (values.float().view(3, 1, 1).to(device) for values in (SCALE, BIAS))
        if normalises:
            return lambda to, source: torch.add(source * scale, bias, out=to)
        return lambda to, source: to.copy_(source)

    near, far = converter(src.device), converter(dst.device)
    if src.device == dst.device:
        return {"PyTorch": lambda: near(dst, src)}
    converted = torch.empty_like(dst, device=src.device)

    def before() -> None:
        near(converted, src)
        dst.copy_(converted)

    ways: dict[str, Way] = {
        "PyTorch, before crossing": before,
        "PyTorch, after crossing": lambda: far(dst, src.to(dst.device)),
    }
    return ways if normalises else {**ways, "PyTorch, in one call": lambda: far(dst, src)}


def main() -> None:
    routes = [("cpu", "cpu")]
    if torch.cuda.is_available():
        routes += [("cpu", "cuda"), ("cuda", "cpu"), ("cuda", "cuda")]

    print(f"PyTorch {torch.__version__}, {torch.get_num_threads()} threads.")
    for work in list_work():
        for start, end in routes:
            src = work.view(work.whole.to(start))
            ours, theirs = (torch.zeros(src.shape, dtype=work.dtype, device=end) for _ in range(2))
            ways = {OURS: our_way(ours, src, work.normalises)}
            ways |= their_ways(theirs, src, work.normalises)
            times = race(ways, rounds=2, burst=9 if start == end == "cuda" else 2)
            result = ways[OURS]()
            if not (result.is_contiguous() and torch.equal(result, theirs)):
                sys.exit(f"wrong result: {work.name}, {start} to {end}")
            best = {OURS: times.pop(OURS), "PyTorch at its best": min(times.values())}
            report(f"{work.name}, {start} to {end}", best, src.nbytes)


if __name__ == "__main__":
    main()
