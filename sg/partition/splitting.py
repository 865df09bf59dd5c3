"""Divides a model into submodels, and learns from the example what crosses each cut."""

from collections.abc import Hashable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from sg.errors import LeakError, UsageError
from sg.partition.chain import ChainSubmodel, chain_modules, containers, only_calls_its_children
from sg.partition.crossings import leaves_of
from sg.partition.ownership import Ownership, find_ownership
from sg.partition.paused import PausedModel, PausedSubmodel
from sg.partition.probe import TRIAL_ATTEMPTS, fresh_copy, trainable, untouched, whole_graph
from sg.partition.submodel import Boundary, Finish, Outcome, Submodel
from sg.python_state import Change, PythonState
from sg.python_state.generators import generator_state
from sg.randomness import generator_states
from sg.trees import detached

# A model that draws from Python's generators may take another way each time.
_PASSES_OF_A_RANDOM_MODEL = 8


@dataclass
class Effects:
    """What a stage did in the trials besides computing."""

    changes: list[Change] = field(default_factory=list)
    draws_in_python: bool = False
    draws_in_torch: bool = False
    leaves_switches_set: bool = False
    """Whether one of PyTorch's process-wide switches, such as `sdpa_kernel`, was set across its cut."""


@dataclass
class Split:
    model: nn.Module
    boundaries: list[Boundary]
    ownership: Ownership
    submodels: Sequence[Submodel]
    paused: PausedModel | None
    """None if the stages are a plain chain."""
    effects: list[Effects] = field(default_factory=list)
    crossing: list[dict[Hashable, Tensor]] = field(default_factory=list)
    """For each cut, the example's tensors to which the loss sends a gradient."""
    output: Any = None
    """The example's, detached."""

    def installed(self) -> AbstractContextManager[None]:
        """Submodels run only inside this."""
        return nullcontext() if self.paused is None else self.paused.installed()

    def is_outdated(self) -> bool:
        """Whether a Sequential with a cut inside has since got a hook, which a chain would not call."""
        around = containers(self.model, [boundary.cut for boundary in self.boundaries])
        return self.paused is None and not all(map(only_calls_its_children, around))


def split(model: nn.Module, cuts: Sequence[str], inputs: Any, finish: Finish, end_to_end: bool) -> Split:
    """With `end_to_end`, gradients come back for whatever crosses, shared weights included."""
    ownership = find_ownership(model, cuts, inputs, finish)
    names: dict[Tensor, str] = {each: name for name, each in model.named_parameters() if each.requires_grad}
    shared = ownership.shared_weights()
    for weight in () if end_to_end else shared:
        if len(stages := sorted(ownership.trainers.get(weight, ()))) > 1:
            raise LeakError(
                f"Stages {stages[0]} and {stages[1]} both use {names[weight]}, in the model or the loss, "
                "so a true gradient would cross the cuts. Only Backprop allows that. For a penalty, use "
                "weight decay."
            )

    def tried(submodels: Sequence[Submodel], boundaries: list[Boundary], paused: PausedModel | None) -> Split:
        found = Split(model, boundaries, ownership, submodels, paused)
        for submodel in submodels:
            submodel.weights, submodel.own_weights = names, set(submodel.module.parameters())
        _learn(found, inputs, finish)
        for boundary in boundaries:
            boundary.carries_all = end_to_end
        return found

    modules = chain_modules(model, cuts)
    held = [each for module in modules for each in module.parameters() if each.requires_grad]
    # A loss that can reach the weights may put a penalty on them at any time.
    may_share = end_to_end and (shared or not names.keys().isdisjoint(PythonState([[finish]]).tensors))
    if modules and len(held) == len(set(held)) and not may_share:
        boundaries = [Boundary(cut) for cut in cuts]
        try:
            return tried([ChainSubmodel(*each, boundaries) for each in enumerate(modules)], boundaries, None)
        except LeakError:
            pass  # a tensor goes round a cut, as an attribute of a module can
    boundaries, paused = [Boundary(cut) for cut in cuts], PausedModel(model, cuts, ownership, end_to_end)
    return tried(paused.submodels(boundaries), boundaries, paused)


