"""Stages of any model: the stretches of its own `forward` between two cuts.

A message holds the model's inputs, the tensors that are alive at the cut, and the paused pass. Where that
pass cannot follow, into a checkpoint or to another rank, `portable` puts its log in its place.
"""

import logging
import threading
from collections.abc import Hashable, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack
from typing import Any

import torch
from torch import Tensor, nn

from sg import torch_internals
from sg.errors import LeakError, UsageError
from sg.partition.carrying import Carried
from sg.partition.chain import containers
from sg.partition.forward_pass import CutCall, ForwardPass, StageCall
from sg.partition.interception import intercepting
from sg.partition.ownership import Ownership, owned_module
from sg.partition.submodel import Boundary, Finish, Outcome, Submodel, input_leaf
from sg.partition.tensor_calls import Placeholders, Replay, decoded, encoded
from sg.predictors import Site
from sg.python_state import PythonState
from sg.python_state.generators import generator_state, set_generator_state
from sg.python_state.reach import Unwatched
from sg.trees import map_messages, map_tensors

log = logging.getLogger(__name__)

RESUME = "sg/resume"
"""The key by which such a message is known."""
Message = dict[str, Any]


class PausedModel(Unwatched):
    """What the stages of one model share."""

    def __init__(self, model: nn.Module, cuts: Sequence[str], ownership: Ownership, shares: bool) -> None:
        torch_internals.PAUSING.require()
        self.model, self.cuts, self.ownership = model, list(cuts), ownership
        names = {parameter: name for name, parameter in model.named_parameters()}
        shared = ownership.shared_weights() if shares else {}
        self.weights = {f"weight/{names[each]}": each for each in shared}  # type: ignore[index]
        """Those that several stages use. Each travels from its owner like any other tensor."""
        self.last_reader: dict[str, int] = {key: max(shared[each]) for key, each in self.weights.items()}
        """For each tensor that crossed a cut in a trial, the last stage that used it, or -1."""
        self.draws = self.changes_state = False
        """Whether a trial drew from Python's generators, and whether one changed Python-side state."""
        self.placeholders = Placeholders()
        self.blocks = dict(self._blocks(model))
        """The outermost modules that run inside one stage."""
        self._calls: dict[nn.Module, StageCall] = {
            module: StageCall(stage if any(True for _ in module.parameters()) else None)
            for module, stage in self.blocks.items()
        }
        for index, module in enumerate(map(model.get_submodule, cuts)):
            self._calls[module] = CutCall(self._calls[module].stage if module in self._calls else None, index)

    def submodels(self, boundaries: Sequence[Boundary]) -> list["PausedSubmodel"]:
        return [PausedSubmodel(self, index, boundaries) for index in range(len(self.cuts) + 1)]

    def installed(self) -> AbstractContextManager[None]:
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
        return intercepting(self._calls)

    def _blocks(self, module: nn.Module) -> Iterable[tuple[nn.Module, int]]:
        stage = self.ownership.first_stage.get(module)
        if stage is not None and stage == self.ownership.last_stage.get(module) and module is not self.model:
            yield module, stage
        else:
            for child in module.children():
                yield from self._blocks(child)


class Paused(Unwatched):
    """A forward pass at one cut. It can be resumed once, on its own thread."""

    def __init__(self, model: PausedModel, forward: ForwardPass, coroutine: Any, generators: Any) -> None:
        self.model, self.forward, self.coroutine, self.generators = model, forward, coroutine, generators
        self.stage, self.thread = forward.stage, forward.thread
        carrier = forward.carrier
        self._calls, self._count = len(carrier.log), carrier.count
        self._numbers = {key: carried.numbers for key, carried in carrier.carried.items()}

    def as_text(self, stored: bool) -> str:
        drew = self.model.draws or self.generators != generator_state()
        numbers = {
            key: [each for each in every if each < self._count] for key, every in self._numbers.items()
        }
        return encoded(
            [self.forward.carrier.log[: self._calls], numbers, self.generators if drew else None, stored]
        )


