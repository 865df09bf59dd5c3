"""Runs one module with the engine's precision, kernels and random numbers."""

from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import torch
from torch import Tensor, nn

from sg.cuda_numerics import cuda_bf16_autocast
from sg.errors import UsageError
from sg.kernels import OneDNNProducts
from sg.partition.crossings import ancestors
from sg.python_state.reach import Unwatched
from sg.randomness import generator_states, seeded
from sg.saved import recomputes, stashed_weights
from sg.stages.learner import Learner, OptimizerFactory
from sg.stages.recipe import Recipe
from sg.stages.recorder import RECORDER

Seeding = Callable[["Part", str, Hashable], AbstractContextManager[None]]


def seeded_call(part: "Part", phase: str, batch: Hashable) -> AbstractContextManager[None]:
    return seeded(*part.seed_key(phase, batch), device=part.device)


@dataclass
class Settings(Unwatched):
    """What all parts of an engine share."""

    optimizer: OptimizerFactory
    seed: int = 0
    bf16: bool = False
    onednn: bool = False
    recipe: Recipe = field(default_factory=Recipe)
    replica: int = 0
    seed_every_call: bool = True
    """Concurrent executors turn this off: seeding takes a lock, so they seed only the parts that draw."""
    seeding: Seeding = seeded_call
    overlaps: bool = True
    """Whether a batch may be admitted to a graph before the one before it has changed a worker's memory."""

    @contextmanager
    def seeded_by(self, seeding: Seeding) -> Iterator[None]:
        """Seed the parts in another way for a while: a CUDA graph needs its seeds from outside."""
        before, self.seeding = self.seeding, seeding
        try:
            yield
        finally:
            self.seeding = before

    def precision(self, device: torch.device) -> Any:
        if self.bf16 and device.type == "cuda":
            return cuda_bf16_autocast()
        # The cast cache would hide an optimiser step from the next forward pass.
        return (
            torch.autocast(device.type, torch.bfloat16, cache_enabled=False) if self.bf16 else nullcontext()
        )


@dataclass(eq=False)
class Part(Unwatched):
    """A stage's share of the model, or a helper of it such as a predictor, with its own optimiser."""

    name: str
    module: nn.Module
    device: torch.device
    settings: Settings
    rate_factor: float = 1.0
    uses_rng: dict[str, bool] = field(default_factory=dict)
    """Whether a phase, such as "forward", uses the default generators. Its first call finds out."""
    stashes: bool = False
    optimizer: OptimizerFactory | None = None
    lr_schedule: Callable[[int], float] | None = None
    """Each of these, if given, takes the place of the engine's."""

    def __post_init__(self) -> None:
        self.module.to(self.device)
        optimizer = self.optimizer or self.settings.optimizer
        self.learner = Learner(self.module, optimizer, self.rate_factor, self.settings.recipe)

    @cached_property
    def storages(self) -> set[int]:
        """The addresses of the weights and buffers."""
        return {
            each.untyped_storage().data_ptr() for each in (*self.module.parameters(), *self.module.buffers())
        }

    def move(self, device: torch.device) -> None:
        """Every tensor keeps its identity, since the model holds them too."""
        for tensor in (*self.module.parameters(), *self.module.buffers()):
            tensor.data = tensor.data.to(device)
        self.device = device
        self.learner.follow_parameters()
        vars(self).pop("storages", None)

    def seed_key(self, phase: str, batch: Hashable) -> tuple[object, ...]:
        key = self.settings.seed, self.name, phase, batch
        return (*key, self.settings.replica) if self.settings.replica else key

    def call(self, batch: Hashable, function: Callable[..., Any], *args: Any, stash: bool = False) -> Any:
        """Run `function`, which uses the module. With `stash`, its backward pass ignores later updates."""
        with ExitStack() as contexts:
            if self.settings.seed_every_call or self.uses_rng.get("forward", True):
                contexts.enter_context(self.seeded("forward", batch))
            if self.settings.bf16:
                contexts.enter_context(self.settings.precision(self.device))
            if self.settings.onednn:
                contexts.enter_context(OneDNNProducts())
            if stash:
                self.stashes = True
                contexts.enter_context(stashed_weights(self.storages))
            return function(*args)

    def gradients(
        self,
        batch: Hashable,
        outputs: Sequence[Tensor],
        arriving: Sequence[Tensor | None] | None = None,
        inputs: Sequence[Tensor] = (),
        retain_graph: bool = False,
    ) -> tuple[list[Tensor | None], list[Tensor | None]]:
        """The gradients of the parameters and of `inputs`. With no `arriving`, the outputs are losses."""
        wanted = [*self.learner.parameters, *inputs]
        pairs = [
            (output, arriving and arriving[index])
            for index, output in enumerate(outputs)
            if output.requires_grad and (arriving is None or arriving[index] is not None)
        ]
        found: list[Tensor | None] = [None] * len(wanted)
        if pairs and wanted:
            roots, seeds = zip(*pairs, strict=True)
            nodes = (node for root in roots if root.grad_fn for node in ancestors(root.grad_fn))
            if "backward" not in self.uses_rng and recomputes(nodes):
                if self.stashes:
                    raise UsageError(
                        "Activation checkpointing would recompute with newer weights than the forward pass "
                        "used. Turn it off for this method."
                    )
                # It sets the shared generator while it recomputes, and then hides that it did.
                self.uses_rng["backward"] = True
            with self.seeded("backward", batch) if self.uses_rng.get("backward", True) else nullcontext():
                found = list(torch.autograd.grad(roots, wanted, seeds, retain_graph, allow_unused=True))
        split = len(self.learner.parameters)
        return found[:split], found[split:]

    @contextmanager
    def seeded(self, phase: str, batch: Hashable) -> Iterator[None]:
        """What is drawn inside depends only on the seed, the part, the phase and the batch."""
        recorder = RECORDER.get()
        noted = nullcontext() if recorder is None else recorder.seeded(self, phase, batch)
        with self.settings.seeding(self, phase, batch), noted:
            if phase in self.uses_rng:
                yield
                return
            before = generator_states(self.device)
            yield
            self.uses_rng[phase] = not all(map(torch.equal, before, generator_states(self.device)))


@contextmanager
def gathered(parts: Sequence[Part]) -> Iterator[None]:
    """Copy the parts to the first one's device for a while, so that the model can run in one piece."""
    home = parts[0].device
    away = [part.module for part in parts if part.device != home]
    originals = [(each, each.data) for module in away for each in (*module.parameters(), *module.buffers())]
    try:
        for tensor, data in originals:
            tensor.data = data.to(home)
        yield
    finally:
        for tensor, data in originals:
            tensor.data = data
