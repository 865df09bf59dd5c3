"""Ordinary backpropagation, one stage at a time."""

from sg.engine.schedule import Plan, Turn
from sg.methods.base import Method, locked_plan


class Backprop(Method):
    """Exact gradients. Every stage waits for the loss, so the delay has no effect."""

    def plan(self, turn: Turn) -> Plan:
        return locked_plan(turn)
