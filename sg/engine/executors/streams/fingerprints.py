"""What a graph bakes in, as values that can be compared."""

from collections.abc import Iterator, Mapping
from typing import Any

from torch import Tensor, nn

from sg.engine.executors.cpu_graphs.reach import Reach, Unrecordable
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
        self._injector = worker.stage.injector
        self._hooks: Reach | None = None
        self._unwatchable: str | None = None
        try:
            self._hooks = Reach([self._injector]) if self._injector.has_hooks else None
        except Unrecordable as error:
            self._unwatchable = f"an injector's hook ({error})"

    def hooks_changed(self) -> bool:
        """A hook that cannot be watched always counts as changed."""
        return self._injector.has_hooks if self._hooks is None else not self._hooks.unchanged()

    def difference(self, later: "PythonState") -> str | None:
        """The name of an attribute that has changed."""
        if self.hooks_changed():
            return self._unwatchable or "an injector's hook, or what it reads"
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
            yield f"{part.name}/parameters", {"hooks": part.learner.has_parameter_hooks}
            yield f"{part.name}/optimiser", {"state": state, "param_groups": optimizer.param_groups}
