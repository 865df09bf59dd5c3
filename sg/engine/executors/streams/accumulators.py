"""Keeps the caller's autograd graphs from tying a stage's backward pass to the caller's stream.

A weight's AccumulateGrad node stays on the stream that made it, for as long as any graph holds it. So an
output that the caller has kept would make each backward pass signal that stream, which no capture allows.
"""

from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import nn
from torch.autograd.graph import get_gradient_edge

from sg.methods.base import Worker

_OURS, _PROBED = "sg.ours", "sg.probed"


def claim_accumulators(workers: Sequence[Worker]) -> None:
    """Mark the nodes that are alive now as needed: a batch in flight finds its gradients through them."""
    for parameter in _parameters(workers):
        _marks(parameter)[_OURS] = True


def renew_foreign_accumulators(workers: Sequence[Worker]) -> None:
    """Part each weight from a node that is alive and unclaimed. Its stage's next pass makes a new one."""
    for parameter in _parameters(workers):
        # A mark outlives this line only if some graph holds the node.
        _marks(parameter)[_PROBED] = True
        if _marks(parameter).keys() & {_OURS, _PROBED} == {_PROBED}:
            data = parameter.data
            # PyTorch forgets the node when the dtype changes.
            other = torch.float32 if data.dtype == torch.float64 else torch.float64
            parameter.data = data.new_empty(0, dtype=other)
            parameter.data = data


def _parameters(workers: Sequence[Worker]) -> Iterator[nn.Parameter]:
    for worker in workers:
        for part in worker.stage.parts:
            yield from part.learner.parameters


def _marks(parameter: nn.Parameter) -> dict[str, Any]:
    node: Any = get_gradient_edge(parameter).node
    return node.metadata
