"""The private and deprecated names of PyTorch that sg uses, which any release may drop or change.

They are grouped into features. A feature is tried once on tiny tensors before it is used, so a loss shows
at set-up and not in mid-run. Callers then take the plain path or, where there is none, call `require`.
"""

import pkgutil
import sys
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from types import FunctionType
from typing import TYPE_CHECKING, Any, NoReturn

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from sg.errors import UsageError

NAMES: list[str] = []
"""Every name that is used here: `module:attribute`, or an attribute of some object."""


def _find(name: str) -> Any:
    """What has that name, or else a function that raises, so that importing sg never fails on it."""
    NAMES.append(name)

    def missing(*args: Any, **kwargs: Any) -> NoReturn:
        raise AttributeError(f"{name.replace(':', '.')} is missing")

    try:
        return pkgutil.resolve_name(name)
    except (ImportError, AttributeError):
        return missing


@dataclass
class Feature:
    purpose: str
    trial: Callable[[], bool]

    @cached_property
    def obstacle(self) -> str | None:
        """Why this PyTorch cannot do it, or None."""
        try:
            with torch.inference_mode(False), torch.enable_grad():
                if self.trial():
                    return None
            cause = "its private interface has changed"
        except Exception as error:  # a changed call may fail in any way
            cause = str(error).strip().partition("\n")[0]
        return f"sg cannot {self.purpose} with torch {torch.__version__} ({cause})"

    def require(self) -> None:
        if self.obstacle:
            raise UsageError(f"{self.obstacle}. Upgrade sg, or install an earlier PyTorch.")


def _ones(*shape: int) -> Tensor:
    return torch.ones(shape, dtype=torch.float32, device="cpu")


# Dispatch modes

if TYPE_CHECKING:
    from torch.utils._python_dispatch import TorchDispatchMode as TorchDispatchMode
else:
    TorchDispatchMode = _find("torch.utils._python_dispatch:TorchDispatchMode")
    if not isinstance(TorchDispatchMode, type):
        # This public module imports the class from wherever it lives.
        from torch.utils.flop_counter import TorchDispatchMode


# Adam's kernel

fused_adam = _find("torch:_fused_adam_")
fused_adamw = _find("torch:_fused_adamw_")
below_autograd = _find("torch._C:_AutoDispatchBelowAutograd")
_global_pre_hooks = _find("torch.optim.optimizer:_global_optimizer_pre_hooks")
_global_post_hooks = _find("torch.optim.optimizer:_global_optimizer_post_hooks")
NAMES += ["_optimizer_step_pre_hooks", "_optimizer_step_post_hooks"]


def _step_hooks(optimizer: Optimizer) -> tuple[Any, ...]:
    own = optimizer._optimizer_step_pre_hooks, optimizer._optimizer_step_post_hooks
    return *own, _global_pre_hooks, _global_post_hooks


def has_step_hooks(optimizer: Optimizer) -> bool:
    return any(_step_hooks(optimizer))


def _try_adam() -> bool:
    settings = {"beta1": 0.0, "beta2": 0.0, "weight_decay": 0.0, "eps": 0.0, "amsgrad": False}
    weight = _ones(1)
    for kernel in (fused_adam, fused_adamw):
        with below_autograd():
            kernel(
                [weight],
                [_ones(1)],
                [_ones(1)],
                [_ones(1)],
                [],
                [_ones()],
                lr=0.25,
                maximize=False,
                **settings,
            )
    tables = _step_hooks(torch.optim.Adam([weight]))
    return weight.item() == 0.5 and all(isinstance(table, dict) for table in tables)


DIRECT_ADAM = Feature("call Adam's kernel directly", _try_adam)


# One call for a list of tensors

_foreach = {
    "norm": _find("torch:_foreach_norm"),
    "mul": _find("torch:_foreach_mul"),
    "add_": _find("torch:_foreach_add_"),
    "zero_": _find("torch:_foreach_zero_"),
}


