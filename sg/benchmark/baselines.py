"""The same networks, trained without sg's engine or injector."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from sg.benchmark.workload import Trainer, Workload
from sg.losses import default_loss
from sg.predictors.rule import SyntheticGradient


def _apart(workload: Workload) -> tuple[list[nn.Module], list[nn.Module]]:
    """The stages and the predictors, as plain modules."""
    stages = workload.engine(executor="serial").stages
    predictors = [next(stage.helpers["predictor"].module.children())[0] for stage in stages[:-1]]  # type: ignore[index]
    return [stage.module for stage in stages], predictors


def _gradient(predictor: nn.Module, activation: Tensor, labels: Tensor) -> Tensor:
    output = predictor(activation, labels)
    return output[0] if isinstance(output, tuple) else output


def backprop(workload: Workload) -> Trainer:
    model = workload.case.build(workload.device)
    optimizer = torch.optim.Adam(model.parameters(), fused=True)

    def step(x: Tensor, y: Tensor) -> None:
        optimizer.zero_grad()
        default_loss(model(x), y).backward()
        optimizer.step()

    return workload.looping(step)


def plain_dni(workload: Workload) -> Trainer:
    """DNI as one would write it in eager PyTorch, with one forward pass of each predictor."""
    stages, predictors = _apart(workload)
    optimizer = torch.optim.Adam(nn.ModuleList([*stages, *predictors]).parameters(), fused=True)

    def step(x: Tensor, y: Tensor) -> None:
        optimizer.zero_grad()
        value, guess = x, None
        for stage, predictor in zip(stages, [*predictors, None], strict=True):
            output, graded = stage(value), guess
            if predictor is None:
                default_loss(output, y).backward()
            else:
                guess = _gradient(predictor, output.detach(), y)
                output.backward(guess.detach() / y.numel())
            if graded is not None and value.grad is not None:
                F.mse_loss(graded, value.grad * y.numel()).backward()
            value = output.detach().requires_grad_()
        optimizer.step()

    return workload.looping(step)


def model_and_predictors(workload: Workload) -> Trainer:
    """Backprop plus the predictors' own work on fixed activations: the floor for `decouple`."""
    net = workload.decoupled()
    model, cuts = net.remove(), net.predictors.cuts
    optimizer = torch.optim.Adam(net.parameters(), fused=True)
    activations = [torch.rand(cut.predictor.sites[0].shape, device=workload.device) for cut in cuts]

    def step(x: Tensor, y: Tensor) -> None:
        optimizer.zero_grad()
        default_loss(model(x), y).backward()
        for cut, activation in zip(cuts, activations, strict=True):
            synthetic = SyntheticGradient(cut.predictor([activation], y), 1.0)
            synthetic.predictor_loss(synthetic.error([activation]), 1.0).backward()
        optimizer.step()

    return workload.looping(step)


class _Synthesizer(nn.Module):
    def __init__(self, predictor: nn.Module) -> None:
        super().__init__()
        self.predictor = predictor

    def forward(self, trigger: Tensor, context: Tensor) -> Tensor:
        return _gradient(self.predictor, trigger.detach(), context) / context.numel()


def dni_pytorch(workload: Workload, dni: Any, bf16: bool = False) -> Trainer:
    """koz4k/dni-pytorch, with its own synthesizers where it has the kind, and fused Adam as we have."""
    case = workload.case
    stages, predictors = _apart(workload)
    native = case.predictor in ("Linear", "MLP")
    sizes = {
        "n_hidden": case.predictor_sizes.get("depth", 0),
        "hidden_dim": case.predictor_sizes.get("hidden"),
    }
    synthesizers = [
        dni.BasicSynthesizer(256, context_dim=case.classes, **sizes) if native else _Synthesizer(predictor)
        for predictor in predictors
    ]
    interfaces = [dni.BackwardInterface(synthesizer) for synthesizer in synthesizers]
    modules = nn.ModuleList([*stages, *interfaces]).to(workload.device)
    optimizer = torch.optim.Adam(modules.parameters(), fused=True)

    def step(x: Tensor, y: Tensor) -> None:
        optimizer.zero_grad()
        context = F.one_hot(y, case.classes).float() if native else y
        with (
            torch.autocast(workload.device.type, torch.bfloat16, enabled=bf16),
            dni.synthesizer_context(context),
        ):
            for stage, interface in zip(stages, interfaces, strict=False):
                x = interface(stage(x))
            loss = default_loss(stages[-1](x), y)
        loss.backward()
        optimizer.step()

    return workload.looping(step)
