"""offloading.py CHECKPOINT: times `offload`, `restore` and layer streaming on its weights, repeated.

Streaming needs transformers and accelerate.
"""

import functools
import gc
import statistics
import sys
import time
from collections.abc import Callable
from typing import Any

import torch  # type: ignore[import-not-found, unused-ignore]
from measure import LINK, OURS, expect_equal, link, race, report, report_amount, seconds

import tensorferry as ferry
from tensorferry.torch import stream_layers

GIB = 1 << 30
BUDGET = 2_000_000_000
PASSES = 3  # for each wait, since a pass begins to bring in the next one's first blocks


def bits(tree: Any) -> list[Any]:
    return [x.view(torch.uint8) for x in tree]


def there_and_back(title: str, tree: list[Any]) -> None:
    nbytes = sum(x.nbytes for x in tree)
    handle, into = ferry.offload(tree), [torch.empty_like(x) for x in tree]
    report_amount(f"{title}, packed", handle.nbytes / nbytes, "of its size")
    equal = expect_equal(bits(tree))

    def check(got: Any) -> None:
        if got is not False:
            equal(bits(got.restore() if isinstance(got, ferry.Offloaded) else got))

    ways = {OURS: lambda: ferry.offload(tree), LINK: link(nbytes, is_upload=False)}
    report(f"{title}, offloaded", race(ways, check), nbytes)
    ways = {
        OURS: lambda: handle.restore(into=into),
        "our restore into new tensors": handle.restore,
        LINK: link(nbytes, is_upload=True),
    }
    report(f"{title}, restored", race(ways, check), nbytes)


def small_copy_beside(title: str, start: Callable[[], Any], nbytes: int, is_upload: bool) -> None:
    """Times PyTorch's copy of 64 KiB, some milliseconds after `start` on another stream."""
    small, side = link(64 << 10, is_upload), torch.cuda.Stream()
    rivals = {OURS: start, "beside a pinned copy": link(nbytes, is_upload)}
    waits: dict[str, list[float]] = {name: [] for name in rivals}
    for turn in range(30):
        for name, rival in rivals.items():
            with torch.cuda.stream(side):
                ticket = rival()
            time.sleep(0.004 + turn * 0.0001)
            waits[name].append(seconds(small))
            if name == OURS:
                ticket.result()
            side.synchronize()
    report(title, {name: statistics.median(taken) for name, taken in waits.items()})


def giving_way(weights: Any) -> None:
    handle, into = ferry.offload(weights), torch.empty_like(weights)
    restore = functools.partial(handle.restore_async, into=into)
    offload = functools.partial(ferry.offload_async, weights)
    small_copy_beside(
        "PyTorch's 64 KiB up, beside a restore", restore, weights.nbytes, is_upload=True
    )
    small_copy_beside(
        "PyTorch's 64 KiB down, beside an offload", offload, weights.nbytes, is_upload=False
    )
    expect_equal(weights)(into)


def on_the_host(weights: Any) -> None:
    handle, into = ferry.offload(weights), torch.empty_like(weights)
    ours = {
        "offloaded": lambda: ferry.offload(weights),
        "restored": lambda: handle.restore(into=into),
    }
    for what, way in ours.items():
        times = race({OURS: way, "Tensor.copy_": lambda: into.copy_(weights)})
        report(f"1 GiB of bf16 on the CPU, {what}", times, weights.nbytes)
    expect_equal(weights)(handle.restore())


def repeated(weights: Any, count: int) -> Any:
    return weights.repeat(-(-count // len(weights)))[:count].clone()


def llama(weights: Any) -> Any:
    """Llama 2 7B's layers, as many as make 8 GB, filled from the real weights."""
    import transformers  # type: ignore[import-not-found, unused-ignore]

    config = transformers.LlamaConfig(num_hidden_layers=19, use_cache=False)
    with torch.device("cuda"):
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()
    for matrix in (p for p in model.parameters() if p.dim() == 2):
        matrix.data = repeated(weights, matrix.numel()).view_as(matrix) / 8  # keeps it finite
    return model


@torch.no_grad()  # type: ignore[misc, untyped-decorator, unused-ignore]
def streaming(weights: Any) -> None:
    import accelerate  # type: ignore[import-not-found, unused-ignore]

    model = llama(weights)
    ids = torch.randint(32000, (1, 128), device="cuda")
    logits = model(ids).logits
    assert logits.isfinite().all()
    nbytes = sum(p.nbytes for p in model.parameters())
    ferry.to(model, "cpu")
    times = {}

    def time_passes(name: str, passes: int) -> None:
        ways = {name: lambda: [model(ids).logits for _ in range(passes)]}
        times[name] = race(ways, expect_equal([logits] * passes), 1)[name] / passes

    for name, compress in ((OURS, True), ("ours with compress=False", False)):
        gc.collect()
        torch.cuda.empty_cache()
        with stream_layers(model, BUDGET, compress=compress):
            time_passes(name, PASSES)
    accelerate.cpu_offload(model, "cuda")
    time_passes("accelerate.cpu_offload", 1)
    report(
        f"stream_layers: a pass of 128 tokens, {nbytes / 1e9:.2f} GB in a budget of 2",
        times,
        nbytes,
    )


def main() -> None:
    state = list(ferry.load(sys.argv[1], "cuda", dtype="bfloat16").values())
    weights = torch.cat([x.flatten() for x in state])
    there_and_back("1 GiB of bf16", [repeated(weights, GIB // 2)])
    copies = -(-GIB // weights.nbytes)
    there_and_back(
        f"the same as {copies * len(state):,} tensors", [x.clone() for x in state * copies]
    )
    noise = torch.randint(256, (GIB,), dtype=torch.uint8, device="cuda")
    there_and_back("1 GiB of random bits", [noise.view(torch.bfloat16)])
    for dtype in (torch.float16, torch.float32):
        there_and_back(
            f"1 GiB of {str(dtype).removeprefix('torch.')}",
            [repeated(weights.to(dtype), GIB // dtype.itemsize)],
        )
    giving_way(repeated(weights, GIB // 2))
    on_the_host(repeated(weights, GIB // 2).cpu())
    streaming(weights)


if __name__ == "__main__":
    main()
