"""An engine that we wrote, with the habits of real ones. It proves only our own side."""

import torch
from torch import nn

WIDTH, INNER, EXPERTS, VOCABULARY = 8, 12, 3, 10


def make_checkpoint(seed=0):
    generator = torch.Generator().manual_seed(seed)
    shapes = {
        "embed.weight": (VOCABULARY, WIDTH),
        "mlp.gate.weight": (INNER, WIDTH),
        "mlp.up.weight": (INNER, WIDTH),
        "mlp.down.weight": (WIDTH, INNER),
        "moe.stacked": (EXPERTS, WIDTH, WIDTH),
        "last.weight": (WIDTH, WIDTH),
        "last.scale": (WIDTH,),
        "draft.weight": (3, 3),
    }
    return {
        name: torch.randn(shape, generator=generator).bfloat16() for name, shape in shapes.items()
    }


def stepped(checkpoint, seed, names=None):
    generator = torch.Generator().manual_seed(seed)
    result = {name: tensor.clone() for name, tensor in checkpoint.items()}
    for name in names or result:
        cells = result[name].view(-1)
        cells[torch.randperm(len(cells), generator=generator)[: len(cells) // 8]] += 0.5
    return result


def layer(**shapes):
    module = nn.Module()
    for name, shape in shapes.items():
        weight = torch.full(shape, 7, dtype=torch.bfloat16)
        module.register_parameter(name, nn.Parameter(weight, requires_grad=False))
    return module


class Engine(nn.Module):
    """It pads, fuses, slices, transposes and skips. Subclasses treat the last layer otherwise."""

    def __init__(self, rank=0, size=1):
        super().__init__()
        self.share = INNER // size
        self.first = rank * self.share
        self.embed = layer(weight=(VOCABULARY + 2, WIDTH))
        self.gate_up = layer(weight=(2 * self.share, WIDTH))
        self.down = layer(weight=(self.share, WIDTH))
        self.experts = layer(weight=(WIDTH, EXPERTS, WIDTH))
        self.last = layer(weight=(WIDTH, WIDTH), scale=(WIDTH,))
        self.calls = []

    def load_weights(self, pairs):
        self.calls.append([])
        last = {}
        for name, tensor in pairs:
            self.calls[-1].append(name)
            if name == "embed.weight":
                self.embed.weight[:VOCABULARY].copy_(tensor)
                self.embed.weight[VOCABULARY:].zero_()
            elif name in ("mlp.gate.weight", "mlp.up.weight"):
                half = self.gate_up.weight.data.chunk(2)["up" in name]
                half.copy_(tensor.narrow(0, self.first, self.share))
            elif name == "mlp.down.weight":
                self.down.weight.copy_(tensor[:, self.first :][:, : self.share].t().contiguous())
            elif name == "moe.stacked":
                for number, expert in enumerate(tensor.to(self.experts.weight.device)):
                    self.experts.weight[:, number] = expert
            elif name.startswith("last."):
                last[name.removeprefix("last.")] = tensor.to(self.last.scale.device)
            elif not name.startswith("draft."):
                raise KeyError(name)
        if last:
            self.load_last(last["weight"], last["scale"])

    def load_last(self, weight, scale):
        self.last.weight.copy_(weight)
        self.last.scale.copy_(scale)

    def last_matrix(self):
        return self.last.weight * self.last.scale

    def forward(self):
        hidden = self.embed.weight
        gate, up = (hidden @ self.gate_up.weight.t()).chunk(2, -1)
        hidden = (gate * up) @ self.down.weight
        return (hidden @ self.experts.weight.sum(1) @ self.last_matrix()).tolist()


def cold(kind, checkpoint, *arguments, device="cpu"):
    engine = kind(*arguments).to(device)
    engine.load_weights((name, tensor.clone()) for name, tensor in checkpoint.items())
    return engine
