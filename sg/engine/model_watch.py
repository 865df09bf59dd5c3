"""Notices changes to a model that its stages and their optimisers would not follow."""

from torch import nn

from sg.errors import UsageError


class ModelWatch:
    def __init__(self, model: nn.Module) -> None:
        self._model = model
        self._modes = {module: module.training for module in model.modules()}
        self._forms = self._parameter_forms()

    def require_same_layers(self) -> None:
        if list(self._model.modules()) != list(self._modes) or self._parameter_forms() != self._forms:
            raise UsageError(
                "Layers or parameters were replaced, converted, frozen or thawed after the engine was made. "
                "Make a new engine."
            )

    def ready_to_train(self) -> None:
        """Undo a `model.eval()`, keeping the parts that were held in eval mode before it."""
        self.require_same_layers()
        if not self._model.training:
            for module, mode in self._modes.items():
                module.training = mode
        self._modes = {module: module.training for module in self._modes}

    def _parameter_forms(self) -> dict[nn.Parameter, tuple[object, ...]]:
        return {each: (each.requires_grad, each.dtype, each.stride()) for each in self._model.parameters()}
