"""Ordinary backpropagation, one stage at a time."""

from sg.methods.base import Method, locked_plan
from sg.stages.schedule import Plan, PlanContext


class Backprop(Method):
    """Exact gradients. Every stage waits for the loss, so the delay has no effect."""

    end_to_end = True

    def plan(self, context: PlanContext) -> Plan:
        return locked_plan(context)
