"""Random small models with ordinary Python in them. Each is a list of steps, with cuts between some."""

import random
from contextlib import ExitStack
from dataclasses import dataclass
from types import SimpleNamespace

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

from tests.zoo import Specimen

WIDTH, CUTS = 4, 2
STEPS = {}


def step(function):
    """`function(layer, local)` changes `local.x`. `local` holds what would be a forward's variables."""
    STEPS[function.__name__] = function
    return function


class Scale(torch.autograd.Function):
    """Its backward pass is not its forward pass's, so that skipping it shows."""

    @staticmethod
    def forward(ctx, x, y):
        ctx.save_for_backward(x, y)
        return x * y

    @staticmethod
    def backward(ctx, gradient):
        x, y = ctx.saved_tensors
        return -0.5 * gradient * y, gradient * x


class Sine(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return torch.from_numpy(np.sin(x.detach().numpy()))

    @staticmethod
    def backward(ctx, gradient):
        return gradient * ctx.saved_tensors[0].cos()


scale = Scale.apply


@step
def branch_on_a_value(layer, local):
    local.x = layer(local.x) if local.x.sum() > 0 else local.x.cos()


@step
def loop_on_the_batch_size(layer, local):
    for _ in range(len(local.x) % 3):
        local.x = layer(local.x).tanh()


@step
def read_a_number(layer, local):
    local.factor = 1 / (1 + local.x.abs().mean().item())


@step
def python_draw(layer, local):
    local.factor = random.uniform(0.5, 1)


@step
def numpy_draw(layer, local):
    local.x = local.x + torch.from_numpy(np.random.rand(WIDTH))


@step
def dropout(layer, local):
    local.x = F.dropout(local.x, 0.2, layer.training)


@step
def layer_drop(layer, local):
    if not layer.training or random.random() < 0.6:
        local.x = local.x + layer(local.x)


@step
def count(layer, local):
    layer.calls += 1
    local.factor = 1 - 0.5**layer.calls
    local.x = layer(local.x) if layer.calls % 2 else local.x


@step
def count_in_a_buffer(layer, local):
    layer.seen += 1
    local.x = local.x + 1 / layer.seen


@step
def anneal(layer, local):
    local.model.temperature *= 0.95
    local.x = local.x * local.model.temperature


@step
def fill_a_cache(layer, local):
    if layer.table is None or len(layer.table) < len(local.x):
        layer.table = torch.arange(len(local.x)).to(local.x).mul(0.3).cos()[:, None]
    local.mask = layer.table[: len(local.x)]


@step
def bare_weight(layer, local):
    local.x = F.linear(local.x, layer.weight)


@step
def tied_layer(layer, local):
    local.x = local.model.first(local.x).tanh()


@step
def tied_transpose(layer, local):
    local.x = local.x @ local.model.first.weight.T


@step
def keep_in_a_variable(layer, local):
    local.skip = layer(local.x)


@step
def keep_the_same_tensor(layer, local):
    local.skip = local.x = local.x + 0.1


@step
def keep_in_a_list(layer, local):
    local.stack.append(layer(local.x).tanh())


@step
def keep_in_an_attribute(layer, local):
    local.model.kept = layer(local.x)
    local.uses_attribute = True


@step
def keep_a_view(layer, local):
    local.view = local.skip[:, :1]


@step
def keep_detached(layer, local):
    local.view = local.skip.detach()


@step
def view_the_mask(layer, local):
    local.view = local.mask[:, :1]


@step
def use_the_skip(layer, local):
    local.x = local.x + layer(local.skip.clone())


@step
def pop_the_list(layer, local):
    local.x = local.x * local.stack.pop() if local.stack else local.x


@step
def function_of_the_skip(layer, local):
    local.x = scale(local.x, local.skip)


@step
def function_in_numpy(layer, local):
    local.skip = Sine.apply(local.x)


@step
def overwrite(layer, local):
    local.x.mul_(0.9).clamp_(min=-0.5)


@step
def overwrite_a_slice(layer, local):
    local.x[:, 0] = 0.2


@step
def overwrite_the_skip(layer, local):
    local.skip.mul_(0.5)


@step
def overwrite_the_input(layer, local):
    local.input[:, 1] = 0.3


@step
def overwrite_the_mask(layer, local):
    local.mask = local.mask.clone() if local.mask.shape[1] == 1 else local.mask
    local.mask.mul_(0.9)


@step
def reshape_in_place(layer, local):
    local.x = local.x + 0
    local.x.unsqueeze_(0)
    local.x = local.x.sum(0) / len(local.x)


@step
def accumulate(layer, local):
    local.total += layer(local.x).square().mean()


@step
def accumulate_in_a_slice(layer, local):
    local.sums[:, 0] += local.x[:, 1]


@step
def without_gradient(layer, local):
    with torch.no_grad():
        local.mask = layer(local.x).sigmoid()


@step
def checkpointed(layer, local):
    local.x = checkpoint(lambda x, skip: layer(x * skip).tanh(), local.x, local.skip, use_reentrant=False)


@step
def tensor_hook(layer, local):
    local.x = layer(local.x)
    if local.x.requires_grad:
        local.x.register_hook(lambda gradient: gradient.clamp(-0.02, 0.02))


HOOKS = [
    lambda module: module.register_forward_hook(lambda _, inputs, output: output * 0.9),
    lambda module: module.register_forward_pre_hook(lambda _, inputs: (inputs[0] + 0.1,)),
    lambda module: module.register_full_backward_pre_hook(lambda _, grads: (grads[0] * 0.7,)),
    lambda module: module.register_full_backward_hook(
        lambda _, grads, __: tuple(each if each is None else each * 1.2 for each in grads)
    ),
    lambda module: module.weight.register_hook(
        lambda gradient: gradient if gradient is None else gradient * 2
    ),
]
CUT_STYLES = ["plain", "plain", "temporary", "dropped", "autocast", "no_grad", "checkpoint"]


class Layer(nn.Linear):
    def __init__(self):
        super().__init__(WIDTH, WIDTH)
        self.calls, self.table = 0, None
        self.register_buffer("seen", torch.zeros(()))


@dataclass
class Output:
    prediction: torch.Tensor
    penalty: torch.Tensor


class Program(nn.Module):
    def __init__(self, steps, styles, output):
        super().__init__()
        self.steps, self.styles, self.output = steps, styles, output
        self.first, self.stages = Layer(), nn.ModuleList()
        for index, names in enumerate(steps):
            layers = {str(position): Layer() for position in range(len(names))}
            self.stages.append(nn.ModuleDict(layers | {"cut" if index < len(styles) else "head": Layer()}))
        self.temperature, self.kept = 1.0, None

    def forward(self, x):
        local = SimpleNamespace(model=self, input=x, x=self.first(x.clone()), stack=[], uses_attribute=False)
        local.skip, local.mask, local.view, local.factor = local.x + 1, torch.ones_like(x), 0, 1
        local.total, local.sums = x.new_zeros(()), torch.zeros_like(x)
        for index, names in enumerate(self.steps):
            for name, layer in zip(names, self.stages[index].values(), strict=False):
                STEPS[name](layer, local)
            if index < len(self.styles):
                local.x = self.cross(self.stages[index].cut, self.styles[index], local.x.clamp(-3, 3))
        kept = self.kept if local.uses_attribute else 0
        hidden = local.x * local.mask * local.factor + local.view + local.sums + kept + x
        prediction = self.stages[-1].head(hidden.tanh())
        return self.output(prediction=prediction, penalty=local.total)

    def cross(self, layer, style, x):
        if style == "temporary":
            return x.sin() + layer(x)
        if style == "dropped":
            return x if self.training and random.random() < 0.4 else layer(x)
        if style == "checkpoint":
            return checkpoint(layer, x, use_reentrant=False)
        with ExitStack() as contexts:
            if style == "no_grad":
                contexts.enter_context(torch.no_grad())
                gate = x.sigmoid()
                with torch.enable_grad():
                    x = layer(x)
                gate = gate * x.cos()
                contexts.close()
                return x * gate
            if style == "autocast":
                contexts.enter_context(torch.autocast("cpu"))
                x = layer(x)
                rounded = torch.eye(WIDTH) @ torch.full([WIDTH, WIDTH], 1 / 3)
                return x @ rounded.to(x) + x
            return layer(x)


def loss(output, labels):
    fields = output if isinstance(output, dict) else vars(output)
    return F.mse_loss(fields["prediction"], labels) + 0.1 * fields["penalty"]


def program(steps, styles=("plain",) * CUTS, output=dict):
    """`steps` has, for each stage, the names of its steps."""
    torch.manual_seed(0)
    batches = [tuple(torch.randn(2, rows, WIDTH)) for rows in (3, 5, 4, 3, 7, 2)]
    cuts = [f"stages.{index}.cut" for index in range(len(styles))]
    return Specimen(Program(steps, styles, output), cuts, batches, loss).double()


def random_program(seed):
    draws = random.Random(seed)
    steps = [draws.choices(list(STEPS), k=draws.randint(1, 4)) for _ in range(CUTS + 1)]
    found = program(steps, draws.choices(CUT_STYLES, k=CUTS), draws.choice([dict, Output]))
    layers = [each for each in found.model.modules() if isinstance(each, Layer)]
    for layer in draws.sample(layers, draws.randint(0, 3)):
        draws.choice(HOOKS)(layer)
    return found
