"""The communication hook, with a process for each rank."""

import pathlib
import subprocess
import sys

import pytest
from support import run_python

RANKS = pathlib.Path(__file__).with_name("ddp_ranks.py")


@pytest.mark.parametrize(
    ("backend", "place", "ranks"),
    [("gloo", "cpu", 3), ("gloo", "cuda", 2), ("nccl", "cuda", 1), ("nccl", "cuda", 2)],
)
def test_ranks(request, backend, place, ranks):
    if place == "cuda":
        request.getfixturevalue("gpu")
    command = [sys.executable, RANKS, backend, place, str(ranks)]
    done = subprocess.run(command, capture_output=True, text=True, timeout=120, check=False)
    assert done.returncode == 0, done.stderr


def test_the_package_does_not_import_pytorch_for_it():
    run_python("import sys; ferry.torch.load_file; assert 'torch' not in sys.modules")
