"""hf:// paths, against a mock hub. One test fetches a public model."""

import os

import pytest
import safetensors.torch
from remote_support import command, refused, sample, save_model
from servers import Hub
from support import assert_same_dicts

import tensorferry as ferry

pytestmark = pytest.mark.usefixtures("isolated")

USERS_ENVIRONMENT = dict(os.environ)


@pytest.fixture
def tensors():
    return sample()


@pytest.fixture
def hub(server, tensors, tmp_path, monkeypatch):
    """`server` holds the weights of its repository "org/tiny"."""
    with Hub(server) as started:
        started.main = started.commit("org/tiny", save_model(tmp_path / "tiny", tensors))
        monkeypatch.setenv("HF_ENDPOINT", f"{started.url}/")
        yield started


def api_calls(hub):
    return [request.path for request in hub.requests if request.path.startswith("/api/")]


def fill_cache(cache, hub, names):
    """As the hub's client leaves it: links to blobs, and the commit of each branch."""
    repo = cache / "models--org--tiny"
    for folder in ("blobs", "refs", f"snapshots/{hub.main}"):
        (repo / folder).mkdir(parents=True)
    (repo / "refs/main").write_text(hub.main)
    for number, name in enumerate(names):
        (repo / f"blobs/{number}").write_bytes(hub.commits[hub.main][name])
        (repo / f"snapshots/{hub.main}/{name}").symlink_to(f"../../blobs/{number}")


def top_files(hub):
    return sorted(name for name in hub.commits[hub.main] if "/" not in name)


def test_a_repository_is_a_folder(hub, tensors, device):
    assert_same_dicts(ferry.load("hf://org/tiny", device), tensors)
    assert api_calls(hub) == ["/api/models/org/tiny/revision/main"]


@pytest.mark.parametrize("path", ["hf://org/tiny", "hf://org/tiny/model.safetensors.index.json"])
def test_a_branch_that_moves_during_a_load_gives_no_mixture(hub, tensors, tmp_path, path):
    newer = save_model(tmp_path / "newer", sample())

    def answer(request):
        Hub.answer(hub, request)
        if request.path.startswith("/api/"):
            hub.commit("org/tiny", newer)

    hub.answer = answer
    assert_same_dicts(ferry.load(path), tensors)
    assert all(hub.main in request.path for request in hub.requests[1:])


@pytest.mark.parametrize(
    ("repo", "revision", "path"),
    [
        ("org/tiny", "v1.0", "hf://org/tiny@v1.0/text encoder"),
        ("org/tiny", "refs/pr/12", "hf://org/tiny@refs/pr/12/text encoder/"),
        ("org/tiny", "team/fix", "hf://org/tiny@team%2Ffix/text encoder/model.safetensors"),
        ("org/tiny", "other", "hf://org/tiny@{commit}/text encoder"),
        ("old", "v2", "hf://old@v2/text encoder"),
        ("datasets/org/tiny", "main", "hf://datasets/org/tiny/text encoder"),
    ],
)
def test_revisions_and_paths(hub, tmp_path, repo, revision, path):
    wanted = sample()
    ferry.save(wanted, "pipeline/text encoder/")
    commit = hub.commit(repo, tmp_path / "pipeline", revision)
    assert_same_dicts(ferry.load(path.format(commit=commit)), wanted)


def test_convert_brings_the_files_beside_the_weights(hub, tensors, tmp_path):
    assert command("convert", "hf://org/tiny", "out").returncode == 0
    assert_same_dicts(ferry.load("out"), tensors)
    for name in ("config.json", "templates/chat.jinja"):
        assert (tmp_path / "out" / name).read_bytes() == hub.commits[hub.main][name]
    assert len(api_calls(hub)) == 1


@pytest.mark.parametrize("place", ["HF_TOKEN", "file"])
def test_the_token_goes_only_to_the_hub(hub, server, tensors, tmp_path, monkeypatch, place):
    hub.token = "hf_SECRET"
    with refused("access denied .HTTP 401, GatedRepo.; .* set HF_TOKEN"):
        ferry.load("hf://org/tiny")
    if place == "file":
        (tmp_path / ".cache/huggingface").mkdir(parents=True)
        (tmp_path / ".cache/huggingface/token").write_text("hf_SECRET\r\n")
    else:
        monkeypatch.setenv(place, "hf_SECRET")
    assert_same_dicts(ferry.load("hf://org/tiny"), tensors)
    assert server.requests and not any("Authorization" in r.headers for r in server.requests)
    server.answer = lambda request: request.reply(403, b"Signature=SECRET")
    with refused(f"hf://org/tiny@{hub.main}/model-.*access denied"):
        ferry.load("hf://org/tiny")


