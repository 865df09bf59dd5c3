"""Models whose matrices take no memory until a rank asks for its own.

The constructor runs twice from one seed: to describe the model, and later to make the weights that are
wanted. Each time, the other matrices are placeholders. Writes to those are skipped, but draw their random
numbers all the same, so a weight has the value that a plain call of the constructor gives it.

The meta device would not do: initialisers skip it, and the engine's trial passes need numbers.
"""

import logging
import math
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterable
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakIdKeyDictionary

from sg.errors import UsageError
from sg.kernels import return_freed_memory
from sg.partition.tensor_calls import values_read
from sg.python_state import PythonState
from sg.python_state.keeping import PLACEHOLDER_MARK
from sg.randomness import seeded_globals
from sg.torch_internals import TorchDispatchMode

log = logging.getLogger(__name__)

IS_DEFERRING = ContextVar("sg_is_deferring", default=False)
_MOST_ATTEMPTS = 4
_ORIGINS = WeakIdKeyDictionary()
"""For each matrix that has yet to be made: its recipe, its number there, and its form."""


@dataclass(eq=False)
class _Recipe:
    build: Callable[[], Any]
    seed: int
    sources: set[int] = field(default_factory=set)
    """The matrices that the constructor reads. They are real while it runs."""
    reads_all: bool = False


def deferred[Model: nn.Module](build: Callable[[], Model], seed: int = 0) -> Model:
    """The model that `build()` makes from `seed`, with placeholders for its weights of two or more axes.

    `sg.Engine` makes them, each on the rank that needs it. `build` runs more than once, on the CPU, and must
    do all that decides the first weights, such as loading pretrained ones.
    """
    return_freed_memory()
    recipe = _Recipe(build, seed)
    model, construction = _described(recipe)
    held, aliased = set(model.parameters()), construction.aliased(model)
    matrices = {number: each for number, each in enumerate(construction.made) if each in held}
    if read := sum(each.nbytes for number, each in matrices.items() if construction.is_real(number)):
        log.warning(
            "The model's constructor reads %.0f MB of its weights, which every rank holds while it runs.",
            read / 1e6,
        )
    for number, weight in matrices.items():
        if number not in aliased:
            _ORIGINS[weight] = recipe, number, _form(weight)
            release(weight)
    return model


def _described(recipe: _Recipe) -> tuple[Any, "_Construction"]:
    """Again and again, until the constructor reads no placeholder."""
    for _ in range(_MOST_ATTEMPTS):
        construction = _Construction(recipe, ())
        try:
            model = construction.run()
        except Exception:
            if not construction.read:
                raise
        else:
            if not isinstance(model, nn.Module):
                raise UsageError(f"The function for sg.deferred must return a module, not {model!r}.")
            construction.note_kept(model)
            if not construction.read:
                return model, construction
        recipe.sources |= construction.read
    recipe.reads_all = True
    construction = _Construction(recipe, ())
    return construction.run(), construction


def pending(model: nn.Module) -> list[nn.Parameter]:
    """Its weights that have yet to be made."""
    return [each for each in model.parameters() if each in _ORIGINS]


def seeds(model: nn.Module) -> list[int]:
    return sorted({_ORIGINS[each][0].seed for each in pending(model)})


def require_unedited(weights: Iterable[Tensor]) -> None:
    for weight in weights:
        if any(weight.stride()) or weight.dtype != _ORIGINS[weight][2].dtype or not weight[0].isnan().all():
            raise UsageError(
                "A deferred model's weights were set or converted after sg.deferred, and that would be lost. "
                "Do it inside the function that builds the model."
            )


def copy_of(weight: nn.Parameter) -> nn.Parameter:
    """If the weight has yet to be made, so has the copy."""
    copy = nn.Parameter(weight.detach().clone())
    if weight in _ORIGINS:
        _ORIGINS[copy] = _ORIGINS[weight]
    return copy


def allocate(weights: Iterable[Tensor], device: torch.device) -> None:
    """Give pending weights their first values. Each keeps its identity."""
    by_recipe: dict[_Recipe, list[Tensor]] = defaultdict(list)
    for weight in weights:
        by_recipe[_ORIGINS[weight][0]].append(weight)
    for recipe, wanted in by_recipe.items():
        uses = Counter(_ORIGINS[each][1] for each in wanted)
        construction = _making(recipe, uses)
        for weight in wanted:
            _, number, form = _ORIGINS.pop(weight)
            made = construction.made[number : number + 1]
            if not made or (made[0].shape, made[0].dtype) != (form.shape, form.dtype):
                raise UsageError("The function given to sg.deferred must build the same model each time.")
            weight.data = made[0].detach().to(device, copy=uses[number] > 1)
            vars(weight).pop(PLACEHOLDER_MARK, None)
        construction.discard()


def _making(recipe: _Recipe, wanted: Collection[int]) -> "_Construction":
    """A wanted matrix may be filled from others, which only shows once it is real. Then those are too."""
    real = set(wanted)
    while True:
        construction = _Construction(recipe, real)
        try:
            construction.run()
        except Exception:
            if not construction.read:
                raise
        # An assignment to `.data` is no operation.
        construction.note_read(each for number, each in enumerate(construction.made) if number in wanted)
        if not construction.read:
            return construction
        real = real | construction.read
        construction.discard()


def release(tensor: Tensor) -> None:
    """Keep only its form. It reads as NaN, so that no use of it can pass for right."""
    tensor.data = tensor.new_full((), math.nan).expand(tensor.shape)
    setattr(tensor, PLACEHOLDER_MARK, True)


