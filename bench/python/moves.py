"""Times `to` beside PyTorch's ways of moving the same tensors. It needs torchvision."""

import torch  # type: ignore[import-not-found, unused-ignore]
import torchvision  # type: ignore[import-not-found, import-untyped, unused-ignore]
from measure import LINK, OURS, expect_equal, link, race, report, seconds

import tensorferry as ferry

GIB = 1 << 30


def large() -> None:
    there = torch.rand(GIB // 4, device="cuda")
    check = expect_equal(there)
    first = {OURS: seconds(lambda: ferry.to(there, "cpu"), check), ".cpu()": seconds(there.cpu)}
    report("1 GiB to a new host tensor, the first call of the process", first, GIB)
    ways = {OURS: lambda: ferry.to(there, "cpu"), ".cpu()": there.cpu}
    report(
        "1 GiB to a new host tensor, after trim()", race(ways, check, 2, 2, before=ferry.trim), GIB
    )

    ways = {
        OURS: lambda: ferry.to(there, "cpu"),
        LINK: link(GIB, is_upload=False),
        "non_blocking, warm pinned cache": lambda: there.to("cpu", non_blocking=True),
    }
    report("1 GiB to a new host tensor, warm", race(ways, check), GIB)

    here = there.cpu()
    ways = {
        OURS: lambda: ferry.to(here, "cuda"),
        LINK: link(GIB, is_upload=True),
        ".cuda()": here.cuda,
        "pin, then copy": lambda: here.pin_memory().cuda(non_blocking=True),
    }
    report("1 GiB pageable to the GPU", race(ways, check), GIB)


def half_of_the_columns() -> None:
    half = torch.rand(16384, 16384)[:, :8192]
    ways = {OURS: lambda: ferry.to(half, "cuda"), LINK: link(half.nbytes, is_upload=True)}
    report(
        "the left half of a 16384 x 16384 matrix, up",
        race(ways, expect_equal(half), burst=6),
        half.nbytes,
    )


def many() -> None:
    tensors = [torch.rand(1024) for _ in range(10_000)]
    ways = {
        OURS: lambda: ferry.to(tensors, "cuda"),
        "ours with slabs=True": lambda: ferry.to(tensors, "cuda", slabs=True),
        "loop": lambda: [tensor.cuda() for tensor in tensors],
        "loop, non_blocking": lambda: [tensor.cuda(non_blocking=True) for tensor in tensors],
        "cat and split": lambda: torch.cat(tensors).cuda().split(1024),
    }
    nbytes = sum(tensor.nbytes for tensor in tensors)
    report("10,000 tensors of 4 KiB, up", race(ways, expect_equal(tensors), burst=5), nbytes)

    state = torchvision.models.resnet50().state_dict()
    ways = {
        OURS: lambda: ferry.to(state, "cuda"),
        "loop": lambda: {name: tensor.cuda() for name, tensor in state.items()},
        "loop, non_blocking": lambda: {n: t.cuda(non_blocking=True) for n, t in state.items()},
    }
    report("ResNet-50's state dict, up", race(ways, expect_equal(state), burst=9))


if __name__ == "__main__":
    large()
    half_of_the_columns()
    many()
