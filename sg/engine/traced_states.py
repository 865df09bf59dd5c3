"""Migrates a state of format 1 whose model was traced, with torch.fx or else torch.export.

A traced stage listed its parameters, and the tensors at its cut, in the order in which its graph met them,
and its messages held the graph's live values. This needs the model, so it is no step of `migration`.
"""

import re
from collections import defaultdict
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor, fx, nn
from torch.overrides import TorchFunctionMode

from sg.engine.migration import State
from sg.errors import UsageError
from sg.partition.chain import containers
from sg.partition.paused import portable
from sg.partition.probe import fresh_copy, untouched, whole_graph
from sg.partition.splitting import Split
from sg.stages.part import Part
from sg.stages.stage import Stage
from sg.trees import TensorSlots, call_with, detached, map_tensors, tensors_in

_MEMBER = re.compile(r"^(members\.)?(\d+)(?=\.)")


def untraced(state: State, split: Split, stages: Sequence[Stage], example: tuple[Any, Any]) -> State:
    cuts, model = state["cuts"], split.model
    by_fx = _fx_traces(model, cuts, example[0])
    met = _in_order_of_use(model, example[0], containers(model, cuts) if by_fx else None)
    batches = {
        batch: each for (kind, batch), each in state["stages"][0]["mailbox"].items() if kind == "input"
    }
    migrated = []
    for stage, old in zip(stages, state["stages"], strict=True):
        sites = list(range(len(stage.sites)))
        if len(sites) > 1 and not by_fx:
            message = _message_for(stage.index + 1, split, stages, 0, example)
            sites.sort(key=lambda site: list(message["tensors"]).index(message["leaves"][site]))
        own = set(stage.part.learner.parameters)
        orders = [_as_listed([(name, each) for name, each in met if each in own])]
        orders += [_by_site(part, sites) for part in stage.parts[1:]]

        def upgraded(stored: Any, batch: int | None, index: int = stage.index) -> Any:
            message = _message_for(index, split, stages, batch or 0, batches.get(batch, example))
            return _filled(message, tensors_in(stored[0]), by_fx), stored[1]

        mailbox = {}
        for (kind, batch), each in old["mailbox"].items():
            if kind == "input" and stage.index:
                each = upgraded(each, batch)
            elif kind == "gradient":
                each = [each[sites.index(site)] for site in range(len(sites))]
            elif kind in ("update", "predictor_grads"):
                position = int(kind != "update")
                given = dict(zip(orders[position], each, strict=True))
                each = [given.get(parameter) for parameter in stage.parts[position].learner.parameters]
            mailbox[kind, batch] = each
        memory = dict(old["memory"])
        if "replay" in memory:
            memory["replay"] = [
                {**each, "message": upgraded(each["message"], None)} for each in memory["replay"]
            ]
        helpers = {name: _renumbered(weights, sites.__getitem__) for name, weights in old["helpers"].items()}
        optimizers = list(map(_reindexed, old["optimizers"], stage.parts, orders))
        migrated.append(
            {**old, "mailbox": mailbox, "memory": memory, "helpers": helpers, "optimizers": optimizers}
        )
    return {**state, "stages": migrated}


