"""Averages the gradients of the ranks that run the same stages in different pipelines."""

import time
import uuid
from collections import defaultdict
from collections.abc import Sequence
from datetime import timedelta

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.device_mesh import init_device_mesh

from sg.engine.executors.distributed.control_plane import ControlPlane
from sg.engine.executors.distributed.statistics import Meter
from sg.errors import UsageError
from sg.stages.recorder import Gradients

_SECONDS_TO_NAME_A_RANK = 2


class ReplicaGroup:
    """Over gloo on GPUs too, since NCCL can deadlock beside the transport's own communicator."""

    def __init__(self, control: ControlPlane, replicas: int, timeout: float, meter: Meter) -> None:
        self._control, self._meter = control, meter
        name, patience = control.all_gather("make a mesh", uuid.uuid4().hex)[0], timedelta(seconds=timeout)
        self._owns_default_group = not dist.is_initialized()
        if self._owns_default_group:
            store = dist.PrefixStore(name, control.store)
            dist.init_process_group("gloo", store=store, rank=control.rank, world_size=control.size)
        self.mesh = init_device_mesh(
            "cpu",
            (replicas, control.size // replicas),
            mesh_dim_names=("replica", "pipeline"),
            backend_override={"replica": "gloo", "pipeline": "gloo"},
        )
        self._group, self._patience = self.mesh.get_group("replica"), patience
        self._peers = [each for each in dist.get_process_group_ranks(self._group) if each != control.rank]

    def average(self, part: str, parameters: Sequence[Tensor], gradients: Gradients) -> Gradients:
        """A gradient that only some replicas have counts as zero in the others."""
        if any(each is not None and each.is_sparse for each in gradients):
            raise UsageError("Replicas cannot average sparse gradients. Give the embedding sparse=False.")
        began = time.perf_counter()
        present = self._meet(part, [index for index, each in enumerate(gradients) if each is not None])
        buckets = defaultdict(list)
        for index in present:
            buckets[parameters[index].dtype].append(index)
        averaged = list(gradients)
        for indices in buckets.values():
            pairs = [(parameters[index], gradients[index]) for index in indices]
            flat = torch.cat(
                [(torch.zeros_like(like) if each is None else each).flatten() for like, each in pairs]
            )
            self._sum(flat)
            pieces = flat.div_(len(self._peers) + 1).split([like.numel() for like, _ in pairs])
            for index, piece in zip(indices, pieces, strict=True):
                averaged[index] = piece.view(parameters[index].shape)
        self._meter.busy_seconds -= time.perf_counter() - began  # mostly waiting
        return averaged

    def copy_first(self, weights: Sequence[Tensor]) -> None:
        """Replicas that began apart would stay apart, since they only share their updates."""
        for weight in weights:
            values = weight.data.contiguous()
            dist.broadcast(values, group=self._group, group_src=0)
            if self._group.rank():
                weight.data.copy_(values)

    def close(self) -> None:
        if self._owns_default_group:
            dist.destroy_process_group()

    def _meet(self, part: str, present: list[int]) -> list[int]:
        """Over the control plane first, which waits out a slow replica and names a dead one."""
        for peer in self._peers:
            self._control.post(peer, "average", part, present)
        answers = [self._control.receive("average", sender=peer).content for peer in self._peers]
        if others := [theirs for theirs, _ in answers if theirs != part]:
            raise UsageError(f"Replicas must update in one order, but part {part} met part {others[0]}.")
        return sorted({*present, *(index for _, theirs in answers for index in theirs)})

    def _sum(self, flat: Tensor) -> None:
        options = dist.AllreduceOptions()
        options.timeout = self._patience
        try:
            self._group.allreduce([flat], options).wait()
        except RuntimeError as error:
            self._control.raise_error_within(_SECONDS_TO_NAME_A_RANK)
            raise ConnectionError(f"Averaging with ranks {self._peers} failed: {error}") from error
        self._meter.sent(flat.nbytes)
