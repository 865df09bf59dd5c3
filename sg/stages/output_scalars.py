"""The scalars in a model's output on which the loss's gradient depends. No head makes them."""

from collections.abc import Callable
from contextlib import suppress
from typing import Any, NamedTuple

import torch
from torch import Tensor

from sg.injection.declared_loss import same_draws
from sg.losses import task_loss
from sg.predictors.objective import Objective
from sg.trees import map_tensors, tensors_in, with_tensors


class OutputScalars(NamedTuple):
    """Positions among the output's tensors."""

    of_model: tuple[int, ...] = ()
    """Such as a temperature. Heads can use the latest value."""
    of_batch: tuple[int, ...] = ()
    """Such as a count of tokens. Another batch's value would be wrong."""


def find_scalars(
    objective: Objective, output: Any, example: tuple[Any, Any], run: Callable[[Any], Any]
) -> OutputScalars:
    """`output` is what `run` gave for the example's inputs."""
    tensors, own = tensors_in(output), objective.own_loss and objective.own_loss.position
    made = [at for at in objective.used if tensors[at].ndim or at == own]

    def gradients(changed: int | None) -> tuple[Tensor, ...]:
        leaves = [each.detach().requires_grad_(at in made) for at, each in enumerate(tensors)]
        given = (each * 2 + 1 if at == changed else each.clone() for at, each in enumerate(leaves))
        with same_draws(output), objective.undone(), torch.enable_grad():
            value = task_loss(objective.loss, with_tensors(output, given), example[1])
        return torch.autograd.grad(value, [leaves[at] for at in made], materialize_grads=True)

    read = [
        at
        for at in objective.read
        if not (tensors[at].ndim or at == own or any(map(tensors[at].is_set_to, objective.returned_weights)))
    ]
    if not (read and made):
        return OutputScalars()
    plain = gradients(None)
    scaling = [at for at in read if not all(map(torch.equal, plain, gradients(at)))]
    varying = set(objective.handed_on)
    with suppress(Exception):  # the model need not accept this batch
        other = tensors_in(run(_first_sample_repeated(example[0]))) if scaling else []
        varying |= {at for at in scaling if not torch.allclose(other[at], tensors[at], rtol=1e-4)}
    return OutputScalars(
        tuple(at for at in scaling if at not in varying), tuple(at for at in scaling if at in varying)
    )


def _first_sample_repeated(inputs: Any) -> Any:
    """A batch of another size and with other contents."""
    rows = next(len(each) for each in tensors_in(inputs) if each.ndim)
    return map_tensors(lambda each: each[[0] * (rows + 1)] if each.shape[:1] == (rows,) else each, inputs)