def portable(value: Any, stored: bool = True) -> Any:
    """`value` with plain data in place of each paused pass. `stored` says that it is kept to be run again."""

    def convert(message: Message) -> Message:
        resume, tensors = message[RESUME], message["tensors"]
        if isinstance(resume, Paused):
            # Such as a cache of keys and values, which could be many times the size of the activation.
            last_reader = resume.model.last_reader
            unused = {key for key in message["leaves"] if last_reader.get(key, resume.stage) < resume.stage}
            tensors = {key: tensor for key, tensor in tensors.items() if key not in unused}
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

    def run(self, value: Any, finish: Finish, input_gradient: bool) -> Outcome:
        with ExitStack() as afterwards:
            if self.before is None:
                inputs = dict(value) if isinstance(value, Mapping) else value
                leaves, forward = dict[str, Tensor](), ForwardPass(self.model.cuts)
                coroutine = forward.coroutine(self.model.model, map_tensors(Tensor.clone, inputs))
                generators = generator_state()
            elif type(value) is not dict or RESUME not in value:
                raise UsageError(
                    "This method gives a stage an input of its own making, which only a plain Sequential "
                    "without hooks can take."
                )
            else:
                inputs = value["inputs"]
                leaves, forward, coroutine, generators = self._taken_up(value, self.before, afterwards)
            ending = forward.advance(coroutine, finish)
        if self.learning:
            last_reader = self.model.last_reader
            last_reader |= {key: max(last_reader.get(key, -1), self.index) for key in forward.carrier.read}
        gradients_for = list(leaves.values())[: value["gradients"]] if leaves and input_gradient else []
        allowed = gradients_for if input_gradient else leaves.values()
        if self.after is None:
            forward.carrier.require_no_lost_write()
            forward.carrier.carried = {}
            outcome = Outcome(ending[0], gradients_for, {"loss": ending[1]}, [])
        else:
            message, outputs, at_cut = self._handed_on(forward, self.after)
            message |= {"inputs": inputs, RESUME: Paused(self.model, forward, coroutine, generators)}
            outcome = Outcome(message, gradients_for, outputs, at_cut)
        if torch.is_grad_enabled():
            self.require_no_leak(outcome.outputs, allowed)
        return outcome

    def _taken_up(
        self, message: Message, boundary: Boundary, afterwards: ExitStack
    ) -> tuple[dict[str, Tensor], ForwardPass, Any, Any]:
        """The stage's leaves, its pass and coroutine, and the generators' state when that pass began."""
        paused = message[RESUME]
        resumable = isinstance(paused, Paused) and paused.coroutine and paused.thread == threading.get_ident()
        if isinstance(paused, Paused) and not resumable:
            message = portable(message)
        tensors = message["tensors"]
        leaves = {key: input_leaf(tensors.get(key, _NOTHING), boundary.cut) for key in message["leaves"]}
        if resumable:
            coroutine, paused.coroutine = paused.coroutine, None
            paused.forward.carrier.begin_stage(tensors | leaves)
            return leaves, paused.forward, coroutine, paused.generators
        values = {key: leaves[key] if key in leaves else tensor.clone() for key, tensor in tensors.items()}
        return leaves, *self._replaying(message, values, afterwards)

    def _replaying(
        self, message: Message, values: dict[str, Tensor], afterwards: ExitStack
    ) -> tuple[ForwardPass, Any, Any]:
        """A new pass that will run the earlier stages' Python from the log, and then compute."""
        model, forward = self.model, ForwardPass(self.model.cuts)
        calls, numbers, generators, stored = decoded(message[RESUME])
        own_generators = generator_state()
        if generators is not None:
            (version, keys, gaussian), numpy = generators
            generators = (version, tuple(keys), gaussian), tuple(numpy)
            set_generator_state(generators)
        # On another rank, the earlier stages' changes to Python-side state are wanted. A second time, not.
        state = PythonState([[model.model]]) if stored and model.changes_state else None
        carrier, weights = forward.carrier, model.weights

        def begin() -> None:
            carrier.end_replay()
            for key in weights.keys() & values.keys():
                carrier.carried[key].handles.append(weights[key])
            carrier.begin_stage(values)
            for change in state.update() if state else ():
                if change.reversible:
                    afterwards.callback(change.set, change.before)
            if generators is not None and stored:
                afterwards.callback(set_generator_state, own_generators)
            elif generators is not None:
                set_generator_state(own_generators)

        device = next((each.device for each in values.values() if not each.is_cpu), torch.device("cpu"))
        carrier.start_replay(Replay(calls, numbers, values, model.placeholders, device))
        forward.replay_ends = self.index, begin
        coroutine = forward.coroutine(model.model, map_tensors(Tensor.clone, message["inputs"]))
        return forward, coroutine, generators or own_generators

    def _handed_on(
        self, forward: ForwardPass, boundary: Boundary
    ) -> tuple[Message, dict[Hashable, Tensor], list[Tensor]]:
        model, carrier, self.skipped_cut = self.model, forward.carrier, forward.skipped_cut
        carrier.end_stage(
            self.index, lambda each: each.key in model.weights and self._is_read_later(each.key)
        )
        for key, weight in model.weights.items():
            if model.ownership.owner[weight] == self.index and self._is_read_later(key):
                carrier.carried[key] = Carried(key, handles=[weight], value=weight, differentiable=True)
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
        if self.learning:
            model.last_reader = dict.fromkeys(message["leaves"], -1) | model.last_reader  # type: ignore[call-overload]
        return message, outputs, at_cut

    def _is_read_later(self, key: str) -> bool:
        return self.model.last_reader[key] > self.index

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
