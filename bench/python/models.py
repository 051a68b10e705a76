"""Times `from_pretrained`, streaming, fine-tuning and `load_iter` on models of 8 GB.

usage: models.py FOLDER [ROW[:MODEL]...] [--device cpu] [--layers N] [--narrow]

rows:    load         the whole call in a new process, and its peak of host memory
         host         a pass with a quarter of the model on the device, and the rest in host memory
         batch        the same for a batch whose compute takes longer than the link
         token        the same for one token, which uses few experts; also from the cached file
         file         the same with a host budget of a tenth, the file cached and not cached
         lora         a LoRA step with a quarter of the model on the device
         first_token  from the call to the first token, under that budget; also with PyTorch's
                      kernels loaded beforehand, which otherwise is much of the time
         iter         load_iter into an existing model
models:  llama (the default), moe, and dit, which needs diffusers

With no row, it runs them all. The weights are random, with the spread of real ones.
"""

import argparse
import concurrent.futures
import contextlib
import functools
import gc
import importlib
import importlib.util
import mmap
import multiprocessing
import os
import re
import statistics
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch  # type: ignore[import-not-found, unused-ignore]
from measure import OURS, expect_equal, link_seconds, race, report, report_amount, seconds

import tensorferry as ferry
from tensorferry.torch import from_pretrained

LOADS = ["device_map", "to", OURS, OURS, OURS]
PROCESSES = {"load": len(LOADS), "first_token": 4}
TOKENS, TRAINING_TOKENS = 128, 1024
PASSES = 3  # for each wait, since a pass begins to bring in the next one's first blocks
LAYERS = {"llama": 19, "moe": 14, "dit": 12}  # which make 8 GB or a little more
EVERY_ROW = "load first_token iter host batch lora file load:moe host:moe token:moe load:dit host:dit batch:dit"

waiting: dict[str, list[concurrent.futures.ProcessPoolExecutor]] = {}  # by the kind of model


