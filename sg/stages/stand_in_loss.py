"""Lets an early stage run the loss, though the model's output for its batch does not exist yet."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

from torch import Tensor

from sg.predictors import Site
from sg.predictors.objective import BatchLoss, Objective, batch_tensors, made
from sg.predictors.outputs import Output, result_positions
from sg.predictors.side_inputs import SideInputs
from sg.stages.output_scalars import OutputScalars
from sg.trees import TensorSlots, tensors_in


class _Sizes(NamedTuple):
    """An output's positions are the sizes of `axes` axes of the batch's tensor `name`, plus `offset`."""

    name: str
    start: int
    axes: int
    offset: int


class StandInLoss:
    """The example's `output` gives the form, and the value of a scalar that the loss only adds."""

    def __init__(
        self,
        objective: Objective,
        output: Any,
        sites: Sequence[Site],
        labels: Any,
        inputs: SideInputs,
        scalars: OutputScalars,
    ) -> None:
        self.objective, self.positions = objective, result_positions(output)
        tensors, batch = tensors_in(output), batch_tensors(labels, inputs)
        self.from_batch = {}
        for position in (each for each in objective.read if each not in objective.used):
            equal = [name for name, given in batch.items() if _same(given, tensors[position])]
            # Two masks may be equal in the example, and in no later batch.
            equal = [name for name in equal if name == objective.handed_on.get(position)] or equal
            if len(equal) == 1:
                self.from_batch[position] = equal[0]
        """The tensors that the model only hands on to the loss, such as a mask."""
        needed = {each for each in objective.read if tensors[each].ndim or each in scalars.of_batch}
        needed -= self.from_batch.keys()
        # Unless it is a parameter, a tensor that the loss reads differs from batch to batch.
        needed -= {each for each in needed if any(map(tensors[each].is_set_to, objective.returned_weights))}

        def is_complete(site: Site) -> bool:
            own = made(self.positions, site.outputs)
            return objective.can_use(own) and needed <= set(own)

        headless = {"outputs": (), "shares_readout": False, "num_classes": None, "regression_width": None}
        self.sites = [site if is_complete(site) else replace(site, **headless) for site in sites]  # type: ignore[arg-type]
        """Each with the outputs that a head can make there, if those are all that the loss needs."""
        kept = [
            each.new_empty(0)
            if each.ndim and (position in needed or position not in objective.read)
            else each.clone()
            for position, each in enumerate(tensors)
        ]
        for position, each in enumerate(tensors):
            # The loss is given the stage's copy in place of the parameter.
            kept[position] = next(filter(each.is_set_to, objective.weights), kept[position])
        self.template = TensorSlots(output, range(len(tensors))).fill(kept)
        self.scales = {position: tensors[position].detach().clone() for position in scalars.of_model}
        """The example's value of each scalar that heads need the latest of."""
        self.sizes = {each: _find_sizes(each, batch) for site in self.sites for each in site.outputs}

    def on(self, labels: Any, inputs: SideInputs, copies: Sequence[Tensor]) -> BatchLoss:
        """`copies` are those of the objective's weights, and then of the `scales`."""
        batch, template, count = batch_tensors(labels, inputs), self.template, len(self.objective.weights)
        current = {position: batch[name] for position, name in self.from_batch.items()}
        # Cloned, since a late backward pass must find the value that its forward pass had.
        current |= zip(self.scales, map(Tensor.clone, copies[count:]), strict=True)
        if current:
            template = TensorSlots(template, current).fill(current.values())
        sizes_of = partial(self._sizes_in, batch)
        return BatchLoss(self.objective, template, self.positions, sizes_of, labels, inputs, copies[:count])

    def _sizes_in(self, batch: Mapping[str, Tensor], output: Output) -> tuple[int, ...] | None:
        source = self.sizes[output]
        if source is None or source.name not in batch:
            return None
        return tuple(size + source.offset for size in batch[source.name].shape[source.start :][: source.axes])


def _same(first: Tensor, second: Tensor) -> bool:
    return first.shape == second.shape and first.dtype == second.dtype and first.equal(second)


def _find_sizes(output: Output, batch: Mapping[str, Tensor]) -> _Sizes | None:
    """The labels come first, since the loss compares the output with them."""
    wanted = output.positions(output.shape)
    for name, tensor in batch.items() if output.layout != "pooled" else ():
        starts = range(1, tensor.ndim) if output.feature_axis != 1 else range(tensor.ndim - 1, 0, -1)
        for start in starts:
            # A target sequence may lose or gain a first or last token.
            for offset in (0, -1, 1) if len(wanted) == 1 and tensor.ndim == 2 else (0,):
                if tuple(size + offset for size in tensor.shape[start:][: len(wanted)]) == wanted:
                    return _Sizes(name, start, len(wanted), offset)
    return None