def test_a_token_cannot_add_a_header(hub, monkeypatch):
    monkeypatch.setenv("HF_TOKEN", "SECRET\r\nX-More: 1")
    with refused("token has a character", ValueError):
        ferry.load("hf://org/tiny")
    assert not hub.requests


@pytest.mark.parametrize(
    ("path", "code"),
    [("org/none", "RepoNotFound"), ("org/tiny@v9", "RevisionNotFound"), ("org/tiny/x", "Entry")],
)
def test_what_is_missing_is_named(hub, path, code):
    with refused(code, FileNotFoundError):
        ferry.load(f"hf://{path}")


@pytest.mark.parametrize(
    "path",
    ["", "/tiny", "org/..", "org/tiny@", "org/tiny@..%2Fx", "org/tiny/../x", "me:SECRET@org/tiny"],
)
def test_a_malformed_path_is_refused(hub, path):
    with refused(r"not of the form hf://org/name\[@revision\]", ValueError):
        ferry.load(f"hf://{path}")
    assert not hub.requests


@pytest.mark.parametrize("body", [b"<html>", b'{"sha": "../../x", "siblings": []}'])
def test_an_answer_without_a_commit_is_refused(hub, body):
    hub.answer = lambda request: request.reply(200, body)
    with refused("the hub's answer has no commit"):
        ferry.load("hf://org/tiny")


@pytest.mark.parametrize(("variable", "cache"), [("HF_HOME", "c/hub"), ("HF_HUB_CACHE", "c")])
def test_only_what_the_cache_lacks_is_fetched(
    hub, server, tensors, tmp_path, monkeypatch, variable, cache
):
    monkeypatch.setenv(variable, "~/c")
    lacking = next(name for name in top_files(hub) if name.endswith(".safetensors"))
    fill_cache(tmp_path / cache, hub, set(top_files(hub)) - {lacking})
    assert_same_dicts(ferry.load("hf://org/tiny"), tensors)
    assert {request.name for request in server.requests} == {f"/blobs/{hub.main}/{lacking}"}
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    with refused(f"{lacking} is not in the hub's cache.*HF_HUB_OFFLINE", FileNotFoundError):
        ferry.load("hf://org/tiny")


def test_the_cache_of_an_older_commit_is_not_used(hub, tmp_path):
    fill_cache(tmp_path / ".cache/huggingface/hub", hub, top_files(hub))
    newer = sample()
    hub.commit("org/tiny", save_model(tmp_path / "newer", newer))
    assert_same_dicts(ferry.load("hf://org/tiny"), newer)


def test_offline_or_with_the_hub_down_the_cache_stands_in(hub, tensors, tmp_path, monkeypatch):
    monkeypatch.setenv("HF_HUB_OFFLINE", "true")
    with refused("HF_HUB_OFFLINE is set", FileNotFoundError):
        ferry.load("hf://org/tiny")
    fill_cache(tmp_path / ".cache/huggingface/hub", hub, top_files(hub))
    assert_same_dicts(ferry.load("hf://org/tiny"), tensors)
    assert not hub.requests
    monkeypatch.setenv("HF_HUB_OFFLINE", "0")
    monkeypatch.setenv("TENSORFERRY_RETRIES", "0")
    hub.answer = lambda request: request.reply(503)
    assert_same_dicts(ferry.load("hf://org/tiny"), tensors)
    hub.answer = lambda request: request.reply(401)
    with refused("access denied"):
        ferry.load("hf://org/tiny")


def test_a_public_model_from_the_hub_and_from_its_clients_cache(tmp_path, monkeypatch, device):
    monkeypatch.delenv("HF_ENDPOINT")
    for name, value in USERS_ENVIRONMENT.items():
        monkeypatch.setenv(name, value)
    repo = "timm/resnet18.a1_in1k"
    try:
        path = pytest.importorskip("huggingface_hub").hf_hub_download(repo, "model.safetensors")
    except OSError as error:
        pytest.skip(f"cannot download {repo}: {error}")
    wanted = safetensors.torch.load_file(path)
    with monkeypatch.context() as offline:
        offline.setenv("HF_HUB_OFFLINE", "1")
        assert_same_dicts(ferry.load(f"hf://{repo}", device), wanted)
    monkeypatch.setenv("HF_HUB_CACHE", str(tmp_path))
    names = ["conv1.weight", "fc.weight", "layer4.1.bn2.bias"]
    try:
        loaded = ferry.load(f"hf://{repo}", device, names=names)
    except OSError as error:
        if "HTTP 4" in str(error) and "HTTP 429" not in str(error):
            raise
        pytest.skip(f"the hub cannot be reached: {error}")
    assert_same_dicts(loaded, {name: wanted[name] for name in names})
