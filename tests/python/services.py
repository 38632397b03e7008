"""Real servers, started on loopback."""

import contextlib
import json
import os
import re
import shutil
import socket
import subprocess
import urllib.request

import pytest

from helpers import COMMAND, ROOT, wait_until

S3_KEYS = {"access_key_id": "the-access-key", "secret_access_key": "the-secret-key"}


def program(name):
    found = shutil.which(name, path=f"{ROOT}/build/services/bin:{os.environ['PATH']}")
    if not found:
        message = f"{name} is not installed. 'make test' gets it through micromamba or conda."
        (pytest.fail if os.environ.get("SPARSESYNC_NO_SKIPS") else pytest.skip)(message)
    return found


def free_ports(count=1):
    with contextlib.ExitStack() as stack:
        sockets = [
            stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(count)
        ]
        return [listener.getsockname()[1] for listener in sockets]


def is_listening(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


@contextlib.contextmanager
def running(words, port, log):
    with log.open("w") as output:
        process = subprocess.Popen(words, stdout=output, stderr=output, cwd=log.parent)
    try:
        wait_until(lambda: process.poll() is not None or is_listening(port), 120)
        assert process.poll() is None, log.read_text()
        yield
    finally:
        process.kill()
        process.wait()


@contextlib.contextmanager
def seaweedfs(folder):
    """Yields the options of an s3:// store, where the bucket `weights` exists."""
    credentials = dict(zip(("accessKey", "secretKey"), S3_KEYS.values(), strict=True))
    identity = {"name": "test", "credentials": [credentials], "actions": ["Admin", "Read", "Write"]}
    (folder / "s3.json").write_text(json.dumps({"identities": [identity]}))
    parts = ("s3", "master", "volume", "filer")
    flags = [f"{part}.port{kind}" for part in parts for kind in ("", ".grpc")]
    ports = free_ports(len(flags))
    words = [
        *(program("weed"), "server", f"-dir={folder}", "-ip=127.0.0.1", "-ip.bind=127.0.0.1"),
        *("-master.telemetry=false", "-master.volumeSizeLimitMB=64", "-volume.max=16"),
        *("-s3", "-s3.config=s3.json", "-s3.port.iceberg=0"),
        *(f"-{flag}={port}" for flag, port in zip(flags, ports, strict=True)),
    ]
    with running(words, ports[0], folder / "log"):
        import boto3

        endpoint = f"http://127.0.0.1:{ports[0]}"
        keys = {f"aws_{name}": value for name, value in S3_KEYS.items()}
        client = boto3.client("s3", endpoint_url=endpoint, region_name="us-east-1", **keys)
        client.create_bucket(Bucket="weights")
        client.put_object(Bucket="weights", Key="first", Body=b"The first write is slow.")
        yield S3_KEYS | {"endpoint": endpoint}


@contextlib.contextmanager
def nginx(folder, server_block, port):
    folder.mkdir()
    kinds = ("client_body", "proxy", "fastcgi", "uwsgi", "scgi")
    (folder / "nginx.conf").write_text(
        ("user root root;" if os.geteuid() == 0 else "")
        + f"daemon off; master_process off; pid {folder}/pid; error_log stderr; events {{}}\n"
        f"http {{ access_log {folder}/access.log;\n"
        + "".join(f"{kind}_temp_path {folder}/{kind};\n" for kind in kinds)
        + f"{server_block} }}"
    )
    with running(
        [program("nginx"), "-e", "stderr", "-c", folder / "nginx.conf"], port, folder / "log"
    ):
        yield


@contextlib.contextmanager
def static_site(folder, root):
    [port] = free_ports()
    with nginx(folder, f"server {{ listen 127.0.0.1:{port}; root {root}; }}", port):
        yield f"http://127.0.0.1:{port}"


@contextlib.contextmanager
def tls_front(folder, served):
    """The documented nginx, in front of `served`. Yields its URL and its certificate."""
    certificate, key = folder / "certificate.pem", folder / "key.pem"
    request = "req -x509 -newkey rsa:2048 -nodes -days 2 -subj /CN=test"
    subprocess.run(
        [
            *(program("openssl"), *request.split(), "-addext", "subjectAltName=IP:127.0.0.1"),
            *("-keyout", key, "-out", certificate),
        ],
        check=True,
        capture_output=True,
    )
    [port] = free_ports()
    block = (ROOT / "examples/nginx/relay.conf").read_text().replace("/etc/sparsesync", str(folder))
    block = block.replace("listen 443", f"listen 127.0.0.1:{port}")
    with nginx(folder / "nginx", block.replace("http://127.0.0.1:7330", served.url), port):
        yield f"https://127.0.0.1:{port}", certificate


@contextlib.contextmanager
def ray_cluster(home):
    import ray

    # Without this file, Ray asks three clouds' metadata addresses where it runs.
    (home / "ray_bootstrap_config.yaml").write_text("provider: {type: local}")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("HOME", str(home))
        context = ray.init("local", num_cpus=1, include_dashboard=False, object_store_memory=2**28)
    try:
        yield context.address_info["gcs_address"]
    finally:
        ray.shutdown()


class Served:
    """`sparsesync serve`, on a port of the system's choice unless one is given."""

    def __init__(self, log, *words, port=0, token=None):
        self.log, self.token = log, token
        environment = os.environ | ({"SPARSESYNC_TOKEN": token} if token else {})
        command = [*COMMAND, "serve", *map(str, words), "--listen", f"127.0.0.1:{port}", "--json"]
        with log.open("w") as errors:
            self.process = subprocess.Popen(
                command, stdout=subprocess.PIPE, stderr=errors, env=environment
            )
        with self.process.stdout as output:
            line = output.readline()
        assert line, log.read_text()
        self.url = json.loads(line)["url"]
        self.port = int(self.url.rpartition(":")[2])

    def metrics(self):
        headers = {"Authorization": f"Bearer {self.token}"}
        request = urllib.request.Request(f"{self.url}/metrics", headers=headers)
        with urllib.request.urlopen(request, timeout=60) as answer:
            samples = re.findall(r"^sparsesync_(\S+) (\d+)$", answer.read().decode(), re.MULTILINE)
        return {name: int(value) for name, value in samples}

    def kill(self):
        self.process.kill()
        self.process.wait()