def _learn(found: Split, inputs: Any, finish: Finish) -> None:
    found.effects = [Effects() for _ in found.submodels]
    found.crossing = [{} for _ in found.boundaries]
    # A chain's frozen stage gets the predictors that it would have if it were thawed.
    thawed = found.model.parameters() if found.paused is None else ()
    complete = 0
    with trainable(thawed), whole_graph(), found.installed():
        with untouched(found.model, finish, training=True):
            state = PythonState([[found.model, finish]])
            for _ in range(TRIAL_ATTEMPTS):
                complete += _trial(found, inputs, finish, state)
                is_random = any(effects.draws_in_python for effects in found.effects)
                if complete >= (_PASSES_OF_A_RANDOM_MODEL if is_random else 1):
                    break
        if not complete:
            with untouched(found.model, finish, training=False):
                _trial(found, inputs, finish, PythonState([[found.model, finish]]))
    for boundary, crossing in zip(found.boundaries, found.crossing, strict=True):
        if not crossing:
            raise UsageError(f"Cannot cut after '{boundary.cut}': the loss sends no gradient through it.")
        # The outputs of the cut's module come first, and are labelled by their positions.
        ordered = sorted(crossing, key=lambda label: label if isinstance(label, int) else float("inf"))
        crossing.update({label: crossing.pop(label) for label in ordered})
    for submodel in found.submodels:
        submodel.learning = False
    if found.paused is not None:
        found.paused.draws = is_random
        found.paused.expect([change for effects in found.effects for change in effects.changes])


def _trial(found: Split, inputs: Any, finish: Finish, state: PythonState) -> bool:
    """One forward pass through the submodels. False if the module of a cut was skipped."""
    outcomes: list[Outcome] = []
    value, switches = fresh_copy(inputs), process_switches()
    device = next(iter(found.ownership.owner), torch.empty(0)).device
    for submodel, effects in zip(found.submodels, found.effects, strict=True):
        versions, python, pytorch = state.versions(), generator_state(), generator_states(device)
        outcomes.append(submodel.run(value, finish, input_gradient=True))
        value = outcomes[-1].value if submodel.after is None else detached(outcomes[-1].value)
        effects.changes += [*state.update(), *state.written_since(versions)]
        effects.draws_in_python |= generator_state() != python
        effects.draws_in_torch |= not all(map(torch.equal, pytorch, generator_states(device)))
        effects.leaves_switches_set |= process_switches() != switches
    if any(isinstance(each, PausedSubmodel) and each.skipped_cut for each in found.submodels):
        return False
    loss = outcomes[-1].outputs["loss"]
    if not isinstance(loss, Tensor) or loss.ndim or loss.grad_fn is None:
        raise UsageError("The loss must be one number, a mean or a sum, and depend on the model's weights.")
    found.output, used = detached(value) if found.output is None else found.output, [loss]
    for index in reversed(range(len(found.boundaries))):
        reached = set(leaves_of(used))
        pairs = zip(outcomes[index].outputs.items(), outcomes[index + 1].inputs, strict=False)
        crossing = dict(labelled for labelled, leaf in pairs if leaf in reached)
        used = list(crossing.values())
        sites = {label: each for label, each in crossing.items() if not str(label).startswith("weight/")}
        found.crossing[index] |= sites
    return True


def process_switches() -> Hashable:
    """PyTorch's switches that pick kernels and that all threads share."""
    attention = torch.backends.cuda
    return (
        torch.get_default_dtype(),
        torch.is_anomaly_enabled(),
        torch.are_deterministic_algorithms_enabled(),
        torch.backends.mkldnn.enabled,
        attention.flash_sdp_enabled(),
        attention.math_sdp_enabled(),
    )
