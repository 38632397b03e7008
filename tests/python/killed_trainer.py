"""Publishes until it is killed, and resumes a little before the last step that it logged."""

import json
import sys
from collections import deque
from pathlib import Path

import sparsesync
from helpers import make_weights, trained

BASE = make_weights(rows=5000)


def weights_at(step):
    return trained(BASE, step, share=0.005)


def train(store, log):
    lines = log.read_text().splitlines() if log.exists() else []
    first = max(json.loads(lines[-1])[1] - 2, 0) if lines else 0
    publisher, uploads = (
        sparsesync.Publisher(store, resume=True, keep=3, bucket_bytes=8192),
        deque(),
    )
    for step in range(first, sys.maxsize):
        uploads.append((step, publisher.publish_async(weights_at(step), metadata={"step": step})))
        while uploads and uploads[0][1].done():
            done_step, upload = uploads.popleft()
            with log.open("a") as file:
                file.write(
                    json.dumps([upload.result().version, done_step, upload.result().digest]) + "\n"
                )


if __name__ == "__main__":
    train(sys.argv[1], Path(sys.argv[2]))
