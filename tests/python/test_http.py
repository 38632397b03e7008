"""The HTTP store, against servers that misbehave."""

import email.utils
import itertools
import random
import threading
import time
from types import SimpleNamespace

import pytest

import services
import sparsesync
from helpers import bits_of, load_bits, make_weights, run, run_python, trained
from mocks import answer_range, http_server
from sparsesync import StoreError, open_store

CONTENT = random.Random(0).randbytes(100_000)
TAG = {"ETag": '"first"'}


def scripted(*steps):
    """A handler that takes the steps in turn, the last one again and again."""
    script = itertools.chain(steps, itertools.repeat(steps[-1]))

    def handle(request):
        handle.seen.append(request.headers)
        next(script)(request)

    handle.seen = []
    return handle


def whole(request):
    answer_range(request, CONTENT, TAG)


def cut(after, tag=TAG):
    return lambda request: answer_range(request, CONTENT, tag, cut_after=after)


def status(code, headers=(), page=b""):
    return lambda request: request.answer(code, page, headers)


def starts(handle):
    return [int(headers["Range"][6:].partition("-")[0]) for headers in handle.seen]


def test_a_body_that_is_cut_goes_on_where_it_stopped_as_long_as_it_gets_further():
    handle = scripted(cut(9000))
    with http_server(handle) as url:
        assert open_store(url)._get("a", 100) == CONTENT[100:]
    assert starts(handle) == list(range(100, 100_000, 9000))
    assert handle.seen[1]["If-Range"] == '"first"'


def test_the_next_call_goes_on_where_a_failed_one_stopped():
    handle = scripted(cut(30_000), *[status(500)] * 5, whole)
    with http_server(handle) as url:
        store = open_store(url)
        with pytest.raises(StoreError, match="status 500"):
            store._get("a")
        assert store._get("a", 0, len(CONTENT)) == CONTENT
    assert starts(handle) == [0, *[30_000] * 6]


@pytest.mark.parametrize(
    "second",
    [
        lambda request: request.answer(200, CONTENT[::-1], {"ETag": '"second"'}),
        lambda request: answer_range(request, CONTENT[::-1], {"ETag": '"second"'}),
    ],
)
def test_an_object_that_is_replaced_in_between_is_not_spliced(second):
    with http_server(scripted(cut(30_000), second)) as url:
        assert open_store(url)._get("a", 10) == CONTENT[::-1][10:]


def test_without_a_validator_a_cut_body_starts_again():
    handle = scripted(cut(30_000, tag={}), whole)
    with http_server(handle) as url:
        assert open_store(url)._get("a") == CONTENT
    assert starts(handle) == [0, 0]


def test_a_server_that_ignores_ranges_works():
    with http_server(status(200, page=CONTENT)) as url:
        store = open_store(url)
        assert store._get("a", 70_000, 5) == CONTENT[70_000:70_005]
        assert store._get("a", 99_999, 5) == CONTENT[-1:]
        assert store._get("a", 200_000, 5) == b""


@pytest.mark.slow
@pytest.mark.parametrize(
    ("step", "tries", "words"),
    [
        (status(503), 5, "status 503"),
        (cut(0), 5, "cannot get a"),
        (status(206, {"Content-Range": "bytes 7-9/10"}, b"abc"), 5, "another range"),
        (status(200, {"Content-Encoding": "gzip"}, b"abc"), 5, "compressed"),
        (status(400), 1, "status 400"),
        (status(401), 1, "SPARSESYNC_TOKEN"),
        (status(302, {"Location": "/a"}), 6, "redirects"),
        (status(302, {"Location": "file:///etc/hostname"}), 1, "file"),
    ],
)
def test_retries_are_bounded_and_the_error_says_why(step, tries, words):
    handle = scripted(step)
    with http_server(handle) as url, pytest.raises(StoreError, match=words):
        open_store(url)._get("a")
    assert len(handle.seen) == tries


@pytest.mark.slow
@pytest.mark.parametrize("pause", ["100", email.utils.formatdate(time.time() + 9999, usegmt=True)])
def test_nothing_is_asked_before_the_time_that_the_server_named(pause):
    handle = scripted(status(429, {"Retry-After": pause}), whole)
    with http_server(handle) as url:
        store = open_store(url)
        for _ in range(2):
            with pytest.raises(sparsesync.TimeoutError, match="as long as the server asked"):
                store._get("a", timeout=1)
    assert len(handle.seen) == 1


def test_a_relay_that_is_still_fetching_uses_up_no_tries():
    with http_server(scripted(*[status(202, {"Sparsesync-Pending": 1})] * 9, whole)) as url:
        assert open_store(url)._get("a") == CONTENT


@pytest.mark.slow
def test_a_silent_server_ends_the_call_by_its_deadline_and_the_next_call_works():
    over = threading.Event()
    silent = scripted(lambda _: over.wait(), lambda _: over.wait(), whole)
    with http_server(silent) as url:
        with pytest.raises(sparsesync.TimeoutError, match=f"waiting for '{url}/a'"):
            open_store(url)._get("a", timeout=1)
        assert open_store(url, stall_seconds=0.5)._get("a") == CONTENT
        over.set()


