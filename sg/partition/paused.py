"""Stages of any model: the stretches of its own `forward` between two cuts.

A message holds the model's inputs, the tensors that are alive at the cut, and the paused pass. Where that
pass cannot follow, into a checkpoint or to another rank, `portable` puts its log in its place.
"""

import logging
import threading
from collections.abc import Collection, Hashable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.multiprocessing.reductions import StorageWeakRef

from sg import torch_internals
from sg.errors import LeakError, UsageError
from sg.partition.carrying import NOT_SENT, Carried, Carrier, same_memory
from sg.partition.chain import containers
from sg.partition.deferral import is_placeholder
from sg.partition.forward_pass import FUNCTIONS_OBSERVED, CutCall, ForwardPass, StageCall
from sg.partition.interception import intercepting, rebind_function_calls
from sg.partition.ownership import Ownership, owned_module
from sg.partition.replay import Placeholders, Replay
from sg.partition.submodel import Boundary, Finish, Outcome, Submodel, input_leaf
from sg.partition.tensor_calls import decoded, encoded
from sg.predictors import Site
from sg.python_state import Change, PythonState
from sg.python_state.generators import generator_state, set_generator_state
from sg.python_state.reach import Unwatched
from sg.randomness import GENERATOR_LOCK
from sg.trees import map_messages, map_tensors

log = logging.getLogger(__name__)

RESUME = "sg/resume"
"""The key by which such a message is known."""
Message = dict[str, Any]


class PausedModel(Unwatched):
    """What the stages of one model share."""

    def __init__(self, model: nn.Module, cuts: Sequence[str], ownership: Ownership, shares: bool) -> None:
        torch_internals.PAUSING.require()
        rebind_function_calls(model)
        self.model, self.cuts, self.ownership = model, list(cuts), ownership
        names = {parameter: name for name, parameter in model.named_parameters()}
        shared = ownership.shared_weights() if shares else {}
        self.weights = {f"weight/{names[each]}": each for each in shared}  # type: ignore[index]
        """Those that several stages use. Each travels from its owner like any other tensor."""
        self.last_reader: dict[str, int] = {key: max(shared[each]) for key, each in self.weights.items()}
        """For each tensor that crossed a cut in a trial, the last stage that used it."""
        self.draws = self.changes_state = False
        """Whether a trial drew from Python's generators, and whether one changed Python-side state."""
        self.counters: dict[str, tuple[dict[str, Any], str]] = {}
        """By name, the modules' attributes that a trial changed. A rerun starts from their old values."""
        self.placeholders = Placeholders()
        self.outdated: set[StorageWeakRef] = set()
        """Memory that lacks a write made after a cut. Only a model with state can keep it for later."""
        self.blocks = dict(self._blocks(model))
        """The outermost modules that run inside one stage."""
        in_blocks = {each for module in self.blocks for each in module.parameters()}
        self.loose_weights = {
            id(each): stage
            for each in names
            if each not in in_blocks and (stage := min(ownership.readers.get(each) or [0]))
        }
        self._calls: dict[nn.Module, StageCall] = {
            module: StageCall(stage if any(True for _ in module.parameters()) else None)
            for module, stage in self.blocks.items()
        }
        for index, module in enumerate(map(model.get_submodule, cuts)):
            self._calls[module] = CutCall(self._calls[module].stage if module in self._calls else None, index)

    def submodels(self, boundaries: Sequence[Boundary]) -> list["PausedSubmodel"]:
        return [PausedSubmodel(self, index, boundaries) for index in range(len(self.cuts) + 1)]

    def expect(self, changes: Sequence[Change]) -> None:
        """Take note of what the trials changed."""
        self.changes_state = bool(changes)
        names = {id(vars(module)): name for name, module in self.model.named_modules()}
        for change in changes:
            if (name := names.get(id(change.place.holder))) is not None:
                self.counters[f"{name}.{change.key}"] = change.place.holder, change.key

    def counter_values(self) -> dict[str, Any]:
        values = {name: attributes.get(key, self) for name, (attributes, key) in self.counters.items()}
        return {name: value for name, value in values.items() if type(value) in (bool, int, float, str)}

    @contextmanager
    def installed(self) -> Iterator[None]:
        """Stages run only inside this."""
        around = set(containers(self.model, self.cuts))
        for module in self.model.modules():
            if torch_internals.is_opaque(module) and module not in self._calls:
                self._calls[module] = StageCall(None)
        for module, call in self._calls.items():
            opaque = torch_internals.is_opaque(module)
            call.is_opaque = opaque and module not in around
            if opaque and module in around and call.uncompiled is None:
                log.warning(
                    "A compiled module has a cut inside, so it runs eagerly. Compile its blocks instead."
                )
                call.uncompiled = getattr(module, "_orig_mod", None) or torch_internals.plain_call(module)
        with intercepting(self._calls), FUNCTIONS_OBSERVED:
            yield

    def _blocks(self, module: nn.Module) -> Iterable[tuple[nn.Module, int]]:
        stage = self.ownership.first_stage.get(module)
        if stage is not None and stage == self.ownership.last_stage.get(module) and module is not self.model:
            yield module, stage
        else:
            for child in module.children():
                yield from self._blocks(child)


