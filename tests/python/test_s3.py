"""s3:// paths: against a real server, and against a mock for what that cannot be made to do."""

import pathlib
import tempfile
import urllib.parse

import pytest
import s3_server
from remote_support import command, refused, sample, save_model
from support import assert_same_dicts

import tensorferry as ferry

pytestmark = pytest.mark.usefixtures("isolated")

AWKWARD = "a b+c&d=é%41~(1)"


@pytest.fixture(scope="module")
def tensors():
    return sample()


# ---- A real server, which checks each signature ----


@pytest.fixture(scope="module")
def running(tensors):
    if (program := s3_server.find_program()) is None:
        pytest.skip("SeaweedFS is not installed, and micromamba cannot install it")
    with tempfile.TemporaryDirectory() as folder:  # short enough for the paths of its sockets
        model = save_model(pathlib.Path(folder, "model"), tensors)
        ferry.save(tensors, f"{folder}/one.safetensors")
        with s3_server.S3Server(program, pathlib.Path(folder)) as started:
            for path in (path for path in model.rglob("*") if path.is_file()):
                started.put(f"private/{AWKWARD}/{path.relative_to(model)}", path.read_bytes())
            for key in ("public/model.safetensors", "private/one"):
                started.put(key, pathlib.Path(folder, "one.safetensors").read_bytes())
            yield started


@pytest.fixture
def s3(running, monkeypatch):
    monkeypatch.setenv("AWS_ENDPOINT_URL", running.url)
    monkeypatch.setenv("AWS_ACCESS_KEY_ID", s3_server.ACCESS_KEY)
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", s3_server.SECRET_KEY)
    return running


@pytest.mark.parametrize(
    "key", ["one", AWKWARD, f"{AWKWARD}/", f"{AWKWARD}/model.safetensors.index.json"]
)
def test_an_object_or_a_prefix(s3, tensors, device, key):
    assert_same_dicts(ferry.load(f"s3://private/{key}", device), tensors)


def test_convert_brings_the_files_beside_the_weights(s3, tensors, tmp_path):
    assert command("convert", f"s3://private/{AWKWARD}", "out").returncode == 0
    assert_same_dicts(ferry.load("out"), tensors)
    assert (tmp_path / "out/templates/chat.jinja").read_text() == "{{ messages }}"


def test_without_keys_only_a_public_bucket_opens(s3, tensors, monkeypatch):
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "SECRET")
    with refused("access denied .HTTP 403, SignatureDoesNotMatch"):
        ferry.load("s3://private/one")
    monkeypatch.delenv("AWS_ACCESS_KEY_ID")
    assert_same_dicts(ferry.load("s3://public"), tensors)
    with refused("AccessDenied.; the request was anonymous"):
        ferry.load("s3://private/one")


def test_what_is_missing_is_named(s3):
    with refused("s3://private/on: not found .HTTP 404, NoSuchKey", FileNotFoundError):
        ferry.load("s3://private/on")
    with refused("NoSuchBucket", FileNotFoundError):
        ferry.load("s3://nowhere/one")


def test_an_object_that_is_replaced_while_open(s3, tmp_path):
    for name in ("old", "new"):
        ferry.save(sample(), f"{name}.safetensors")
    s3.put("private/changing", (tmp_path / "old.safetensors").read_bytes())
    with ferry.safe_open("s3://private/changing", "pt") as file:
        s3.put("private/changing", (tmp_path / "new.safetensors").read_bytes())
        with refused("changed on the server"):
            file.get_tensors()


def test_a_profile(s3, tensors, tmp_path, monkeypatch):
    for name in ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY"):
        monkeypatch.delenv(name)
    monkeypatch.setenv("AWS_PROFILE", "work")
    (tmp_path / ".aws").mkdir()
    (tmp_path / ".aws/config").write_text("[profile work] # ours\nregion = eu-west-1\n")
    (tmp_path / ".aws/credentials").write_bytes(
        f"\ufeff[work]\r\n; a comment\r\nAWS_ACCESS_KEY_ID = {s3_server.ACCESS_KEY} \r\n"
        f"aws_secret_access_key={s3_server.SECRET_KEY}\r\n[other]\r\naws_access_key_id=x".encode()
    )
    assert_same_dicts(ferry.load("s3://private/one"), tensors)


# ---- A mock ----


