"""What autograd knows about the backward pass now running. PyTorch has no public name for these."""

from typing import Any

import torch


def running_node() -> Any:
    """The node whose backward is running, or None outside a backward pass."""
    return torch._C._current_autograd_node()


def running_pass() -> int:
    """A number that differs from one backward pass to the next."""
    return torch._C._current_graph_task_id()


def graph_is_retained() -> bool:
    return torch._C._autograd._get_current_graph_task_keep_graph()
