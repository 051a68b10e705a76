"""Times `quantize` at 1 bit beside the same arithmetic in PyTorch, on 1 GiB of float32."""

from typing import Any

import torch  # type: ignore[import-not-found, unused-ignore]
from measure import LINK, OURS, Way, expect_equal, link, race, report

import tensorferry as ferry

ROWS, COLUMNS = 4096, 1 << 16
PASSES = 4  # queued for each wait, so that neither side's time in Python counts


def one_bit(x: Any, residual: Any) -> tuple[Any, Any]:
    """Gives the ranges and the words."""
    v = x + residual
    is_high = v >= 0
    high_count = is_high.sum(1, keepdim=True)
    below = torch.where(is_high, 0, v).sum(1, keepdim=True) / (ROWS - high_count).clamp(min=1)
    above = torch.where(is_high, v, 0).sum(1, keepdim=True) / high_count.clamp(min=1)
    residual.copy_(v - torch.where(is_high, above, below))
    slots = torch.arange(32, dtype=torch.int32, device=x.device).view(32, 1)
    words = (is_high.view(-1, 32, ROWS // 32).int() << slots).sum(1, dtype=torch.int32)
    return torch.cat([1.5 * below - 0.5 * above, 1.5 * above - 0.5 * below], 1), words


def to_the_host(x: Any) -> None:
    residual = torch.zeros_like(x)
    check = expect_equal(ferry.quantize(x, torch.zeros_like(x), bits=1))
    ways = {
        OURS: lambda: ferry.quantize(x, residual, bits=1, device="cpu"),
        LINK: link(x.nbytes, is_upload=False),
    }
    report("1 GiB at 1 bit, into a new host tensor", race(ways, check, burst=9), x.nbytes)


def main() -> None:
    x = torch.randn(COLUMNS, ROWS, device="cuda")
    to_the_host(x)
    residual, wanted = torch.zeros_like(x), torch.zeros_like(x)
    packed = ferry.quantize(x, wanted, bits=1).view(torch.int32)

    def repeated(quantize: Any) -> Way:
        ranges, words = quantize(x, residual.zero_())
        torch.testing.assert_close(ranges, packed[:, :2].view(torch.float32))
        torch.testing.assert_close(residual, wanted)
        assert torch.equal(words, packed[:, 2:])
        return lambda: [quantize(x, residual) for _ in range(PASSES)]

    ways = {
        OURS: lambda: [ferry.quantize_async(x, residual, bits=1) for _ in range(PASSES)],
        "PyTorch": repeated(one_bit),
        "torch.compile": repeated(torch.compile(one_bit)),
        "torch.compile, max-autotune": repeated(
            torch.compile(one_bit, mode="max-autotune-no-cudagraphs")
        ),
    }
    times = {name: taken / PASSES for name, taken in race(ways).items()}
    report("1 GiB at 1 bit, in columns of 4096", times, x.nbytes)


if __name__ == "__main__":
    main()
