"""Precision and repeatability on CUDA, as far as a CPU can show them."""

from functools import partial
from queue import SimpleQueue

import pytest
import torch
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence

from sg.cuda_numerics import repeatable_cudnn
from sg.partition.crossings import ancestors
from sg.predictors import Site
from sg.predictors.critic import Critic
from sg.predictors.head import repeatable_pool
from sg.stages.part import Settings
from tests.streams.cases import batches, build, plain

CUDA = torch.device("cuda")
cudnn = torch.backends.cudnn


@pytest.mark.filterwarnings("ignore:The tensor attributes")
@pytest.mark.parametrize("form", ["padded", "packed", "exported"])
@pytest.mark.parametrize("kind", [nn.LSTM, nn.GRU, nn.RNN, partial(nn.RNN, nonlinearity="relu")])
def test_an_rnn_anywhere_in_a_model_stays_out_of_bf16_autocast(kind, form, monkeypatch):
    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.rnn = kind(4, 4)

        def forward(self, x):
            if form == "packed":
                return self.rnn(pack_padded_sequence(x, [3, 2]))[0].data
            return self.rnn(x)[0]

    torch.manual_seed(0)
    model, x = Model(), torch.randn(3, 2, 4).bfloat16()
    expected = model(x.float())
    if form == "exported":
        model = torch.export.export(model, (x.float(),), strict=False).module()
    autocast = torch.autocast
    monkeypatch.setattr(torch, "autocast", lambda _, *args, **kwargs: autocast("cpu", *args, **kwargs))
    with Settings(torch.optim.Adam, bf16=True).precision(CUDA):
        found = model(x)
        assert (found @ found.mT).dtype == torch.bfloat16
    torch.testing.assert_close(found, expected, rtol=0, atol=0)


def flags():
    return cudnn.deterministic, cudnn.benchmark, cudnn.conv.fp32_precision, cudnn.rnn.fp32_precision


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_the_engine_sets_cudnns_flags_only_while_it_works(precision, monkeypatch):
    monkeypatch.setattr("sg.engine.engine.repeatable_cudnn", lambda _, **how: repeatable_cudnn(CUDA, **how))
    monkeypatch.setattr(cudnn, "benchmark", True)
    data, seen, before = batches(1), SimpleQueue(), flags()
    engine = build("serial", plain, data, precision=precision)
    engine.model[0][0].register_forward_hook(
        lambda *_: seen.put((cudnn.deterministic, cudnn.benchmark, cudnn.allow_tf32))
    )
    engine.run(data)
    engine.predict(data[0][0])
    engine.diagnose(*data[0])
    assert [seen.get() for _ in range(seen.qsize())] == [(True, False, precision == "bf16")] * 3
    assert flags() == before and cudnn.allow_tf32


def test_a_precision_for_one_kind_of_operation_comes_back(monkeypatch):
    monkeypatch.setattr(cudnn.rnn, "fp32_precision", "ieee")
    before = flags()
    with pytest.raises(KeyError), repeatable_cudnn(CUDA, allow_tf32=False):
        assert "tf32" not in flags()
        raise KeyError
    assert flags() == before


@pytest.mark.parametrize(
    ("sides", "cells"), [((7,), (4,)), ((14, 8), (4, 4)), ((2, 9), (3, 1)), ((5, 3, 6), (4, 3, 4))]
)
def test_the_repeatable_pool_is_adaptive_average_pooling(sides, cells):
    torch.manual_seed(0)
    maps = torch.randn(2, 3, *sides, dtype=torch.float64, requires_grad=True)

    def derivatives(pooled):
        (first,) = torch.autograd.grad(pooled.sin().sum(), maps, create_graph=True)
        return pooled, first, torch.autograd.grad(first.square().sum(), maps)

    expected = getattr(nn.functional, f"adaptive_avg_pool{len(sides)}d")(maps, cells)
    torch.testing.assert_close(derivatives(repeatable_pool(maps, cells)), derivatives(expected))


@pytest.mark.parametrize("device", ["cpu", "meta"])
def test_the_critic_uses_pytorchs_pooling_only_on_a_cpu(device):
    critic = Critic(Site("cut", (2, 3, 7, 7), feature_axis=1, num_classes=5)).to(device)
    losses = critic.losses(
        torch.ones(2, 3, 7, 7, device=device, requires_grad=True), torch.ones(2, device=device).long()
    )
    assert any("AdaptiveAvgPool" in node.name() for node in ancestors(losses.grad_fn)) == (device == "cpu")
