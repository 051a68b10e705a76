"""Times training steps fed by `prefetch`, and by a DataLoader with pin_memory and non_blocking."""

import statistics
import time
from collections.abc import Iterable
from typing import Any

import torch  # type: ignore[import-not-found, unused-ignore]
import torchvision  # type: ignore[import-not-found, import-untyped, unused-ignore]
from measure import OURS, report

import tensorferry as ferry

WARM_STEPS = 10


def step_seconds(model: Any, batches: Iterable[Any], labels_sum: int) -> float:
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-4)
    seen = torch.zeros((), dtype=torch.int64, device="cuda")
    for step, (x, y) in enumerate(batches):
        if step == WARM_STEPS:
            torch.cuda.synchronize()
            began = time.perf_counter()
        with torch.autocast("cuda", torch.bfloat16):
            loss = torch.nn.functional.cross_entropy(model(x), y)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        seen += y.sum()
    if int(seen) != labels_sum:
        raise SystemExit("wrong result")
    return (time.perf_counter() - began) / (step + 1 - WARM_STEPS)


def compare(title: str, model: Any, shape: tuple[int, ...], steps: int) -> None:
    """The batches are ready in shared memory, so the workers cost as little as they can."""
    distinct = [(torch.randn(shape), torch.randint(10, shape[:1])) for _ in range(4)]
    data: Any = [
        tuple(t.share_memory_() for t in distinct[i % 4]) for i in range(WARM_STEPS + steps)
    ]
    plain, pinned = (
        torch.utils.data.DataLoader(
            data, batch_size=None, num_workers=4, persistent_workers=True, pin_memory=is_pinned
        )
        for is_pinned in (False, True)
    )
    feeds = {
        OURS: lambda: ferry.prefetch(plain, "cuda"),
        "pin_memory and non_blocking": lambda: (
            [tensor.cuda(non_blocking=True) for tensor in batch] for batch in pinned
        ),
    }
    labels_sum = sum(int(y.sum()) for _, y in data)
    times: dict[str, list[float]] = {name: [] for name in feeds}
    for _ in range(5):
        for name, feed in feeds.items():
            times[name].append(step_seconds(model.cuda(), feed(), labels_sum))  # type: ignore[no-untyped-call, unused-ignore]
    report(title, {name: statistics.median(taken) for name, taken in times.items()})
    print(
        "  ranges:", ", ".join(f"{min(t) * 1e3:.2f} to {max(t) * 1e3:.2f}" for t in times.values())
    )


def main() -> None:
    nn = torch.nn
    torch.backends.cudnn.benchmark = True
    resnet = torchvision.models.resnet50().to(memory_format=torch.channels_last)
    compare("ResNet-50, batches of 77 MB", resnet, (128, 3, 224, 224), 25)
    probe = nn.Sequential(nn.AvgPool2d(8), nn.Flatten(), nn.Linear(3 * 28 * 28, 10))
    compare("a linear probe, batches of 154 MB", probe, (256, 3, 224, 224), 40)
    small = nn.Sequential(nn.Linear(784, 256), nn.ReLU(), nn.Linear(256, 10))
    compare("a small MLP, batches of 0.4 MB", small, (128, 784), 400)


if __name__ == "__main__":
    main()
