"""One stage's tensors as a `torch.distributed.checkpoint`, which its rank writes and reads alone."""

import pickle
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from itertools import count
from pathlib import Path
from typing import Any

import torch
import torch.distributed.checkpoint as dcp
from torch import Tensor

from sg.engine.shards import Shard
from sg.errors import UsageError
from sg.trees import map_tensors


def write_tensors(folder: Path, shard: Shard) -> Shard:
    """Returns the outline: the shard with meta tensors in the places of those that were written."""
    tensors: dict[str, Tensor] = {}

    def form(name: str, tensor: Tensor) -> Tensor:
        tensors[name] = tensor.detach()
        return torch.empty_like(tensor, device="meta")

    outline = _map_named(form, shard)
    with _one_process():
        dcp.save(tensors, storage_writer=dcp.FileSystemWriter(folder), no_dist=True)
    return outline


def read_tensors(folder: Path, outline: Shard) -> Shard:
    tensors: dict[str, Tensor] = {}

    def empty(name: str, form: Tensor) -> Tensor:
        tensors[name] = torch.empty_like(form, device="cpu")
        return tensors[name]

    shard = _map_named(empty, outline)
    with _one_process():
        dcp.load(tensors, storage_reader=_Reader(folder), no_dist=True)
    return shard


def _map_named(function: Callable[[str, Tensor], Tensor], shard: Shard) -> Shard:
    """A weight has the name that the model gives it, and the other dense tensors are numbered."""

    def mapped(prefix: str, value: Any) -> Any:
        numbers = count()

        def visit(tensor: Tensor) -> Tensor:
            name = prefix if isinstance(value, Tensor) else f"{prefix}.{next(numbers)}"
            # Sparse ones stay in the outline, and so do expanded ones, whose strides would be lost.
            is_dense = tensor.layout is torch.strided and tensor.numel() and all(tensor.stride())
            return function(name, tensor) if is_dense else tensor

        return map_tensors(visit, value)

    model = {name: mapped(f"model.{name}", value) for name, value in shard["model"].items()}
    return {"model": model, **({"stage": mapped("stage", shard["stage"])} if "stage" in shard else {})}


@contextmanager
def _one_process() -> Iterator[None]:
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "torch.distributed is (disabled|unavailable)")
        try:
            yield
        except dcp.CheckpointException as error:  # which is no Exception, and hides a full disk
            raise next(iter(error.failures.values()))[0] from None


class _MetadataUnpickler(pickle.Unpickler):
    """Makes only the records of which a checkpoint's metadata consists."""

    def find_class(self, module: str, name: str) -> Any:
        if module.startswith(("torch", "pathlib")) and "." not in name:
            found = super().find_class(module, name)
            home = getattr(found, "__module__", "")
            is_record = isinstance(found, type) and home == dcp.Metadata.__module__
            others = "Size", "_get_layout", "_StorageInfo", "PosixPath", "WindowsPath"
            if is_record or isinstance(found, torch.dtype) or name in others:
                return found
        raise UsageError(f"A checkpoint's metadata names {module}.{name}, which has no place there.")


class _Reader(dcp.FileSystemReader):
    def read_metadata(self, *args: Any, **kwargs: Any) -> Any:
        with Path(self.path, ".metadata").open("rb") as file:
            return _MetadataUnpickler(file).load()
