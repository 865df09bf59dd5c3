"""The engine's recurrent method against the step-by-step reference, other executors, and a restart."""

import copy
import io
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close

from sg import Engine, UsageError
from sg.methods import RecurrentDNI
from sg.models import RNN
from sg.recurrent import Recurrent

SGD = partial(torch.optim.SGD, lr=0.2)


def engine_for(model, batch, executor="serial", optimizer=SGD, **settings):
    method = RecurrentDNI(**{"window": 3, "lookahead": 2, **settings})
    return Engine(model, [], example=batch, method=method, optimizer=optimizer, executor=executor)


def weights(*modules):
    return [parameter for module in modules if module for parameter in module.parameters()]


@pytest.mark.parametrize(
    ("kind", "settings"),
    [
        ("lstm", {}),
        ("gru", {"scale": 0.3}),
        ("lstm_cell", {"scale": 0.3, "scale_target": False}),
        ("nested", {}),
        ("gru", {"auxiliary": 0.05}),
        ("gru", {"auxiliary": 0.05, "predictor_lr_factor": 0.4}),
        ("nested", {"auxiliary": 0.05, "scale": 0.5, "scale_target": False}),
    ],
)
def test_matches_the_reference(make_model, batches, plain, reference, kind, settings):
    model = make_model(kind)
    engine = engine_for(model, batches[0], predictor=plain, positions=2, **settings)
    predictors = engine.workers[0].edge.predictors
    expected = reference(model, kind, predictors)
    engine.run(batches[:2])
    for (x, ends), y in batches[:2]:
        expected.batch(x, y, ends, [3, 6, 8], 0.2, **settings)
    assert_close(weights(model, predictors), weights(expected.model, *expected.predictors, expected.head))


def test_plain_inputs_are_whole_episodes(make_model, batches, plain, reference):
    model, batches = make_model("gru"), [(x, y) for (x, _), y in batches]
    engine = engine_for(model, batches[0], predictor=plain)
    expected = reference(model, "gru", engine.workers[0].edge.predictors)
    engine.run(batches[:3])
    for x, y in batches[:3]:
        expected.batch(x, y, (torch.arange(8) == 7).expand(5, 8), [3, 6, 8], 0.2)
    assert_close(weights(model), weights(expected.model))


@pytest.mark.parametrize(("settings", "edges"), [({"synthetic": False}, [3, 6, 8]), ({"window": None}, [8])])
def test_the_baselines(make_model, batches, reference, settings, edges):
    model = make_model("nested")
    expected = reference(model, "nested", None)
    engine_for(model, batches[0], **settings).run(batches[:2])
    for (x, ends), y in batches[:2]:
        expected.batch(x, y, ends, edges, 0.2)
    assert_close(weights(model), weights(expected.model))


def test_a_label_at_the_end_gives_full_bptt_its_plain_step():
    model = Recurrent(nn.GRU(3, 4, batch_first=True), nn.Linear(4, 3), every_step=False)
    twin, batch = copy.deepcopy(model), (torch.randn(6, 7, 3), torch.randint(3, (6,)))
    loss = F.cross_entropy(twin.readout(twin.core(batch[0])[0][:, -1]), batch[1])
    loss.backward()
    SGD(twin.parameters()).step()
    assert engine_for(model, batch, window=None).run([batch])["loss"] == pytest.approx([loss.item()])
    assert_close(weights(model), weights(twin))


def test_the_fused_float32_lstm_survives_the_second_backward_pass_of_an_unscaled_target(
    make_model, batches, plain
):
    results = []
    for dtype in (torch.float64, torch.float32):
        model, cast = make_model("lstm").to(dtype), [((x.to(dtype), ends), y) for (x, ends), y in batches]
        engine = engine_for(model, cast[0], predictor=plain, scale=0.1, scale_target=False)
        engine.run(cast[:2])
        results.append([each.float() for each in weights(model, engine.workers[0].edge.predictors)])
    assert_close(*results, rtol=1e-4, atol=1e-5)


def test_executors_and_a_restart_give_the_same_weights(make_model, batches):
    def make(executor):
        model = make_model("lstm", dropout=0.3)
        return engine_for(model, batches[0], executor, torch.optim.Adam, auxiliary=0.1, positions=2)

    with make("serial") as whole, make("threads") as first, make("serial") as second:
        metrics = whole.run(batches)
        first.run(batches[:2])
        torch.save(first.state_dict(), saved := io.BytesIO())
        second.load_state_dict(torch.load(io.BytesIO(saved.getvalue()), weights_only=True))
        assert second.run(batches[2:]) == {name: values[2:] for name, values in metrics.items()}
    assert_close(weights(second.model), weights(whole.model), rtol=0, atol=0)


def test_bfloat16_stays_near_float32(make_model, batches):
    batches, moves = [((x.float(), ends), y) for (x, ends), y in batches], []
    for precision in ("fp32", "bf16"):
        model = make_model("lstm").float()
        before = nn.utils.parameters_to_vector(model.parameters()).detach()
        method = RecurrentDNI(window=3, lookahead=2, auxiliary=0.01)
        Engine(model, [], example=batches[0], method=method, optimizer=SGD, precision=precision).run(batches)
        moves.append(nn.utils.parameters_to_vector(model.parameters()) - before)
    assert 0 < (moves[1] - moves[0]).norm() < 0.05 * moves[0].norm()


def test_each_window_has_a_dropout_mask_of_its_own():
    masks = []
    model = Recurrent(nn.GRU(30, 4, batch_first=True), nn.Linear(4, 3), nn.Dropout(0.5))
    batch = torch.ones(2, 6, 30), torch.zeros(2, 6).long()
    engine = engine_for(model, batch)
    model.encoder.register_forward_hook(lambda module, inputs, output: masks.append(output))
    engine.run([batch])
    assert len(masks) == 2 and not masks[0].equal(masks[1])


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"window": 0}, "at least 1"),
        ({"curriculum": "cpy"}, "Did you mean: copy"),
        ({"curriculum": "copy"}, "data=symbols"),
        ({"scale": -1}, "cannot be negative"),
        ({"positions": 10**9}, "1 to 1000"),
    ],
)
def test_bad_settings_are_refused(make_model, batches, settings, message):
    with pytest.raises(UsageError, match=message):
        engine_for(make_model("gru"), batches[0], **settings)


def test_the_engine_follows_a_factor_on_the_loss_and_refuses_a_sum():
    def trained(factor, reduction="mean"):
        torch.manual_seed(0)
        model, batch = RNN((6, 3), 2, width=4).double(), (torch.randn(5, 6, 3).double(), torch.arange(5) % 2)
        Engine(
            model,
            [],
            example=batch,
            method=RecurrentDNI(window=2),
            loss=lambda output, y: factor * F.cross_entropy(output, y, reduction=reduction),
            optimizer=lambda parameters: torch.optim.SGD(parameters, lr=0.1 / factor),
        ).run([batch] * 3)
        return model.state_dict()

    torch.testing.assert_close(trained(100), trained(1))
    with pytest.raises(UsageError, match="must be a mean"):
        trained(1, "sum")
