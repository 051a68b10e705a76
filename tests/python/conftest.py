import functools
import os
import signal

import pytest
import torch
from servers import Server, isolate

import tensorferry as ferry

os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell's background job ignores it

if not hasattr(torch.nn.Module, "register_load_state_dict_pre_hook"):  # private in PyTorch 2.4
    torch.nn.Module.register_state_dict_post_hook = torch.nn.Module._register_state_dict_hook
    torch.nn.Module.register_load_state_dict_pre_hook = functools.partialmethod(
        torch.nn.Module._register_load_state_dict_pre_hook, with_module=True
    )

NEEDS_GPU = pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no GPU")


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=NEEDS_GPU)])
def device(request):
    return request.param


@pytest.fixture
def gpu():
    if not torch.cuda.is_available():
        pytest.skip("there is no GPU")
    ferry.warm_up("cuda")
    yield "cuda"
    torch.cuda.synchronize()


@pytest.fixture(autouse=True)
def _afresh(tmp_path, monkeypatch):
    torch.manual_seed(0)
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def isolated(monkeypatch, tmp_path):
    isolate(monkeypatch, tmp_path)


@pytest.fixture
def server():
    with Server() as started:
        yield started


@pytest.fixture
def other_server():
    with Server() as started:
        yield started
