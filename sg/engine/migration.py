"""Brings an engine's saved state up to the current format, one version at a time."""

from collections.abc import Callable
from typing import Any

from sg.errors import UsageError

State = dict[str, Any]


def _rename_messages(state: State) -> State:
    """Format 2 renamed the built-in methods' messages. A user's own method keeps the kinds that it chose."""
    kinds = {
        "lesson": "predictor_grads",
        "seen": "predictor_input",
        "sent": "predictor_input",
        "example": "input_target",
    }

    def renamed(stage: State) -> State:
        # Not by the method's name, which a subclass changes.
        predictor = stage["helpers"].get("predictor")
        is_built_in = predictor is not None and all(key.startswith("members.") for key in predictor)
        if not is_built_in and "input model" not in stage["helpers"]:
            return stage
        mailbox = {(kinds.get(kind, kind), batch): each for (kind, batch), each in stage["mailbox"].items()}
        return {**stage, "mailbox": mailbox}

    return {**state, "stages": [renamed(stage) for stage in state["stages"]]}


def _keep_label_heads(state: State) -> State:
    """In format 1, heads knew only the labels, and were sent nothing but the readout."""

    def listed(stage: State) -> State:
        is_local = "heads" in stage["helpers"]
        mailbox = {
            key: [each] if is_local and key[0] == "readout" else each
            for key, each in stage["mailbox"].items()
        }
        return {**stage, "mailbox": mailbox}

    return {**state, "heads_use_loss": False, "stages": list(map(listed, state["stages"]))}


_STEPS: dict[int, Callable[[State], State]] = {1: lambda state: _keep_label_heads(_rename_messages(state))}
"""Each takes a state of that format to the next, and leaves the given one as it is."""

FORMAT_VERSION = max(_STEPS) + 1


def migrated(state: State) -> State:
    version = state.get("format_version")
    if version not in (*_STEPS, FORMAT_VERSION):
        raise UsageError(f"The state has format {version}; this sg reads formats 1 to {FORMAT_VERSION}.")
    for step in range(state["format_version"], FORMAT_VERSION):
        state = _STEPS[step](state)
    return {**state, "format_version": FORMAT_VERSION}
