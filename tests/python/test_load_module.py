"""Loading into a module, beside PyTorch's own `load_state_dict`."""

import copy
import itertools

import numpy as np
import pytest
import safetensors.torch
import torch
from support import assert_same, assert_same_dicts
from torch import nn
from torch.ao.quantization import FakeQuantize, MinMaxObserver, PerChannelMinMaxObserver
from torch.nn.utils import parametrizations, prune

import tensorferry as ferry

PATH = "m.safetensors"


def write(tensors):
    safetensors.torch.save_file(
        {n: t.detach().contiguous().clone() for n, t in tensors.items()}, PATH
    )
    return tensors


def random_state(module):
    return {n: torch.randint(1, 99, t.shape).to(t.dtype) for n, t in module.state_dict().items()}


def assert_loads_as_pytorch(build, state, device, strict=True):
    ours, theirs = build().to(device), build().to(device)
    write(state)
    wanted = theirs.load_state_dict(state, strict=strict)
    report = ferry.load_into(ours, PATH, strict=strict)
    assert list(map(sorted, report)) == list(map(sorted, wanted))
    assert_same_dicts(ours.state_dict(), theirs.state_dict())
    return ours


def seeded(build):
    def built():
        torch.manual_seed(1)
        return build()

    return built


def tied():
    model = nn.ModuleDict({"embed": nn.Embedding(9, 4), "head": nn.Linear(4, 9, bias=False)})
    model.head.weight = model.embed.weight
    return model


class Partial(nn.Module):
    def __init__(self):
        super().__init__()
        self.whole = nn.Parameter(torch.randn(4, 6))
        self.part = nn.Parameter(self.whole.detach()[1:3])


class Extra(nn.Linear):
    def __init__(self, extra):
        super().__init__(2, 2)
        self.extra = extra

    def get_extra_state(self):
        return self.extra

    def set_extra_state(self, state):
        self.extra = state


def strip_prefix(_, state, prefix, *rest):
    for name in [name for name in state if name.startswith(f"{prefix}old.")]:
        state[name.replace("old.", "", 1)] = state.pop(name)


def stripping(module):
    module.register_load_state_dict_pre_hook(strip_prefix)
    return module


@pytest.mark.parametrize("is_hooked", [False, True])
@pytest.mark.parametrize("start", ["real", "meta"])
def test_tied_tensors_need_equal_values(device, start, is_hooked):
    def build():
        with torch.device("meta" if start == "meta" else device):
            return stripping(tied()) if is_hooked else tied()

    ones = torch.ones(9, 4)
    write({"embed.weight": ones, "head.weight": ones * 2})
    with pytest.raises(ferry.Error, match=r"'embed\.weight' and 'head\.weight' share memory"):
        ferry.load_into(build(), PATH, strict=False, device=device)

    ones[0, 0] = float("nan")
    for names in (["embed.weight"], ["head.weight"], ["embed.weight", "head.weight"]):
        write(dict.fromkeys(names, ones))
        model = build()
        assert ferry.load_into(model, PATH, device=device) == ([], [])
        assert model.head.weight is model.embed.weight
        assert model.head.weight.device.type == device
        assert_same(model.head.weight, ones)


@pytest.mark.parametrize("shape", [(), (5,), (0, 3), (9 << 10, 1 << 10)])
def test_a_conflict_anywhere_in_tied_tensors_is_found_before_any_write(shape):
    target, values = np.zeros(shape, np.float32), torch.ones(shape)
    write({"a": values, "b": values.half()})
    assert ferry.load_into({"a": target, "b": target[...]}, PATH) == ([], [])
    assert target.all()
    if target.size > 0:
        other = values * 2
        other.view(-1)[-1] = 3
        write({"a": values * 2, "b": other})
        with pytest.raises(ferry.Error, match="'a' and 'b'"):
            ferry.load_into({"a": target, "b": target[...]}, PATH)
        assert (target == 1).all()