def is_placeholder(tensor: Tensor) -> bool:
    return hasattr(tensor, PLACEHOLDER_MARK)


def is_matrix(tensor: Tensor) -> bool:
    return tensor.layout is torch.strided and tensor.is_floating_point() and 1 < tensor.ndim <= tensor.numel()


class TrialValues:
    """Random numbers for trial passes. All tensors are views of one block, each at an offset of its own."""

    _SPARE, _SCALE = 2**16, 0.03

    def __init__(self, device: torch.device) -> None:
        self._device, self._given = device, 0
        self._blocks: dict[torch.dtype, Tensor] = {}

    def fill(self, tensors: Iterable[Tensor]) -> None:
        for tensor in sorted(tensors, key=Tensor.numel, reverse=True):
            form = _ORIGINS[tensor][2] if tensor in _ORIGINS else _form(tensor)
            block, size = self._blocks.get(form.dtype), form.numel() + self._SPARE
            if block is None or len(block) < size:
                draws = torch.Generator(self._device).manual_seed(0)
                block = self._blocks[form.dtype] = torch.empty(size, dtype=form.dtype, device=self._device)
                block.uniform_(-self._SCALE, self._SCALE, generator=draws)
            self._given += 1
            tensor.data = block.as_strided(form.shape, form.stride(), self._given % self._SPARE)
            setattr(tensor, PLACEHOLDER_MARK, True)


def _form(tensor: Tensor) -> Tensor:
    return torch.empty_like(tensor, device="meta")


class _Exports(TorchFunctionMode):
    """Reports the reads that leave PyTorch, which its dispatcher does not see."""

    def __init__(self, note: Callable[[Iterable[Tensor]], None]) -> None:
        super().__init__()
        self._note = note

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if getattr(func, "__name__", "") in ("numpy", "tolist", "__array__", "__dlpack__"):
            self._note(args[:1])
        return func(*args, **(kwargs or {}))


class _Construction(TorchDispatchMode):
    """One call of the constructor. Matrices are numbered in the order in which they become parameters."""

    def __init__(self, recipe: _Recipe, wanted: Collection[int]) -> None:
        super().__init__()
        self._recipe, self._wanted = recipe, wanted
        self.made: list[nn.Parameter] = []
        self.read: set[int] = set()
        """The placeholders whose values it used. Unless there are none, its result is wrong."""
        self._numbers: dict[torch.UntypedStorage, int] = {}
        self._nans = bytearray()

    def is_real(self, number: int) -> bool:
        return self._recipe.reads_all or number in self._recipe.sources or number in self._wanted

    def run(self) -> Any:
        plain = nn.Parameter.__new__

        # Registration hooks miss the parameters that `deepcopy` makes.
        def new(kind: Any, data: Any = None, requires_grad: bool = True) -> Any:
            if kind is not nn.Parameter or type(data) is not Tensor or not (data.is_cpu and is_matrix(data)):
                return plain(kind, data, requires_grad)
            self.note_read([data])
            is_real = self.is_real(len(self.made))
            self.made.append(plain(kind, data if is_real else self._placeholder(data), requires_grad))
            return self.made[-1]

        token = IS_DEFERRING.set(True)
        try:
            with (
                seeded_globals(self._recipe.seed, "model"),
                patch.object(nn.Parameter, "__new__", new),
                _Exports(self.note_read),
                self,
            ):
                return self._recipe.build()
        finally:
            IS_DEFERRING.reset(token)

    def discard(self) -> None:
        """A model with a reference cycle would hold its matrices until the next collection."""
        for each in self.made:
            each.data = each.new_empty(0)

    def note_kept(self, model: nn.Module) -> None:
        """What is not made again must be right now, though it may view a matrix that the model dropped."""
        aliased = self.aliased(model)
        made_again = {each for number, each in enumerate(self.made) if number not in aliased}
        made_again &= set(model.parameters())
        self.note_read(each for each in PythonState([[model]]).tensors if each not in made_again)
        self.read |= aliased - self._recipe.sources

    def aliased(self, model: Any) -> set[int]:
        """The matrices of which the model holds a second view."""
        tensors = [each for each in PythonState([[model]]).tensors if each.layout is torch.strided]
        views = Counter(each.untyped_storage() for each in tensors)
        return {number for number, each in enumerate(self.made) if views[each.untyped_storage()] > 1}

    def _placeholder(self, data: Tensor) -> Tensor:
        """Its storage is its own, which identifies its views, but the memory is shared."""
        if len(self._nans) < data.nbytes:
            self._nans = bytearray(b"\xff") * data.nbytes
        flat = torch.frombuffer(self._nans, dtype=data.dtype, count=data.numel())
        self._numbers[flat.untyped_storage()] = len(self.made)
        return flat.as_strided(data.shape, _form(data).stride())

    def _number_of(self, value: Any) -> int | None:
        is_dense = isinstance(value, Tensor) and value.layout is torch.strided
        return self._numbers.get(value.untyped_storage()) if is_dense else None

    def note_read(self, tensors: Iterable[Tensor]) -> None:
        self.read |= {number for number in map(self._number_of, tensors) if number is not None}

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, func.overloadpacket.__name__
        in_place = name.endswith("_") and torch.Tag.inplace_view not in func.tags
        if in_place and self._number_of(args[0]) is not None:
            if torch.Tag.nondeterministic_seeded in func.tags:
                target = args[0]
                func(target.new_empty_strided(target.shape, target.stride()), *args[1:], **kwargs)
            return args[0]
        if not func.is_view:
            self.note_read(values_read(name, args, kwargs))
        return func(*args, **kwargs)
