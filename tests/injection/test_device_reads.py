"""Given the loss, a steady step of one's own loop reads nothing from a GPU, here played by the CPU."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

import sg
from sg.errors import UsageError


class Reads(TorchDispatchMode):
    count = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        self.count += func.overloadpacket.__name__ in (
            "_local_scalar_dense",
            "is_nonzero",
            "nonzero",
            "equal",
        )
        return func(*args, **(kwargs or {}))


def trained(steps, loop_loss):
    """The model, and each step's number of reads."""
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 3)).double()
    x, y = torch.randn(6, 4).double(), torch.randint(3, (6,))
    net = sg.decouple(model, ["1"], example=x, loss=F.cross_entropy)
    optimizer, counts = torch.optim.SGD(net.parameters(), lr=0.05), []
    for step in range(steps):
        optimizer.zero_grad()
        with Reads() as reads, net.conditioned_on(y):
            loop_loss(step, net(x), y).backward()
        optimizer.step()
        counts.append(reads.count)
    return model, counts


@pytest.fixture
def as_on_a_gpu(monkeypatch):
    return lambda: monkeypatch.setattr("sg.injection.declared_loss._reading_waits", lambda tensor: True)


def test_a_changing_factor_gives_the_same_weights_with_no_read(as_on_a_gpu):
    def loss(step, output, labels):
        return F.cross_entropy(output, labels) * (0.5, 0.0, -0.25, 2.0)[step % 4]

    expected, counts = trained(26, loss)
    as_on_a_gpu()
    found, later = trained(26, loss)
    assert all(counts) and not any(later[20:])
    torch.testing.assert_close(found.state_dict(), expected.state_dict())


def test_another_loss_is_still_refused(as_on_a_gpu):
    def loss(step, output, labels):
        return F.cross_entropy(output, labels.roll(int(step == 25)))

    as_on_a_gpu()
    with pytest.raises(UsageError, match="no multiple"):
        trained(100, loss)