@pytest.mark.parametrize(
    ("writer", "reader"), list(itertools.product([safetensors.torch, ferry.torch], repeat=2))
)
def test_a_view_of_part_of_a_tensor_is_saved_with_it(writer, reader, device):
    with torch.device(device):
        saved, loaded = Partial(), Partial()
    writer.save_model(saved, PATH)
    assert ferry.safe_open(PATH, "pt").keys() == ["whole"]
    assert not any(reader.load_model(loaded, PATH))
    assert_same_dicts(loaded.state_dict(), saved.state_dict())


@pytest.mark.parametrize("is_hooked", [False, True])
@pytest.mark.parametrize("start", ["real", "meta"])
def test_a_view_of_part_of_a_tensor_must_agree_with_it(device, start, is_hooked):
    def build():
        with torch.device("meta" if start == "meta" else device):
            return stripping(Partial()) if is_hooked else Partial()

    saved = Partial().state_dict()
    for state in (saved, {"whole": saved["whole"]}):
        write(state)
        model = build()
        assert ferry.load_into(model, PATH, device=device) == ([], [])
        assert_same_dicts(model.state_dict(), saved)
        assert model.part.data_ptr() == model.whole[1].data_ptr()

    write({"part": saved["part"]})
    assert ferry.load_into(build(), PATH, strict=False, device=device) == (["whole"], [])
    write(saved | {"part": saved["part"] + 1})
    with pytest.raises(ferry.Error, match=r"'whole' and 'part' share memory"):
        ferry.load_into(build(), PATH, device=device)


def test_views_that_overlap_with_neither_inside_the_other():
    def build():
        line = torch.randn(6)
        return nn.ParameterDict({"a": line[:4], "b": line[2:]})

    saved, loaded = build(), build()
    ferry.torch.save_model(saved, PATH)
    assert ferry.load_into(loaded, PATH) == ([], [])
    assert_same_dicts(loaded.state_dict(), saved.state_dict())
    write({"a": torch.zeros(4), "b": torch.ones(4)})
    with pytest.raises(ferry.Error, match="'a' and 'b'"):
        ferry.load_into(loaded, PATH)


def test_hooks_run_once_and_see_the_new_values(device):
    calls = []

    def refresh(module, _):
        calls.append(module)
        module.doubled = module.weight.detach() * 2

    def build():
        model = nn.Sequential(nn.Linear(2, 2), stripping(nn.Linear(2, 2)))
        for layer in model:
            layer.register_buffer("doubled", None, persistent=False)
            layer.register_load_state_dict_post_hook(refresh)
        return model

    state = {n.replace("1.", "1.old."): t for n, t in random_state(build()).items()}
    model = assert_loads_as_pytorch(build, state, device)
    assert [calls.count(layer) for layer in model] == [1, 1]
    assert_same(model[0].doubled, state["0.weight"] * 2)
    assert_same(model[1].doubled, state["1.old.weight"] * 2)


def test_a_post_hook_may_excuse_names():
    def build():
        model = nn.Linear(2, 2)
        model.register_load_state_dict_post_hook(lambda _, keys: [k.clear() for k in keys] and None)
        return model

    assert_loads_as_pytorch(seeded(build), {"bias": torch.ones(2), "more": torch.ones(1)}, "cpu")


def test_a_hook_gets_real_tensors_and_leaves_no_trace_when_it_fails():
    def fuse(_, state, *rest):
        state["weight"] = torch.cat([state.pop("q"), state.pop("k")])

    model = nn.Linear(2, 4, bias=False)
    handle = model.register_load_state_dict_pre_hook(fuse)
    state = write({"q": torch.randn(2, 2), "k": torch.randn(2, 2)})
    assert ferry.load_into(model, PATH) == ([], [])
    assert_same(model.weight, torch.cat([state["q"], state["k"]]))
    with pytest.raises(KeyError, match="q"):
        ferry.load_into(model, PATH, rename={"q": None})
    with pytest.raises(ferry.Error, match="size mismatch for weight"):
        ferry.load_into(model, PATH, slices={"q": np.s_[:1]})
    handle.remove()
    assert not model._load_state_dict_pre_hooks and not model._load_state_dict_post_hooks


