"""Sparse updates (Jaderberg et al. 2017)."""

import random
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch

from sg.errors import UsageError
from sg.methods.base import Result, Worker, forward_op, to_previous
from sg.methods.dni import DNIWorker, Predicting
from sg.randomness import derive_seed
from sg.stages.schedule import Op, Plan, PlanContext
from sg.stages.stage import Stage, Tape
from sg.trees import detached


@dataclass
class Sparse(Predicting):
    """Every stage runs forward. Then, in random order, each updates with probability `p`.

    A predictor learns only when the stage after it updates. At delay 0 the order matters: if that stage goes
    first, the predictor has learned from this very batch by the time that it is asked.
    """

    p: float = 0.2

    def __post_init__(self) -> None:
        super().__post_init__()
        if not 0 < self.p <= 1:
            raise UsageError(f"p must be above 0 and at most 1, not {self.p}.")

    def updating(self, context: PlanContext) -> list[int]:
        """The stages that update on this batch, in their order."""
        draws = random.Random(derive_seed(context.seed, "updating", context.batch))
        return [
            stage for stage in draws.sample(range(context.stages), context.stages) if draws.random() < self.p
        ]

    def make_worker(self, stage: Stage, cuts: Sequence[str]) -> Worker:
        return SparseWorker(stage, self, cuts)

    def plan(self, context: PlanContext) -> Plan:
        updating = self.updating(context)
        ops = []
        for stage in range(context.stages):
            kept = [("tape", stage)] * (stage in updating)
            kept += [("predictor_input", stage)] * (stage + 1 in updating)
            ops.append(forward_op(context, stage, "sparse_forward", *kept, args=(stage in updating,)))
        for stage in updating:
            ops.append(Op(stage, "synthetic_backward", ("tape",), to_previous(stage, "gradient")))
            if stage:
                ops.append(
                    Op(stage - 1, "train_predictor", ("predictor_input", "gradient"), lag=context.delay)
                )
        return tuple(ops)


class SparseWorker(DNIWorker):
    def sparse_forward(self, step: int, updates: bool, **message: Any) -> Result:
        with torch.set_grad_enabled(updates):
            result = self.forward(step, **message)
        tape = result["tape"]
        inputs = self.stage.side_inputs(tape.value)
        return {**result, "predictor_input": (detached(tape.outputs), tape.labels, inputs)}

    def synthetic_backward(self, step: int, tape: Tape) -> Result:
        if self.stage.is_last:
            return self.backward(step, tape)
        with torch.no_grad():
            prediction = self.predict_for(step, tape)
        return self.backward_from(step, tape, prediction.inject)
