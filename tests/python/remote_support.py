"""What the tests of remote sources share."""

import contextlib
import pathlib
import subprocess

import pytest
import torch
from support import random_bits

import tensorferry as ferry

COMMAND = pathlib.Path(ferry.__file__).parent / "bin/tensorferry"


def sample():
    """About 3 MB: enough for several requests."""
    return {
        "embedding": torch.randn(600, 1024),
        "layer.weight": torch.randn(256, 512).bfloat16(),
        "layer.bias": torch.randn(512),
        "bytes": random_bits(torch.uint8, 100_001),
        "step": torch.tensor(7),
        "empty": torch.zeros(0, 3),
    }


def save_model(folder, tensors):
    """A sharded folder, with files beside the weights."""
    ferry.save(tensors, f"{folder}/", max_shard_size=300_000)
    (folder / "config.json").write_text('{"model_type": "tiny"}')
    (folder / "templates").mkdir(exist_ok=True)
    (folder / "templates/chat.jinja").write_text("{{ messages }}")
    return folder


def command(*arguments):
    return subprocess.run([COMMAND, *arguments], capture_output=True, text=True, check=False)


@contextlib.contextmanager
def refused(pattern, kind=OSError):
    """Every secret in these tests holds "SECRET", and no message may."""
    with pytest.raises(kind, match=pattern) as caught:
        yield
    assert isinstance(caught.value, ferry.Error)
    assert "SECRET" not in str(caught.value).replace("AWS_SECRET_ACCESS_KEY", "")
