"""`sparsesync serve`, as any HTTP client sees it."""

import contextlib
import http.client
import signal
import socket
from concurrent.futures import ThreadPoolExecutor

import pytest

import sparsesync
from helpers import bits_of, make_weights, run, trained, wait_until

FIRST, SECOND = "/manifests/000000000000", "/manifests/000000000001"
LARGE = "/data/000000000009-v0123456789abcdef-0.0"
WAIT = {"Sparsesync-Wait": "10000"}


@pytest.fixture
def publisher(store):
    with sparsesync.Publisher(store) as publisher:
        publisher.publish(make_weights())
        yield publisher


def ask(server, path, headers=(), method="GET"):
    with contextlib.closing(http.client.HTTPConnection("127.0.0.1", server.port, 60)) as client:
        client.request(method, path, headers=dict(headers))
        answer = client.getresponse()
        return answer.status, answer.read()


@pytest.fixture
def connect():
    with contextlib.ExitStack() as stack:

        def open_socket(server, sent=b""):
            client = stack.enter_context(socket.create_connection(("127.0.0.1", server.port), 60))
            client.sendall(sent)
            return client

        yield open_socket


def start_slow_download(connect, server):
    client = connect(server, f"GET {LARGE} HTTP/1.1\r\n\r\n".encode())
    assert client.recv(12) == b"HTTP/1.1 200"
    return client


def test_without_the_token_a_request_gets_nothing(store, publisher, serve):
    server = serve(store, token="secret")
    wrong = [
        "",
        "Bearer",
        "Bearer ",
        "Bearer secre",
        "Bearer secretsecret",
        "secret",
        "Basic secret",
    ]
    for path in (FIRST, SECOND, "/index", "/metrics", "/other", "/index?token=secret"):
        for headers in ({}, *({"Authorization": text} for text in wrong)):
            assert ask(server, path, headers) == (401, b"The token is missing or wrong.\n")
    manifest = (store / FIRST[1:]).read_bytes()
    assert ask(server, FIRST, {"Authorization": "bearer secret"}) == (200, manifest)
    assert ask(server, "/healthz") == (200, b"ok\n")
    assert server.metrics()['requests_total{code="401"}'] == 48
    assert "secret" not in server.log.read_text()


@pytest.mark.parametrize("is_relay", [False, True])
def test_a_path_outside_the_stream_gets_nothing(tmp_path, store, publisher, serve, is_relay):
    for name in ("../private", "notes", "data/notes", ".sparsesync-draft-0", f"{FIRST[1:]}.bak"):
        (store / name).write_text("private")
    (store / LARGE[1:]).symlink_to(tmp_path / "private")
    server = serve(store)
    if is_relay:
        server = serve(tmp_path / "relay", "--upstream", server.url)
    paths = ["/", "/data", "/data/", "/notes", "/data/notes", "/relay", "/.sparsesync-draft-0"]
    paths += ["/../private", "/data/../../private", "/%2e%2e/private", "/data/..%2f..%2fprivate"]
    paths += [f"/{tmp_path}/private", f"{FIRST}.bak", f"{FIRST}/../../notes", "//index", "index"]
    paths += [f"{LARGE}/../notes", f"{LARGE}%00", "/meta/" + "../" * 10 + "ab", LARGE]
    for path in paths:
        status, body = ask(server, path)
        assert (status, b"private" in body) == (404, False), path
    for method in ("PUT", "POST", "DELETE"):
        assert ask(server, FIRST, method=method)[0] == 405
    assert ask(server, FIRST) == (200, (store / FIRST[1:]).read_bytes())


def test_it_serves_the_ranges_that_http_defines(store, publisher, serve):
    server, content = serve(store), (store / FIRST[1:]).read_bytes()
    for span, part in {"2-4": content[2:5], "7-": content[7:], "-3": content[-3:]}.items():
        assert ask(server, FIRST, {"Range": f"bytes={span}"}) == (206, part)
    for span in ("4-2", "1-2,4-5", "x-", "-", "9" * 30 + "-"):
        assert ask(server, FIRST, {"Range": f"bytes={span}"}) == (200, content)
    assert ask(server, FIRST, {"Range": f"bytes={len(content)}-"})[0] == 416
    assert ask(server, FIRST, {"Range": "bytes=2-4", "If-Range": '"old"'}) == (200, content)


@pytest.mark.parametrize(
    ("sent", "status"),
    [
        (b"GET /" + b"a" * 20_000, 431),
        (b"GET /index HTTP/1.1\r\nContent-Length: 5\r\n\r\n", 413),
        (b"GET /index HTTP/1.1\r\nContent-Length: 99999999999\r\n\r\n", 413),
        (b"GET /index HTTP/1.1\r\nTransfer-Encoding: chunked\r\n\r\n", 413),
        (b"\x00\xff nonsense\r\n\r\n", 400),
        (b"\x16\x03\x01", 400),
    ],
    ids=lambda value: str(value)[:40],
)
def test_a_large_or_malformed_request_is_refused(store, publisher, serve, connect, sent, status):
    server = serve(store)
    with connect(server, sent).makefile("rb") as answer:
        assert answer.read().startswith(f"HTTP/1.1 {status} ".encode())
    assert ask(server, FIRST)[0] == 200


