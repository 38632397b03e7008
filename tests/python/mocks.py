"""Stand-ins that we wrote. They prove only our own side."""

import contextlib
import http.server
import socket
import threading
import urllib.parse


@contextlib.contextmanager
def http_server(handle):
    """Yields the URL of a server that passes each request's handler to `handle`."""

    class Handler(http.server.BaseHTTPRequestHandler):
        protocol_version = "HTTP/1.1"
        disable_nagle_algorithm = True

        def answer(self, status, body=b"", headers=(), *, cut_after=None):
            self.send_response(status)
            for name, value in {"Content-Length": len(body), **dict(headers)}.items():
                self.send_header(name, str(value))
            self.end_headers()
            if self.command != "HEAD":
                self.wfile.write(body[:cut_after])
            self.close_connection = cut_after is not None

        def do_GET(self):
            with contextlib.suppress(ConnectionError):
                handle(self)

        do_HEAD = do_PUT = do_DELETE = do_POST = do_GET

        def log_message(self, *_):
            pass

    class Server(http.server.ThreadingHTTPServer):
        request_queue_size = 256

    with Server(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()


def answer_range(request, content, headers=(), **options):
    first, last = map(int, request.headers["Range"].removeprefix("bytes=").split("-"))
    if first >= len(content):
        return request.answer(416, b"<Error><Code>InvalidRange</Code></Error>")
    part = content[first : last + 1]
    span = f"bytes {first}-{first + len(part) - 1}/{len(content)}"
    return request.answer(206, part, {"Content-Range": span, **dict(headers)}, **options)


class Bucket:
    """As much of Google's XML interface and of Azure's Blob interface as obstore uses here."""

    PAGE = 1000
    DATE = "Thu, 01 Jan 2026 00:00:00 GMT"

    def __init__(self):
        self.objects = {}
        self.lock = threading.Lock()

    def __call__(self, request):
        url = urllib.parse.urlsplit(request.path)
        query = dict(urllib.parse.parse_qsl(url.query))
        key = urllib.parse.unquote(url.path).removeprefix("/weights").lstrip("/")
        is_azure = "x-ms-version" in request.headers
        body = request.rfile.read(int(request.headers.get("Content-Length", 0)))
        headers = {"ETag": '"1"', "Last-Modified": self.DATE}
        with self.lock:
            if "prefix" in query:
                return request.answer(200, self.page(query, is_azure).encode())
            if request.command == "PUT":
                must_be_new = request.headers[
                    "If-None-Match" if is_azure else "x-goog-if-generation-match"
                ]
                if must_be_new and key in self.objects:
                    return request.answer(409 if is_azure else 412)
                self.objects[key] = body
                return request.answer(201, b"", headers)
            if request.command == "POST":
                return self.delete_batch(request, body)
            if key not in self.objects:
                return request.answer(404)
            if request.command == "DELETE":
                del self.objects[key]
                return request.answer(202)
            if request.command == "HEAD":
                return request.answer(200, self.objects[key], headers)
            return answer_range(request, self.objects[key], headers)

    def delete_batch(self, request, body):
        path = body.decode().partition("DELETE ")[2].split()[0]
        found = self.objects.pop(urllib.parse.unquote(path).removeprefix("/weights/"), None)
        status = "404 Not Found" if found is None else "202 Accepted"
        part = f"Content-Type: application/http\r\nContent-ID: 0\r\n\r\nHTTP/1.1 {status}\r\n\r\n"
        kind = {"Content-Type": "multipart/mixed; boundary=part"}
        request.answer(202, f"--part\r\n{part}\r\n--part--\r\n".encode(), kind)

    def page(self, query, is_azure):
        after = query.get("marker" if is_azure else "continuation-token", "")
        keys = sorted(
            key for key in self.objects if key.startswith(query["prefix"]) and key > after
        )
        last = keys[self.PAGE - 1] if len(keys) > self.PAGE else ""
        sizes = {key: len(self.objects[key]) for key in keys[: self.PAGE]}
        if is_azure:
            entries = "".join(
                f"<Blob><Name>{key}</Name><Properties><Last-Modified>{self.DATE}</Last-Modified>"
                f"<Content-Length>{size}</Content-Length><Content-Type>a/b</Content-Type>"
                "</Properties></Blob>"
                for key, size in sizes.items()
            )
            return f"<R><Blobs>{entries}</Blobs>{last and f'<NextMarker>{last}</NextMarker>'}</R>"
        entries = "".join(
            f"<Contents><Key>{key}</Key><Size>{size}</Size>"
            "<LastModified>2026-01-01T00:00:00Z</LastModified></Contents>"
            for key, size in sizes.items()
        )
        return (
            f"<R>{entries}{last and f'<NextContinuationToken>{last}</NextContinuationToken>'}</R>"
        )


class Link:
    """Carries TCP to a loopback port, counts what comes back, and can be cut."""

    def __init__(self, port):
        self.carried = 0
        self.cut_at = None
        self.is_cut = False
        self._port = port
        self._lock = threading.Lock()
        self._sockets = []
        self._listener = socket.create_server(("127.0.0.1", 0))
        self.url = f"http://127.0.0.1:{self._listener.getsockname()[1]}"
        threading.Thread(target=self._accept, daemon=True).start()

    def cut(self):
        self.is_cut, self.cut_at = True, None
        for end in self._sockets:
            with contextlib.suppress(OSError):
                end.shutdown(socket.SHUT_RDWR)

    def mend(self):
        self.is_cut = False

    def close(self):
        self.cut()
        self._listener.shutdown(socket.SHUT_RDWR)
        for end in (self._listener, *self._sockets):
            end.close()

    def _accept(self):
        with contextlib.suppress(OSError):
            while True:
                near, far = self._listener.accept()[0], socket.socket()
                self._sockets += [near, far]
                if self.is_cut or far.connect_ex(("127.0.0.1", self._port)):
                    near.close()
                    continue
                for ends in ((near, far, False), (far, near, True)):
                    ends[0].setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                    threading.Thread(target=self._carry, args=ends, daemon=True).start()

    def _carry(self, source, sink, counts):
        with contextlib.suppress(OSError):
            while piece := source.recv(16384):
                with self._lock:
                    if self.is_cut:
                        break
                    sink.sendall(piece)
                    self.carried += counts * len(piece)
                    if self.cut_at and self.carried >= self.cut_at:
                        self.cut()
        with contextlib.suppress(OSError):
            sink.shutdown(socket.SHUT_RDWR)