def _fx_traces(model: nn.Module, cuts: Sequence[str], inputs: Any) -> bool:
    around, slots = containers(model, cuts), TensorSlots(inputs, range(len(tensors_in(inputs))))

    class Root(nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.model = model

        def forward(self, tensors: Sequence[Tensor]) -> Any:
            return call_with(self.model, slots.fill(tensors))

    class Tracer(fx.Tracer):
        proxy_buffer_attributes = True

        def is_leaf_module(self, module: nn.Module, name: str) -> bool:
            return module not in around

    try:
        with untouched(model, training=True):
            Tracer().trace(Root(), concrete_args={"tensors": (fx.PH,) * len(slots.tensors)})
    except Exception:
        return False
    return True


def _in_order_of_use(
    model: nn.Module, inputs: Any, around: Sequence[nn.Module] | None
) -> list[tuple[str, nn.Parameter]]:
    """With `around`, a module that is called from one of those counts as a whole."""
    names: dict[Any, str] = {each: name for name, each in model.named_parameters()}
    met: dict[Any, None] = {}

    class Watch(TorchFunctionMode):
        def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
            result = func(*args, **(kwargs or {}))
            if tensors_in(result):
                met.update(dict.fromkeys(each for each in tensors_in((args, kwargs)) if each in names))
            return result

    def enter(module: nn.Module, _: Any) -> None:
        met.update(dict.fromkeys(module.parameters()))

    with untouched(model, training=True), whole_graph(), ExitStack() as hooks:
        for module in model.modules() if around else ():
            if around and module not in around:
                hooks.enter_context(nn.Module.register_forward_pre_hook(module, enter))
        with Watch():
            call_with(model, fresh_copy(inputs))
    return [(names[each], each) for each in met]


def _as_listed(named: Sequence[tuple[str, nn.Parameter]]) -> list[nn.Parameter]:
    """As `parameters()` lists those of a module that was given them in this order."""
    children = defaultdict(list)
    for name, parameter in named:
        if "." in name:
            child, _, rest = name.partition(".")
            children[child].append((rest, parameter))
    own = [parameter for name, parameter in named if "." not in name]
    return [*own, *(parameter for each in children.values() for parameter in _as_listed(each))]


def _by_site(part: Part, sites: Sequence[int]) -> list[nn.Parameter]:
    """A helper's parameters, with its members for the sites in that order."""
    named = [(name, each) for name, each in part.module.named_parameters() if each.requires_grad]
    matches = {each: _MEMBER.match(name) for name, each in named}
    places = {
        each: sites.index(int(match[2])) if match and len(sites) > 1 else 0 for each, match in matches.items()
    }
    return sorted(places, key=places.__getitem__)


def _renumbered(weights: dict[str, Any], site_of: Callable[[int], int]) -> dict[str, Any]:
    return {
        _MEMBER.sub(lambda match: f"{match[1] or ''}{site_of(int(match[2]))}", name): each
        for name, each in weights.items()
    }


def _reindexed(stored: dict[str, Any], part: Part, order: list[nn.Parameter]) -> dict[str, Any]:
    if part.learner.optimizer is None or not stored:
        return stored
    groups = [group["params"] for group in part.learner.optimizer.param_groups]
    index_of = {
        parameter: index for index, parameter in enumerate(each for group in groups for each in group)
    }
    old = [each for group in map(set, groups) for each in order if each in group]
    found = {**stored, "state": {index_of[old[index]]: each for index, each in stored["state"].items()}}
    if "param_groups" in stored:
        pairs = zip(stored["param_groups"], groups, strict=True)
        found["param_groups"] = [
            {**each, "params": [index_of[one] for one in group]} for each, group in pairs
        ]
    return found


def _message_for(index: int, split: Split, stages: Sequence[Stage], batch: int, data: tuple[Any, Any]) -> Any:
    """What stage `index` would get now for that batch."""
    value, labels = stages[0].moved(data)
    with split.installed(), untouched(split.model, training=True), torch.no_grad():
        for stage in stages[:index]:
            value = detached(stage.forward(batch, stage.moved(value), labels, input_gradient=False).value)
    return portable(value)


def _filled(message: dict[str, Any], stored: list[Tensor], by_fx: bool) -> dict[str, Any]:
    """The message with the stored tensors in the places of those that are like them, newest first."""

    def taken(tensor: Tensor, required: bool = False) -> Tensor:
        alike = [
            place
            for place, each in enumerate(stored)
            if (each.shape, each.dtype) == (tensor.shape, tensor.dtype)
        ]
        if required and not alike:
            raise UsageError(
                "The state holds a stage's input whose shape is not the example's. To load it, make the "
                "engine with an example like the last batches before it was saved."
            )
        return stored.pop(alike[-1]) if required or len(alike) == 1 else tensor

    tensors, sites = dict(message["tensors"]), message["leaves"][: message["gradients"]]
    for key in reversed(sites if by_fx else [key for key in tensors if key in sites]):
        tensors[key] = taken(tensors[key], required=True)
    tensors |= {key: taken(tensor) for key, tensor in tensors.items() if key not in sites}
    return {**message, "tensors": tensors, "inputs": map_tensors(taken, message["inputs"])}
