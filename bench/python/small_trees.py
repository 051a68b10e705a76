"""Times `to` on the batches that a loop moves at every step, beside PyTorch's same form."""

import functools
import random
import statistics
import time
from typing import Any

import torch  # type: ignore[import-not-found, unused-ignore]
from measure import OURS, Way, expect_equal, race, report

import tensorferry as ferry

_FORMS = {False: "blocking", True: "non-blocking"}


def by_pytorch(tree: Any, device: str, non_blocking: bool) -> Any:
    if isinstance(tree, dict):
        return {name: x.to(device, non_blocking=non_blocking) for name, x in tree.items()}
    if isinstance(tree, list):
        return [x.to(device, non_blocking=non_blocking) for x in tree]
    return tree.to(device, non_blocking=non_blocking)


def both_ways(tree: Any, device: str, non_blocking: bool) -> dict[str, Way]:
    return {
        OURS: lambda: ferry.to(tree, device, non_blocking=non_blocking),
        ".to()": lambda: by_pytorch(tree, device, non_blocking),
    }


def repeat(way: Way, calls: int) -> Any:
    for _ in range(calls - 1):
        way()
    return way()


def compare(title: str, tree: Any, calls: int, device: str = "cuda") -> None:
    """The time of one call in a loop, with the wait for the last one counted."""
    for non_blocking in (False, True) if device == "cuda" else (False,):
        ways = both_ways(tree, device, non_blocking)
        loops = {name: functools.partial(repeat, way, calls) for name, way in ways.items()}
        times = race(loops, expect_equal(tree), rounds=2)
        report(
            f"{title}, {_FORMS[non_blocking]}",
            {name: taken / calls for name, taken in times.items()},
        )


def behind_kernels(title: str, tree: Any) -> None:
    """The host's time in a non-blocking call while the stream is busy."""
    times: dict[str, list[float]] = {}
    for name, way in both_ways(tree, "cuda", non_blocking=True).items():
        for _ in range(7):
            torch.cuda._sleep(100_000_000)
            began = time.perf_counter()
            result = way()
            times.setdefault(name, []).append(time.perf_counter() - began)
            expect_equal(tree)(result)
    medians = {name: statistics.median(taken) for name, taken in times.items()}
    report(f"host time behind 50 ms of kernels, {title}", medians)


def training_step(tokens: dict[str, Any]) -> None:
    """A step of a small transformer, in which only the line that moves the batch differs."""
    nn = torch.nn
    layer = nn.TransformerEncoderLayer(256, 4, 1024, batch_first=True)
    embedding, encoder = nn.Embedding(50_000, 256), nn.TransformerEncoder(layer, 4)
    head = nn.Linear(256, 50_000)
    model = nn.ModuleList([embedding, encoder, head]).cuda()
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)

    def step(move: Way) -> Any:
        batch = move()
        with torch.autocast("cuda", torch.bfloat16):
            hidden = encoder(embedding(batch["ids"]), src_key_padding_mask=batch["mask"] == 0)
            loss = nn.functional.cross_entropy(
                head(hidden).flatten(0, 1), batch["labels"].flatten()
            )
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        return batch

    for non_blocking, form in _FORMS.items():
        loops = {
            name: functools.partial(repeat, functools.partial(step, move), 10)
            for name, move in both_ways(tokens, "cuda", non_blocking).items()
        }
        times = race(loops, expect_equal(tokens), rounds=9, burst=2)
        report(f"a training step, {form}", {name: taken / 10 for name, taken in times.items()})


def main() -> None:
    tokens = {name: torch.randint(50_000, (8, 128)) for name in ("ids", "mask", "labels")}
    pinned_tokens = {name: x.pin_memory() for name, x in tokens.items()}
    compare("a token batch", tokens, 300)
    compare("a pinned token batch", pinned_tokens, 300)
    for nbytes in (8, 512, *(1 << power for power in (*range(12, 25, 2), 27, 30))):
        tensor = torch.rand(nbytes // 4)
        calls = max(min((64 << 20) // nbytes, 200), 1)
        compare(f"one tensor of {nbytes} bytes, up", tensor, calls)
        compare(f"one tensor of {nbytes} bytes, down", tensor.cuda(), calls, "cpu")
    sizes = random.Random(0)
    for count, calls in ((8, 200), (100, 20), (10_000, 1)):
        ragged = [torch.rand(sizes.randint(16, 2048)) for _ in range(count)]
        compare(f"{count} ragged tensors", ragged, calls)
    behind_kernels("a token batch", tokens)
    behind_kernels("a pinned token batch", pinned_tokens)
    behind_kernels("16 MiB pinned", torch.rand(4 << 20).pin_memory())
    training_step(tokens)


if __name__ == "__main__":
    main()