@pytest.mark.parametrize("is_relay", [False, True])
def test_a_long_poll_is_answered_by_the_commit(tmp_path, store, publisher, serve, is_relay):
    server = serve(tmp_path / "relay", "--upstream", store) if is_relay else serve(store)
    assert ask(server, SECOND, {"Sparsesync-Wait": "50"})[0] == 404
    with ThreadPoolExecutor(3) as pool:
        polls = [pool.submit(ask, server, SECOND, WAIT) for _ in range(3)]
        wait_until(lambda: server.metrics()["connections"] >= 4)
        publisher.publish(trained(make_weights()))
        assert {poll.result() for poll in polls} == {(200, (store / SECOND[1:]).read_bytes())}
    assert server.metrics()["version"] == 1


def test_a_long_poll_ends_when_its_client_leaves(store, publisher, serve, connect):
    server = serve(store)
    client = connect(server, f"GET {SECOND} HTTP/1.1\r\nSparsesync-Wait: 10000\r\n\r\n".encode())
    client.shutdown(socket.SHUT_WR)
    assert client.recv(12) == b"HTTP/1.1 503"


def test_slow_and_silent_clients_stall_no_other(store, publisher, serve, connect):
    (store / LARGE[1:]).write_bytes(bytes(64 << 20))
    server = serve(store, "--max-connections", 12)
    readers = [start_slow_download(connect, server) for _ in range(4)]
    for sent in [b"", b"GET /index HT"] * 20:
        connect(server, sent)
    live = make_weights(1)
    sparsesync.Subscriber(server.url, live).sync(timeout=60)
    assert bits_of(live) == bits_of(make_weights())
    assert server.metrics()["sent_bytes_total"] < 64 << 20
    wait_until(lambda: server.metrics()["connections"] <= 12)
    with readers[0].makefile("rb") as answer:
        assert len(answer.read(64 << 20)) == 64 << 20


def test_a_full_server_says_so_and_recovers(store, publisher, serve, connect):
    (store / LARGE[1:]).write_bytes(bytes(64 << 20))
    server = serve(store, "--max-connections", 2)
    readers = [start_slow_download(connect, server) for _ in range(2)]
    answer = connect(server).recv(1000)
    assert answer.startswith(b"HTTP/1.1 503 ")
    assert b"Retry-After: 1\r\n" in answer
    readers[0].close()
    assert sparsesync.Subscriber(server.url, make_weights()).sync(wait=60).version == 0


@pytest.mark.parametrize("stop", [signal.SIGTERM, signal.SIGINT])
def test_a_signal_lets_a_download_finish_and_ends_the_rest(store, publisher, serve, connect, stop):
    (store / LARGE[1:]).write_bytes(bytes(16 << 20))
    server = serve(store)
    idle = connect(server)
    polling = connect(server, f"GET {SECOND} HTTP/1.1\r\nSparsesync-Wait: 10000\r\n\r\n".encode())
    reader = start_slow_download(connect, server)
    server.process.send_signal(stop)
    assert idle.recv(1) == b""
    assert polling.recv(12) == b"HTTP/1.1 503"
    with reader.makefile("rb") as answer:
        assert answer.read().partition(b"\r\n\r\n")[2] == bytes(16 << 20)
    assert server.process.wait(60) == 0
    assert server.log.read_text() == ""


@pytest.mark.slow
def test_mistakes_are_refused_at_the_start(tmp_path, store, publisher, serve):
    (tmp_path / "empty").write_text("\n")
    relay = serve(tmp_path / "relay", "--upstream", store)
    before = sorted(store.rglob("*"))
    for status, words, arguments in [
        (2, "needs a token", [store, "--listen", "0.0.0.0:0"]),
        (2, "needs a token", [store, "--listen", "[::]:0"]),
        (2, "is empty", [store, "--token-file", tmp_path / "empty"]),
        (2, "not HOST:PORT", [store, "--listen", "7330"]),
        (2, "not HOST:PORT", [store, "--listen", "127.0.0.1:70000"]),
        (2, "Add --upstream", [store, "--keep", 3]),
        (2, "its own upstream", [tmp_path / "new", "--upstream", f"{tmp_path}/./new/"]),
        (2, "STORE is the folder", [relay.url, "--upstream", store]),
        (1, "Address already in use", [store, "--listen", f"127.0.0.1:{relay.port}"]),
        (1, "not a relay's", [store, "--upstream", relay.url, "--listen", "127.0.0.1:0"]),
        (1, "another relay", [tmp_path / "relay", "--upstream", store, "--listen", "127.0.0.1:0"]),
    ]:
        assert words in run("serve", *arguments, status=status)
    assert sorted(store.rglob("*")) == before
