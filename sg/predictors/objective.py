"""The user's loss, as a function of what a head gives in place of the model's output."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from sg.errors import UsageError
from sg.losses import IGNORED_LABEL, Loss, default_loss, task_loss
from sg.predictors.outputs import Output, result_positions
from sg.predictors.side_inputs import SideInputs
from sg.python_state import PythonState, kept_python_state
from sg.trees import TensorSlots, map_tensors, tensors_in

LABELS = "sg/labels"
"""The labels' name among a batch's tensors."""
NO_HEAD = (
    "The loss sends no gradient to an output that a head can stand in for. Compute it from the model's "
    "output, not inside the model, or use predictor='mlp'."
)
_SAMPLED_NUMBERS, _LEAST_SAMPLED_ROWS = 2**14, 8


class OwnLoss(NamedTuple):
    """A scalar in the model's output that is the default loss of its first result and the tensor `name`."""

    position: int
    name: str
    shifted: bool

    def __call__(self, result: Tensor, batch: Mapping[str, Tensor]) -> Tensor:
        return default_loss(result, self.labels(batch))

    def labels(self, batch: Mapping[str, Tensor]) -> Tensor:
        labels = batch[self.name]
        return F.pad(labels[:, 1:], (0, 1), value=IGNORED_LABEL) if self.shifted else labels


class Objective:
    """A loss, and what one call showed about it. `output` comes from the model, and has its graph.

    With `any_factor`, the model's own loss may be a multiple of the default one, which the caller measures.
    """

    def __init__(
        self, loss: Loss, output: Any, labels: Any, inputs: SideInputs, any_factor: bool = False
    ) -> None:
        self.loss = loss
        copy = map_tensors(lambda each: each.detach().requires_grad_(each.requires_grad), output)
        tensors, reads = tensors_in(copy), _Reads()
        with kept_python_state([loss]), torch.enable_grad():
            state = PythonState([[loss]])
            versions = state.versions()
            with reads:
                value = task_loss(loss, copy, labels)
            self.has_state = bool(state.update() or state.written_since(versions))
            """Whether a call changes something. The heads' calls are then taken back."""
            self.weights = [each for each in reads.tensors.values() if _is_trained(each)]
            """The parameters that it reads: its own, the model's, or those in the output."""
            returned = (
                each
                for each, twin in zip(tensors_in(output), tensors, strict=True)
                if id(twin) in reads.tensors
            )
            self.weights += filter(_is_trained, returned)
            leaves = [each for each in tensors if each.requires_grad]
            pairs = zip(leaves, _gradients(value, leaves), strict=True)
            used = {id(leaf) for leaf, gradient in pairs if gradient is not None}
            # State and weights would have changed by the time that a late backward pass read them.
            self.has_curvature = not (self.has_state or self.weights) and _has_curvature(value, leaves)
            """Whether a critic can differentiate it twice."""
        self.used = [position for position, each in enumerate(tensors) if id(each) in used]
        """The positions among the output's tensors to which it sends a gradient."""
        self.read = [
            place for place, each in enumerate(tensors) if id(each) in reads.tensors or each is value
        ]
        self.returned_weights = [each for each in tensors_in(output) if isinstance(each, nn.Parameter)]
        self.own_loss = _find_own_loss(output, self.used, batch_tensors(labels, inputs), any_factor)
        self.handed_on = {
            position: name
            for position, each in enumerate(tensors_in(output))
            for name, given in inputs.items()
            if each.is_set_to(given)
        }
        """The inputs that the model returns as they are."""

    def can_use(self, made: Sequence[int]) -> bool:
        """Whether a head that makes the tensors at these positions would get a gradient."""
        return bool(made) and (self.own_loss is not None or not set(made).isdisjoint(self.used))

    def undone(self) -> AbstractContextManager[Any]:
        return kept_python_state([self.loss]) if self.has_state else ExitStack()


def batch_tensors(labels: Any, inputs: SideInputs) -> dict[str, Tensor]:
    return {f"{LABELS}/{index}": each for index, each in enumerate(tensors_in(labels))} | dict(inputs)


def made(positions: Sequence[int], outputs: Sequence[Output]) -> list[int]:
    """Of the `positions` of an output's results, those that a head makes."""
    return [positions[each.index + part] for each in outputs for part in range(each.parts)]


