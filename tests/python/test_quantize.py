"""The quantizer from Python. Its numbers are held to a model by the C tests."""

import os
import pathlib
import subprocess
import sys

import numpy as np
import pytest
import torch
from support import FRAMEWORKS, as_numpy, assert_same, make, stall, tensor_type

import tensorferry as ferry

ROOT = pathlib.Path(__file__).parents[2]


def decoded(packed, like, **how):
    return ferry.unquantize(packed, torch.empty_like(like), **how)


def test_one_bit_stands_for_the_mean_of_its_side(device):
    x = torch.tensor([[1.0, 3.0, -1.0, -5.0], [2.0, 2.0, 2.0, 6.0]], device=device)
    residual = torch.zeros_like(x)
    packed = ferry.quantize(x, residual, bits=1)
    assert (packed.dtype, packed.shape, packed.device) == (torch.uint8, (2, 12), x.device)
    assert decoded(packed, x, bits=1).tolist() == [[2, 2, -3, -3], [3, 3, 3, 3]]
    assert residual.tolist() == [[-1, 1, 2, -2], [-1, -1, -1, 3]]

    packed = ferry.quantize(x, None, bits=1, zero_threshold=False)
    assert decoded(packed, x, bits=1).tolist() == [[2, 2, -3, -3], [1.5, 1.5, 1.5, 4.5]]
    assert ferry.unquantize(packed, x, bits=1, add=True, scale=2) is x
    assert x.tolist() == [[5, 7, -7, -11], [5, 5, 5, 15]]


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32, torch.float64])
def test_blocks_of_a_flat_tensor_with_a_separate_residual(device, dtype):
    x = torch.randn(7, 143, device=device).to(dtype)
    before = torch.randn(7, 143, device=device, dtype=torch.promote_types(dtype, torch.float32))
    kept, after = before.clone(), torch.empty_like(before)
    how = {"bits": 8, "block_size": 64}
    packed = ferry.quantize(x, before, new_residual=after, range="minmax", **how)
    assert packed.shape == (16, 64 + 2 * before.itemsize)
    assert_same(before, kept)
    torch.testing.assert_close(decoded(packed, before, **how) + after, x + before)
    assert after.abs().max() < 12 / 255 / 2


@pytest.mark.parametrize("bits", [2, 4, 8, 16])
@pytest.mark.parametrize("zero_threshold", [True, False])
def test_by_default_an_outlier_is_missed_by_half_a_step_at_most(device, bits, zero_threshold):
    x = torch.linspace(-1, 1, 1000, device=device)
    x[7] = 6.06
    got = decoded(ferry.quantize(x, bits=bits, zero_threshold=zero_threshold), x, bits=bits)
    assert (got - x).abs().max() <= 7.06 / (2**bits - 1) / 2 + 1e-6


def test_cntks_range_by_name_and_at_one_bit(device):
    x = torch.tensor([3.0, -3.0, 3.0, -3.0], device=device)
    assert ferry.quantize(x, bits=4, range="rms").view(torch.float32)[0, :2].tolist() == [-12, 12]
    x = torch.randn(5, 100, device=device)
    for zero_threshold in (True, False):
        how = {"bits": 1, "zero_threshold": zero_threshold}
        assert_same(ferry.quantize(x, **how), ferry.quantize(x, range="rms", **how))


def test_columns_that_version_1_0_packed_by_default(device):
    """Decoding needs no range rule: these are -2, -1, 0, 1 and 2 at 4 bits, with CNTK's."""
    packed = bytes.fromhex("f304b5c0f304b54064870a00")
    got = ferry.unquantize(packed, torch.empty(5, device=device), bits=4)
    assert got.tolist() == [
        -2.2627415657043457,
        -0.7542471885681152,
        0.0,
        0.7542476654052734,
        2.262742042541504,
    ]


@pytest.mark.parametrize("framework", FRAMEWORKS)
def test_a_result_is_of_its_inputs_framework(device, framework):
    values = np.random.default_rng(0).standard_normal((300, 1000), np.float32)
    x = make(framework, values, device)
    packed = ferry.quantize(x, bits=32)
    assert isinstance(packed, tensor_type(framework))
    for source in (packed, ferry.quantize(x, bits=32, device="cpu")):
        assert np.array_equal(ferry.unquantize(source, np.empty_like(values), bits=32), values)
    assert as_numpy(packed).shape == (300, 4008)


