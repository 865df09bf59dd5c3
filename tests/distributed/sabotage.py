"""A loss for runs that are to be disturbed. It is computed on the last rank."""

import os
import signal
from functools import cache

import torch
import torch.nn.functional as F

# It counts batches, not calls, since set-up and the critics call the loss too.
_seen = cache(len)


def loss(output, labels):
    """Sends its own process the signal that $SABOTAGE names, in mid-training, before any restart."""
    armed = "SABOTAGE" in os.environ and os.environ.get("TORCHELASTIC_RESTART_COUNT", "0") == "0"
    if armed and torch.is_grad_enabled():
        _seen(tuple(labels.tolist()))
    if armed and _seen.cache_info().currsize == 14:
        os.kill(os.getpid(), getattr(signal, os.environ.pop("SABOTAGE")))
    return F.cross_entropy(output, labels)