class BatchLoss:
    """The loss on one batch, for the heads of one cut.

    `template` is the model's output with no graph, whose results lie at `positions`. `sizes_of` gives an
    output's positions for this batch, if it knows them. `copies` stand in for the objective's weights.
    """

    def __init__(
        self,
        objective: Objective,
        template: Any,
        positions: Sequence[int],
        sizes_of: Callable[[Output], tuple[int, ...] | None],
        labels: Any,
        inputs: SideInputs,
        copies: Sequence[Tensor],
    ) -> None:
        self.objective, self.template, self.positions, self.sizes_of = (
            objective,
            template,
            positions,
            sizes_of,
        )
        self.labels, self.batch, self.copies = labels, batch_tensors(labels, inputs), copies
        self.weight: Tensor | None = None
        """How much one sample or token counts, as the first call of `differentiate` showed."""
        self.own_factor: Tensor | float = 1.0
        """The model's own loss over the default one."""
        self.has_plain_labels = True
        """Whether the labels are a class or a target for each row of the first output."""

    def differentiate(
        self, outputs: Sequence[Output], rows: Sequence[Tensor], create_graph: bool = False
    ) -> tuple[Tensor, list[Tensor | None]]:
        """The loss of a head's `rows`, one tensor for each of `outputs`, and its gradients for those."""
        objective = self.objective
        slots = TensorSlots(self.template, self._slots(outputs))
        finished = [
            result
            for each, own in zip(outputs, rows, strict=True)
            for result in each.finished(own, self.sizes_of(each))
        ]
        finished = [each.to(like.dtype) for each, like in zip(finished, slots.tensors, strict=False)]
        with objective.undone(), _reading(objective.weights, self.copies):
            # Copies, since a loss may overwrite the output.
            given = finished if objective.loss is default_loss else [each.clone() for each in finished]
            own = (
                []
                if objective.own_loss is None
                else [objective.own_loss(finished[0], self.batch) * self.own_factor]
            )
            value = task_loss(objective.loss, slots.fill([*given, *own]), self.labels)
            found = _gradients(value, [*rows, *finished], create_graph)
        if self.weight is None:
            self.weight = self._weight(outputs, finished, found[len(rows) :])
        # A mean over no labels is NaN, and so is its second derivative.
        counts = self.weight != 0
        for each in rows if create_graph else ():
            each.register_hook(lambda gradient: gradient if gradient is None else gradient.where(counts, 0))
        return value.where(counts | value.isfinite(), 0), found[: len(rows)]

    def _slots(self, outputs: Sequence[Output]) -> list[int]:
        slots = made(self.positions, outputs)
        return slots if self.objective.own_loss is None else [*slots, self.objective.own_loss.position]

    @torch.no_grad()
    def _weight(
        self, outputs: Sequence[Output], finished: Sequence[Tensor], gradients: Sequence[Tensor | None]
    ) -> Tensor:
        owners = [each for each in outputs for _ in range(each.parts)]
        own_loss = self.objective.own_loss
        labels = self.labels if own_loss is None else own_loss.labels(self.batch)
        self.has_plain_labels = any(_label_kinds(owners[0], finished[0], labels))
        weights = [
            term_weight(owner, result, gradient, labels)
            for owner, result, gradient in zip(owners, finished, gradients, strict=True)
            if gradient is not None
        ]
        if not weights:
            raise UsageError(NO_HEAD)
        return weights[0] if len(weights) == 1 else torch.stack(weights).amax()