def test_trees_are_coded_in_one_call(device):
    tree = {"a": torch.randn(3, 40), "more": [torch.empty(0, 5), torch.zeros(9), "text"]}
    tree = ferry.to(tree, device)
    residuals = ferry.to(tree, device, scale=0)
    packed = ferry.quantize_async(tree, residuals, bits=4).result()
    assert packed["more"][0].shape == (0, 12)
    assert packed["more"][2] == "text"
    assert ferry.unquantize_async(packed, residuals, bits=4, add=True).result() is residuals
    torch.testing.assert_close(residuals["a"], tree["a"])
    assert not residuals["more"][1].any()


def test_strided_tensors_and_any_placing(device):
    x = torch.randn(50, 20, device=device).T
    wanted_residual = torch.zeros(20, 50, device=device)
    wanted = ferry.quantize(x.contiguous(), wanted_residual, bits=2)
    residual = torch.zeros_like(x)
    out = torch.empty(20, 48, dtype=torch.uint8)[:, ::2]
    assert ferry.quantize(x, residual, bits=2, out=out) is out
    assert_same(out.contiguous(), wanted)
    assert_same(residual.contiguous(), wanted_residual)
    assert_same(decoded(out, x, bits=2).contiguous(), decoded(wanted, wanted_residual, bits=2))
    assert ferry.quantize(x.cpu(), bits=2, device=device).device == x.device


def test_autograd_hears_of_writes():
    weight, y = torch.ones(4, requires_grad=True), torch.ones(4)
    loss = (weight * y).sum()
    ferry.unquantize(ferry.quantize(weight, bits=1), y, bits=1)
    with pytest.raises(RuntimeError, match="inplace"):
        loss.backward()


X = torch.ones(2, 8)


@pytest.mark.parametrize(
    ("call", "words"),
    [
        (lambda r: ferry.quantize(X, r, bits=0), "bits is 0"),
        (lambda r: ferry.quantize(X, r, bits=64), "up to 32"),
        (lambda r: ferry.quantize(X, r, bits=1, range="max"), "range is 'max'"),
        (lambda r: ferry.quantize(X, r, bits=1, block_size=0), "block_size is 0"),
        (lambda r: ferry.quantize({"w": X.int()}, {"w": r}, bits=1), '"w".*not int32'),
        (lambda r: ferry.quantize(X.cdouble(), bits=1), "complex128"),
        (lambda r: ferry.quantize(X, r.T, bits=1), "does not have the shape"),
        (lambda r: ferry.quantize(X.double(), r, bits=1), "must be float64"),
        (lambda r: ferry.quantize(r, r, bits=1), "overlap"),
        (lambda r: ferry.quantize(X, r.requires_grad_(), bits=1), "needs a gradient"),
        (lambda r: ferry.quantize([X, X], [r], bits=1), "the residual lacks '1'"),
        (lambda r: ferry.quantize("x", bits=1), "of type str"),
        (lambda r: ferry.quantize(X, r, bits=1, out=bytes(24)), "read-only"),
        (lambda r: ferry.quantize(X, r, bits=1, out=r, device="cpu"), "not both"),
        (lambda r: ferry.quantize_async(X.T, bits=1), "must be dense"),
        (lambda r: ferry.unquantize(bytes(24), r, bits=8), "it has 24 bytes, but needs"),
        (lambda r: ferry.unquantize(bytes(24), r, bits=1, scale=0), "scale is 0"),
    ],
)
def test_refusals_change_nothing(call, words):
    residual = torch.full((2, 8), 0.25)
    with pytest.raises(ferry.Error, match=words):
        call(residual)
    assert (residual == 0.25).all()


def test_it_is_work_on_the_current_stream(gpu):
    with torch.cuda.stream(torch.cuda.Stream()):
        x, y = torch.zeros(2, 2000, 2000, device=gpu)
        host = torch.empty(2000, 260, dtype=torch.uint8, pin_memory=True)
        for value in (1, 3):  # the first time round loads kernels, which waits
            stall()
            ticket = ferry.quantize_async(x.fill_(value), bits=1, out=host)
            ferry.unquantize_async(host, y, bits=1)
            was_done = ticket.done()
            assert (y == value).all()
        assert not was_done


def test_the_digits_example_learns_as_well_at_one_bit():
    pytest.importorskip("sklearn")
    example = pathlib.Path(os.environ.get("FERRY_BUILD", ROOT / "build"), "examples/train_digits")
    if not example.exists():
        pytest.skip("the example was not built: it needs MPI")
    subprocess.run([sys.executable, ROOT / "examples/save_digits.py", "d.safetensors"], check=True)
    command = [ROOT / "scripts/mpirun.sh", "4", example, "d.safetensors"]
    report = subprocess.check_output(command, text=True, timeout=120)
    whole, one_bit, unfed = (float(line.split()[-1][:-1]) for line in report.splitlines())
    assert whole > 95
    assert abs(one_bit - whole) <= 1
    assert unfed < one_bit
