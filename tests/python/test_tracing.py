"""Under PyTorch's tracers and transforms, a call gives the right values or an error."""

import pytest
import torch
from support import assert_same
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils.flop_counter import FlopCounterMode

import tensorferry as ferry

pytestmark = pytest.mark.filterwarnings("ignore")

TRACERS = {
    "make_fx": lambda function, x: make_fx(function)(x),
    "fake": lambda function, x: make_fx(function, tracing_mode="fake")(x),
    "pre_dispatch": lambda function, x: make_fx(function, pre_dispatch=True)(x),
    "jit": lambda function, x: torch.jit.trace(function, x, check_trace=False),
    "functionalize": lambda function, x: torch.func.functionalize(function),
    "vmap": lambda function, x: torch.vmap(function),
}


@pytest.fixture(params=TRACERS)
def tracer(request):
    if request.param == "jit" and not hasattr(torch.jit, "trace"):
        pytest.skip("this PyTorch has no torch.jit.trace")
    return TRACERS[request.param]


def test_a_traced_move_works_on_new_input(device, tracer):
    def function(x):
        moved = ferry.to({"x": x + 1}, device, dtype="float64")["x"]
        return ferry.to(ferry.to_async(moved, "cpu", copy=True).result(), device) * 2

    traced = tracer(function, torch.zeros(2, 3))
    x = torch.randn(2, 3)
    assert_same(traced(x), (x + 1).double() * 2)


def test_what_cannot_be_traced_is_refused(tracer):
    example = torch.ones(2, 3)
    ferry.save({"x": example, "large": torch.ones(1 << 18)}, "m", durable=False)
    offloaded = ferry.offload(torch.ones(1 << 18))
    for function in (
        lambda x: ferry.to(x, "cpu", scale=2),
        lambda x: torch.from_numpy(ferry.to(x, "cpu", framework="numpy")),
        lambda x: ferry.copy(torch.empty_like(x), x),
        lambda x: ferry.quantize(x, bits=8),
        lambda x: ferry.offload(x).restore(),
        lambda x: x + ferry.load("m")["x"],
        lambda x: x + offloaded.restore()[0],
    ):
        with pytest.raises(ferry.Error, match=r"tracing|FakeTensor"):
            tracer(function, example)(example)


def test_a_compiled_function_moves_each_new_input(device):
    @torch.compile(backend="eager")
    def function(x):
        return ferry.copy(torch.empty_like(x), ferry.to(x + 1, device, scale=2)) + 1

    for x in torch.randn(2, 3):
        assert_same(function(x), (x + 1) * 2 + 1)


def test_a_mode_that_only_observes_is_no_tracer():
    with FlopCounterMode(display=False):
        assert ferry.to(torch.ones(1), "cpu", scale=2).item() == 2
