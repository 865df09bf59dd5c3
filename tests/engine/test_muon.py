import copy
from functools import partial

import torch
from torch import nn

import sg
from sg.optim.roles import Parameters


class HeadFirst(nn.Module):
    def __init__(self):
        super().__init__()
        self.head = nn.Linear(8, 5)
        self.table = nn.Embedding(5, 8)
        self.first, self.second = nn.Linear(8, 8), nn.Linear(8, 8)

    def forward(self, tokens):
        hidden = self.first(self.table(tokens))
        return self.head(hidden + self.second(hidden.tanh()))


def test_muon_takes_the_hidden_matrices_and_adamw_the_rest_across_a_resume():
    torch.manual_seed(0)
    model = HeadFirst()
    plain = copy.deepcopy(model)
    batches = [(each, each.roll(1)) for each in torch.randint(5, (14, 16))]
    hidden = {plain.first.weight, plain.second.weight}
    optimizers = [
        torch.optim.Muon(list(hidden), 0.02, 0.01, adjust_lr_fn="match_rms_adamw"),
        torch.optim.AdamW([each for each in plain.parameters() if each not in hidden], 0.003, fused=True),
    ]
    for tokens, labels in batches:
        plain.zero_grad()
        nn.functional.cross_entropy(plain(tokens), labels).backward()
        for optimizer in optimizers:
            optimizer.step()

    optimizer = partial(sg.optim.muon, lr=0.02, adamw_lr=0.003)
    make = partial(sg.Engine, example=batches[0], method=sg.methods.Backprop(), optimizer=optimizer)
    first, second = make(model, ["first"]), make(HeadFirst(), ["first"])
    first.run(batches[:3])
    second.load_state_dict(first.state_dict())
    second.run(batches[3:])
    torch.testing.assert_close(second.model.state_dict(), plain.state_dict())


def test_products_in_float32_give_pytorchs_step_up_to_rounding(monkeypatch):
    monkeypatch.setattr("sg.optim.orthogonal.cpu_has_bf16", lambda: False)
    ours, theirs = (nn.Parameter(torch.zeros(96, 48)) for _ in range(2))
    ours.grad = theirs.grad = torch.randn(96, 48)
    with torch.profiler.profile(record_shapes=True) as profile:
        sg.optim.muon(Parameters([ours], {ours}), lr=0.02).step()
    torch.optim.Muon([theirs], 0.02, 0.01, adjust_lr_fn="match_rms_adamw").step()
    assert (ours - theirs).norm() < 0.03 * theirs.norm()
    products = [each for each in profile.events() if each.name in ("aten::mm", "aten::addmm")]
    assert {each.input_dtypes[0] for each in products} == {"float"}
