"""Keeps the user's own loop from getting the predictors' updates wrong."""

from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from torch import Tensor, nn
from torch.optim import Optimizer
from torch.utils.weak import WeakIdKeyDictionary

from sg.errors import UsageError
from sg.trees import map_tensors

_PATIENCE, _MOST_PASSES = 10, 1000
_HOOKED = WeakIdKeyDictionary()


class PredictorGradient(Tensor):
    """A predictor's `.grad`. It adds nothing to a total norm that `clip_grad_norm_` takes with the model's.

    That norm would otherwise shrink the model's step. Predictors that are clipped alone have their own norm.
    """

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        plain, keywords = map_tensors(_as_plain, (args, kwargs or {}))
        result, name = function(*plain, **keywords), getattr(function, "__name__", "")
        # The norms keep the class until `clip_grad_norm_` stacks them.
        if name in ("linalg_vector_norm", "to") and not result.ndim:
            return result.as_subclass(cls)
        if name.endswith("foreach_norm"):
            return [
                norm.as_subclass(cls) if type(each) is cls else norm
                for each, norm in zip(args[0], result, strict=True)
            ]
        if name == "stack" and result.ndim == 1 and any(type(each) is not cls for each in args[0]):
            return result * result.new_tensor([type(each) is not cls for each in args[0]])
        return args[0] if args and result is plain[0] else result


def _as_plain(tensor: Tensor) -> Tensor:
    return tensor.as_subclass(Tensor) if type(tensor) is PredictorGradient else tensor


def keep_out_of_clipping(parameters: Iterable[Tensor]) -> None:
    """Call it for each pass, since a copy of a parameter has lost its hooks."""
    for parameter in parameters:
        if isinstance(parameter, nn.Parameter) and parameter not in _HOOKED:
            parameter.register_post_accumulate_grad_hook(_mark)
            _HOOKED[parameter] = True


def _mark(parameter: Tensor) -> None:
    if type(parameter.grad) is Tensor and not parameter.grad.is_sparse:
        parameter.grad = parameter.grad.as_subclass(PredictorGradient)


class UpdateCheck:
    """Refuses a loop that updates the model and never the predictors. It stops looking once they change."""

    def __init__(self) -> None:
        self._passes, self._updates = 0, Counter[str]()
        self._model: list[float] | None = None
        self._predictors: dict[str, list[float]] = {}
        self._moved: set[str] = set()

    def look(self, model: nn.Module, predictors: Mapping[str, tuple[nn.Module, Tensor]]) -> None:
        """`predictors` are those, by cut, that have had a target, each with its latest error."""
        waiting = {cut: each for cut, each in predictors.items() if cut not in self._moved}
        if not waiting or self._passes > _MOST_PASSES:
            return
        before, self._model = self._model, _sums(model, last=4)
        self._passes += 1
        for cut, (predictor, error) in waiting.items():
            # Among predictors that start at zero, the first target that is not takes a step for each cut.
            self._updates[cut] += before is not None and before != self._model and bool(error > 0)
            sums = _sums(predictor)
            if not sums or sums != self._predictors.setdefault(cut, sums):
                self._moved.add(cut)
            elif self._updates[cut] > _PATIENCE:
                raise UsageError(
                    f"The model has had {_PATIENCE} updates and the predictor at cut '{cut}' none. Give the "
                    "optimiser net.parameters(), or net.predictors.parameters() one of their own. To keep "
                    "them fixed, call net.predictors.requires_grad_(False)."
                )


def _sums(module: nn.Module, last: int = 0) -> list[float]:
    trained = [each for each in module.parameters() if each.requires_grad]
    return [each.detach().double().norm().item() for each in trained[-last:]]


class OwnOptimizer(nn.Module):
    """Steps a predictor that brings its own optimiser. It is a module so that `state_dict` saves it."""

    def __init__(self, optimizer: Optimizer, schedule: Callable[[int], float] | None) -> None:
        super().__init__()
        self.optimizer, self.schedule, self.steps = optimizer, schedule, 0
        self.rates = [group["lr"] for group in optimizer.param_groups]

    def step(self, parameters: Sequence[Tensor], gradients: Sequence[Tensor | None]) -> None:
        for group, rate in zip(self.optimizer.param_groups, self.rates, strict=True) if self.schedule else ():
            group["lr"] = rate * self.schedule(self.steps)  # type: ignore[misc]
        for parameter, gradient in zip(parameters, gradients, strict=True):
            parameter.grad = gradient
        self.optimizer.step()
        self.optimizer.zero_grad()
        self.steps += 1

    def get_extra_state(self) -> dict[str, Any]:
        return {"optimizer": self.optimizer.state_dict(), "steps": self.steps}

    def set_extra_state(self, state: dict[str, Any]) -> None:
        self.optimizer.load_state_dict(state["optimizer"])
        self.steps = state["steps"]
