"""The pause of a worker that is behind, with the patch budget that a large model has by default."""

import argparse
import sys
import tempfile

import torch

import sparsesync
from masters import draw_master, draw_update
from timing import Timings

BEHIND = (1, 3, 10, 50)
SHAPE = (2048, 4096)


def copy_all(target: dict, source: dict) -> None:
    for name, tensor in source.items():
        target[name].copy_(tensor)


def main(store: str) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tensors", type=int, default=32, help="of 17 MB each")
    parser.add_argument("--rounds", type=int, default=5)
    options = parser.parse_args()
    torch.set_num_threads(1)
    master = {f"w{i}": draw_master(SHAPE) for i in range(options.tensors)}
    # Steps in one direction add up to more changes than random ones, which often cancel out.
    step = draw_update(master["w0"])
    publisher, kept = sparsesync.Publisher(store), {}
    for version in range(max(BEHIND) + 1):
        weights = {name: tensor.bfloat16() for name, tensor in master.items()}
        report = publisher.publish(weights)
        if version in (0, *BEHIND):
            kept[version] = weights
        for tensor in master.values():
            tensor += step

    live, timings = {name: tensor.clone() for name, tensor in kept[0].items()}, Timings()
    print(f"{report.dense_bytes / 1e9:.2f} GB of BF16, on one thread")
    print(f"{'behind':>6} {'changed':>8} {'prepare ms':>11} {'pause ms':>9} {'dense copies':>13}")
    for behind in BEHIND:
        for _ in range(options.rounds):
            timings.run(("dense", behind), copy_all, live, kept[0])
            worker = sparsesync.Subscriber(
                store, live, patch_bytes=report.dense_bytes // 10, threads=1
            )
            worker.sync(version=0)
            update = timings.run(("prepare", behind), worker.prepare, version=behind)
            timings.run(behind, update.commit)
            if not all(map(torch.equal, live.values(), kept[behind].values())):
                sys.exit("the worker's bits differ")
        changed = sum(int((live[name] != kept[0][name]).sum()) for name in live)
        print(
            f"{behind:>6} {changed / report.elements:>8.1%}",
            f"{1e3 * timings.seconds(('prepare', behind)):>11.0f}",
            f"{1e3 * timings.seconds(behind):>9.0f}",
            f"{timings.speedup(('dense', behind), behind):>13.2f}",
        )


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary:
        main(temporary)
