"""Times gathers and scatters of 64 MiB between a host table and a GPU, beside PyTorch's."""

import torch  # type: ignore[import-not-found, unused-ignore]
from measure import LINK, OURS, link, race, report

import tensorferry as ferry

NBYTES = 64 << 20


def compare(table: torch.Tensor, is_gather: bool, index_device: str) -> None:
    """Every way starts from new values, so one that copied nothing would fail its check."""
    row_bytes = table[0].nbytes
    index = torch.randperm(len(table))[: NBYTES // row_bytes]
    given = index.to(index_device)
    rows = torch.rand(len(index), table.shape[1], device="cuda")
    bounce = torch.empty(rows.shape, pin_memory=True)

    def check(result: object) -> None:
        if result is not False and not torch.equal(table[index], rows.cpu()):
            raise SystemExit("wrong result")
        rows.uniform_()

    def ours() -> object:
        if is_gather:
            return ferry.copy(rows, table, src_index=given)
        return ferry.copy(table, rows, dst_index=given)

    def theirs() -> object:
        if is_gather:
            return rows.copy_(torch.index_select(table, 0, given.cpu(), out=bounce))
        return table.index_copy_(0, given.cpu(), bounce.copy_(rows))

    ways = {OURS: ours, LINK: link(NBYTES, is_gather), "PyTorch, by a pinned buffer": theirs}
    title = (
        f"{'gather' if is_gather else 'scatter'} {len(index):,} rows of {row_bytes >> 10} KiB, "
        f"{'pinned' if table.is_pinned() else 'pageable'}, index on {index_device}"
    )
    report(title, race(ways, check, rounds=2, burst=5), NBYTES)


if __name__ == "__main__":
    pageable = torch.rand(NBYTES)  # four times as much as is moved
    pinned = pageable.pin_memory()
    for memory, device in [(pinned, "cpu"), (pinned, "cuda"), (pageable, "cpu")]:
        for kib in (2, 16):
            compare(memory.view(-1, kib * 256), is_gather=True, index_device=device)
            compare(memory.view(-1, kib * 256), is_gather=False, index_device=device)