def test_only_what_custom_code_sees_is_read_into_new_tensors():
    model = nn.Sequential(nn.Linear(2, 2), nn.BatchNorm1d(2), stripping(nn.Linear(2, 3)))
    write(random_state(model))
    copied = []

    class Copies(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            if function is torch.Tensor.copy_ and args[0] is not args[1]:
                copied.append(args[0].shape)
            return function(*args, **kwargs or {})

    with Copies():
        ferry.load_into(model, PATH)
    assert copied == [(3, 2), (3,)]


def test_a_mismatch_that_no_hook_can_mend_is_found_before_any_write():
    model = nn.Sequential(nn.Linear(2, 2), stripping(nn.Linear(2, 2)))
    before = copy.deepcopy(model.state_dict())
    write(random_state(model) | {"0.more": torch.ones(1)})
    with pytest.raises(ferry.Error, match=r"nothing takes its '0\.more'"):
        ferry.load_into(model, PATH)
    assert_same_dicts(model.state_dict(), before)
    write(random_state(model) | {"1.more": torch.ones(1)})
    with pytest.raises(ferry.Error, match=r"nothing takes its '1\.more'"):
        ferry.load_into(model, PATH)


def test_a_batch_norm_without_its_count(device):
    def build():
        return nn.Sequential(nn.Linear(2, 2), nn.BatchNorm1d(2))

    state = random_state(build())
    del state["1.num_batches_tracked"]
    wanted = assert_loads_as_pytorch(build, state, device)
    with torch.device("meta"):
        model = build()
    assert ferry.load_into(model, PATH, device=device) == ([], [])
    assert_same_dicts(model.state_dict(), wanted.state_dict())
    assert {t.device.type for t in model.state_dict().values()} == {device}


def test_a_scalar_takes_a_stored_vector_of_one(device):
    state = random_state(nn.BatchNorm1d(2)) | {"num_batches_tracked": torch.tensor([7])}
    assert_loads_as_pytorch(lambda: nn.BatchNorm1d(2), state, device)


@pytest.mark.parametrize("save", [ferry.save, ferry.torch.save_model])
def test_extra_state_makes_a_round_trip(save):
    saved, loaded = (nn.Sequential(Extra(torch.randn(size))) for size in (5, 1))
    save(saved, PATH)
    assert ferry.load_into(loaded, PATH) == ([], [])
    assert_same_dicts(loaded.state_dict(), saved.state_dict())


def test_extra_state_is_rebuilt_from_a_checkpoint_that_has_only_its_tensors():
    ferry.save(Extra({"a": torch.ones(2), "b": [torch.zeros(1)]}), PATH)
    ferry.save(ferry.load(PATH), PATH)
    loaded = Extra({"a": None, "b": [None]})
    ferry.load_into(loaded, PATH)
    assert (loaded.extra["a"].tolist(), loaded.extra["b"][0].tolist()) == ([1, 1], [0])
    with pytest.raises(ferry.Error, match="lacks '_extra_state'"):
        ferry.load_into(Extra(None), PATH)


@pytest.mark.parametrize("save", [ferry.save, ferry.torch.save_model])
@pytest.mark.parametrize("observer", [MinMaxObserver, PerChannelMinMaxObserver, FakeQuantize])
def test_versions_are_kept_and_buffers_resize(save, observer):
    saved = nn.Sequential(observer(eps=0.25))  # an observer that has no version resets its eps
    saved(torch.randn(3, 4))
    save(saved, PATH)
    loaded = nn.Sequential(observer())
    assert ferry.load_into(loaded, PATH) == ([], [])
    assert_same_dicts(loaded.state_dict(), saved.state_dict())
    renamed = observer()
    assert ferry.load_into(renamed, PATH, rename=lambda name: name[2:]) == ([], [])
    assert_same_dicts(renamed.state_dict(), saved[0].state_dict())


def test_a_file_without_versions_gives_none_and_bad_ones_are_refused():
    model, seen = nn.Linear(2, 2), []
    model.register_load_state_dict_pre_hook(lambda *args: seen.append(dict(args[3])))
    write(model.state_dict())
    ferry.load_into(model, PATH)
    assert seen == [{}]
    ferry.save(model.state_dict(), PATH, metadata={"module_versions": "[1]"})
    with pytest.raises(ferry.Error, match="malformed 'module_versions'"):
        ferry.load_into(model, PATH)


@pytest.mark.parametrize("start", ["real", "meta"])
def test_lazy_modules_get_their_shapes(device, start):
    state = write(random_state(nn.Sequential(nn.Linear(3, 2), nn.BatchNorm1d(2))))
    place = "meta" if start == "meta" else device
    model = nn.Sequential(nn.LazyLinear(2, device=place), nn.LazyBatchNorm1d(device=place))
    assert ferry.load_into(model, PATH, device=device) == ([], [])
    assert_same_dicts(model.state_dict(), state)


@pytest.mark.parametrize(
    "wrap",
    [
        parametrizations.weight_norm,
        parametrizations.spectral_norm,
        parametrizations.orthogonal,
        nn.utils.spectral_norm,
        lambda layer: prune.l1_unstructured(layer, "weight", 0.5),
        lambda layer: torch.compile(layer, backend="eager"),
        lambda layer: nn.Sequential(layer, layer),
    ],
)
def test_wrapped_layers(wrap):
    def build():
        return wrap(nn.Linear(3, 3))

    assert_loads_as_pytorch(build, dict(build().state_dict()), "cpu")


def test_the_names_of_an_older_weight_norm():
    state = {"weight_g": torch.randn(3, 1), "weight_v": torch.randn(3, 3), "bias": torch.ones(3)}
    assert_loads_as_pytorch(lambda: parametrizations.weight_norm(nn.Linear(3, 3)), state, "cpu")


def test_an_override_of_load_state_dict_runs():
    class Negating(nn.Linear):
        def load_state_dict(self, state, strict=True):
            super().load_state_dict({name: -tensor for name, tensor in state.items()}, strict)

    model, state = Negating(2, 2), write({"bias": torch.ones(2)})
    assert ferry.load_into(model, PATH, strict=False) == (["weight"], [])
    assert_same(model.bias, -state["bias"])


def test_hooks_of_state_dict_play_no_part():
    def build():
        model = nn.Linear(2, 2)
        model.register_state_dict_post_hook(lambda _, state, *rest: state.update(x=torch.ones(1)))
        return model

    assert_loads_as_pytorch(build, random_state(build()), "cpu", strict=False)


def test_a_subclass_copies_in_its_own_way():
    class Clamping(nn.Parameter):
        def copy_(self, values):
            return super().copy_(values.clamp(max=5))

    def build():
        return nn.ParameterDict({"w": Clamping(torch.zeros(2)), "b": nn.Parameter(torch.zeros(2))})

    state = {"w": torch.tensor([1.0, 9.0]), "b": torch.tensor([1.0, 9.0])}
    assert assert_loads_as_pytorch(build, state, "cpu")["w"].tolist() == [1, 5]


def test_a_hooked_module_on_the_meta_device_keeps_its_dtypes_and_what_the_file_lacks(device):
    state = write({"old.0.weight": torch.randn(2, 2), "old.1.weight": torch.randn(2, 2)})
    with torch.device("meta"):
        model = stripping(nn.Sequential(nn.Linear(2, 2).half(), nn.Linear(2, 2, bias=False)))
    assert ferry.load_into(model, PATH, strict=False, device=device) == (["0.bias"], [])
    assert_same(model[0].weight, state["old.0.weight"].half())
    assert_same(model[1].weight, state["old.1.weight"])
    assert model[0].bias.is_meta and model[1].weight.requires_grad
