"""Checks that cuts really separate a model, and deals with the parameters that are tied across them."""

import copy
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

from torch import Tensor, nn

from sg.errors import LeakError, UsageError, unknown
from sg.partition.crossings import Crossing, ancestors, crossings
from sg.partition.deferral import copy_of
from sg.partition.placement import After, resolve_names
from sg.partition.probe import Trial, run_trial
from sg.partition.survey import survey

TIED_CHOICES = ("refuse", "freeze", "untie")
DECOUPLED_MARK = "_sg_decoupled"


def find_cuts(
    model: nn.Module,
    after: After,
    example: Any,
    tied: str,
    *,
    carries_skips: bool = False,
    shares_weights: bool = False,
) -> tuple[Trial, list[nn.Parameter]]:
    """A trial whose `nodes` name the cuts in forward order, and the parameters that were frozen for it.

    Paths that skip a cut are refused unless the caller `carries_skips`, and ties unless it `shares_weights`.
    """
    if tied not in TIED_CHOICES:
        raise unknown("choice for tied parameters", tied, TIED_CHOICES)
    if any(hasattr(module, DECOUPLED_MARK) for module in model.modules()):
        raise UsageError("This model is already decoupled. Call remove() on that network first.")
    with restored_on_failure(model):
        names = resolve_names(model, after, example, carries_skips)
        for name in names:
            _give_own_instance(model, name)
        return _clean_cuts(model, names, example, None if shares_weights else tied, carries_skips)


@contextmanager
def restored_on_failure(model: nn.Module) -> Iterator[None]:
    """Undo freezing, untying and the copying of layers if the block raises."""
    tables: list[Any] = [table for each in model.modules() for table in (each._parameters, each._modules)]
    contents = [dict(table) for table in tables]
    flags = [(parameter, parameter.requires_grad) for parameter in model.parameters()]
    config: Any = getattr(model, "config", None)
    ties_embeddings = getattr(config, "tie_word_embeddings", False)
    try:
        yield
    except BaseException:
        for table, content in zip(tables, contents, strict=True):
            table.update(content)
        for parameter, flag in flags:
            parameter.requires_grad = flag
        if ties_embeddings:
            config.tie_word_embeddings = ties_embeddings
        raise


def _clean_cuts(
    model: nn.Module, names: list[str], example: Any, tied: str | None, carries_skips: bool
) -> tuple[Trial, list[nn.Parameter]]:
    trial = run_trial(model, example, names)
    _check_each_runs_once(trial, names)
    found = crossings(model, trial.output, {node: name for name, node in trial.nodes.items()})
    skips = [crossing for crossing in found if crossing.parameter is None]
    if skips and not carries_skips:
        clean = [candidate.name for candidate in survey(model, example) if not candidate.skipped]
        shallowest = sorted(clean, key=lambda name: name.count("."))[:24]
        choices = ", ".join(name for name in clean if name in shallowest) or "none"
        raise LeakError(f"{describe(skips)} Cuts that no path skips: {choices}.")
    ties = [each for each in found if each.parameter and model.get_parameter(each.parameter).requires_grad]
    if tied is None:
        return trial, []
    if ties and tied == "refuse":
        raise LeakError(
            f"{describe(ties)} Pass tied='freeze' to keep it fixed, "
            "or tied='untie' to train a copy on each side."
        )
    parameters = list({model.get_parameter(str(each.parameter)): None for each in ties})
    if ties and tied == "untie":
        for parameter in parameters:
            _untie(model, parameter)
        try:
            return _clean_cuts(model, names, example, "refuse", carries_skips)
        except LeakError:
            raise LeakError(
                f"{describe(ties)} Untying needs a module of its own on each side. Pass tied='freeze'."
            ) from None
    for parameter in parameters:
        parameter.requires_grad_(False)
    return trial, parameters


def describe(found: Sequence[Crossing]) -> str:
    ways = "; ".join(f"cut '{each.cut}' by {each.description}" for each in found[:5])
    return f"True gradients would cross {ways}."


def _give_own_instance(model: nn.Module, name: str) -> None:
    """A hook cannot tell apart the places of one stateless layer, such as a ReLU listed twice."""
    module = model.get_submodule(name)
    places = sum(each is module for _, each in model.named_modules(remove_duplicate=False))
    parent = model.get_submodule(name.rpartition(".")[0])
    if places > 1 and isinstance(parent, nn.Sequential) and not module.state_dict():
        twin = copy.copy(module)
        vars(twin).update({key: each.copy() for key, each in vars(module).items() if isinstance(each, dict)})
        model.set_submodule(name, twin)


def _check_each_runs_once(trial: Trial, names: Sequence[str]) -> None:
    used = {node for output in trial.outputs if output.grad_fn for node in ancestors(output.grad_fn)}
    for name in names:
        if name not in trial.calls:
            raise UsageError(
                f"Cannot cut after '{name}': the model never calls it. For a list of blocks, use '{name}.*'."
            )
        if trial.calls[name] > 1:
            raise UsageError(f"Cannot cut after '{name}': it runs {trial.calls[name]} times in a pass.")
        if trial.nodes.get(name) not in used:
            raise UsageError(f"Cannot cut after '{name}': no gradient flows through it to any parameter.")


def untie_as_in(model: nn.Module, state: Mapping[str, Any]) -> None:
    """Untie the parameters whose names have different values in a `state_dict`."""
    first: dict[nn.Parameter, Tensor] = {}
    for name, parameter in list(model.named_parameters(remove_duplicate=False)):
        if name in state and not first.setdefault(parameter, state[name]).equal(state[name]):
            _untie(model, parameter)


def _untie(model: nn.Module, parameter: nn.Parameter) -> None:
    places = [
        (module, name)
        for module in model.modules()
        for name, each in module.named_parameters(recurse=False, remove_duplicate=False)
        if each is parameter
    ]
    for module, name in places[1:]:
        setattr(module, name, copy_of(parameter))
    # Otherwise Transformers would tie them again on loading, and drop one of the trained copies.
    config = getattr(model, "config", None)
    if len(places) > 1 and config is not None and hasattr(config, "tie_word_embeddings"):
        config.tie_word_embeddings = False
