"""How long an engine is paused for an update in which about 1% of its weights change.

The engine has fused projections, and is one rank of --ranks. Every way has all that it needs in
memory before its clock starts. The ways take turns, and must end with the same bits.
"""

import argparse
import functools
import sys
import tempfile
from collections.abc import Callable, Iterable, Iterator

import torch
from torch import nn

import sparsesync
from masters import draw_master, draw_update, wait_for_gpu
from sparsesync.torch import traced
from timing import Timings

WIDTH, KEYS, INNER = 2048, 512, 8192
# For each checkpoint tensor: its shape, the dimension that ranks split, and its parameter.
LAYER = {
    "q": ((WIDTH, WIDTH), 0, "qkv"),
    "k": ((KEYS, WIDTH), 0, "qkv"),
    "v": ((KEYS, WIDTH), 0, "qkv"),
    "o": ((WIDTH, WIDTH), 1, "o"),
    "gate": ((INNER, WIDTH), 0, "gate_up"),
    "up": ((INNER, WIDTH), 0, "gate_up"),
    "down": ((WIDTH, INNER), 1, "down"),
}


def split_for(ranks: int) -> dict | None:
    return None if ranks == 1 else {"*.o": (1, ranks), "*.down": (1, ranks), "*": ranks}


class Engine(nn.Module):
    def __init__(self, layers: int, ranks: int, device: str, rank: int = 0) -> None:
        super().__init__()
        self.rank, self.ranks, self.rows, shapes = rank, ranks, {}, {}
        for name, (shape, split, parameter) in LAYER.items():
            rows, columns = (size // ranks if d == split else size for d, size in enumerate(shape))
            first = shapes.get(parameter, (0,))[0]
            self.rows[name], shapes[parameter] = slice(first, first + rows), (first + rows, columns)
        self.layers = nn.ModuleList(nn.Module() for _ in range(layers))
        for layer in self.layers:
            for parameter, shape in shapes.items():
                layer.register_buffer(parameter, torch.zeros(shape, device=device).bfloat16())

    def load_weights(
        self,
        pairs: Iterable[tuple[str, torch.Tensor]],
        copy: Callable = lambda to, source: to.copy_(source, non_blocking=True),
    ) -> None:
        for path, tensor in pairs:
            number, name = path.split(".")
            _, split, parameter = LAYER[name]
            fused = getattr(self.layers[int(number)], parameter)
            copy(fused[self.rows[name]], tensor.chunk(self.ranks, split)[self.rank])


@functools.cache
def scratch(shape: torch.Size, dtype: torch.dtype, device: torch.device) -> torch.Tensor:
    """So that the baseline pays for no fresh pages, as on a GPU."""
    return torch.zeros(shape, dtype=dtype, device=device)


def load_by_nan_mask(engine: Engine, changes: dict) -> None:
    """As vLLM's sparse transfer: a whole tensor of NaNs and changes, and a copy that skips NaNs."""

    def expanded() -> Iterator[tuple[str, torch.Tensor]]:
        for name, (shape, indices, values) in changes.items():
            whole = scratch(shape, values.dtype, values.device).fill_(float("nan"))
            whole.view(-1).index_copy_(0, indices, values)
            yield name, whole

    def copy_all_but_nans(to: torch.Tensor, source: torch.Tensor) -> None:
        is_nan = torch.ne(source, source, out=scratch(source.shape, torch.bool, source.device))
        torch.where(is_nan, to, source, out=to)

    engine.load_weights(expanded(), copy_all_but_nans)


def main(folder: str) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--layers", type=int, default=9, help="of 122 MB each")
    parser.add_argument("--ranks", type=int, default=1)
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--threads", type=int, default=1)
    parser.add_argument("--device", default="cpu")
    options = parser.parse_args()
    torch.set_num_threads(options.threads)
    master = {
        f"{layer}.{name}": draw_master(shape, options.device)
        for layer in range(options.layers)
        for name, (shape, *_) in LAYER.items()
    }
    weights = {name: tensor.bfloat16() for name, tensor in master.items()}
    ways = ["sparsesync", "dense, from host memory", "NaN mask"]
    if options.device != "cpu":
        ways.append("dense, from the GPU's memory")
    engines = {way: Engine(options.layers, options.ranks, options.device) for way in ways}
    for engine in engines.values():
        engine.load_weights(weights.items())
    ours = traced(engines["sparsesync"], engines["sparsesync"].load_weights)
    publisher = sparsesync.Publisher(
        folder, split=split_for(options.ranks), threads=options.threads
    )
    subscriber = sparsesync.Subscriber(folder, ours, threads=options.threads)
    publisher.publish(weights)
    timings = Timings(wait=wait_for_gpu)
    timings.run("first", subscriber.prepare().commit)

    for _ in range(options.rounds):
        changes = {}
        for name, tensor in master.items():
            tensor += draw_update(tensor)
            old, new = weights[name], tensor.bfloat16()
            indices = (old.view(torch.int16) != new.view(torch.int16)).view(-1).nonzero()[:, 0]
            weights[name], changes[name] = new, (new.shape, indices, new.view(-1)[indices])
        on_host = [(n, t.cpu().pin_memory() if t.is_cuda else t) for n, t in weights.items()]
        report = publisher.publish(weights)
        update = timings.run("prepare", subscriber.prepare)
        calls = (
            lambda _, update=update: update.commit(),
            lambda engine, pairs=on_host: engine.load_weights(pairs),
            lambda engine, changes=changes: load_by_nan_mask(engine, changes),
            lambda engine: engine.load_weights(weights.items()),
        )
        for (way, engine), call in zip(engines.items(), calls, strict=False):
            timings.run(way, call, engine)
        for tensors in zip(*(engine.buffers() for engine in engines.values()), strict=True):
            first, *others = (tensor.view(torch.int16) for tensor in tensors)
            if not all(torch.equal(first, other) for other in others):
                sys.exit("the ways did not give the same weights")

    print(
        f"{report.dense_bytes / 1e9:.2f} GB of BF16, {report.as_dict()['changed_share']:.2%} "
        f"changed, one of {options.ranks} ranks on {options.device}, {options.threads} threads."
    )
    print(f"{'':<30} {'pause ms':>9} {'x ours':>7}")
    for way in ways:
        ratio = timings.speedup("sparsesync", way)
        print(f"{way:<30} {1000 * timings.seconds(way):>9.1f} {ratio:>7.1f}")
    prepare, first_pause = timings.seconds("prepare"), timings.seconds("first")
    print(f"prepare: {1000 * prepare:.0f} ms. The first pause, which traces: {first_pause:.1f} s.")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary:
        main(temporary)
