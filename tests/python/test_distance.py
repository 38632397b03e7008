"""Stores that are far away, that throttle, or that lose a request."""

import threading
import time

import pytest

import sparsesync
from helpers import bits_of, copy_of, make_weights, trained
from mocks import Bucket, answer_range, http_server
from sparsesync import open_store


class Distant:
    """A static server. `depth` is its longest row of requests that each followed an answer."""

    def __init__(self, folder, delay):
        self.folder, self.delay, self.depth, self.requests = folder, delay, 0, []

    def __call__(self, request):
        depth, path = self.depth + 1, self.folder / request.path.lstrip("/")
        self.requests.append(request)
        time.sleep(self.delay)
        self.depth = max(self.depth, depth)
        if not path.is_file():
            return request.answer(404)
        if "Range" not in request.headers:
            return request.answer(200, path.read_bytes())
        return answer_range(request, path.read_bytes())


@pytest.mark.parametrize(("behind", "most"), [(1, 4), (50, 12)])
def test_requests_whose_keys_are_known_go_out_together(store, behind, most):
    weights, publisher = make_weights(rows=2000), sparsesync.Publisher(store)
    publisher.publish(weights)
    live, server = copy_of(weights), Distant(store, 0.25)
    with http_server(server) as url:
        worker = sparsesync.Subscriber(url, live)
        worker.sync()
        for seed in range(behind):
            publisher.publish(weights := trained(weights, seed))
        server.depth = 0
        worker.sync()
    assert (bits_of(live), server.depth <= most) == (bits_of(weights), True), server.depth


@pytest.mark.parametrize("status", [429, 404])
def test_a_rate_limit_is_obeyed(status):
    def limited(request):
        times.append(time.monotonic())
        assert request.headers["Cache-Control"] == "no-cache"
        is_first = len(times) == 1
        limit = {"RateLimit": f'"resolvers";r={0 if is_first else 9};t=1'}
        request.answer(status if is_first else 404, b"", limit)

    times = []
    with http_server(limited) as url:
        store = open_store(url)
        assert (store._get("index"), store._get("index")) == (None, None)
    assert times[1] - times[0] >= 1


def test_a_refusal_names_the_permission_that_is_easily_forgotten():
    with http_server(lambda request: request.answer(403)) as url:
        for store in (url, open_store("s3://weights", endpoint=url, skip_signature="true")):
            with pytest.raises(sparsesync.StoreError, match="s3:ListBucket"):
                sparsesync.Subscriber(store, make_weights()).sync()


def test_the_wrong_region_names_the_right_one():
    page = b"<Error><Code>AuthorizationHeaderMalformed</Code><Region>eu-west-2</Region></Error>"
    with http_server(lambda request: request.answer(400, page)) as url:
        store = open_store("s3://weights", endpoint=url, skip_signature="true")
        with pytest.raises(sparsesync.StoreError, match="Set AWS_REGION=eu-west-2"):
            store._get("index")


class Troubled(Bucket):
    """`trouble` may answer a request in the bucket's place, and then returns True."""

    def __init__(self):
        super().__init__()
        self.trouble = lambda request: False

    def __call__(self, request):
        if not self.trouble(request):
            super().__call__(request)


def refuse(request, status, code="SlowDown"):
    request.rfile.read(int(request.headers.get("Content-Length", 0)))
    request.answer(status, f"<Error><Code>{code}</Code></Error>".encode())
    return True


@pytest.fixture
def cloud():
    bucket = Troubled()
    with http_server(bucket) as url:
        yield bucket, lambda **more: open_store("az://weights/run", endpoint=url, **AZURE, **more)


AZURE = {"account_name": "test", "skip_signature": "true"}


@pytest.mark.parametrize("seconds", [4, pytest.param(60, marks=pytest.mark.soak)])
def test_a_publish_outlasts_throttling(cloud, seconds):
    bucket, opened = cloud
    publisher, weights = sparsesync.Publisher(opened()), make_weights()
    publisher.publish(weights)
    end = time.monotonic() + seconds
    bucket.trouble = lambda request: time.monotonic() < end and refuse(request, 503)
    assert publisher.publish(trained(weights)).version == 1


@pytest.mark.parametrize(
    ("status", "code"), [(400, "RequestTimeout"), (409, "ConditionalRequestConflict")]
)
def test_a_refusal_that_means_try_again_fails_no_publish(cloud, status, code):
    bucket, opened = cloud
    publisher, refused = sparsesync.Publisher(opened()), []

    def once(request):
        if refused or (request.command, "manifests" in request.path) != ("PUT", True):
            return False
        refused.append(request.path)
        return refuse(request, status, code)

    bucket.trouble = once
    assert (publisher.publish(make_weights()).version, len(refused)) == (0, 1)


@pytest.mark.parametrize("key", ["-0.0", "manifests"])
def test_an_upload_that_gets_no_answer_is_made_again(cloud, key):
    bucket, opened = cloud
    publisher, lost = sparsesync.Publisher(opened(read_timeout="500ms")), []
    over = threading.Event()

    def once(request):
        if lost or request.command != "PUT" or key not in request.path:
            return False
        lost.append(request.path)
        request.close_connection = over.wait(60)
        return True

    bucket.trouble = once
    try:
        assert (publisher.publish(make_weights(), timeout=30).version, len(lost)) == (0, 1)
    finally:
        over.set()


def test_a_publisher_starts_where_a_key_takes_one_write_a_second(cloud):
    bucket, opened = cloud
    written = {}

    def limit(request):
        if request.command != "PUT":
            return False
        if time.monotonic() - written.get(request.path, -1) < 1:
            return refuse(request, 429)
        written[request.path] = time.monotonic()
        return False

    bucket.trouble = limit
    assert sparsesync.Publisher(opened()).publish(make_weights()).version == 0


def test_the_follower_goes_to_its_servers_past_a_proxy(store, monkeypatch):
    sparsesync.Publisher(store).publish(make_weights())
    proxied, direct = [], []
    with (
        http_server(lambda request: (proxied.append(1), request.answer(500))) as proxy,
        http_server(lambda request: (direct.append(1), request.answer(500))) as server,
    ):
        monkeypatch.setenv("http_proxy", proxy)
        for name in ("no_proxy", "NO_PROXY"):
            monkeypatch.delenv(name, raising=False)
        with pytest.raises(sparsesync.Error):
            sparsesync.Follower(store, [server]).sync(timeout=20)
    assert (proxied, bool(direct)) == ([], True)
