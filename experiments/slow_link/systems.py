"""The ways to train the task's model on two ranks. On leaving, rank 0's model is the trained one."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from functools import partial
from itertools import islice
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
import torch.nn.functional as F
from task import CLIP, CONTEXT, CUT, WIDTH, batches, data, new_engine, rate_factor
from torch import Tensor, nn
from torch.distributed.pipelining import PipelineStage, Schedule1F1B, ScheduleGPipe
from torch.nn.parallel import DistributedDataParallel

import sg
from sg.engine.codecs import resolve_codec
from sg.engine.executors import Distributed
from sg.kernels import OneDNNProducts, resolve_kernels
from sg.losses import default_loss
from sg.optim.roles import Parameters
from sg.trees import map_tensors, tensors_in

CPU = torch.device("cpu")
Train = Callable[[int], Any]
"""Takes that many more steps."""


class Tuned(NamedTuple):
    method: str
    batch: int
    delay: int
    rate: float
    steps: int


@contextmanager
def decoupled(model: nn.Sequential, tuned: Tuned, codec: str | None, link: Any = None) -> Iterator[Train]:
    options = {"codec": codec, "executor": Distributed(link=link)}
    with new_engine(
        model, tuned.method, tuned.batch, tuned.rate, tuned.steps, tuned.delay, **options
    ) as engine:
        yield partial(engine.run, batches(tuned.batch))


@contextmanager
def pipelined(model: nn.Sequential, tuned: Tuned, codec: str | None, schedule: str) -> Iterator[Train]:
    """Each stage clips its own gradient, which spares the round trip for a joint norm."""
    kind, _, count = schedule.partition(" x ")
    rank, micro_batches, layers = dist.get_rank(), int(count), list(model)
    cut, rows = layers.index(model.get_submodule(CUT)) + 1, tuned.batch // micro_batches
    crossing = torch.zeros(rows, CONTEXT, WIDTH)
    halves = [nn.Sequential(*layers[:cut]), nn.Sequential(*layers[cut:])]
    if codec is not None:
        packer = _Packer(codec, crossing)
        halves[0].append(_Converting(packer.pack, packer.unpack))
        halves[1].insert(0, _Converting(packer.unpack, packer.pack))
        crossing = packer.pack(crossing)
    logits = torch.zeros(rows, CONTEXT, data().num_outputs, requires_grad=True)
    ends = [torch.zeros(rows, CONTEXT, dtype=torch.long), crossing.requires_grad_(), logits]
    stage = PipelineStage(halves[rank], rank, 2, CPU, input_args=ends[rank], output_args=ends[rank + 1])
    runner = {"GPipe": ScheduleGPipe, "1F1B": Schedule1F1B}[kind](stage, micro_batches, default_loss)

    def gradients(x: Tensor, y: Tensor) -> None:
        if rank:
            runner.step(target=y, return_outputs=False)
        else:
            runner.step(x)

    yield _stepper(model, halves[rank], tuned, gradients)
    weights = nn.utils.parameters_to_vector(halves[1].parameters()).detach()
    dist.broadcast(weights, 1)
    nn.utils.vector_to_parameters(weights, halves[1].parameters())


@contextmanager
def data_parallel(model: nn.Sequential, tuned: Tuned, codec: str | None) -> Iterator[Train]:
    """Without a codec, DDP's own all-reduce. With one, an all-gather, which takes fewer round trips."""
    wrapped = DistributedDataParallel(model, gradient_as_bucket_view=True)

    def gather(_: None, bucket: dist.GradBucket) -> torch.futures.Future[Tensor]:
        flat = bucket.buffer()
        rows = F.pad(flat, (0, -len(flat) % (4 * WIDTH))).view(-1, WIDTH)
        packer = _Packer(str(codec), rows)
        own = packer.pack(rows)
        both = [torch.empty_like(own), torch.empty_like(own)]
        arrival = dist.all_gather(both, own, async_op=True).get_future()
        return arrival.then(lambda _: sum(map(packer.unpack, both)).flatten()[: len(flat)] / 2)

    if codec is not None:
        wrapped.register_comm_hook(None, gather)
    share = slice(dist.get_rank(), None, 2)
    yield _stepper(model, model, tuned, lambda x, y: default_loss(wrapped(x[share]), y[share]).backward())


def _stepper(model: nn.Sequential, own: nn.Module, tuned: Tuned, gradients: Callable[..., None]) -> Train:
    hidden = {each for block in list(model)[1:-1] for each in block.parameters() if each.ndim == 2}
    optimizer = sg.optim.muon(Parameters(own.parameters(), hidden), lr=tuned.rate)
    rates = torch.optim.lr_scheduler.LambdaLR(optimizer, partial(rate_factor, tuned.steps))
    # The same matrix products as sg chooses for itself.
    kernels: Any = OneDNNProducts if resolve_kernels("auto", CPU, "fp32") == "onednn" else nullcontext
    source = batches(tuned.batch)

    def train(steps: int) -> None:
        for x, y in islice(source, steps):
            with kernels():
                gradients(x, y)
            nn.utils.clip_grad_norm_(own.parameters(), CLIP)
            optimizer.step()
            optimizer.zero_grad()
            rates.step()

    return train


class _Packer:
    """One of sg's codecs, with its payload's bytes as one float tensor, which any peer can send."""

    def __init__(self, codec: str, like: Tensor) -> None:
        self._codec = resolve_codec(codec)
        self._form = self._codec.encode(like)

    def pack(self, tensor: Tensor) -> Tensor:
        return torch.cat(
            [each.flatten().view(torch.float32) for each in tensors_in(self._codec.encode(tensor))]
        )

    def unpack(self, packed: Tensor) -> Tensor:
        pieces = iter(packed.split([each.nbytes // 4 for each in tensors_in(self._form)]))
        payload = map_tensors(lambda form: next(pieces).view(form.dtype).view(form.shape), self._form)
        return self._codec.decode(payload).float()


class _Convert(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tensor: Tensor, onward: Any, back: Any) -> Tensor:
        ctx.back = back
        return onward(tensor)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Any:
        return ctx.back(gradient), None, None


class _Converting(nn.Module):
    def __init__(self, onward: Callable[[Tensor], Tensor], back: Callable[[Tensor], Tensor]) -> None:
        super().__init__()
        self.onward, self.back = onward, back

    def forward(self, tensor: Tensor) -> Tensor:
        return _Convert.apply(tensor, self.onward, self.back)
