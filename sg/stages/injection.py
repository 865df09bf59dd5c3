"""Passes a stage's gradients through the injector at its cut."""

from collections.abc import Hashable, Sequence

from torch import Tensor

from sg.injection.injector import GradientInjector, Hook
from sg.stages.part import Part

Gradients = Sequence[Tensor | None]


def inject(
    injector: GradientInjector,
    part: Part,
    batch: Hashable,
    outputs: Sequence[Tensor],
    at_cut: Sequence[Tensor],
    gradients: Gradients | None,
    source: Hook | None = None,
) -> tuple[list[Tensor], Gradients]:
    """The tensors at which the backward pass starts, and their gradients once the hooks have run.

    `gradients` and `source` line up with `outputs`, and the user's hooks with `at_cut`. A tensor that is only
    in `outputs` bypasses them. One that is only in `at_cut` has no gradient unless a hook gives it one.
    """
    given = (None,) * len(outputs) if gradients is None else tuple(gradients)
    if not injector.has_hooks:
        return list(outputs), injector.run_hooks(outputs, given, source, ())
    tensors, positions = list(outputs), list[int]()
    for tensor in at_cut:
        # A module may return one tensor twice, and each place has a gradient of its own.
        free = [place for place, each in enumerate(outputs) if each is tensor and place not in positions]
        positions.append(free[0] if free else len(tensors))
        if not free:
            tensors.append(tensor)
    # Any hook may draw, and the result must not depend on the executor.
    part.uses_rng["injector"] = True
    with part.seeded("injector", batch):
        return tensors, injector.run_hooks(tensors, given, source, positions)
