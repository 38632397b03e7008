"""The toy engine with the habits that make a loader hard to trace."""

import copy
import threading
from types import SimpleNamespace

import torch
from torch import nn

from toy_engine import WIDTH, Engine, make_checkpoint

LAST = ["last.scale", "last.weight"]


class Computes(Engine):
    def load_last(self, weight, scale):
        super().load_last(weight, -scale.exp())


class FoldsItsScale(Engine):
    def load_last(self, weight, scale):
        self.last.weight.copy_(weight * scale)
        self.last.scale.fill_(1)


class Converts(Engine):
    def load_last(self, weight, scale):
        super().load_last(weight, scale.to(torch.float8_e5m2))


class Interleaves(Engine):
    def load_last(self, weight, scale):
        super().load_last(weight.view(2, -1, WIDTH).transpose(0, 1).reshape(WIDTH, -1), scale)


class RepacksInPlace(Engine):
    def load_last(self, weight, scale):
        super().load_last(weight, scale)
        self.last.weight.copy_(self.last.weight.t().clone())


class KeepsADerivedCopy(Engine):
    def load_last(self, weight, scale):
        super().load_last(weight, scale)
        self.last.packed = self.last.weight.t().contiguous()

    def last_matrix(self):
        return self.last.packed * self.last.scale


class HidesACopy(Engine):
    def load_last(self, weight, scale):
        super().load_last(weight, scale)
        self.last_matrix = lambda: weight * self.last.scale


class DerivesOutsideTorch(Engine):
    def load_last(self, weight, scale):
        super().load_last(weight, scale)
        self.rows = self.last.weight.tolist()

    def last_matrix(self):
        return self.last.scale.new_tensor(self.rows) * self.last.scale


class DerivesWhileServing(Engine):
    def load_last(self, weight, scale):
        super().load_last(weight, scale)
        self.last.cached = None

    def last_matrix(self):
        if self.last.cached is None:
            self.last.cached = super().last_matrix()
        return self.last.cached


class DerivesAScalarInAHelper(Engine):
    def load_last(self, weight, scale):
        super().load_last(weight, scale)
        self.last.kernel = SimpleNamespace(total=None)

    def last_matrix(self):
        if self.last.kernel.total is None:
            self.last.kernel.total = self.last.weight.sum()
        return super().last_matrix() * self.last.kernel.total


class LoadsOnAnotherThread(Engine):
    def load_last(self, weight, scale):
        thread = threading.Thread(target=super().load_last, args=(weight[:], scale))
        thread.start()
        thread.join()


class WantsEveryTensor(Computes):
    def load_weights(self, pairs):
        pairs = dict(pairs)
        super().load_weights((name, pairs[name]) for name in make_checkpoint())


class RepacksEveryLayerAfterAnyLoad(Computes):
    def load_weights(self, pairs):
        super().load_weights(pairs)
        self.experts.weight.data = self.experts.weight.data.transpose(0, 2)


class WaitsForAnUnrelatedTensor(Computes):
    def load_weights(self, pairs):
        pairs = dict(pairs)
        super().load_weights(pairs.items() if "embed.weight" in pairs else ())


class RepacksUnseen(Engine):
    def load_last(self, weight, scale):
        super().load_last(weight, scale)
        with torch.utils._python_dispatch._disable_current_modes():
            self.last.weight.neg_()


class ReplacesItsParameters(Engine):
    def load_last(self, weight, scale):
        self.last.weight = nn.Parameter(torch.cat([weight[4:], weight[:4]]), requires_grad=False)
        self.last.scale = nn.Parameter(copy.deepcopy(scale), requires_grad=False)
