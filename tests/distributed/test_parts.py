import itertools
import json
import runpy
from collections import OrderedDict
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

import sg
from sg import methods
from sg.engine.executors import Distributed, distributed
from sg.engine.executors.distributed.balance import owners_of
from sg.engine.executors.distributed.wire import flatten, packed, unflatten, unpacked
from sg.errors import UsageError
from sg.runs import compose, run


class Pair(NamedTuple):
    first: object
    second: object


@dataclass(frozen=True)
class Record:
    value: object


@dataclass
class Output(OrderedDict):
    logits: object = None

    def __post_init__(self):
        self["logits"] = self.logits


GRID = torch.arange(120.0).reshape(2, 3, 4, 5)
TENSORS = {
    "channels last": GRID.contiguous(memory_format=torch.channels_last),
    "transposed": GRID.transpose(0, 3),
    "sliced": GRID[1:, :, -1, ::2],
    "expanded": GRID[:, :1].expand(2, 7, 4, 5),
    "overlapping": torch.arange(9).unfold(0, 4, 2),
    "scalar": torch.tensor(1.5, dtype=torch.float64),
    "empty": torch.zeros(0, 3),
    "bf16": GRID.bfloat16()[0, 0, 0],
    "bool": GRID[0, 0, 0] > 2,
    "conjugate": torch.tensor([1 + 2j]).conj(),
}


@pytest.mark.parametrize("name", TENSORS)
def test_a_tensor_arrives_with_its_values_and_strides_in_memory_of_its_own(name):
    packet = packed([torch.ones(3, dtype=torch.uint8), TENSORS[name]])
    _, arrived = unpacked(packet)
    packet.zero_()
    torch.testing.assert_close(arrived, TENSORS[name], rtol=0, atol=0, check_stride=True)


def test_containers_keep_their_types():
    value = {
        ("a", 1): [None, True, 2**70, float("inf"), "é"],
        3: Pair(torch.Size([2]), Record((torch.half,))),
    }
    assert repr(unpacked(packed(value))) == repr(value)
    output = unpacked(packed(Output(GRID)))
    assert type(output) is Output and output.logits is output["logits"] and torch.equal(output.logits, GRID)


@pytest.mark.parametrize(
    "value", [object(), print, torch.ones(2, requires_grad=True) * 2, torch.eye(2).to_sparse()]
)
def test_other_objects_are_refused(value):
    with pytest.raises(UsageError, match="cannot travel"):
        packed([value])


@pytest.mark.parametrize(("module", "name"), [("fractions", "Fraction"), ("not_imported", "Record")])
def test_only_known_record_classes_are_rebuilt(module, name):
    outline = json.loads(json.dumps(flatten(Record(1))[0]))
    outline[1:3] = module, name
    with pytest.raises(UsageError, match="no named tuple or dataclass"):
        unflatten(outline, [])


@given(st.lists(st.integers(0, 100), min_size=1, max_size=7), st.integers(1, 7))
def test_no_division_of_the_stages_has_a_cheaper_costliest_rank(costs, ranks):
    costs, ranks = [1000 * cost for cost in costs], min(ranks, len(costs))
    owners = owners_of(costs, ranks)
    assert owners == sorted(owners) and set(owners) == set(range(ranks))
    loads = [sum(cost for cost, owner in zip(costs, owners, strict=True) if owner == rank) for rank in owners]
    divisions = ([0, *cuts, len(costs)] for cuts in itertools.combinations(range(1, len(costs)), ranks - 1))
    assert max(loads) == min(max(sum(costs[a:b]) for a, b in itertools.pairwise(each)) for each in divisions)


def test_without_torchrun_the_error_says_how_to_start(monkeypatch, tmp_path):
    monkeypatch.delenv("RANK", raising=False)
    with pytest.raises(UsageError, match="torchrun --standalone"):
        run(compose(["executor=distributed", f"out_dir={tmp_path / 'run'}"]))
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("timeout", [0, "soon", True, float("nan"), 1e9])
def test_an_absurd_timeout_is_refused(timeout):
    with pytest.raises(UsageError, match="from 1 to"):
        Distributed(timeout)


def test_a_torch_without_distributed_imports_the_package_and_refuses_the_executor(monkeypatch):
    for name in ("Store", "PrefixStore", "ProcessGroupGloo", "DistError", "rendezvous"):
        monkeypatch.delattr(torch.distributed, name)
    monkeypatch.setattr(torch.distributed, "is_available", lambda: False)
    for path in Path(distributed.__file__).parent.glob("*.py"):
        runpy.run_path(str(path))
    with pytest.raises(UsageError, match="needs a build of PyTorch"):
        Distributed()


@pytest.mark.parametrize(("method", "cut"), [(methods.Backprop(), "3"), (methods.DNI(), "0")])
def test_a_costly_critic_moves_a_balanced_cut_forward(method, cut):
    model = nn.Sequential(*(nn.Linear(32, 32) for _ in range(8)))
    example, rule = (torch.randn(4, 32), torch.arange(4)), sg.Balanced(2, count_predictors=True)
    assert sg.Engine(model, rule, example=example, method=method).cuts == [cut]
    assert sg.Engine(model, sg.Balanced(2), example=example, method=method).cuts == ["3"]
