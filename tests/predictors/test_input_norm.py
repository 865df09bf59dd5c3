import pytest
import torch
import torch.nn.functional as F
from torch import nn

from sg.predictors import Critic, Site


@pytest.mark.parametrize("affine", [False, True])
def test_a_critics_closed_form_norm_gives_autograds_gradients(affine):
    critic = Critic(Site("cut", (5, 6), num_classes=3), hidden=4)
    critic.norm = nn.LayerNorm(6, elementwise_affine=affine)
    critic.double()
    x, target, labels = torch.randn(5, 6).double(), torch.randn(5, 6).double(), torch.randint(3, (5,))
    leaf = x.clone().requires_grad_()
    features = critic.norm(leaf)
    loss = F.cross_entropy(critic.direct(features) + critic.deep(features), labels, reduction="sum")
    (expected,) = torch.autograd.grad(loss, leaf, create_graph=True)
    found, _ = critic(x, labels)
    torch.testing.assert_close(found, expected)
    weights = list(critic.parameters())
    torch.testing.assert_close(
        *(torch.autograd.grad((each - target).square().sum(), weights) for each in (found, expected))
    )
