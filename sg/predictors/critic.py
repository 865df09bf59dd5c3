"""The critic: the gradient of a small head's loss."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from einops import rearrange, reduce
from torch import Tensor, nn

from sg.errors import UsageError, unknown
from sg.limits import MAX_BLOCKS
from sg.predictors.base import NO_CONTEXT, Context, Predictor
from sg.predictors.blocks import SideCode, block_for
from sg.predictors.head import Head
from sg.predictors.input_norm import own_leaf
from sg.predictors.objective import NO_HEAD
from sg.predictors.outputs import Output
from sg.predictors.site import Site

# A coarse map's target depends on much that a head cannot see, and that noise would drown its own loss.
_MAP_MATCHING = 0.03
_INVARIANCE_TOLERANCE = 0.05


class Critic(Head, Predictor):
    """A small stand-in for the rest of the model. Its prediction is the gradient of the loss of its output.

    It learns to match the gradient that arrives from the next stage and, with weight `label_weight`, to lower
    that loss. Maps are pooled to at most `grid` cells a side. `hidden=0` makes the head linear. `blocks`
    residual blocks come first; on sequences they are `causal`, by default if each token has an output. The
    `side_inputs` that are named, such as a timestep, are added to its features. With `share_readout` it ends
    in a read-only copy of the model's output weights; by default it does so for a large vocabulary.
    """

    conditioned = True
    outputs: Sequence[Output] = ()
    is_plain = True
    """Whether it is one head and nothing else."""

    def __init__(
        self,
        site: Site,
        hidden: int = 128,
        label_weight: float = 1.0,
        grid: int = 4,
        blocks: int = 0,
        causal: bool | None = None,
        side_inputs: Sequence[str] = (),
        share_readout: bool | None = None,
    ) -> None:
        if not site.has_head:
            raise UsageError(
                f"A head at cut '{site.cut}' needs a loss whose outputs it can make from a tensor of shape "
                f"{site.shape}. Compute it from the model's output and the labels, and give it as `loss=`. "
                "Or cut elsewhere, or use predictor='mlp'."
            )
        if hidden < 0 or grid < 1 or label_weight < 0 or not 0 <= blocks <= MAX_BLOCKS:
            raise UsageError(
                f"A critic needs hidden >= 0, grid >= 1, label_weight >= 0 and 0 to {MAX_BLOCKS} blocks."
            )
        first, *others = site.outputs or [site.labels_output]
        super().__init__(
            site, first, hidden, grid, site.shares_readout if share_readout is None else share_readout
        )
        self.label_weight, self.outputs, self.conditioned = label_weight, site.outputs, not site.outputs
        self.terms = site.terms
        self.regression = site.regression_width is not None
        self.is_plain = not (others or blocks or side_inputs)
        if self.is_plain:
            return
        for name in side_inputs:
            if name not in site.side_inputs:
                raise unknown("side input", name, site.side_inputs)
        self.side_inputs = tuple(side_inputs)
        self.codes = nn.ModuleList(SideCode(site.side_inputs[name], site.features) for name in side_inputs)
        causal = first.layout == "aligned" and len(site.shape) == 3 if causal is None else causal
        self.blocks = nn.ModuleList(block_for(site, causal) for _ in range(blocks))
        self.others = nn.ModuleList(Head(site, each, hidden, grid, share_readout=False) for each in others)

    def forward(
        self, activation: Tensor, labels: Tensor | None, context: Context = NO_CONTEXT
    ) -> tuple[Tensor, Tensor]:
        """Each sample's gradient, and each sample's loss or the mean of those."""
        learning = torch.is_grad_enabled()
        with torch.enable_grad():
            if not activation.requires_grad:
                activation = own_leaf(activation)
            if not self.outputs:
                losses = self.losses(activation, labels, context)
                (gradient,) = torch.autograd.grad(losses.sum(), activation, create_graph=learning)
                return gradient, losses
            if context.loss is None:
                raise UsageError(NO_HEAD)
            features = self._features(activation, context)
            curved = learning and context.loss.objective.has_curvature and not self.shares_readout
            value, errors = self._differentiated(features, context, curved)
            assert context.loss.weight is not None
            unit = context.loss.weight.where(context.loss.weight != 0, 1)
            roots, seeds = zip(*errors, strict=True)
            (gradient,) = torch.autograd.grad(roots, activation, seeds, create_graph=learning)
        return gradient / unit, value / (unit * self.terms(activation))

    def loss(self, activation: Tensor, context: Context) -> Tensor:
        """The user's loss of the head's output."""
        return self._differentiated(self._features(activation, context), context, curved=False)[0]

    def losses(self, activation: Tensor, labels: Tensor | None, context: Context = NO_CONTEXT) -> Tensor:
        """The default loss of each sample's or token's label."""
        assert labels is not None
        (features,) = self._features(activation, context)
        if not self.shares_readout:
            return sample_losses(features, labels, self.regression)
        logits = self.read_out(features)
        losses = sample_losses(logits, labels, self.regression)
        (error,) = torch.autograd.grad(losses.sum(), logits)
        return _with_gradient(losses, (features * self.read_back(error)).sum(-1))

    def error_weight(self, activation: Tensor) -> Tensor | float:
        """The gradient through a norm grows as the activation shrinks. This undoes that."""
        weight = _MAP_MATCHING if self.subpixels else 1.0
        if self.norm is None or self.skips_norm:
            return weight
        if self.subpixels or not self.per_token:
            squares = activation.square().mean(tuple(range(1, activation.ndim)), keepdim=True)
            return weight * squares if self.subpixels else squares
        return activation.square().mean(1 if self.target and self.is_map else -1, keepdim=True)

    def _features(self, activation: Tensor, context: Context) -> list[Tensor]:
        if self.is_plain:
            return [self.features(activation, context)]
        for name, code in zip(self.side_inputs, self.codes, strict=True):
            if name not in context.inputs:
                raise unknown("side input", name, context.inputs)
            added, ones = code(context.inputs[name]), (1,) * (activation.ndim - 2)
            activation = activation + added.view(len(added), *((-1, *ones) if self.is_map else (*ones, -1)))
        for block in self.blocks:
            activation = block(activation, context.mask)
        return [head.features(activation, context) for head in (self, *self.others)]

    def _differentiated(
        self, features: Sequence[Tensor], context: Context, curved: bool
    ) -> tuple[Tensor, list[tuple[Tensor, Tensor]]]:
        """The loss, and each of the `features` that it uses with its gradient.

        Unless `curved`, those gradients are constants. Neither the loss's graph nor the logits are then kept,
        and a shared readout is multiplied twice in all.
        """
        assert context.loss is not None
        rows = features
        if not curved:
            rows = [self.read_out(features[0]), *(each.detach().requires_grad_() for each in features[1:])]
        value, found = context.loss.differentiate(self.outputs, rows, curved)
        if found[0] is not None:
            found[0] = self.read_back(found[0])
        errors = [(each, error) for each, error in zip(features, found, strict=True) if error is not None]
        if not curved:
            value = _with_gradient(value, torch.stack([(each * error).sum() for each, error in errors]).sum())
        if not (context.loss.has_plain_labels or self.shares_readout):
            penalty = sum(_size_penalty(each, error.detach()) for each, error in errors)
            value = _with_gradient(value, value + penalty)
        return value, errors


def _size_penalty(rows: Tensor, gradient: Tensor) -> Tensor:
    """Each row's mean square times a row's weight in the loss, if that ignores its offset or its length.

    Such a loss may not hold a head's output in bounds: a policy gradient, whose actions the head did not
    draw, falls for ever as the logits grow. Any other loss sets the output's size itself.
    """

    def cancels(terms: Tensor) -> Tensor:
        return terms.sum(-1).norm() < _INVARIANCE_TOLERANCE * terms.norm()

    is_free = cancels(gradient) | cancels(gradient * rows.detach())
    counted = gradient.ne(0).any(-1)
    weight = gradient.norm() / counted.sum(dtype=gradient.dtype).clamp_min(1).sqrt()
    return (rows.square().mean(-1) * counted).sum() * (weight * is_free)


def _with_gradient(value: Tensor, surrogate: Tensor) -> Tensor:
    return value.detach() + (surrogate - surrogate.detach())


def sample_losses(output: Tensor, labels: Tensor, regression: bool) -> Tensor:
    """The default loss for each sample or token."""
    rows = rearrange(output, "... width -> (...) width") if output.ndim > 1 else output.unsqueeze(1)
    if regression:
        return reduce((rows - labels.reshape(rows.shape)).square(), "rows width -> rows", "mean")
    labels = labels.reshape(rows.shape) if labels.is_floating_point() else labels.flatten().long()
    return F.cross_entropy(rows, labels, reduction="none")