class Start(NamedTuple):
    """The Python-side state from which a pass began."""

    generators: Any
    counters: dict[str, Any]
    """Those that it has changed since."""


class Paused(Unwatched):
    """A forward pass at one cut. It can be resumed once, on its own thread."""

    def __init__(self, model: PausedModel, forward: ForwardPass, coroutine: Any, start: Start) -> None:
        self.model, self.forward, self.coroutine, self.start = model, forward, coroutine, start
        self.thread = forward.thread
        self.unused: Collection[str] = ()
        """The tensors that no later stage should need, such as a cache of keys and values."""
        carrier = forward.carrier
        self._calls = len(carrier.log)
        self._carried = [
            (key, list(each.numbers), each.memory, each.unavailable if each.value is None else None)
            for key, each in carrier.carried.items()
        ]

    def as_text(self, stored: bool) -> str:
        generators, counters = self.start
        drew = self.model.draws or generators != generator_state()
        calls = self.forward.carrier.log[: self._calls]
        return encoded([calls, self._carried, generators if drew else None, list(counters.items()), stored])


def portable(value: Any, stored: bool = True) -> Any:
    """`value` with plain data in place of each paused pass. `stored` says that it is kept to be run again."""

    def convert(message: Message) -> Message:
        resume, tensors = message[RESUME], message["tensors"]
        if isinstance(resume, Paused):
            tensors = {key: tensor for key, tensor in tensors.items() if key not in resume.unused}
            resume = resume.as_text(stored)
        elif stored:
            resume = encoded([*decoded(resume)[:-1], True])
        message = {**message, RESUME: resume, "tensors": tensors}
        # A resumed pass may overwrite those that have no gradient.
        return map_tensors(Tensor.clone, message) if stored else message

    return map_messages(convert, value, RESUME)


def thread_of(message: Any) -> int | None:
    """The thread that must run the reader of an activation, if any."""
    value = message[0] if type(message) is tuple and message else None
    return getattr(value.get(RESUME), "thread", None) if type(value) is dict else None


