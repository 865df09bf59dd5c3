"""Works out, from a trial pass, how a head at some activation can make the model's outputs."""

import math
import re
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from sg.partition.crossings import ancestors, nearest_weights
from sg.predictors.outputs import Layout, Output, results

# Steps that may follow a model's last function, and leave its range much as it is.
_AFTER_ENDING = re.compile(
    "(View|Squeeze|Unsqueeze|Transpose|Permute|Clone|ToCopy|UnsafeView|Split|Unbind|Select|Slice|Index|Clamp|Add)"
)
_TOLERANCE = 1e-2
# By autograd's node: the ending that has its range, for a part of a softmax's row too, and that range.
_RANGES = {
    **dict.fromkeys(("Sigmoid", "Softmax"), ("sigmoid", 0, 1)),
    **dict.fromkeys(("LogSigmoid", "LogSoftmax", "Log"), ("log_sigmoid", -math.inf, 0)),
    **dict.fromkeys(("Softplus", "Relu", "Abs", "Pow"), ("softplus", 0, math.inf)),
    "Tanh": ("tanh", -1, 1),
    "Exp": ("exp", 0, math.inf),
}


def feature_axis(activation: Tensor) -> int:
    """Channels first or features last? The nearest weights tell, unless both axes have their width."""
    if activation.ndim < 3:
        return -1
    for weight in nearest_weights(activation, 2):
        widths = weight.shape if weight.ndim == 2 else weight.shape[:1]
        first = weight.ndim != 2 and activation.shape[1] in widths
        if first != (activation.shape[-1] in widths) or (first and weight.ndim == activation.ndim):
            return 1 if first else -1
    return 1 if activation.ndim in (4, 5) else -1


def describe_outputs(activation: Tensor, axis: int, returned: Any) -> tuple[Output, ...]:
    """Those results that have a gradient, and rows that match the activation's."""
    every = list(enumerate(results(returned)))
    computed = [(index, each) for index, each in every if each.grad_fn is not None]
    if not computed or not activation.ndim:
        return ()
    index, first = computed[0]
    if 1 < len(computed) == len(every) - index and all(each.shape == first.shape for _, each in computed):
        views = len(computed)
        if views * len(first) == len(activation):
            whole = _describe(activation[: len(first)], axis, index, first)
            return () if whole is None else (replace(whole, parts=views),)
    return tuple(filter(None, (_describe(activation, axis, *each) for each in computed)))


def _describe(activation: Tensor, axis: int, index: int, result: Tensor) -> Output | None:
    shape = tuple(result.shape)
    positions = tuple(activation.shape[2:] if axis == 1 else activation.shape[1:-1])
    widths = {size for weight in nearest_weights(result, 2) for size in weight.shape}
    own_axis = _result_axis(result, positions)

    def output(layout: Layout, features: int | None = own_axis) -> Output:
        return Output(index, shape, layout, features, _ending(result, features))

    if not positions and result.ndim > 2:
        # Such as a timestep's embedding or a router's scores, which go beside the path to the output.
        if activation.grad_fn not in ancestors(result.grad_fn):
            return None
        if len(result) == len(activation) and _embeds_targets(activation, result):
            return output("attended")
    if len(result) != len(activation):
        is_reshaped = math.prod(shape[:-1]) == len(activation) * math.prod(positions) and result.ndim > 1
        return output("aligned", -1) if is_reshaped and (result.ndim == 2 or not positions) else None
    if result.ndim == 2 and shape[0] == shape[1] > 1 and shape[1] not in widths:
        return None  # a score for each pair of samples
    if positions and shape[1:] == positions and shape[-1] not in widths:
        return output("aligned", None)
    if not positions or result.ndim <= 2:
        return output("pooled", -1)
    own = output("attended").positions(shape)
    if len(own) == len(positions) and (len(own) > 1 or axis == 1 or own == positions):
        is_decoded = axis == -1 and _embeds_targets(activation, result)
        return output("attended" if is_decoded else "aligned")
    return output("attended")


def _result_axis(result: Tensor, positions: tuple[int, ...]) -> int:
    is_transposed = result.ndim == 3 and result.shape[2:] == positions != result.shape[1:2]
    if is_transposed and all(len(each) == result.shape[1] for each in nearest_weights(result, 1)):
        return 1
    return feature_axis(result)


def _embeds_targets(activation: Tensor, result: Tensor) -> bool:
    """Whether the output's vocabulary is embedded beside the activation's path, as by a decoder."""

    def embeddings(tensor: Tensor) -> set[Any]:
        nodes = ancestors(tensor.grad_fn) if tensor.grad_fn else ()
        return {node for node in nodes if node.name().startswith("EmbeddingBackward")}

    if activation.grad_fn not in ancestors(result.grad_fn):
        return False
    tables = (node.next_functions[0][0] for node in embeddings(result) - embeddings(activation))
    return any(len(getattr(table, "variable", ())) == result.shape[-1] for table in tables)


def _ending(result: Tensor, axis: int | None) -> str | None:
    """From the values, where they show it, and else from the last function whose range they keep to."""

    def is_near(values: Tensor, number: float) -> bool:
        return bool(((values - number).abs() < _TOLERANCE).all())

    node, values = result.grad_fn, result.detach().float()
    while node is not None and _AFTER_ENDING.match(node.name()):
        parents = [parent for parent, _ in node.next_functions if parent is not None]
        node = parents[0] if len(parents) == 1 else None
    name = "" if node is None else node.name().partition("Backward")[0]
    if axis is not None and result.ndim > 1 and result.shape[axis] > 1:
        if is_near(values.logsumexp(axis), 0):
            return "log_softmax"
        if name != "Sigmoid" and values.min() >= 0 and is_near(values.sum(axis), 1):
            return "softmax"
        if name == "Div" and is_near(torch.linalg.vector_norm(values, dim=axis), 1):
            return "normalize"
    ending, least, most = _RANGES.get(name, (None, 0, 0))
    return ending if least - _TOLERANCE <= values.min() and values.max() <= most + _TOLERANCE else None
