"""A finished run's model, for use and for analysis."""

from pathlib import Path
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any, NamedTuple

from sg.errors import UsageError
from sg.runs.folder import RunFolder
from sg.runs.storage import require_format

if TYPE_CHECKING:
    from torch import nn

    from sg.data import Data


class Trained(NamedTuple):
    model: "nn.Module"
    data: "Data"


def load_trained(path: str | Path, data: "Data | None" = None) -> Trained:
    """The model, on the CPU and in evaluation mode, and the data that it was trained on. Writes nothing.

    Give `data` if it is already loaded, or is no longer where the run found it.
    """
    # Importing sg.runs must not import torch.
    import torch

    from sg.runs.assembly import build_data, build_model
    from sg.runs.lifecycle import weights_sha256

    folder = RunFolder(path)
    record, summary = folder.record(), folder.summary()
    if not record or not summary or summary["status"] != "finished":
        raise UsageError(f"{folder.path} holds no finished run.")
    config: Any = SimpleNamespace(**record["config"])
    if data is None:
        data = build_data(config)
    if not data.fingerprint.endswith(record["data_fingerprint"]):
        raise UsageError(f"The run in {folder.path} was trained on other data than this {data.name}.")
    model = build_model(config, data)

    file = folder.path / "checkpoints" / f"step-{summary['steps']}.pt"
    try:
        checkpoint = torch.load(file, map_location="cpu", weights_only=True)
    except Exception as error:  # what torch.load raises depends on which byte is wrong
        raise UsageError(f"{file} is missing or damaged: {error}") from error
    require_format(checkpoint, file)
    model.load_state_dict(checkpoint["engine"]["model"])
    if weights_sha256(model) != summary["weights_sha256"]:
        raise UsageError(f"{file} is damaged: its weights are not those that the run finished with.")
    return Trained(model.eval(), data)