class PausedSubmodel(Submodel):
    """A label is the position of a tensor in the output of the cut's module, or else its key."""

    def __init__(self, model: PausedModel, index: int, boundaries: Sequence[Boundary]) -> None:
        owner = model.ownership.owner
        super().__init__(index, owned_module(model.model, lambda tensor: owner[tensor] == index), boundaries)
        self.model = model
        self.skipped_cut = False
        """Whether the latest pass skipped the module of this stage's cut."""
        self._seen: list[list[str]] = []
        """For each trial, the keys of the differentiable tensors at that cut."""

    def run(self, value: Any, finish: Finish, input_gradient: bool) -> Outcome:
        model = self.model
        with ExitStack() as afterwards:
            if model.draws or model.changes_state:
                # A rerun on another thread would repeat this stage's Python, and then take that back.
                afterwards.enter_context(GENERATOR_LOCK)
            inputs, leaves, forward, coroutine, start = self._taken_up(value, afterwards)
            before = model.counter_values()
            ending = forward.advance(coroutine, finish)
            changed = dict(before.items() - model.counter_values().items())
            gradients_for = list(leaves.values())[: value["gradients"]] if leaves and input_gradient else []
            if self.after is None:
                forward.carrier.require_no_lost_write()
                forward.carrier.carried = {}
                outcome = Outcome(ending[0], gradients_for, {"loss": ending[1]}, [], [ending[1]])
            else:
                message, outputs, at_cut = self._handed_on(forward, self.after)
                start = start._replace(counters=changed | start.counters)
                paused = Paused(model, forward, coroutine if forward.is_resumable else None, start)
                paused.unused = self._unused(message["leaves"], self.after)
                message |= {"inputs": inputs, RESUME: paused}
                outcome = Outcome(message, gradients_for, outputs, at_cut, list(outputs.values()))
        if self.learning:
            last_reader = model.last_reader
            last_reader |= {key: max(last_reader.get(key, -1), self.index) for key in forward.carrier.read}
        if torch.is_grad_enabled():
            allowed = gradients_for if input_gradient else leaves.values()
            self.require_no_leak(outcome.outputs, allowed, partial(self._sends_back, forward, outcome))
        if self.after is not None and self.after.carries_all:
            forward.earlier.append((outcome.inputs, outcome.roots, set()))
        return outcome

    def _sends_back(self, forward: ForwardPass, outcome: Outcome, weight: Tensor) -> bool:
        """For an earlier stage's weight that the example did not show here, as a later penalty's."""
        owner = self.model.ownership.owner[weight]
        # After a replay, the earlier stages' tapes are elsewhere, and this copy of the weight may be old.
        if owner > self.index or len(forward.earlier) < self.index:
            return False
        readers = [*(inputs for inputs, _, _ in forward.earlier[owner + 1 :]), outcome.inputs]
        for (_, roots, added), inputs in zip(forward.earlier[owner:], readers, strict=True):
            if weight not in added:
                added.add(weight)
                roots.append(weight)
                inputs.append(weight)
        return True

    def _taken_up(
        self, message: Any, afterwards: ExitStack
    ) -> tuple[Any, dict[str, Tensor], ForwardPass, Any, Start]:
        """The model's inputs, the stage's leaves, its pass and coroutine, and where that pass began."""
        model, boundary = self.model, self.before
        if boundary is None:
            inputs = dict(message) if isinstance(message, Mapping) else message
            forward = ForwardPass(
                model.cuts, model.loose_weights, Carrier(model.outdated if model.changes_state else None)
            )
            coroutine = forward.coroutine(model.model, map_tensors(Tensor.clone, inputs))
            return inputs, {}, forward, coroutine, Start(generator_state(), {})
        if type(message) is not dict or RESUME not in message:
            raise UsageError(
                "This method gives a stage an input of its own making, which only a plain Sequential "
                "without hooks can take."
            )
        paused = message[RESUME]
        resumable = isinstance(paused, Paused) and paused.coroutine and paused.thread == threading.get_ident()
        if isinstance(paused, Paused) and not resumable:
            message = portable(message)
        tensors = message["tensors"]
        leaves = {key: input_leaf(tensors.get(key, _NOTHING), boundary.cut) for key in message["leaves"]}
        if resumable:
            coroutine, paused.coroutine = paused.coroutine, None
            paused.forward.carrier.begin_stage(tensors | leaves)
            return message["inputs"], leaves, paused.forward, coroutine, paused.start
        values = {key: leaves[key] if key in leaves else tensor.clone() for key, tensor in tensors.items()}
        return message["inputs"], leaves, *self._replaying(message, values, afterwards)

    def _replaying(
        self, message: Message, values: dict[str, Tensor], afterwards: ExitStack
    ) -> tuple[ForwardPass, Any, Start]:
        """A new pass that will run the earlier stages' Python from the log, and then compute."""
        model, forward = self.model, ForwardPass(self.model.cuts, self.model.loose_weights, Carrier())
        calls, carried, generators, counters, stored = decoded(message[RESUME])
        own_generators = generator_state()
        if generators is not None:
            (version, keys, gaussian), numpy = generators
            generators = (version, tuple(keys), gaussian), tuple(numpy)
            set_generator_state(generators)
        # On another rank, the earlier stages' changes to Python-side state are wanted. A second time, not.
        state = PythonState([[model.model]]) if stored and model.changes_state else None
        forward.is_resumable = state is None
        for name, value in counters:
            if name in model.counters:
                attributes, key = model.counters[name]
                attributes[key] = value
        carrier, weights = forward.carrier, model.weights

        def begin() -> None:
            carrier.end_replay(
                Carried(key, [*map(tuple, numbers)], memory, why or NOT_SENT)
                for key, numbers, memory, why in carried
            )
            for key in weights.keys() & values.keys():
                weight, value = weights[key], values[key]
                carrier.carried[key].handles.append(weight)
                # Activation checkpointing recomputes from this rank's own copy.
                has_copy = weight.device == value.device and not is_placeholder(weight)
                if not stored and has_copy and not same_memory(weight, value):
                    weight.data.copy_(value.detach())
            carrier.begin_stage(values, replayed=True)
            for change in state.update() if state else ():
                if change.reversible:
                    afterwards.callback(change.set, change.before)
            if generators is not None and stored:
                afterwards.callback(set_generator_state, own_generators)
            elif generators is not None:
                set_generator_state(own_generators)

        carrier.start_replay(
            Replay(calls, {each[0]: each[1] for each in carried}, values, model.placeholders)
        )
        forward.replay_ends = self.index, begin
        coroutine = forward.coroutine(model.model, map_tensors(Tensor.clone, message["inputs"]))
        return forward, coroutine, Start(generators or own_generators, dict(counters))

    def _handed_on(
        self, forward: ForwardPass, boundary: Boundary
    ) -> tuple[Message, dict[Hashable, Tensor], list[Tensor]]:
        model, carrier, self.skipped_cut = self.model, forward.carrier, forward.skipped_cut
        carrier.end_stage(
            self.index, lambda each: each.key in model.weights and self._is_read_later(each.key)
        )
        for key, weight in model.weights.items():
            if model.ownership.owner[weight] == self.index and self._is_read_later(key):
                carrier.carried[key] = Carried(
                    key, memory=key, handles=[weight], value=weight, differentiable=True
                )
        returned = [carrier.find(tensor) for tensor in forward.at_cut]
        forward.at_cut = []
        labelled = self._labelled(carrier.carried, returned, boundary)
        leaves = list(
            dict.fromkeys([*labelled.values(), *filter(_is_differentiable, carrier.carried.values())])
        )
        tensors = {each: _own_object(each) for each in carrier.carried.values() if each.value is not None}
        outputs: dict[Hashable, Tensor] = {label: tensors[each] for label, each in labelled.items()}
        if boundary.carries_all:
            outputs |= {each.key: tensors[each] for each in leaves[len(labelled) :]}
        sites = [labelled[label] for label in boundary.sites if label in labelled]
        seen = [] if self.skipped_cut else [each for each in returned if each in leaves]
        at_cut = [tensors[each] for each in (*seen, *(each for each in sites if each not in seen)) if each]
        message = {
            "tensors": {each.key: tensor for each, tensor in tensors.items()},
            "leaves": [each.key for each in leaves],
            "gradients": len(outputs),
        }
        return message, outputs, at_cut

    def _unused(self, leaves: list[str], boundary: Boundary) -> list[str]:
        """Those that no trial used later. After a dropped layer, the same keys may name other tensors."""
        if self.learning:
            self._seen.append(leaves)
        if self.skipped_cut or leaves not in self._seen:
            return []
        return [key for key in leaves[len(boundary.sites) :] if not self._is_read_later(key)]

    def _is_read_later(self, key: str) -> bool:
        return self.model.last_reader.get(key, -1) > self.index

    def _labelled(
        self, carried: Mapping[str, Carried], returned: Sequence[Carried | None], boundary: Boundary
    ) -> dict[Hashable, Carried]:
        """The sites. In a trial, which has none yet, the tensors that the cut's module returned."""
        floating = {
            position: each
            for position, each in enumerate(returned)
            if each is not None and each.value is not None and each.value.is_floating_point()
        }
        # As at any injector: after a frozen stage, every floating-point tensor takes part.
        own = {position: each for position, each in floating.items() if each.differentiable} or floating
        known: dict[Hashable, Carried] = {key: each for key, each in carried.items() if each.differentiable}
        known |= {} if self.skipped_cut else own  # type: ignore[arg-type]
        wanted = list(boundary.sites) or [position for position in own if position in known]
        found: dict[Hashable, Carried] = {}
        for label in wanted:
            if label in known and known[label] not in found.values():
                found[label] = known[label]
        for label, site in boundary.sites.items():
            # A skipped layer leaves its place to the newest tensor that is like its output.
            spare = (
                each for each in (*own.values(), *reversed(known.values())) if each not in found.values()
            )
            like = None if label in found else next((each for each in spare if _fits(each, site)), None)
            if like is not None:
                found[label] = like
            elif label not in found and not boundary.carries_all:
                raise LeakError(
                    f"In this batch no tensor like the example's, of shape {site.shape}, crosses cut "
                    f"'{boundary.cut}'. Cut where the same tensors cross in every batch."
                )
        return {label: found[label] for label in boundary.sites or found if label in found}


_NOTHING = torch.empty(0)


def _is_differentiable(carried: Carried) -> bool:
    return carried.differentiable and carried.value is not None


def _fits(carried: Carried, site: Site) -> bool:
    assert carried.value is not None
    shape = carried.value.shape
    if carried.key.startswith("weight/"):
        return False
    return len(shape) == len(site.shape) and (len(shape) < 2 or shape[site.feature_axis] == site.features)


def _own_object(carried: Carried) -> Tensor:
    """Whoever held the model's own object would make the tensor seem alive at the next cut."""
    tensor = carried.value
    assert tensor is not None
    if not tensor.requires_grad:
        return tensor.detach()
    if carried.key.startswith("weight/"):
        return tensor
    # A view of a weight would change under its reader.
    is_weight = isinstance(tensor if tensor._base is None else tensor._base, nn.Parameter)
    return tensor.clone() if is_weight or tensor.is_sparse else tensor.view_as(tensor)
