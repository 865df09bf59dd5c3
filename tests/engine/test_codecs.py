import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import sg
from sg import methods
from sg.engine.codecs import Int8
from tests.networks import assert_same_weights, batches, engine_for, network

DATA = batches(14)


class Quarters:
    def encode(self, tensor):
        return {"quarters": (tensor * 4 / tensor.abs().max()).round().char(), "scale": tensor.abs().max() / 4}

    def decode(self, payload):
        return payload["quarters"] * payload["scale"]


class Lossy(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return Quarters().decode(Quarters().encode(x))

    @staticmethod
    def backward(ctx, gradient):
        return Quarters().decode(Quarters().encode(gradient))


class WithSkipAndMask(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second, self.last = nn.Linear(5, 6), nn.Linear(6, 6), nn.Linear(6, 4)

    def forward(self, x, cross=lambda each: each):
        gate = x.mean(1, keepdim=True).sin()  # it has no gradient, and must cross as it is
        skip = self.first(x)
        hidden = self.second(skip)
        return self.last(cross(hidden).tanh() * gate + cross(skip))


@pytest.mark.parametrize("kind", ["sequential", "own forward"])
def test_backprop_with_a_codec_equals_a_plain_loop_that_rounds_at_the_cut(kind):
    model = network(2) if kind == "sequential" else WithSkipAndMask().double()
    plain = copy.deepcopy(model)
    optimizer = torch.optim.Adam(plain.parameters(), lr=1e-3)
    for x, y in DATA[:4]:
        output = plain[1](Lossy.apply(plain[0](x))) if kind == "sequential" else plain(x, Lossy.apply)
        optimizer.zero_grad()
        F.cross_entropy(output, y).backward()
        optimizer.step()
    cut = "0" if kind == "sequential" else "second"
    engine = engine_for(model, DATA, methods.Backprop(), after=[cut], codec=Quarters())
    engine.run(DATA[:4])
    assert_same_weights(engine.model, plain)


@pytest.mark.parametrize("codec", ["bf16", "int8"])
def test_graphs_and_threads_give_the_eager_result(codec):
    eager = engine_for(network(), DATA, codec=codec, executor=sg.engine.executors.Serial(graphs=False))
    expected = eager.run(DATA)
    assert expected != engine_for(network(), DATA).run(DATA)
    for executor in ("serial", "threads"):
        assert engine_for(network(), DATA, codec=codec, executor=executor).run(DATA) == expected


@pytest.mark.parametrize("shape", [(), (7,), (3, 7), (2, 3, 7), (2, 3, 4, 5)])
def test_eight_bits_miss_by_half_a_level_at_the_most(shape):
    tensor = torch.randn(shape) * 1e-6
    assert (Int8().decode(Int8().encode(tensor)) - tensor).abs().max() <= tensor.abs().max() / 253
    assert Int8().decode(Int8().encode(tensor * 0)).eq(0).all()


@pytest.mark.parametrize("codec", ["int4", Quarters, len])
def test_what_is_no_codec_is_refused(codec):
    with pytest.raises(sg.UsageError, match="codec"):
        engine_for(network(), DATA, codec=codec)


def test_a_state_needs_the_codec_that_it_was_saved_with():
    with pytest.raises(sg.UsageError, match="Int8"):
        engine_for(network(), DATA).load_state_dict(engine_for(network(), DATA, codec="int8").state_dict())
