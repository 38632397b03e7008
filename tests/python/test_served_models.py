"""What the plug-ins share, on engines of our own: drafts, and layers that are repacked."""

import pytest
import torch
from torch import nn

import sparsesync
from sparsesync._serving._models import Draft, ServedModels
from sparsesync._serving._weights import ServedWeights
from sparsesync.sglang._layers import Layer
from toy_engine import layer, stepped


def make_weights(*prefixes, seed=0):
    torch.manual_seed(seed)
    return {f"{prefix}.weight": torch.randn(8, 8).bfloat16() for prefix in prefixes}


class Layers(nn.Module):
    """It loads its own layers and passes over any others, as a model with MTP layers does."""

    def __init__(self, *numbers, repack=lambda weight: weight):
        super().__init__()
        self.layers = nn.ModuleDict({str(number): layer(weight=(8, 8)) for number in numbers})
        self.repack, self.given = repack, []

    def load_weights(self, pairs):
        own = dict(self.named_parameters())
        for name, tensor in pairs:
            self.given.append(name)
            if name in own:
                own[name].copy_(self.repack(tensor))

    def holds(self, weights, prefix=""):
        return all(
            torch.equal(tensor, self.repack(weights[prefix + name]))
            for name, tensor in self.named_parameters()
        )


def subscribe(store, target, *drafts):
    models = ServedModels(target, target.load_weights, len(target.layers))
    models.drafts = [Draft(draft, draft.load_weights, shares) for draft, shares in drafts]
    return ServedWeights(models, {"store": store}, None).subscribe()


def test_drafts_change_in_the_commit_that_changes_their_target(store):
    target, mtp, eagle = Layers(0, 1), Layers(2), Layers(0)
    weights = make_weights("layers.0", "layers.1", "layers.2", "draft.layers.0")
    publisher = sparsesync.Publisher(store)
    publisher.publish(weights)
    subscriber = subscribe(store, target, (mtp, True), (eagle, False))
    subscriber.sync()
    assert (set(mtp.given), set(eagle.given)) == ({"layers.2.weight"}, {"layers.0.weight"})
    for model in (target, mtp, eagle):
        model.given.clear()

    def holding():
        return [target.holds(weights), mtp.holds(weights), eagle.holds(weights, "draft.")]

    publisher.publish(weights := stepped(weights, 1))
    update = subscriber.prepare()
    assert holding() == [False] * 3
    update.commit()
    assert (holding(), target.given + mtp.given + eagle.given) == ([True] * 3, [])


def test_a_draft_that_the_stream_lacks_keeps_its_weights(store):
    target, draft = Layers(0), Layers(0)
    draft.load_weights((own := make_weights("layers.0", seed=1)).items())
    sparsesync.Publisher(store).publish(weights := make_weights("layers.0"))
    subscribe(store, target, (draft, False)).sync()
    assert (target.holds(weights), draft.holds(own)) == (True, True)


def test_only_the_layers_that_changed_are_reloaded(store):
    target = Layers(*range(4), repack=lambda weight: weight * 2)
    weights = make_weights(*(f"layers.{number}" for number in range(4)))
    publisher, subscriber = sparsesync.Publisher(store), subscribe(store, target)
    publisher.publish(weights)
    subscriber.sync()
    for changed in (["layers.2.weight"], ["layers.0.weight", "layers.3.weight"]):
        target.given.clear()
        publisher.publish(weights := stepped(weights, len(changed), changed))
        subscriber.sync()
        assert (target.given, target.holds(weights)) == (changed, True)


def post_process(module, repack):
    """As SGLang does it: the new parameter has no loader."""
    module.weight = nn.Parameter(repack(module.weight.data), requires_grad=False)


def make_post_processed(repack):
    module = layer(weight=(4, 8))
    module.weight.weight_loader = lambda parameter, tensor: parameter.data.copy_(tensor)
    noted = Layer(module)
    post_process(module, repack)
    return module, noted


@pytest.mark.parametrize(
    "repack", [torch.t, lambda weight: weight.flip(0), lambda weight: weight.float().view(8, 4)]
)
def test_sglangs_layer_is_loaded_again_into_the_memory_that_it_serves_from(repack):
    module, noted = make_post_processed(repack)
    parameter, address = module.weight, module.weight.data_ptr()
    for seed in range(2):
        weight = make_weights("a", seed=seed)["a.weight"][:4]
        with noted.as_built():
            module.weight.weight_loader(module.weight, weight)
            post_process(module, repack)
        with noted.as_built():  # A load of other layers.
            assert not noted.is_loaded
        assert module.weight is parameter
        assert (parameter.data_ptr(), torch.equal(parameter, repack(weight))) == (address, True)


def test_sglangs_layer_refuses_a_reload_in_another_layout():
    module, noted = make_post_processed(torch.t)

    def reload():
        with noted.as_built():
            module.weight.weight_loader(module.weight, torch.ones(4, 8))
            post_process(module, torch.Tensor.float)

    with pytest.raises(sparsesync.UnsupportedError, match="another layout"):
        reload()
    assert (module.weight.shape, module.weight.dtype) == ((8, 4), torch.bfloat16)
