"""Notices changes to a model that its stages and their optimisers would not follow."""

from collections.abc import Sequence

from torch import fx, nn

from sg.errors import UsageError


class ModelWatch:
    def __init__(self, model: nn.Module, pieces: Sequence[nn.Module]) -> None:
        self._model = model
        self._modes = {module: module.training for module in model.modules()}
        kept = {module for piece in pieces for module in piece.modules()}
        traced = any(isinstance(module, fx.GraphModule) for module in kept - set(self._modes))
        # A graph holds the branches that a module's mode chose when it was traced.
        self._traced_modes = {each: mode for each, mode in self._modes.items() if traced and each not in kept}
        self._forms = self._parameter_forms()

    def ready_to_train(self) -> None:
        """Undo a `model.eval()`, keeping the parts that were held in eval mode before it."""
        if list(self._model.modules()) != list(self._modes) or self._parameter_forms() != self._forms:
            raise UsageError(
                "Layers or parameters were replaced, converted, frozen or thawed after the engine was made. "
                "Make a new engine."
            )
        if not self._model.training:
            for module, mode in self._modes.items():
                module.training = mode
        if any(module.training != mode for module, mode in self._traced_modes.items()):
            raise UsageError("A layer changed between train and eval mode after tracing. Make a new engine.")
        self._modes = {module: module.training for module in self._modes}

    def _parameter_forms(self) -> dict[nn.Parameter, tuple[object, ...]]:
        return {each: (each.requires_grad, each.dtype, each.stride()) for each in self._model.parameters()}
