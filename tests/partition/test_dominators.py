"""The one pass over a graph agrees with a walk from each node."""

import pytest

from sg.partition.crossings import ancestors, crossings
from sg.partition.dominators import sides
from sg.partition.probe import run_trial
from tests.zoo import specimen


@pytest.mark.parametrize("name", ["gpt2", "t5", "resnet", "unet"])
def test_each_node_of_a_real_model(name):
    found = specimen(name)
    model, weights = found.model, set(map(id, found.model.parameters()))
    trial = run_trial(model, found.batches[0][0], [name for name, _ in model.named_modules() if name])
    output, seen = trial.output.grad_fn, set()
    by_node = sides(output, weights)
    for cut, node in trial.nodes.items():
        if node in by_node and node is not output:
            later = any(id(getattr(each, "variable", None)) in weights for each in ancestors(output, [node]))
            kinds = {each.parameter is None for each in crossings(model, trial.output, {node: cut})}
            own = by_node[node]
            assert (own.has_later_weights, own.is_skipped) == (later, True in kinds), cut
            assert (own.is_tied or own.is_skipped) == bool(kinds), cut
            seen.add(own)
    assert len(seen) > 1