def _try_foreach() -> bool:
    tensors = _foreach["mul"]([_ones(4)], _ones())
    _foreach["zero_"](tensors)
    _foreach["add_"](tensors, [_ones(4)], alpha=2)
    return _foreach["norm"](tensors)[0].item() == 4


FOREACH = Feature("work on a list of tensors in one call", _try_foreach)


def for_each(method: str, tensors: Sequence[Tensor], *others: Any, **keywords: Any) -> Sequence[Tensor]:
    """A method of each tensor. Of `others`, a list has an entry for each."""
    if not FOREACH.obstacle:
        return _foreach[method](tensors, *others, **keywords)
    columns = [other if isinstance(other, list) else [other] * len(tensors) for other in others]
    return [getattr(Tensor, method)(*row, **keywords) for row in zip(tensors, *columns, strict=True)]


# oneDNN

_linear_pointwise = _find("torch:ops.mkldnn._linear_pointwise")
top_saved_tensors_hooks = _find("torch._C:_autograd._top_saved_tensors_default_hooks")


def onednn_linear(inputs: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    return _linear_pointwise(inputs, weight, bias, "none", [], "")


def _try_onednn() -> bool:
    with torch.autograd.graph.saved_tensors_hooks(Tensor.detach, Tensor.clone):
        sees_hooks = top_saved_tensors_hooks(False)[1] is Tensor.clone
    return sees_hooks and onednn_linear(_ones(1, 2), _ones(1, 2), _ones(1)).item() == 3


ONEDNN = Feature("use oneDNN's matrix product", _try_onednn)


# CPU graphs

is_zero_tensor = _find("torch:Tensor._is_zerotensor")
_global_forward_hooks = _find("torch.nn.modules.module:_global_forward_hooks")
_Graph = _find("torch._C:Graph")
_tensor_type = _find("torch._C:TensorType.get")
_tensor_list_type = _find("torch._C:ListType.ofTensors")
_OptionalType = _find("torch._C:OptionalType")
_function_from_graph = _find("torch._C:_create_function_from_graph")
_below_views = _find("torch._C:_AutoDispatchBelowADInplaceOrView")
_without_autocast = _find("torch._C:_DisableAutocast")
_optimized_execution = _find("torch.jit:optimized_execution")
NAMES += ["addInput", "setType", "insertNode", "insertConstant", "registerOutput"]


def global_module_hooks() -> list[Any]:
    """The tables of the hooks that apply to every module."""
    return [table for name, table in vars(nn.modules.module).items() if name.endswith("_hooks")]


class ScriptGraph:
    """A TorchScript graph of ATen calls. Its methods take and return the graph's values."""

    def __init__(self) -> None:
        self._graph = _Graph()

    def input(self) -> Any:
        return self._graph.addInput().setType(_tensor_type())

    def constant(self, value: Any) -> Any:
        return self._graph.insertConstant(value)

    def call(self, kernel: Any, inputs: Sequence[Any]) -> list[Any]:
        return self._node(kernel._schema.name, inputs, [each.type for each in kernel._schema.returns])

    def pack(self, items: Sequence[Any], kind: Any) -> Any:
        """A list, for an argument whose type in the schema is `kind`."""
        kind = kind.getElementType() if isinstance(kind, _OptionalType) else kind
        return self._node("prim::ListConstruct", items, [kind])[0]

    def unpack(self, tensors: Any, count: int) -> list[Any]:
        return self._node("prim::ListUnpack", [tensors], [_tensor_type()] * count)

    def function(self, outputs: Sequence[Any]) -> Callable[..., Sequence[Tensor]]:
        """From the inputs to `outputs`, with no autograd, autocast or optimisation."""
        self._graph.registerOutput(self.pack(outputs, _tensor_list_type()))
        function = _function_from_graph("kernels", self._graph)
        # Found now, since a step that has begun cannot go back to running eagerly.
        for node in self._graph.nodes():
            if not node.kind().startswith("prim::") and node.schema() == "(no schema)":
                raise NotImplementedError(f"PyTorch's interpreter has no kernel for {node.kind()}")

        def run(*tensors: Tensor) -> Sequence[Tensor]:
            # Gradient mode stays on, since the LSTM kernel keeps what its backward pass needs only then.
            with _below_views(), _without_autocast(), _optimized_execution(False):
                return function(*tensors)

        return run

    def _node(self, kind: str, inputs: Sequence[Any], types: Sequence[Any]) -> list[Any]:
        outputs = self._graph.insertNode(self._graph.create(kind, list(inputs), len(types))).outputs()
        return [output.setType(each) for output, each in zip(list(outputs), types, strict=True)]


def _try_graphs() -> bool:
    graph = ScriptGraph()
    total = graph.call(torch.ops.aten.add.Tensor, [graph.input(), graph.input(), graph.constant(2)])
    (result,) = graph.function(total)(_ones(1), _ones(1))
    sees_hooks = any(table is _global_forward_hooks for table in global_module_hooks())
    return sees_hooks and result.item() == 3 and not is_zero_tensor(result)


CPU_GRAPHS = Feature("replay recorded steps", _try_graphs)


# Autograd's nodes

NAMES += ["_raw_saved_", "unpack_hook", "_sequence_nr", "_set_sequence_nr"]


def unpack_hooks(node: Any) -> Iterator[Callable[..., Any]]:
    """The hooks from which `node` will get its saved tensors."""
    for name in dir(node):
        saved = getattr(node, name) if name.startswith("_raw_saved_") else ()
        for each in saved if isinstance(saved, tuple) else (saved,):
            if (hook := getattr(each, "unpack_hook", None)) is not None:
                yield hook


def raise_priority(node: Any) -> None:
    """Autograd will run `node` ahead of every node that has not been raised."""
    node._set_sequence_nr(node._sequence_nr() + 2**62)


def _try_unpack_hooks() -> bool:
    with torch.autograd.graph.saved_tensors_hooks(Tensor.detach, Tensor.clone):
        result = _ones().requires_grad_().sin()
    return list(unpack_hooks(result.grad_fn)) == [Tensor.clone]


def _try_priority() -> bool:
    leaf, order = _ones().requires_grad_(), []
    older, newer = leaf.clone(), leaf.clone()
    older.register_hook(lambda _: order.append("older"))
    newer.register_hook(lambda _: order.append("newer"))
    raise_priority(older.grad_fn)
    torch.autograd.grad(older + newer, leaf)
    return order == ["older", "newer"]


CHECKPOINT_DETECTION = Feature("detect activation checkpointing", _try_unpack_hooks)
NODE_PRIORITY = Feature("fix the order in which autograd adds gradients", _try_priority)


# Pausing a model's forward pass

NAMES += ["_compiled_call_impl", "_call_impl", "_use_count", "_torchdynamo_orig_callable"]
CALL_OVERRIDE = "_compiled_call_impl"
"""The attribute that a module calls in place of its hooks and its `forward`, if it is set."""
top_function_mode = _find("torch.overrides:_get_current_function_mode")


def plain_call(module: nn.Module) -> Callable[..., Any]:
    return module._call_impl


def is_compiled(value: Any) -> bool:
    """Whether it is a function that `torch.compile` returned."""
    marks = getattr(value, "__dict__", ()) if isinstance(value, FunctionType) else ()
    return "_torchdynamo_orig_callable" in marks and "_torchdynamo_disable" not in marks


def is_compilers_own(value: Any) -> bool:
    return type(value).__module__.startswith("torch._dynamo") and not isinstance(value, nn.Module)


def is_scripted(module: nn.Module) -> bool:
    return any(base.__name__ == "ScriptModule" for base in type(module).__mro__)


def is_opaque(module: nn.Module) -> bool:
    """Whether its calls of PyTorch are compiled or scripted, and so cannot be followed one by one."""
    calls = vars(module).get(CALL_OVERRIDE), vars(module).get("forward"), vars(type(module)).get("forward")
    return is_scripted(module) or any(map(is_compiled, calls))


def has_global_call_hooks() -> bool:
    """Whether a hook applies to every module's forward or backward pass."""
    tables = vars(nn.modules.module).items()
    return any(table for name, table in tables if name.endswith("_hooks") and "ward_" in name)


def is_held_by_python(holder: list[Tensor], index: int) -> bool:
    """Whether anything in Python refers to the tensor but `holder`. Autograd's saved tensors do not count."""
    return _references(holder, index) > 0


def _references(holder: list[Tensor], index: int) -> int:
    # While C++ holds a tensor too, PyTorch keeps one reference to its Python object.
    return sys.getrefcount(holder[index]) - 2 - (holder[index]._use_count() > 1)


def _try_pausing() -> bool:
    module, calls = nn.Identity(), []
    vars(module)[CALL_OVERRIDE] = lambda value: calls.append(plain_call(module)(value))
    module(1)
    holder = [_ones().requires_grad_().clone()]
    alone, saved = _references(holder, 0), holder[0].sin()
    counts = alone, _references(holder, 0), _references(holder * 2, 0)
    with torch.overrides.BaseTorchFunctionMode() as mode:
        sees_mode = top_function_mode() is mode
    with torch.autograd.graph.saved_tensors_hooks(Tensor.detach, Tensor.clone):
        sees_hooks = top_saved_tensors_hooks(False)[1] is Tensor.clone
    return calls == [1] and counts == (0, 0, 2) and saved.requires_grad and sees_mode and sees_hooks


PAUSING = Feature("pause a model's forward pass", _try_pausing)


# The backward pass now running

running_node = _find("torch._C:_current_autograd_node")
"""The node whose backward is running, or None outside a backward pass."""
running_pass = _find("torch._C:_current_graph_task_id")
"""A number that differs from one backward pass to the next."""
_keeps_graph = _find("torch._C:_autograd._get_current_graph_task_keep_graph")


def graph_may_be_retained() -> bool:
    """True if there is no telling, which only keeps tensors for longer."""
    return bool(EARLY_RELEASE.obstacle) or _keeps_graph()


def _in_two_passes(read: Callable[[], Any]) -> list[Any]:
    """What `read` gives in a backward pass that retains its graph, and then in one that does not."""
    leaf, seen = _ones().requires_grad_(), []
    result = leaf.clone()
    result.register_hook(lambda _: seen.append(read()))
    for retain in (True, False):
        torch.autograd.grad(result, leaf, retain_graph=retain)
    return seen


RUNNING_NODE = Feature("find the running backward node", lambda: None not in _in_two_passes(running_node))
RUNNING_PASS = Feature("tell backward passes apart", lambda: len(set(_in_two_passes(running_pass))) == 2)
EARLY_RELEASE = Feature("free activations early", lambda: _in_two_passes(_keeps_graph) == [True, False])


# torch.func and torch.compile

outside_transforms = _find("torch._functorch.pyfunctorch:temporarily_clear_interpreter_stack")
"""A context in which autograd works as it does outside `torch.func`."""
_dynamo_config = _find("torch._dynamo:config")


def _try_leaving_transforms() -> bool:
    def double(value: Tensor) -> Tensor:
        with outside_transforms():
            _ones().requires_grad_()
        return 2 * value

    return torch.func.grad(double)(_ones()).item() == 2


LEAVING_TRANSFORMS = Feature("inject inside torch.func", _try_leaving_transforms)


def recompile_for_new_hooks() -> None:
    """By default, code that was compiled for a module without hooks also runs for one that has some."""
    if getattr(_dynamo_config, "skip_nnmodule_hook_guards", False):
        _dynamo_config.skip_nnmodule_hook_guards = False
        torch.compiler.reset()


def fallbacks() -> list[str]:
    """Why each of the engine's fast paths that this PyTorch lacks is not taken."""
    return [feature.obstacle for feature in (DIRECT_ADAM, FOREACH, ONEDNN, CPU_GRAPHS) if feature.obstacle]
