"""Object stores: a real SeaweedFS, and mocks where it must misbehave."""

import os
import threading
import uuid

import pytest

import sparsesync
from helpers import bits_of, load_bits, make_weights, run, run_json, run_python, save, trained
from mocks import Bucket, answer_range, http_server
from services import S3_KEYS
from sparsesync import StoreError, open_store


@pytest.fixture
def url():
    return f"s3://weights/{uuid.uuid4().hex}"


@pytest.fixture
def credentials(s3, monkeypatch):
    monkeypatch.setenv("AWS_ACCESS_KEY_ID", s3["access_key_id"])
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", s3["secret_access_key"])
    monkeypatch.setenv("AWS_ENDPOINT_URL", s3["endpoint"])


def test_every_verb_works_with_credentials_from_the_environment(tmp_path, url, credentials, serve):
    steps = [make_weights()]
    steps += [trained(steps[-1], seed) for seed in range(3)]
    paths = [save(tmp_path / f"{i}.safetensors", weights) for i, weights in enumerate(steps)]
    run("publish", url, *paths[:2])
    run("publish", url, *paths[2:])
    run("anchor", url)
    run("gc", url, "--keep", 2)
    run("verify", url)
    [log] = run_json("log", url)
    assert [version["retained"] for version in log["versions"]] == [False, False, True, True]
    server = serve(url)
    for number, source in enumerate((url, server.url)):
        run("pull", source, tmp_path / f"mirror-{number}")
        assert load_bits(tmp_path / f"mirror-{number}") == bits_of(steps[-1])
    server.process.terminate()
    assert server.process.wait(60) == 0
    stored = open_store(url)
    manifests = b"".join(stored._get(key) for key, _ in stored._list("manifests"))
    assert not any(secret.encode() in manifests for secret in S3_KEYS.values())


def test_a_profile_gives_the_credentials_and_the_endpoint(tmp_path, url, s3, monkeypatch):
    lines = ["[profile lab]", f"endpoint_url = {s3['endpoint']}", "region = eu-west-1"]
    lines += [f"aws_{name} = {value}" for name, value in S3_KEYS.items()]
    (tmp_path / "config").write_text("\n".join(lines))
    monkeypatch.setenv("AWS_CONFIG_FILE", str(tmp_path / "config"))
    open_store(url, profile="lab")._put("a", b"1")
    monkeypatch.setenv("AWS_PROFILE", "lab")
    assert open_store(url)._get("a") == b"1"
    with pytest.raises(ValueError, match="other"):
        open_store(url, profile="other")


def test_mistakes_are_named_without_a_secret(url, s3):
    wrong = s3 | {"secret_access_key": "hunter2-hunter2"}
    for kind, words, store, options in [
        (StoreError, "SignatureDoesNotMatch. Check the credentials", url, wrong),
        (StoreError, "NoSuchBucket. Create the bucket", "s3://no-such-bucket/run", s3),
        (ValueError, "secret_acess_key", url, s3 | {"secret_acess_key": "hunter2"}),
        (ValueError, "BUCKET/PREFIX", "s3://me:hunter2@weights/run", s3),
        (ValueError, "BUCKET/PREFIX", "az://weights/run?sig=hunter2", s3),
        (ValueError, "BUCKET/PREFIX", "s3://", s3),
    ]:
        with pytest.raises(kind, match=words) as caught:
            open_store(store, **options)._get("index")
        assert "hunter2" not in str(caught.value)


def test_without_credentials_the_error_says_so(url, monkeypatch):
    with http_server(lambda request: request.answer(404)) as mock:
        monkeypatch.setenv("AWS_METADATA_ENDPOINT", mock)
        store = open_store(url, endpoint=mock)
        with pytest.raises(StoreError, match=f"{mock}/latest.*No credentials were found"):
            store._get("index")


@pytest.mark.parametrize("form", ["<?xml?><Error><Code>Denied</Code>{}</Error>", "plain: {}"])
def test_a_server_that_repeats_the_request_leaks_nothing(url, form):
    def echo(request):
        request.answer(400, form.format(f"{request.path} {request.headers.items()}").encode())

    with http_server(echo) as endpoint:
        azure = {"account_name": "test", "sas_key": "sv=1&sig=hunter2%2Bhunter2"}
        for store in (
            open_store(url, endpoint=endpoint, session_token="hunter2", **S3_KEYS),
            open_store("az://weights/run", endpoint=endpoint, **azure),
        ):
            with pytest.raises(StoreError, match="400") as caught:
                store._get("index")
            assert "hunter2" not in str(caught.value)
            assert S3_KEYS["access_key_id"] not in str(caught.value)


def test_a_server_that_ignores_the_precondition_is_refused_at_the_start(url):
    with http_server(Bucket()) as endpoint:  # It knows nothing of S3's header.
        store = open_store(url, endpoint=endpoint, **S3_KEYS)
        with pytest.raises(sparsesync.UnsupportedError, match="created twice"):
            sparsesync.Publisher(store)


def test_a_silent_server_holds_up_neither_the_call_nor_the_exit(url):
    code = """
import sys, sparsesync
store = sparsesync.open_store(sys.argv[1], endpoint=sys.argv[2], skip_signature="true")
try:
    sparsesync.Subscriber(store, {}).sync(timeout=0.5)
except sparsesync.TimeoutError as error:
    print(error)
"""
    over = threading.Event()
    with http_server(lambda _: over.wait()) as endpoint:
        done = run_python(code, url, endpoint)
        over.set()
    assert (f"waiting for '{url}'" in done.stdout, done.stderr) == (True, "")


def test_a_download_that_outlasts_its_call_is_not_made_again(url):
    def slow(request):
        requests.append(request.path)
        over.wait()
        answer_range(request, b"bucket", {"ETag": '"1"'})

    key, requests, over = "data/000000000001-v0123456789abcdef-0.0", [], threading.Event()
    with http_server(slow) as endpoint:
        store = open_store(url, endpoint=endpoint, **S3_KEYS)
        for _ in range(3):
            with pytest.raises(sparsesync.TimeoutError):
                store._get(key, timeout=0.1)
        over.set()
        assert store._get(key, 0, 6) == b"bucket"
    assert len(requests) == 1


def test_a_forked_child_is_told_and_a_parent_that_never_closes_still_commits(url, credentials):
    code = """
import os, sys, numpy, sparsesync
publisher = sparsesync.Publisher(sys.argv[1])
publisher.publish({"w": numpy.arange(2_000_000)})
if os.fork() == 0:
    try:
        sparsesync.Subscriber(sys.argv[1], {}).sync()
    except sparsesync.UnsupportedError as error:
        sys.exit("'spawn'" not in str(error))
    sys.exit(1)
assert os.wait()[1] == 0
publisher.publish_async({"w": -numpy.arange(2_000_000)})
"""
    assert run_python(code, url).stderr == ""
    assert run_json("log", url)[0]["newest"] == 1


def test_without_obstore_the_error_names_the_extra(tmp_path):
    (tmp_path / "obstore.py").write_text("raise ModuleNotFoundError(name='obstore')")
    message = run("log", "s3://weights", status=1, env=os.environ | {"PYTHONPATH": str(tmp_path)})
    assert message == "sparsesync: s3:// needs obstore. Run: pip install 'sparsesync[cloud]'\n"