def test_buckets_are_downloaded_side_by_side(store):
    sparsesync.Publisher(store, bucket_bytes=1024).publish(make_weights())
    together = threading.Barrier(3)

    def handle(request):
        if request.path[-3:] in ("0.0", "0.1", "0.2"):
            together.wait(60)
        path = store / request.path[1:]
        answer_range(request, path.read_bytes()) if path.exists() else request.answer(404)

    live = make_weights(1)
    with http_server(handle) as url:
        sparsesync.Subscriber(url, live).sync()
    assert bits_of(live) == bits_of(make_weights())
    assert not together.broken


def test_a_redirect_to_another_server_does_not_take_the_token():
    other = scripted(whole)
    with http_server(other) as elsewhere:
        first = scripted(status(307, {"Location": f"{elsewhere}/a"}))
        with http_server(first) as url:
            assert open_store(url, token="hunter2")._get("a") == CONTENT
    assert first.seen[0]["Authorization"] == "Bearer hunter2"
    assert other.seen[0]["Authorization"] is None


def test_a_scheme_may_be_in_upper_case():
    with http_server(whole) as url:
        store = open_store(url.upper())
        assert (store.name, store._get("a")) == (url, CONTENT)


@pytest.mark.parametrize("scheme", ["https", "HTTPS"])
def test_https_is_never_redirected_to_http(tmp_path, scheme):
    plain = scripted(whole)
    with (
        http_server(plain) as elsewhere,
        http_server(status(307, {"Location": f"{elsewhere}/a"})) as behind,
        services.tls_front(tmp_path, SimpleNamespace(url=behind)) as (url, certificate),
        pytest.raises(StoreError, match=r'"http" (not supported|is disabled)'),
    ):
        open_store(url.replace("https", scheme), ca_file=certificate)._get("a")
    assert not plain.seen


def test_secrets_reach_the_server_and_no_message(tmp_path):
    def echo(request):
        paths.append(request.path)
        request.answer(403, f"{request.path} {request.headers}".encode())

    paths = []
    with http_server(echo) as url:
        secret = url.replace("//", "//me:hunter2@") + "/run?sig=hunter2"
        assert open_store(secret).name == f"{url}/run"
        (tmp_path / "token").write_text("hunter2")
        messages = [
            run("log", secret, status=1),
            run("log", url, "--store-option", f"token_file={tmp_path}/token", status=1),
            run("log", url, "--store-option", "hunter2", status=2),
            run("log", url, "--store-option", "token=hunter2\nHost: other", status=2),
            run("log", url, secret, status=2),
            run("log", url, "--store-option", "token", "hunter2", status=2),
            run("log", url, "--store-option", "token:hunter2==", status=2),
            run("log", secret.removeprefix("http://"), status=2),
            run("log", secret.replace("hunter2", "hunter2 /#"), status=2),
            run("log", secret.replace("http", "ftp"), status=1),
            run("digest", secret, status=1),
            run("pull", tmp_path, secret, status=2),
        ]
    assert "/run/index?sig=hunter2" in paths
    assert "refused with status 403" in messages[0]
    assert "hunter2" not in "".join(messages)


@pytest.mark.parametrize(
    "saved", [b"abc", b"abc\n", b"abc\r\n", b"\xef\xbb\xbf abc \n\n", "abc\r\n".encode("utf-16")]
)
def test_a_token_file_may_be_saved_by_any_editor(tmp_path, saved):
    (tmp_path / "token").write_bytes(saved)
    handle = scripted(whole)
    with http_server(handle) as url:
        open_store(url, token_file=tmp_path / "token")._get("a")
    assert handle.seen[0]["Authorization"] == "Bearer abc"


@pytest.mark.slow
def test_the_verbs_work_through_nginx_and_only_with_a_trusted_certificate(tmp_path, store, serve):
    publisher = sparsesync.Publisher(store)
    publisher.publish(make_weights())
    publisher.publish(newest := trained(make_weights()))
    server = serve(store, token="secret")
    assert "does not speak TLS" in run("log", server.url.replace("http", "https"), status=1)
    assert "start it with http://" in run("log", server.url.removeprefix("http://"), status=1)
    with services.tls_front(tmp_path, server) as (url, certificate):
        trusting = ("--store-option", f"ca_file={certificate}")
        both = (*trusting, "--store-option", "token=secret")
        run("pull", url, tmp_path / "mirror", *both)
        assert run("log", url, *both) == run("log", store)
        assert run("verify", url, *both) == run("verify", store)
        assert "can only be read" in run("anchor", url, *both, status=1)
        assert "SPARSESYNC_TOKEN" in run("log", url, *trusting, status=1)
        assert "ca_file" in run("log", url, status=1)
    assert load_bits(tmp_path / "mirror") == bits_of(newest)


def test_a_forked_child_and_its_parent_both_go_on_using_a_store():
    code = """
import os, sys, sparsesync
store = sparsesync.open_store(sys.argv[1])
expected = store._get("a")
child = os.fork()
assert all(store._get("a", start) == expected[start:] for start in range(bool(child), 200, 2))
assert child == 0 or os.wait()[1] == 0
"""
    with http_server(whole) as url:
        run_python(code, url)
