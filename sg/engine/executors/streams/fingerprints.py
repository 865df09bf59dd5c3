"""What a graph bakes in, as values that can be compared."""

from collections.abc import Iterator, Mapping
from typing import Any

from torch import Tensor, nn

from sg.engine.executors.forms import PLAIN
from sg.methods.base import Worker

HOOKS = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")
_MODULE_INTERNALS = set(vars(nn.Module())) - {"training", "_parameters", "_buffers", "_modules", *HOOKS}


class PythonState:
    """A stage's attributes at one moment. Objects are known by identity, so it keeps them alive."""

    def __init__(self, worker: Worker) -> None:
        self._alive: list[Any] = []
        self._values = {
            (holder, name): self._fingerprint(value)
            for holder, attributes in _holders(worker)
            for name, value in attributes.items()
            if name not in _MODULE_INTERNALS
        }

    def difference(self, later: "PythonState") -> str | None:
        """The name of an attribute that has changed."""
        ours, theirs = self._values, later._values
        if ours == theirs:
            return None
        return ".".join(next(key for key in (*theirs, *ours) if ours.get(key, ...) != theirs.get(key, ...)))

    def _fingerprint(self, value: Any) -> Any:
        if isinstance(value, PLAIN):
            return value
        if isinstance(value, dict):
            return {key: self._fingerprint(item) for key, item in value.items()} if value else ()
        if isinstance(value, (tuple, list)):
            return [self._fingerprint(item) for item in value]
        self._alive.append(value)
        if isinstance(value, Tensor) and not value.is_sparse:
            return id(value), value.data_ptr(), value.requires_grad
        return (id(value),)


def _holders(worker: Worker) -> Iterator[tuple[str, Mapping[str, Any]]]:
    yield "worker", vars(worker)
    yield "stage", vars(worker.stage)
    yield "loss", getattr(worker.stage.loss, "__dict__", {})
    for part in worker.stage.parts:
        for path, module in part.module.named_modules():
            yield f"{part.name}/{path} ({type(module).__name__})", vars(module)
        if optimizer := part.learner.optimizer:
            state = list(optimizer.state.values())
            yield f"{part.name}/optimiser", {"state": state, "param_groups": optimizer.param_groups}
