"""A finished run's model, for use and for analysis."""

import logging
from pathlib import Path
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any, NamedTuple

from sg.errors import UsageError
from sg.runs.folder import RunFolder

if TYPE_CHECKING:
    from torch import nn

    from sg.data import Data

log = logging.getLogger(__name__)


class Trained(NamedTuple):
    model: "nn.Module"
    data: "Data"


def load_trained(path: str | Path, data: "Data | None" = None, *, steps: int | None = None) -> Trained:
    """The model that was scored, on the CPU and in evaluation mode, and its data. Writes nothing.

    Give `data` if it is already loaded, or is no longer where the run found it. `steps` names an
    earlier finish of a run that was extended.
    """
    # Importing sg.runs must not import torch.
    import torch

    from sg.partition.cutting import untie_as_in
    from sg.runs.assembly import build_data, build_model
    from sg.runs.attributes import PlainAttributes
    from sg.runs.behaviour import Prober
    from sg.runs.checkpoints import checkpoint_at, fitting_weights, model_state
    from sg.runs.lifecycle import weights_sha256

    folder = RunFolder(path)
    record, current, finishes = folder.record(), folder.summary(), folder.finishes()
    if not record or not finishes:
        raise UsageError(f"{folder.path} holds no finished run.")
    if steps is None and current and current["status"] == "finished":
        steps = current["steps"]
    elif steps is None:
        steps = max(finishes)
        log.warning("The extension of %s is unfinished. This is its model after %d steps.", path, steps)
    if steps not in finishes:
        raise UsageError(
            f"{folder.path} finished after {' and '.join(map(str, finishes))} steps, not {steps}."
        )
    summary = finishes[steps]
    config: Any = SimpleNamespace(**record["config"])
    if data is None:
        data = build_data(config)
    if not data.fingerprint.endswith(record["data_fingerprint"]):
        raise UsageError(f"The run in {folder.path} was trained on other data than this {data.name}.")
    model = build_model(config, data).eval()

    checkpoint = checkpoint_at(folder, summary.get("best_step", steps))
    weights = model_state(folder, checkpoint)
    if config.injection["tied"] == "untie":
        untie_as_in(model, weights)
    with fitting_weights(folder):
        model.load_state_dict(weights)
    if weights_sha256(model) != summary["weights_sha256"]:
        raise UsageError(
            f"The checkpoint in {folder.path} is damaged: its weights are not those that were scored."
        )
    if "probe" in checkpoint:  # 0.1.0 stored only the weights
        attributes = PlainAttributes("cpu", model=model)
        attributes.load(checkpoint["python"]["attributes"])
        prober = Prober(data, config.train["batch_size"], torch.device("cpu"))
        with attributes.preserved():
            changed = prober.difference(checkpoint["probe"], model, {})
        if changed:
            raise UsageError(
                f"The model of {folder.path} cannot be rebuilt: {changed} is not what it was. Undo any "
                "edit to its code. State outside plain attributes needs get_extra_state and set_extra_state."
            )
    return Trained(model, data)