class Model:
    """A checkpoint in bfloat16, and how to run it."""

    def __init__(self, kind: str, path: str, options: argparse.Namespace) -> None:
        self.kind, self.path, self.device = kind, path, options.device
        self.width = 1 if options.narrow else 8
        self.layers = options.layers or LAYERS[kind]
        name = "diffusion_pytorch_model" if kind == "dit" else "model"
        self.file = f"{path}/{name}.safetensors"

    @functools.cached_property
    def nbytes(self) -> int:
        return os.path.getsize(self.file)

    @property
    def budget(self) -> int:
        return self.nbytes // 4

    def write(self) -> None:
        """Leaves the file on the disk, and in the page cache."""
        with torch.device("meta"):
            model = self.build(self.layers).bfloat16()
        model.save_config(self.path) if self.kind == "dit" else model.config.save_pretrained(
            self.path
        )
        likes = dict(model.named_parameters())
        noise = torch.randn(1 << 22).mul(0.02).bfloat16()
        noise = noise.repeat(max(x.numel() for x in likes.values()) // len(noise) + 2)
        state = {
            name: noise[8 * i : 8 * i + x.numel()].view(x.shape)
            if x.ndim > 1
            else torch.ones(x.shape, dtype=x.dtype)
            for i, (name, x) in enumerate(likes.items())
        }
        ferry.save(dict(self._as_published(state)), self.file, durable=False)
        with open(self.file, "rb") as opened:
            os.fsync(opened.fileno())

    def build(self, layers: int) -> Any:
        width = self.width
        if self.kind == "dit":
            return self.cls(num_layers=layers, num_single_layers=0, num_attention_heads=3 * width)
        library = importlib.import_module("transformers")
        if self.kind == "llama":
            sizes = {"hidden_size": 512 * width, "intermediate_size": 1376 * width}
            config = library.LlamaConfig(num_hidden_layers=layers, vocab_size=4000 * width, **sizes)
        else:
            sizes = {
                "hidden_size": 256 * width,
                "moe_intermediate_size": 96 * width,
                "num_experts": 64,
            }
            config = library.Qwen3MoeConfig(
                num_hidden_layers=layers, vocab_size=4000 * width, **sizes
            )
        return self.cls.from_config(config)

    @staticmethod
    def _as_published(state: dict[str, Any]) -> Any:
        """Checkpoints hold each expert apart, and transformers fuses them as it loads."""
        for name, tensor in state.items():
            prefix, _, last = name.rpartition(".")
            if not prefix.endswith(".experts"):
                yield name, tensor
                continue
            parts = ["gate_proj", "up_proj"] if last == "gate_up_proj" else [last]
            for number, expert in enumerate(tensor):
                for part, values in zip(parts, expert.chunk(len(parts)), strict=True):
                    yield f"{prefix}.{number}.{part}.weight", values

    @property
    def cls(self) -> Any:
        if self.kind == "dit":
            return importlib.import_module("diffusers").FluxTransformer2DModel
        return importlib.import_module("transformers").AutoModelForCausalLM

    def ours(self, **how: Any) -> Any:
        return from_pretrained(self.cls, self.path, device=self.device, dtype="bfloat16", **how)

    def theirs(self, **how: Any) -> Any:
        dtype = {"torch_dtype" if self.kind == "dit" else "dtype": torch.bfloat16}
        return self.cls.from_pretrained(self.path, **dtype, **how)

    def ids(self, count: int) -> Any:
        return torch.arange(count, device=self.device)[None]

    @torch.no_grad()  # type: ignore[misc, untyped-decorator, unused-ignore]
    def run(self, model: Any, batch: int = 1, tokens: int = TOKENS) -> Any:
        if self.kind != "dit":
            return model(self.ids(tokens).expand(batch, -1), use_cache=False).logits
        ones = functools.partial(torch.ones, dtype=torch.bfloat16, device=self.device)
        image, text = 128 * self.width, 16 * self.width
        inputs = ones(batch, image, 64), ones(batch, text, 4096), ones(batch, 768), ones(batch)
        return model(*inputs, img_ids=ones(image, 3), txt_ids=ones(text, 3)).sample

    def link_seconds(self, nbytes: int) -> dict[str, float]:
        return {} if self.device == "cpu" else link_seconds(nbytes, is_upload=True)


def free_memory() -> None:
    gc.collect()
    ferry.trim()
    torch.cuda.empty_cache()


def host_bytes(field: str) -> int:
    found = re.search(rf"{field}:\s*(\d+) kB", Path("/proc/self/status").read_text())
    assert found is not None
    return int(found[1]) << 10


def do_imports(kind: str) -> None:
    name = {"llama": "llama", "moe": "qwen3_moe"}.get(kind)
    own = f"transformers.models.{name}.modeling_{name}" if name else "diffusers.models.transformers"
    for module in (own, "transformers.models.auto.modeling_auto", "accelerate"):
        importlib.import_module(module)


def prepare(models: list[Model], counts: dict[str, int]) -> None:
    """Writes the checkpoints, while all the new processes that will be needed do their imports."""
    context = multiprocessing.get_context("spawn")
    for kind, count in counts.items():
        waiting[kind] = [concurrent.futures.ProcessPoolExecutor(1, context) for _ in range(count)]
    imports = [pool.submit(do_imports, kind) for kind in counts for pool in waiting[kind]]
    for model in models:
        model.write()
    for done in imports:
        done.result()


def in_new_process(work: Callable[..., Any], model: Model, *way: Any) -> Any:
    with waiting[model.kind].pop() as pool:
        return pool.submit(work, model, *way).result()


def time_one_load(model: Model, way: str) -> tuple[float, float, int, int]:
    """Gives the seconds, those spent in the library, the growth of host memory, and a checksum."""
    cls, inside = model.cls, []
    torch.ones(1, device=model.device).sum().item()
    library_call = cls.from_pretrained

    def timed(*args: Any, **kwargs: Any) -> Any:
        began = time.perf_counter()
        result = library_call(*args, **kwargs)
        inside.append(time.perf_counter() - began)
        return result

    cls.from_pretrained = timed
    ways = {
        OURS: model.ours,
        "device_map": lambda: model.theirs(device_map=model.device),
        "to": lambda: model.theirs().to(model.device),
    }
    loaded: list[Any] = []
    Path("/proc/self/clear_refs").write_text("5")  # resets the peak
    before = host_bytes("VmRSS")
    taken = seconds(lambda: loaded.append(ways[way]()))
    growth = host_bytes("VmHWM") - before
    checksum = sum(int(p.view(torch.int16).sum()) for p in loaded[0].parameters())
    return taken, inside[0], growth, checksum


def load(model: Model) -> None:
    runs = [in_new_process(time_one_load, model, way) for way in LOADS]
    if len({run[3] for run in runs}) > 1:
        raise SystemExit("wrong result")
    taken, inside, growth, _ = statistics.median_low(runs[2:])
    times = {
        OURS: taken,
        "from_pretrained(device_map=)": runs[0][0],
        "from_pretrained().to": runs[1][0],
    }
    report(
        f"{model.kind}: from_pretrained, cached",
        times | model.link_seconds(model.nbytes),
        model.nbytes,
    )
    report_amount(f"{model.kind}: the share of that inside the library's call", inside / taken, "")
    report_amount(f"{model.kind}: host memory that it adds at the peak", growth / (1 << 20), "MiB")


class Pass:
    """A forward pass of one size, with the resident model's result and time."""

    def __init__(self, model: Model, **size: int) -> None:
        self._run = functools.partial(model.run, **size)
        loaded = model.ours()
        self._wanted = self._run(loaded)
        assert self._wanted.isfinite().all()
        self.resident = self.seconds(loaded)
        del loaded
        gc.collect()
        torch.cuda.empty_cache()

    def seconds(self, loaded: Any, passes: int = PASSES, **how: Any) -> float:
        ways = {"": lambda: [self._run(loaded) for _ in range(passes)]}
        return race(ways, expect_equal([self._wanted] * passes), rounds=1, **how)[""] / passes


def crossing_bytes(model: Model, loaded: Any) -> int:
    return model.nbytes - int(loaded.layer_stream.resident_bytes)


@contextlib.contextmanager
def counting_memory(model: Model, tier: str, host_budget: int) -> Iterator[Any]:
    """Loads within the budgets. Afterwards it reports the memory, which includes activations.

    GPU memory is the larger of PyTorch's peak, with its cache, and the driver's count.
    """
    free_memory()
    is_gpu = model.device != "cpu"
    if is_gpu:
        torch.cuda.reset_peak_memory_stats()
        held, free = torch.cuda.memory_reserved(), torch.cuda.mem_get_info()[0]
    loaded = model.ours(budget=model.budget, host_budget=host_budget)
    yield loaded
    title = f"{model.kind}, streamed from {tier}"
    if 0 < host_budget < model.nbytes:
        amount = loaded.layer_stream.streamed_bytes / 1e9
        report_amount(f"{title}: host memory, in a budget of {host_budget / 1e9:.2f}", amount, "GB")
    if is_gpu:
        peak, taken = torch.cuda.max_memory_reserved() - held, free - torch.cuda.mem_get_info()[0]
        amount = max(peak, taken) / 1e9
        report_amount(f"{title}: GPU memory, in a budget of {model.budget / 1e9:.2f}", amount, "GB")


def time_their_offloading(model: Model, forward: Pass) -> dict[str, float]:
    if model.device == "cpu":
        return {}
    if model.kind != "dit":
        limits = {0: model.budget, "cpu": 2 * model.nbytes}
        loaded = model.theirs(device_map="auto", max_memory=limits)
        return {"accelerate, in the same budget": forward.seconds(loaded, 1, burst=1)}
    times = {}
    for level, more in {"leaf": {}, "block": {"num_blocks_per_group": 1}}.items():
        loaded = model.theirs()
        how = {"offload_type": f"{level}_level", "use_stream": True, "record_stream": True}
        loaded.enable_group_offload(torch.device(model.device), **how, **more)
        times[f"group offloading with streams, by {level}"] = forward.seconds(loaded, 1, burst=2)
        del loaded
        gc.collect()
    return times


def host(model: Model) -> None:
    forward = Pass(model)
    with counting_memory(model, "host memory", model.nbytes) as loaded:
        nbytes = crossing_bytes(model, loaded)
        times = {OURS: forward.seconds(loaded), "resident": forward.resident}
    del loaded
    free_memory()
    times |= time_their_offloading(model, forward) | model.link_seconds(nbytes)
    report(f"{model.kind}: a pass from host memory", times, nbytes)


def batch(model: Model) -> None:
    count = (2 if model.kind == "dit" else 16) * model.width
    forward = Pass(model, batch=count)
    loaded = model.ours(budget=model.budget, host_budget=model.nbytes)
    times = {OURS: forward.seconds(loaded), "resident": forward.resident}
    report(f"{model.kind}: a pass from host memory, for a batch of {count}", times)


def token(model: Model) -> None:
    forward = Pass(model, tokens=1)
    for tier, host_budget in {"host memory": model.nbytes, "the cached file": 0}.items():
        loaded = model.ours(budget=model.budget, host_budget=host_budget)
        times = {OURS: forward.seconds(loaded), "resident": forward.resident}
        report(f"{model.kind}: one token from {tier}", times)
        del loaded
        free_memory()


def evict(path: str) -> None:
    with open(path, "rb") as opened:
        os.posix_fadvise(opened.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def disk_seconds(path: str, nbytes: int) -> float:
    """Going by direct reads of the first 2 GiB on 8 threads."""
    piece, sample = 16 << 20, min(os.path.getsize(path), 2 << 30)
    descriptor = os.open(path, os.O_RDONLY | os.O_DIRECT)

    def read_share(first: int) -> None:
        with mmap.mmap(-1, piece) as memory:
            for offset in range(first * piece, sample, 8 * piece):
                os.preadv(descriptor, [memory], offset)

    with concurrent.futures.ThreadPoolExecutor(8) as pool:
        taken = seconds(lambda: list(pool.map(read_share, range(8))))
    os.close(descriptor)
    return taken * nbytes / sample


def file(model: Model) -> None:
    forward = Pass(model)
    title = f"{model.kind}: a pass from the"
    with counting_memory(model, "the file", model.nbytes // 10) as loaded:
        stream, nbytes = loaded.layer_stream, crossing_bytes(model, loaded)
        times = {OURS: forward.seconds(loaded), "resident": forward.resident}
    report(f"{title} cached file", times | model.link_seconds(nbytes), nbytes)
    cold = forward.seconds(loaded, 1, burst=1, before=lambda: evict(model.file))
    times = {OURS: cold, "the disk": disk_seconds(model.file, stream.checkpoint_bytes)}
    report(f"{title} disk", times, stream.checkpoint_bytes)


def lora(model: Model) -> None:
    peft, ids = importlib.import_module("peft"), model.ids(TRAINING_TOKENS * model.width // 8)

    def time_steps(base: Any) -> tuple[float, list[Any]]:
        torch.manual_seed(0)
        base.set_attn_implementation("eager")  # whose gradients are deterministic
        config = peft.LoraConfig(target_modules=["q_proj", "v_proj"], init_lora_weights=False)
        adapted = peft.get_peft_model(base, config).train()

        def step() -> None:
            adapted.zero_grad()
            adapted(ids, labels=ids, use_cache=False).loss.backward()

        taken = race({"": step}, rounds=1)[""]
        return taken, [p.grad for p in adapted.parameters() if p.requires_grad]

    resident, wanted = time_steps(model.ours())
    free_memory()
    loaded = model.ours(budget=model.budget, host_budget=model.nbytes)
    ours, got = time_steps(loaded)
    expect_equal(wanted)(got)
    transfers = model.link_seconds(2 * loaded.layer_stream.streamed_bytes)  # packed, both passes
    title = f"{model.kind}: a LoRA step of {ids.numel()} tokens"
    report(title, {OURS: ours, "resident": resident} | transfers)


def time_first_token(model: Model, is_ours: bool, is_warm: bool) -> tuple[float, int]:
    ids, tokens = model.ids(TOKENS), []
    if is_warm:
        with torch.device(model.device):
            small = model.build(layers=1).bfloat16().eval()
        small.generate(ids, max_new_tokens=1, do_sample=False)
        del small
        free_memory()
    with tempfile.TemporaryDirectory(dir=Path(model.path).parent) as folder:

        def way() -> None:
            tenth = model.nbytes // 10
            if is_ours:
                loaded = model.ours(budget=model.budget, host_budget=tenth)
            else:
                limits = (
                    {"cpu": model.budget}
                    if model.device == "cpu"
                    else {0: model.budget, "cpu": tenth}
                )
                loaded = model.theirs(device_map="auto", max_memory=limits, offload_folder=folder)
            tokens.append(int(loaded.generate(ids, max_new_tokens=1, do_sample=False)[0, -1]))

        return seconds(way), tokens[0]


def first_token(model: Model) -> None:
    for is_warm, kernels in {True: "loaded", False: "not loaded"}.items():
        (theirs, wanted), (ours, got) = (
            in_new_process(time_first_token, model, is_ours, is_warm) for is_ours in (False, True)
        )
        if got != wanted:
            raise SystemExit("wrong result")
        times = {OURS: ours, "accelerate's disk offload": theirs}
        report(
            f"{model.kind}: from the call to the first token, PyTorch's kernels {kernels}", times
        )


def iterate(model: Model) -> None:
    wanted = ferry.load(model.file, model.device)
    targets = {name: torch.empty_like(tensor) for name, tensor in wanted.items()}

    def fill() -> Any:
        for name, tensor in ferry.load_iter(model.file, model.device, budget="1GiB"):
            targets[name].copy_(tensor)
        return targets

    times = race({OURS: fill}, expect_equal(wanted), rounds=1) | model.link_seconds(model.nbytes)
    report(f"{model.kind}: load_iter into existing tensors", times, model.nbytes)


ROWS = {
    "load": load,
    "host": host,
    "batch": batch,
    "token": token,
    "lora": lora,
    "first_token": first_token,
    "iter": iterate,
    "file": file,
}


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("folder")
    parser.add_argument("rows", nargs="*", default=EVERY_ROW.split())
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda")
    parser.add_argument("--layers", type=int, help="in place of as many as make 8 GB")
    parser.add_argument("--narrow", action="store_true", help="an eighth as wide, for a trial")
    options = parser.parse_args()
    chosen: dict[str, list[str]] = {}
    for name in options.rows:
        row, _, kind = name.partition(":")
        is_for_text = row in ("lora", "token", "first_token")
        if row not in ROWS or (kind or "llama") not in LAYERS or (is_for_text and kind == "dit"):
            parser.error(f"there is no row {name}")
        chosen.setdefault(kind or "llama", []).append(row)
    if "dit" in chosen and not importlib.util.find_spec("diffusers"):
        print("dit: skipped, since diffusers is not installed")
        del chosen["dit"]

    os.environ.update(HF_HUB_DISABLE_PROGRESS_BARS="1", HF_ENABLE_PARALLEL_LOADING="yes")
    with tempfile.TemporaryDirectory(dir=options.folder) as folder:
        models = [Model(kind, f"{folder}/{kind}", options) for kind in chosen]
        prepare(models, {k: sum(PROCESSES.get(r, 0) for r in rows) for k, rows in chosen.items()})
        for model in models:
            for row in sorted(chosen[model.kind], key="file".__eq__):  # which empties the cache
                ROWS[row](model)
                free_memory()


if __name__ == "__main__":
    main()
