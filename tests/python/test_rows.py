"""Gather and scatter: `copy` with `src_index` and `dst_index`."""

import numpy as np
import pytest
import torch
from support import DTYPES, FRAMEWORKS, assert_same, make, random_bits, stall

import tensorferry as ferry

PLACES = ["pageable", "pinned", "cuda"]


def put(tensor, place):
    if place != "pageable" and not torch.cuda.is_available():
        pytest.skip("there is no GPU")
    return {"pageable": tensor.clone, "pinned": tensor.pin_memory, "cuda": tensor.cuda}[place]()


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("src_place", PLACES)
@pytest.mark.parametrize("dst_place", PLACES)
def test_gather_scatter_and_both(dst_place, src_place, dtype, device):
    table, wanted = torch.randn(900, 4, 130), torch.randn(700, 4, 130).to(dtype)
    src, dst = put(table, src_place), put(wanted, dst_place)
    read, written = torch.randint(900, (600,)), torch.randperm(700)[:600]
    src_index, dst_index = read.to(device), written.to(device, torch.int32)

    assert ferry.copy(dst, src, src_index=src_index, dst_index=dst_index) is dst
    wanted[written] = table[read].to(dtype)
    assert_same(dst, wanted)
    ferry.copy(dst[:600], src, src_index=src_index)
    wanted[:600] = table[read].to(dtype)
    assert_same(dst, wanted)
    ferry.copy(dst, src[:600], dst_index=dst_index)
    wanted[written] = table[:600].to(dtype)
    assert_same(dst, wanted)


@pytest.mark.parametrize("dtype", [*DTYPES, torch.complex128], ids=str)
def test_every_dtype(dtype, device):
    table = random_bits(dtype, 5, 6)
    dst = random_bits(dtype, 2, 6).to(device)
    ferry.copy(dst, table, src_index=[4, 1])
    assert_same(dst[0], table[4])
    assert_same(dst[1], table[1])


@pytest.mark.parametrize("framework", FRAMEWORKS)
def test_an_index_and_a_source_of_any_framework(framework, device):
    values = np.arange(10, dtype=np.float32)
    index = make(framework, np.array([9, 0, 9], np.int32), device)
    got = ferry.copy(np.empty(3), make(framework, values, device), src_index=index)
    assert got.tolist() == [9, 0, 9]


def test_lists_ranges_and_strided_indexes(device):
    table = torch.arange(20.0, device=device).view(2, 10).T
    for index in ([0, 3, 6], (0, 3, 6), range(0, 9, 3), torch.arange(9, device=device)[::3]):
        assert_same(ferry.copy(torch.empty(3, 2), table, src_index=index), table[:9:3].contiguous())
    assert ferry.copy(torch.empty(0, 2), table, src_index=[]).shape == (0, 2)


def test_pages_move_within_a_cache(device):
    cache = torch.randn(8, 64, device=device)
    wanted = cache[[0, 1, 7, 3, 0, 5, 6, 7]]
    ferry.copy(cache, cache, src_index=[7, 0], dst_index=[2, 4])
    with pytest.raises(ValueError, match="overlaps a row that is read"):
        ferry.copy(cache, cache, src_index=[1, 2], dst_index=[2, 1])
    assert_same(cache, wanted)


@pytest.mark.parametrize(
    ("keywords", "words"),
    [
        ({"src_index": [0, 1, 2, 4]}, r"src_index\[3\] is 4, which is out of range for 4 rows"),
        ({"dst_index": [0, 1, 2, -1]}, r"dst_index\[3\] is -1"),
        ({"dst_index": [0, 1, 2, 1]}, "names row 1 again"),
        ({"src_index": [0, 1]}, "after indexing"),
        ({"src_index": [0, 1, 2, 1 << 63]}, "fit int64"),
        ({"src_index": [0.0] * 4}, "must hold integers"),
        ({"src_index": [True] * 4}, "not booleans"),
        ({"src_index": torch.ones(4, dtype=torch.bool)}, "int32 or int64"),
        ({"src_index": torch.zeros(2, 2, dtype=torch.int64)}, "must be a vector"),
        ({"src_index": range(4), "src_layout": "NHWC"}, "layout"),
    ],
)
def test_a_bad_index_writes_nothing(keywords, words, device):
    dst = torch.zeros(4, 8, device=device)
    with pytest.raises(ferry.Error, match=words):
        ferry.copy(dst, torch.ones(4, 8), **keywords)
    assert not dst.any()


def test_what_cannot_be_indexed_is_refused():
    x, complex_scalar = torch.ones(2), np.zeros((), np.complex128)
    for dst, src, words in [
        ({"x": x}, {"x": x}, "not to a tree"),
        (complex_scalar, complex_scalar, "no rows"),
        (x, torch.ones(2, requires_grad=True), "gradient"),
        (torch.ones(2, dtype=torch.complex64).conj(), x.to(torch.complex64), "conjugated"),
        (np.frombuffer(bytes(8), np.float32), x, "read-only"),
    ]:
        with pytest.raises(ferry.Error, match=words):
            ferry.copy(dst, src, dst_index=[1, 0])


def test_a_gather_fills_a_big_endian_array():
    assert ferry.copy(np.zeros(2, ">i4"), np.arange(5), src_index=[4, 2]).tolist() == [4, 2]


def test_autograd_sees_the_write():
    x, weight = torch.ones(2), torch.ones(2, requires_grad=True)
    loss = (x * weight).sum()
    ferry.copy(x, torch.zeros(1), dst_index=[1])
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_an_index_is_read_after_the_kernel_that_writes_it(gpu):
    table = torch.randn(64, 512).pin_memory()
    with torch.cuda.stream(torch.cuda.Stream()):
        index, dst = torch.full((8,), -1, device=gpu), torch.empty(8, 512, device=gpu)
        stall()
        index.fill_(5)
        ferry.copy(dst, table, src_index=index)
    assert_same(dst, table[[5] * 8])


def test_a_cast_of_more_rows_than_scratch_memory_holds(device):
    table = torch.randn(50, 4096)
    read, written = torch.randint(50, (3000,)), torch.randperm(3000)
    dst = torch.empty(3000, 4096, dtype=torch.float16, device=device)
    assert_same(ferry.copy(dst, table, src_index=read), table.half()[read])
    ferry.copy(dst, table, src_index=read, dst_index=written)
    assert_same(dst[written], table.half()[read])


def test_more_rows_than_one_kernel_takes(gpu):
    table, index = torch.randn(7, 1 << 18, device=gpu), torch.randint(7, (1100,), device=gpu)
    rows = ferry.copy(torch.empty(1100, 1 << 18, device=gpu), table, src_index=index)
    assert torch.equal(rows, table[index])