def term_weight(output: Output, result: Tensor, gradient: Tensor, labels: Any) -> Tensor:
    """The unit in which predictors work: 1/n for a mean of n terms, times any factor on the loss.

    It is the size of the gradient at `result` over that of one term of the default loss or, where the labels
    do not fit that, over 1. It weighs a predictor's error, and never changes the SG of a given critic.
    """
    dtype = torch.promote_types(result.dtype, torch.float32)

    def as_rows(tensor: Tensor) -> Tensor:
        return (tensor.movedim(1, -1) if output.feature_axis == 1 else tensor).reshape(-1, output.width)

    gradient, rows = as_rows(gradient).to(dtype), as_rows(result)
    sizes = torch.linalg.vector_norm(gradient, dim=1)
    is_target, is_class = _label_kinds(output, result, labels)
    if not (is_target or is_class):
        return sizes.norm() / sizes.count_nonzero().clamp_min(1).to(dtype).sqrt()
    # The steepest rows, which the loss counts if it counts any, and where rounding matters least.
    sizes, chosen = sizes.topk(min(len(rows), max(_SAMPLED_NUMBERS // output.width, _LEAST_SAMPLED_ROWS)))
    rows = rows.index_select(0, chosen).to(dtype)
    if is_target:
        targets = as_rows(labels.reshape(result.shape)).index_select(0, chosen)
        plain = (rows - targets) * (2 / output.width)
    else:
        classes = labels.flatten().index_select(0, chosen).long().clamp(0, output.width - 1).unsqueeze(1)
        right = torch.zeros_like(rows).scatter_(1, classes, 1.0)
        plain = right if output.ending == "log_softmax" else rows.softmax(1) - right
    size = torch.linalg.vector_norm(plain.where(sizes.unsqueeze(1) != 0, 0))
    return sizes.norm() / size.where(size != 0, 1)


def _label_kinds(output: Output, result: Tensor, labels: Any) -> tuple[bool, bool]:
    """Whether the labels are a target for each number of `result`, and whether a class for each row."""
    if not isinstance(labels, Tensor):
        return False, False
    if labels.is_floating_point():
        return labels.numel() == result.numel(), False
    return False, output.width > 1 and labels.numel() * output.width == result.numel()


def _is_trained(tensor: Tensor) -> bool:
    return isinstance(tensor, nn.Parameter) and tensor.requires_grad


def _gradients(value: Tensor, leaves: Sequence[Tensor], create_graph: bool = False) -> list[Tensor | None]:
    if not (leaves and isinstance(value, Tensor) and value.requires_grad):
        return [None] * len(leaves)
    return list(torch.autograd.grad(value, leaves, None, True, create_graph, allow_unused=True))


def _has_curvature(value: Tensor, leaves: Sequence[Tensor]) -> bool:
    """PyTorch has no second derivative of some losses, such as CTC."""
    try:
        for gradient in _gradients(value, leaves, create_graph=True):
            _gradients(value if gradient is None else gradient.sum(), leaves)
    except RuntimeError:
        return False
    return True


def _find_own_loss(
    output: Any, used: Sequence[int], batch: Mapping[str, Tensor], any_factor: bool
) -> OwnLoss | None:
    """The first candidate whose gradient is that of a scalar which the loss uses."""
    tensors = tensors_in(output)
    for result in [tensors[position] for position in result_positions(output)[:1]]:
        for position in (each for each in used if not tensors[each].ndim and result.requires_grad):
            with torch.enable_grad():
                (true,) = _gradients(tensors[position], [result])
            if true is None:
                continue
            leaf, misfits = result.detach().requires_grad_(), {}
            for name, tensor in batch.items():
                for shifted in (False, True)[: 1 + (tensor.ndim == 2)]:
                    candidate = OwnLoss(position, name, shifted)
                    if _fits(candidate.labels(batch), result):
                        with torch.enable_grad():
                            (ours,) = torch.autograd.grad(candidate(leaf, batch), leaf)
                        ours = ours * (true.norm() / ours.norm()) if any_factor else ours
                        misfits[candidate] = float((ours - true).norm() / true.norm())
            # By name first, since an example with no padding cannot tell `labels` from `input_ids`.
            for candidate in sorted(misfits, key=lambda each: "label" not in each.name):
                if misfits[candidate] < 0.02:
                    return candidate
    return None


def _fits(labels: Tensor, result: Tensor) -> bool:
    if labels.is_floating_point():
        return labels.squeeze().shape == result.squeeze().shape
    if labels.shape != result.shape[:-1] or result.shape[-1] == 1:
        return False
    return bool(((labels == IGNORED_LABEL) | ((labels >= 0) & (labels < result.shape[-1]))).all())


class _Reads(TorchFunctionMode):
    """Notes each tensor that is given to PyTorch."""

    def __init__(self) -> None:
        super().__init__()
        self.tensors: dict[int, Tensor] = {}

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.tensors |= {id(each): each for each in tensors_in((args, kwargs))}
        return function(*args, **(kwargs or {}))


class _Replacing(TorchFunctionMode):
    """Gives PyTorch other tensors in place of some, in this thread only."""

    def __init__(self, replacements: Mapping[int, Tensor]) -> None:
        super().__init__()
        self.replacements = replacements

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        args, kwargs = map_tensors(lambda each: self.replacements.get(id(each), each), (args, kwargs or {}))
        return function(*args, **kwargs)


@contextmanager
def _reading(weights: Sequence[Tensor], copies: Sequence[Tensor]) -> Iterator[None]:
    with _Replacing(dict(zip(map(id, weights), copies, strict=True))) if weights else ExitStack():
        yield
