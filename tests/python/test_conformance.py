"""What every store must do. One that can only be read is written through what it serves."""

import contextlib
import dataclasses
import json
import random
import threading
import uuid
from concurrent.futures import ThreadPoolExecutor

import pytest

import mocks
import services
import sparsesync
from groups import broadcast_stores
from helpers import bits_of, make_weights, trained, wait_until
from sparsesync import open_store

WRITABLE = ["directory", "file", "memory", "s3", "gs-mock", "az-mock", "ray"]
READ_ONLY = ["serve", "nginx", "nginx-tls", "relay", "broadcast", "broadcast-fallback"]
PAGED = ["s3", "gs-mock", "az-mock"]
SLOW = ["s3", "az-mock", "ray", "nginx", "nginx-tls", "broadcast-fallback"]


def case(kind, *values, marks=()):
    own = [pytest.mark.slow] * (kind in SLOW) + [pytest.mark.ray] * (kind == "ray")
    return pytest.param(kind, *values, marks=[*own, *marks])


on_every_store = pytest.mark.parametrize("ends", [*map(case, WRITABLE + READ_ONLY)], indirect=True)


@dataclasses.dataclass
class Ends:
    kind: str
    writer: sparsesync.Store
    reader: sparsesync.Store

    def read(self, key, *span):
        if self.kind.startswith("broadcast"):
            # Messages arrive in order, a moment after they are sent.
            marker = f"meta/{uuid.uuid4().hex}"
            self.writer._put(marker, b"")
            wait_until(lambda: self.reader._get(marker) is not None)
        return self.reader._get(key, *span)


def key_of(number):
    return f"data/000000000007-v0123456789abcdef-0.{number}"


def open_both(kind, folder, request, stack):
    name = uuid.uuid4().hex
    if kind.startswith("broadcast"):
        return broadcast_stores(2, fallback=folder if kind == "broadcast-fallback" else None)
    if kind in WRITABLE:
        url, options = {"directory": folder, "file": f"file://{folder}"}.get(kind), {}
        if kind == "s3":
            url, options = f"s3://weights/runs/{name}", request.getfixturevalue("s3")
        elif kind == "ray":
            request.getfixturevalue("ray_address")
        elif kind.endswith("mock"):
            endpoint = stack.enter_context(mocks.http_server(mocks.Bucket()))
            url = f"{kind[:2]}://weights/{name}"
            account = dict.fromkeys(("private_key", "private_key_id", "client_email"), "")
            account |= {"gcs_base_url": endpoint, "disable_oauth": True}
            options = {
                "gs": {"service_account_key": json.dumps(account), "allow_http": "true"},
                "az": {"account_name": "test", "account_key": "c2VjcmV0", "endpoint": endpoint},
            }[kind[:2]]
        return [open_store(url or f"{kind}://{name}", **options) for _ in range(2)]
    serve, options = request.getfixturevalue("serve"), {}
    if kind == "nginx":
        url = stack.enter_context(services.static_site(folder.parent / "nginx", folder.parent))
        url += f"/{folder.name}"
    elif kind == "nginx-tls":
        front = services.tls_front(folder.parent, serve(folder, token="the-token"))
        url, certificate = stack.enter_context(front)
        options = {"token": "the-token", "ca_file": certificate}
    elif kind == "relay":
        url = serve(folder.parent / "relay", "--upstream", serve(folder).url).url
    else:
        url = serve(folder).url
    return open_store(folder), open_store(url, **options)


@pytest.fixture
def ends(request, store):
    """A store that holds version 0, since a relay serves nothing where there is no stream."""
    with contextlib.ExitStack() as stack:
        both = Ends(request.param, *open_both(request.param, store, request, stack))
        both.publisher = sparsesync.Publisher(both.writer, bucket_bytes=1024, keep=2)
        both.publisher.publish(make_weights())
        wait_until(lambda: both.reader._get("manifests/000000000000"))
        yield both
        both.publisher.close()
        vars(both).clear()


@on_every_store
def test_it_gets_ranges_of_what_was_put_last(ends):
    key = key_of(0)
    assert ends.read(key) is None
    assert ends.read(key, 5, 1) is None
    ends.writer._put(key, b"a longer one")
    ends.writer._put(key, b"hello")
    spans = [(), (1, 3), (3, 100), (5, 1), (9, 1), (2, 0), (2**63, 2**63)]
    assert [ends.read(key, *span) for span in spans] == [b"hello", b"ell", b"lo", *[b""] * 4]
    ends.writer._put(key, b"")
    assert ends.read(key) == b""
    large = random.Random(0).randbytes(9_000_000)
    ends.writer._put(key, large)
    assert ends.read(key) == large
    assert ends.read(key, 8_000_001, 500_000) == large[8_000_001:8_500_001]
    ends.writer._remove(key)
    ends.writer._remove(key)
    assert ends.read(key) is None


@pytest.mark.parametrize(
    ("ends", "count"),
    [
        # A page of a listing has 1,000 keys.
        case(kind, count, marks=marks)
        for kind in WRITABLE + READ_ONLY
        for count, marks in [
            (40, []),
            (1100, [pytest.mark.slow if kind in PAGED else pytest.mark.soak]),
        ]
    ],
    indirect=["ends"],
)
def test_it_lists_and_gets_many_objects(ends, count):
    before = ends.writer._list("data")
    objects = {key_of(number): str(number).encode() for number in range(count)}
    for key in ("database/1", "dat/1", "top"):
        ends.writer._put(key, b"elsewhere")
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(ends.writer._put, objects, objects.values()))
        assert ends.read(key_of(count - 1)) == str(count - 1).encode()
        assert list(pool.map(ends.reader._get, objects)) == list(objects.values())
    added = [(key, len(content)) for key, content in objects.items()]
    assert ends.writer._list("data") == sorted(before + added)
    assert ends.writer._list("nothing") == []


@on_every_store
def test_racing_creates_have_one_winner(ends):
    racers, keys = 4, list(map(key_of, range(12)))

    def race(key):
        barrier = threading.Barrier(racers)

        def create(racer):
            barrier.wait()
            return ends.writer._create(key, bytes([racer]))

        with ThreadPoolExecutor(racers) as pool:
            return list(pool.map(create, range(racers)))

    with ThreadPoolExecutor(len(keys)) as races:
        for key, wins in zip(keys, races.map(race, keys), strict=True):
            assert wins.count(True) == 1
            assert ends.read(key) == bytes([wins.index(True)])


@on_every_store
def test_it_refuses_keys_that_lead_outside_and_writes_that_it_cannot_take(ends):
    for key in ("../a", "/a", "a/../b", "a/b/c", "", "a/", ".hidden"):
        with pytest.raises(ValueError, match="not a valid key"):
            ends.writer._put(key, b"")
        with pytest.raises(ValueError, match="not a valid key"):
            ends.reader._get(key)
    if ends.kind in READ_ONLY:
        with pytest.raises(sparsesync.UnsupportedError, match="can only be read"):
            ends.reader._put(key_of(0), b"")


@on_every_store
def test_a_waiting_worker_follows_a_publisher(ends):
    weights, live = make_weights(), make_weights(seed=9)
    subscriber = sparsesync.Subscriber(ends.reader, live)
    with ThreadPoolExecutor(1) as pool:
        for version in range(1, 5):
            waiting = pool.submit(subscriber.sync, version=version, timeout=120)
            weights = trained(weights, seed=version, share=0.2)
            report = ends.publisher.publish_async(weights, full=version == 3).result()
            assert waiting.result().digest == report.digest
            assert bits_of(live) == bits_of(weights)
    assert subscriber.sync(wait=0.05) is None
