"""Splits a model that is not a Sequential, by way of its torch.fx or torch.export graph."""

import operator
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, fx, nn

from sg.errors import UsageError
from sg.partition.probe import fresh_copy
from sg.trees import TensorSlots, call_with, detached, map_tensors, tensors_in


def symbolic_pieces(model: nn.Module, cuts: Sequence[str], example: Any) -> list[nn.Module]:
    """Trace only the modules that contain a cut. All others run as they are."""
    paths = [f"model.{cut}" for cut in cuts]

    class Tracer(fx.Tracer):
        proxy_buffer_attributes = True

        def is_leaf_module(self, module: nn.Module, name: str) -> bool:
            return not any(path.startswith(f"{name}.") for path in paths)

    root = _Traceable(model, example, flatten=False)
    graph = Tracer().trace(root, concrete_args={"tensors": (fx.PH,) * len(tensors_in(example))})
    first, *rest = _partition(root, graph, paths)
    if any(each.grad_fn is not None for piece in (first, *rest) for each in piece.buffers()):
        raise UsageError("a value computed from the weights would become a constant")
    return [_Entry(first, example), *rest]


def export_pieces(model: nn.Module, cuts: Sequence[str], example: Any) -> list[nn.Module]:
    """Record every operation, for a model whose Python torch.fx cannot follow. Sizes may still vary."""
    tensors = tuple(tensor.clone() for tensor in tensors_in(example))
    sizes = tuple((torch.export.Dim.AUTO,) * tensor.ndim for tensor in tensors)
    root = _Traceable(model, example, flatten=True)
    exported = torch.export.export(root, (tensors,), dynamic_shapes=(sizes,), strict=False).module()
    for node in list(exported.graph.nodes):
        # These pin the example's dtypes, which autocast changes.
        if node.target is torch.ops.aten._assert_tensor_metadata.default:
            exported.graph.erase_node(node)
    first, *middle, last = _partition(exported, exported.graph, [f"model.{cut}" for cut in cuts])
    return [_Entry(first, example), *middle, _Exit(last, detached(call_with(model, fresh_copy(example))))]


def _all_slots(value: Any) -> TensorSlots:
    return TensorSlots(value, range(len(tensors_in(value))))


class _Traceable(nn.Module):
    def __init__(self, model: nn.Module, example: Any, flatten: bool) -> None:
        super().__init__()
        self.model = model
        self.inputs = _all_slots(example)
        self.flatten = flatten

    def forward(self, tensors: Sequence[Tensor]) -> Any:
        output = call_with(self.model, self.inputs.fill(tensors))
        return tuple(tensors_in(output)) if self.flatten else output


class _Entry(nn.Module):
    """Takes the model's own arguments. The graph holds the example's other values, so those are fixed."""

    def __init__(self, piece: nn.Module, example: Any) -> None:
        super().__init__()
        self.piece = piece
        self.keywords = list(example) if hasattr(example, "keys") else []
        self.form = call_with(self._arguments, map_tensors(lambda _: Tensor, example))

    def _arguments(self, *args: Any, **kwargs: Any) -> Any:
        return args, {key: kwargs[key] for key in self.keywords if key in kwargs} | kwargs

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        arguments = self._arguments(*args, **kwargs)
        if map_tensors(lambda _: Tensor, arguments) != self.form:
            raise UsageError("A traced model takes the example's arguments; only its tensors may differ.")
        return self.piece(tuple(tensors_in(arguments)))


class _Exit(nn.Module):
    """Puts the flat results back in the form of the model's own output."""

    def __init__(self, piece: nn.Module, output: Any) -> None:
        super().__init__()
        self.piece = piece
        self.output = _all_slots(map_tensors(lambda tensor: tensor.new_empty(0), output))

    def forward(self, value: Any) -> Any:
        return self.output.fill(self.piece(value))


def _partition(root: nn.Module, graph: fx.Graph, paths: Sequence[str]) -> list[nn.Module]:
    """Cut in program order. Each piece takes and returns a tuple of the values that are still needed."""
    nodes = [node for node in graph.nodes if node.op not in ("placeholder", "get_attr")]
    ends = [_end_of(nodes, path) for path in paths]
    position = {node: index for index, node in enumerate(nodes)}
    live = [node for node in graph.nodes if node.op == "placeholder"]
    pieces: list[nn.Module] = []
    for start, end in zip([0, *ends], [*ends, len(nodes)], strict=True):
        piece = fx.Graph()
        taken = piece.placeholder("value")
        copies = {
            node: piece.call_function(operator.getitem, (taken, index)) for index, node in enumerate(live)
        }
        for node in nodes[start:end]:
            for used in node.all_input_nodes:
                if used not in copies:
                    copies[used] = piece.node_copy(used)
            copies[node] = piece.node_copy(node, copies.__getitem__)
        if end < len(nodes):
            live = [
                node
                for node in (*live, *nodes[start:end])
                if any(position[each] >= end for each in node.users)
            ]
            piece.output(tuple(copies[node] for node in live))
        pieces.append(fx.GraphModule(root, piece))
    return pieces


def _end_of(nodes: Sequence[fx.Node], path: str) -> int:
    inside = [
        index
        for index, node in enumerate(nodes)
        if node.op != "output"
        and any(name == path for name, _ in node.meta.get("nn_module_stack", {}).values())
    ]
    if not inside:
        raise UsageError(f"'{path.removeprefix('model.')}' leaves no operation in the graph to cut after")
    return inside[-1] + 1