@pytest.fixture
def mock(server, tensors, tmp_path, monkeypatch):
    ferry.save(tensors, "model.safetensors")
    server.publish(tmp_path / "model.safetensors", at="/bucket")
    monkeypatch.setenv("AWS_ENDPOINT_URL_S3", server.url)
    monkeypatch.setenv("AWS_ACCESS_KEY_ID", "key")
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "SECRET")
    monkeypatch.setenv("AWS_SESSION_TOKEN", "SECRET" * 400)
    return server


def listing(keys, token=""):
    contents = "".join(f"<Contents><Key>{key}</Key></Contents>" for key in keys)
    more = token and f"<NextContinuationToken>{token}</NextContinuationToken>"
    return f"<?xml version='1.0'?><ListBucketResult>{more}{contents}</ListBucketResult>".encode()


def test_a_bucket_in_another_region(mock, tensors):
    def answer(request):
        if "/ap-south-1/s3/aws4_request" not in request.headers["Authorization"]:
            return request.reply(301, headers={"x-amz-bucket-region": "ap-south-1"})
        if request.query:
            return request.reply(200, listing(["model.safetensors"]))
        return request.serve()

    mock.answer = answer
    assert_same_dicts(ferry.load("s3://bucket"), tensors)


def test_the_session_token_is_signed_and_does_not_follow_a_redirect(mock, other_server, tensors):
    other_server.files = mock.files
    mock.answer = lambda request: request.redirect(other_server.url + request.path)
    assert_same_dicts(ferry.load("s3://bucket/model.safetensors"), tensors)
    signed = mock.requests[0].headers
    assert signed["x-amz-security-token"] == "SECRET" * 400
    assert "x-amz-content-sha256;x-amz-date;x-amz-security-token" in signed["Authorization"]
    for request in other_server.requests:
        assert not [h for h in request.headers if h.lower().startswith(("x-amz", "authorization"))]


def test_a_listing_of_several_pages(mock, tensors):
    pages = {None: listing(["a&amp;b.txt"], "1/+="), "1/+=": listing(["model.safetensors"])}

    def answer(request):
        token = dict(urllib.parse.parse_qsl(request.query)).get("continuation-token")
        request.reply(200, pages[token]) if request.query else request.serve()

    mock.answer = answer
    assert_same_dicts(ferry.load("s3://bucket/"), tensors)


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        (b"<html>Sign in</html>", "not an S3 listing"),
        (listing(["model.safetensors"])[:-5], "not an S3 listing"),
        (listing(["x" * 10_000]), "not an S3 listing"),
        (b"<!DOCTYPE a [<!ENTITY e 'x'>]><ListBucketResult/>", "not an S3 listing"),
        (b"<ListBucketResult>" + b"<a>" * 100_000, "not an S3 listing"),
        (listing([], "again"), "over 100 pages"),
    ],
    ids=["HTML", "cut short", "long key", "entity", "deep", "endless"],
)
def test_a_bad_listing_is_refused(mock, body, cause):
    mock.answer = lambda request: request.reply(200, body)
    with refused(cause, ferry.Error):
        ferry.load("s3://bucket/")


@pytest.mark.parametrize(
    ("variables", "cause"),
    [
        ({"AWS_PROFILE": "absent"}, 'profile "absent" is in neither'),
        ({"AWS_PROFILE": "sso", "AWS_ACCESS_KEY_ID": ""}, "uses sso_session, which is not supp"),
        ({"AWS_SECRET_ACCESS_KEY": ""}, "no secret key"),
        ({"AWS_SESSION_TOKEN": "SECRET\nX-More: 1"}, "session token has a character"),
        ({"AWS_REGION": "x.example/"}, "not an AWS region"),
        ({"AWS_ENDPOINT_URL_S3": "user:SECRET@127.0.0.1"}, "AWS_ENDPOINT_URL. is not a valid"),
    ],
)
def test_a_bad_setting_is_named(mock, tmp_path, monkeypatch, variables, cause):
    (tmp_path / "config").write_text("[profile sso]\nsso_session = ours\n")
    for name, value in (variables | {"AWS_CONFIG_FILE": "~/config"}).items():
        monkeypatch.setenv(name, value)
    with refused(cause, ferry.Error):
        ferry.load("s3://bucket/model.safetensors")
    assert not mock.requests


@pytest.mark.parametrize("path", ["s3://", "s3:///key", "s3://me:SECRET@bucket/key"])
def test_a_malformed_path_is_refused(mock, path):
    with refused("an S3 path is s3://bucket/key", ValueError):
        ferry.load(path)
