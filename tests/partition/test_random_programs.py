"""Random models with ordinary Python in them train as in a plain loop, or are refused."""

import os
from collections import Counter
from functools import partial

import pytest
import torch

from sg.errors import StageError, UsageError
from sg.partition.paused import portable
from sg.python_state import kept_python_state
from sg.python_state.generators import generator_state, set_generator_state
from sg.trees import detached
from tests.networks import assert_same_weights
from tests.partition.programs import random_program
from tests.partition.training import engine_of, plain_loop, seed_all, trained

SEEDS = range(int(os.environ.get("SG_RANDOM_PROGRAMS", 40)))
MOST_REFUSED = 0.15

pytestmark = pytest.mark.filterwarnings("ignore:Full backward hook")


def reruns_equal_resumed_passes(specimen):
    """Before it is resumed, each stage is also run from the log. Both give the same values and gradients."""
    engine = engine_of(specimen)

    def run(stage, value, labels):
        torch.manual_seed(stage.index)
        outcome = stage.submodel.run(value, partial(stage.task_loss, labels=labels), input_gradient=True)
        sites = list(outcome.outputs.values())[: len(stage.sites) or 1]
        total = sum(each.sin().sum() for each in sites if each.requires_grad)
        wanted = [*outcome.inputs, *stage.module.parameters()]
        gradients = torch.autograd.grad(total, wanted, allow_unused=True)
        return detached(outcome.value), [total.detach(), *gradients]

    seed_all()
    with engine._split.installed():
        for inputs, labels in specimen.batches:
            value, _ = run(engine.stages[0], inputs, labels)
            for stage in engine.stages[1:]:
                with kept_python_state([specimen.model]):
                    generators = generator_state()
                    _, rerun = run(stage, portable(value), labels)
                    set_generator_state(generators)
                value, resumed = run(stage, value, labels)
                torch.testing.assert_close(rerun, resumed, rtol=0, atol=0)


def equals_a_plain_loop(specimen, expected):
    assert_same_weights(trained(specimen), expected)


def is_a_refusal(error):
    return isinstance(error, UsageError) or (isinstance(error, StageError) and is_a_refusal(error.__cause__))


@pytest.mark.parametrize("rerun", [False, True], ids=["plain-loop", "rerun"])
def test_random_programs_are_exact_or_refused(rerun, plain_draws):
    valid, refusals, failures = 0, Counter(), []
    for seed in SEEDS:
        try:
            expected = plain_loop(random_program(seed))
        except RuntimeError:  # it overwrites what autograd needs
            continue
        valid, specimen = valid + 1, random_program(seed)
        try:
            reruns_equal_resumed_passes(specimen) if rerun else equals_a_plain_loop(specimen, expected)
        except Exception as error:
            if is_a_refusal(error):
                refusals[str(error.__cause__ or error)[:70]] += 1
            else:
                failures.append(f"{seed} {specimen.model.steps} {specimen.model.styles}: {error!r:.300}")
    print(f"{valid} programs, refused:", *refusals.items(), sep="\n")
    assert not failures, "\n".join(failures)
    assert valid > 0.7 * len(SEEDS)
    assert refusals.total() <= MOST_REFUSED * valid, refusals
