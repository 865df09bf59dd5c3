"""Corrected synthetic gradients against the rule, written out with plain SGD and no engine."""

import pytest
import torch.nn.functional as F
from torch.autograd import grad

from sg import methods
from tests.methods.test_reference_steps import (
    DATA,
    SIZE,
    STAGES,
    Tiny,
    check,
    descend,
    predictor,
    slopes,
    squared_error,
    start,
)


@pytest.mark.parametrize("delay", [0, 1, 2])
def test_the_rule(delay):
    engine, model, predictors = start(methods.Corrected(Tiny), predictor, delay=delay)
    history = []
    for step, (x, y) in enumerate(DATA):
        outputs = [x := layer(x) for layer in model]
        loss = F.cross_entropy(outputs[-1], y)
        true, synthetic, fits = [slopes(loss, layer) for layer in model], [], []
        for layer, output, each in zip(model, outputs, predictors, strict=False):
            guess = each(output.detach(), y)
            synthetic.append(slopes(output, layer, guess.detach() / SIZE))
            fits.append(slopes(squared_error(guess, grad(loss, output, retain_graph=True)[0]), each))
        history.append((true, synthetic, fits))
        descend(model[-1], true[-1])
        for k in range(STAGES - 1):
            descend(model[k], synthetic[k])
            if (old := step - (STAGES - 1 - k) * delay) >= 0:
                old_true, old_synthetic, old_fits = history[old]
                descend(model[k], old_true[k])
                descend(model[k], old_synthetic[k], -1)
                descend(predictors[k], old_fits[k])
    check(engine, model, predictors)
