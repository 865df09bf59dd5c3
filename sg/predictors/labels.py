"""Conditioning on labels, with no one-hot."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from sg.losses import IGNORED_LABEL
from sg.predictors.site import LARGE_VOCABULARY, Site

_RANDOM_CODE_WIDTH = 128


class LabelCode(nn.Module):
    """A learned linear function of the label, to add to features that lie on the last axis."""

    codes: Tensor | None

    def __init__(self, site: Site, width: int, *, std: float, gain: float = 1.0) -> None:
        super().__init__()
        self.gain = gain
        size = site.regression_width or site.num_classes or 1
        codes = None
        if site.num_classes and site.num_classes > LARGE_VOCABULARY:
            codes = torch.randn(size, _RANDOM_CODE_WIDTH) if site.readout is None else site.readout.detach()
            codes = F.normalize((codes - codes.mean(0)).float(), dim=1)
            size = codes.shape[1]
        self.register_buffer("codes", codes)
        self.weight = nn.Parameter(torch.randn(size, width) * std)

    def forward(self, labels: Tensor, ndim: int) -> Tensor:
        weight = self.weight * self.gain
        table = weight if self.codes is None else self.codes
        if labels.is_floating_point():
            code = labels @ table
        else:
            counted = labels != IGNORED_LABEL
            code = F.embedding(labels * counted, table) * counted.unsqueeze(-1)
        if self.codes is not None:
            code = code @ weight
        while code.ndim < ndim:
            code = code.unsqueeze(-2)
        return code
