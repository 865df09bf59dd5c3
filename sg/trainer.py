"""The Hugging Face `Trainer`, for a network from `sg.decouple`. Needs the `transformers` extra."""

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from transformers import Trainer, TrainerCallback

from sg.errors import UsageError
from sg.injection import Decoupled

PREDICTORS = "sg_predictors.pt"


class DecoupledTrainer(Trainer):
    """The Trainer sees only the plain model, so it saves what `from_pretrained` loads. This adds the rest.

    `labels(batch)` gives what `conditioned_on` is to get. The predictors learn at `predictor_lr`, under the
    same schedule and without decay, and each is clipped alone.
    """

    def __init__(
        self,
        model: Decoupled,
        *args: Any,
        labels: Callable[[Mapping[str, Any]], Any] | None = None,
        predictor_lr: float = 1e-3,
        **kwargs: Any,
    ) -> None:
        if not isinstance(model, Decoupled):
            raise UsageError("DecoupledTrainer takes the network that sg.decouple returned.")
        super().__init__(model.model, *args, **kwargs)
        if self.is_fsdp_enabled or self.is_deepspeed_enabled or self.args.n_gpu > 1:
            raise UsageError(
                "DecoupledTrainer does not run with FSDP, DeepSpeed or DataParallel. On several GPUs, start "
                "it with torchrun."
            )
        self.net, self._labels, self._predictor_lr = model, labels, predictor_lr
        model.predictors.to(self.args.device)
        self.add_callback(_PredictorSteps(model))
        if self.optimizer is not None and not self._optimizes_predictors():
            raise UsageError("An optimiser of your own must hold net.predictors.parameters() too.")

    def create_optimizer(self, *args: Any, **kwargs: Any) -> torch.optim.Optimizer:
        optimizer = super().create_optimizer(*args, **kwargs)
        if not self._optimizes_predictors():
            own = list(self.net.predictors.parameters())
            optimizer.add_param_group({"params": own, "lr": self._predictor_lr, "weight_decay": 0.0})
        return optimizer

    def training_step(self, model: nn.Module, inputs: Any, *args: Any, **kwargs: Any) -> Tensor:
        self.net.train()
        inputs = self._prepare_inputs(inputs)
        with self.net.conditioned_on(self._labels and self._labels(inputs)):
            loss = super().training_step(model, inputs, *args, **kwargs)
        if self.accelerator.sync_gradients and self.accelerator.num_processes > 1:
            # DistributedDataParallel averages only the model's gradients.
            for each in self.net.predictors.parameters():
                own = torch.zeros_like(each) if each.grad is None else each.grad
                each.grad = self.accelerator.reduce(own, "mean")
        return loss

    def _optimizes_predictors(self) -> bool:
        held = {each for group in self.optimizer.param_groups for each in group["params"]}
        return held >= set(self.net.predictors.parameters())

    def _save_optimizer_and_scheduler(self, output_dir: str) -> None:
        super()._save_optimizer_and_scheduler(output_dir)
        if self.args.should_save:
            torch.save(self.net.predictors.state_dict(), Path(output_dir, PREDICTORS))

    def _load_optimizer_and_scheduler(self, checkpoint: str | None) -> None:
        if checkpoint is not None:
            if not Path(checkpoint, PREDICTORS).exists():
                raise UsageError(
                    f"{checkpoint} holds no predictors, so the run cannot go on from it. To start a new one "
                    "from its weights, load it with from_pretrained."
                )
            saved = torch.load(Path(checkpoint, PREDICTORS), map_location="cpu", weights_only=True)
            self.net.predictors.load_state_dict(saved)
        super()._load_optimizer_and_scheduler(checkpoint)


class _PredictorSteps(TrainerCallback):
    """The Trainer clips and clears the gradients of its model only."""

    def __init__(self, net: Decoupled) -> None:
        self._predictors = net.predictors

    def on_train_begin(self, *_: Any, **__: Any) -> None:
        self._predictors.zero_grad()

    def on_pre_optimizer_step(self, args: Any, *_: Any, **__: Any) -> None:
        for cut in self._predictors.cuts if args.max_grad_norm else ():
            nn.utils.clip_grad_norm_(cut.parameters(), args.max_grad_norm)

    on_optimizer_step = on_train_begin
