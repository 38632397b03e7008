"""The mock of SGLang's routes, around a Hugging Face model in place of the toy engine."""

import sys
from pathlib import Path

import sparsesync
from sparsesync.adapters import EngineRank

sys.path.append(str(Path(__file__).parents[1] / "python"))
from mock_servers import MockSglang


class ServedModel(MockSglang):
    def __init__(self, store, model):
        self.model = model
        super().__init__(store)

    def restart(self):
        self.paused, self.label = False, "default"
        self.ranks = [EngineRank(lambda: sparsesync.Subscriber(self.store, self.model))]
