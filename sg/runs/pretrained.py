"""A finished run's `transformers` model, as a folder for `from_pretrained`."""

import shutil
from copy import deepcopy
from pathlib import Path
from typing import Any


def is_from_transformers(model: Any) -> bool:
    return any(kind.__name__ == "PreTrainedModel" for kind in type(model).__mro__)


def write_pretrained(model: Any, tokenizer: Any, folder: Path) -> None:
    """The folder appears only once it is whole."""
    unfinished = folder.with_name(f".{folder.name}")
    shutil.rmtree(unfinished, ignore_errors=True)
    model.save_pretrained(unfinished)
    config = deepcopy(model.config)
    config.use_cache = True  # it was off only for training
    config.save_pretrained(unfinished)
    if tokenizer is not None:
        tokenizer.save_pretrained(unfinished)
    shutil.rmtree(folder, ignore_errors=True)
    unfinished.rename(folder)
