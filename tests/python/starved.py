"""Makes every call, and runs every verb, in forked processes that are short of one resource.

Usage: starved.py RESOURCE FOLDER SERVER_URL LEVEL... It prints each case that ended badly.
"""

import ctypes
import json
import os
import resource
import shutil
import signal
import sys
import time
import traceback
from pathlib import Path

import sparsesync
from helpers import copy_of, make_weights, save, trained
from sparsesync import __main__ as command

LIBC = ctypes.CDLL(None)
LIBC.malloc.restype = ctypes.c_void_p
OLD = make_weights(rows=3000) | {f"small.{n}": make_weights(rows=1)["a"] for n in range(100)}
NEW = trained(OLD)
DELTA = sparsesync.diff(OLD, NEW)
SUCCEEDED, FAILED, WRONG = 0, 1, 3


def limit_memory(kilobytes):
    used = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
    resource.setrlimit(resource.RLIMIT_AS, (used, resource.RLIM_INFINITY))
    for size in (2**20, 2**16, 2**12):  # What is free in the heap would hide the limit.
        while LIBC.malloc(size):
            pass
    resource.setrlimit(resource.RLIMIT_AS, (used + 1024 * kilobytes,) * 2)


def limit_descriptors(spare):
    os.close(first_free := os.dup(0))
    resource.setrlimit(resource.RLIMIT_NOFILE, (first_free + spare,) * 2)


def limit_threads(spare):
    if os.geteuid() == 0:  # The limit does not bind root, which stays the user for files.
        os.setresuid(user := 2**20 + os.getpid(), user, 0)
        LIBC.setfsuid(0)
    resource.setrlimit(resource.RLIMIT_NPROC, (1 + spare,) * 2)


def sync(store, weights):
    sparsesync.Subscriber(store, weights, threads=3).sync(timeout=0.5).undo()


def publish(store, send, **options):
    with sparsesync.Publisher(store, threads=3, **options) as publisher:
        getattr(publisher, send)(OLD, metadata={"step": 1})
        getattr(publisher, send)(NEW)


def track(weights):
    tracker = sparsesync.Tracker(weights, threads=3)
    with sparsesync.Publisher("tracked", tracker=tracker) as publisher:
        publisher.publish(weights)
        with tracker.step():
            weights["a"][0] = 1
        publisher.publish(weights)


def calls(url):
    stream, weights = lambda: sparsesync.Stream("run", threads=3), copy_of(OLD)
    return {
        "digest": lambda: sparsesync.digest("old", threads=3),
        "diff": lambda: sparsesync.diff(OLD, NEW, threads=3),
        "apply": lambda: sparsesync.apply(weights, DELTA, threads=3),
        "publish": lambda: publish("fresh", "publish", keep=1, split=2),
        "publish_async": lambda: publish("run", "publish_async", resume=True),
        "track": lambda: track(weights),
        "sync": lambda: sync("run", weights),
        "sync over HTTP": lambda: sync(url, weights),
        "Mirror": lambda: sparsesync.Mirror("run", "mirror", threads=3).sync(timeout=0.5),
        "Follower": lambda: sparsesync.Follower("run", [url]).sync(timeout=0.5),
        "versions": lambda: (stream().versions(), stream().find(step=1), stream().compare(OLD)),
        "upkeep": lambda: (
            stream().compact(),
            stream().anchor(),
            stream().gc(1),
            stream().verify(),
        ),
    }


def verbs(url):
    """Those that go on until they are stopped are marked."""
    lines = f"""
        analyze old new
        diff old new -o out --threads 3
        apply old delta -o out --threads 3
        digest old --threads 3
        inspect delta
        publish fresh old new --threads 3
        pull {url} mirror --exec true --timeout 0.5
        pull run mirror --every 2
        status run {url}
        log run
        compare run old
        verify run --threads 3
        anchor run
        compact run
        gc run --keep 1
        pull {url} mirror --follow --metrics 127.0.0.1:0 &
        follow run {url} --metrics 127.0.0.1:0 &
        serve relay --upstream {url} --listen 127.0.0.1:0 &
        publish fresh . --watch --settle 0 &
    """

    def as_call(line):
        def call():
            sys.argv[1:] = line.removesuffix("&").split()
            return command.main()

        return call

    return {line.strip(): as_call(line) for line in lines.strip().splitlines()}


def in_child(call, limit, level):
    signal.alarm(60)
    signal.signal(signal.SIGTERM, signal.SIG_IGN)  # Until the command takes it.
    os.dup2(os.open("log", os.O_WRONLY | os.O_CREAT), 1)
    os.dup2(1, 2)
    status = WRONG
    try:
        limit(level)
        result = call()
        status = FAILED if type(result) is int and result else SUCCEEDED
    except (MemoryError, sparsesync.Error):
        status = FAILED
    except BaseException:
        traceback.print_exc()
    finally:
        os._exit(status)


def outcome(name, call, limit, level):
    shutil.copytree("../start", ".", dirs_exist_ok=True, copy_function=os.link)
    if (child := os.fork()) == 0:
        in_child(call, limit, level)
    while name.endswith("&") and not os.waitid(
        os.P_PID, child, os.WEXITED | os.WNOHANG | os.WNOWAIT
    ):
        time.sleep(0.15)
        if is_handling_sigterm(child):
            os.kill(child, signal.SIGTERM)
            break
    return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])


def is_handling_sigterm(process):
    caught = Path(f"/proc/{process}/status").read_text().split("SigCgt:")[1].split()[0]
    return int(caught, 16) >> (signal.SIGTERM - 1) & 1


def prepare(folder):
    save(folder / "old/model.safetensors", OLD)
    save(folder / "new/model.safetensors", NEW)
    (folder / "delta").write_bytes(DELTA)
    with sparsesync.Publisher(folder / "run") as publisher:
        for weights in (OLD, trained(OLD, 5), NEW):
            publisher.publish(weights)


def main(kind, folder, url, *levels):
    limit, counts = globals()[f"limit_{kind}"], {SUCCEEDED: 0, FAILED: 0}
    for name, call in (calls(url) | verbs(url)).items():
        for level in map(int, levels):
            (place := Path(folder, "case")).mkdir()
            os.chdir(place)
            if (status := outcome(name, call, limit, level)) in counts:
                counts[status] += 1
            else:
                print(f"{name}, at {level}: {status}: {Path('log').read_text()[-300:]}", flush=True)
            shutil.rmtree(place)
    print(json.dumps([counts[SUCCEEDED], counts[FAILED]]))


if __name__ == "__main__":
    main(*sys.argv[1:])
