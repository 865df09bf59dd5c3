import math
import re

import pytest

from sg.errors import UsageError
from sg.runs import compose
from sg.runs.config.files import BUILT_IN, read_yaml
from sg.sweeps import launch
from sg.sweeps.command import sweep
from sg.sweeps.origin import portable_command
from sg.sweeps.spec import Spec, read_spec
from sg.sweeps.trials import identity, overrides_at, plan, points

FILE = """\
overrides: [train.steps=50, optim.lr=0.5]
variants:
  plain: [method=backprop]
  tuned é: [method=dni, optim.lr=3e-3]
grid:
  model.layers: [3, 4]
  seed: range(2)
"""


@pytest.fixture
def read(tmp_path):
    def read(text, *overrides):
        (tmp_path / "s.yaml").write_bytes(text.encode())
        spec = read_spec(tmp_path / "s.yaml")
        spec.apply(overrides)
        return spec

    return read


def typed(*overrides, **fields):
    spec = Spec(**fields)
    spec.apply(overrides)
    return spec


def lines(spec):
    return [sorted(overrides_at(spec, point).values()) for point in points(spec)]


def test_variants_are_crossed_with_the_grid(read):
    assert lines(read(FILE)) == [
        [f"method={method}", f"model.layers={layers}", f"optim.lr={rate}", f"seed={seed}", "train.steps=50"]
        for method, rate in [("backprop", 0.5), ("dni", 0.003)]
        for layers in (3, 4)
        for seed in (0, 1)
    ]


def test_the_command_line_is_above_the_file(read):
    spec = read(FILE, "train.steps=2", "optim.lr=0.1", "seed=7", "model.layers=5,6", "variant='tuned é'")
    assert lines(spec) == [
        ["method=dni", f"model.layers={layers}", "optim.lr=0.1", "seed=7", "train.steps=2"]
        for layers in (5, 6)
    ]


def test_a_bom_and_crlf_change_nothing(read):
    assert read("\ufeff" + FILE.replace("\n", "\r\n")) == read(FILE)


def test_lists_and_text_reach_the_config(read):
    spec = read('grid:\n  injection.after: [[layer1, "2"]]\n  data.root: ["it\'s, é"]\n  seed: [4, 5]')
    first, second = (trial.config for trial in plan(spec, None))
    assert (first.injection.after, first.data["root"]) == (["layer1", "2"], "it's, é")
    assert (first.seed, second.seed) == (4, 5)


def test_a_key_that_refers_to_the_seed_follows_it():
    trials = plan(typed("seed=3,4", "model.layers=${seed}"), None)
    assert [trial.config.model["layers"] for trial in trials] == [3, 4]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("gird: {seed: [0]}", "Did you mean: grid"),
        ("overrides: train.steps=2", "must be a list"),
        ("overrides: ['seed=0,1']", "Move it to 'grid'"),
        ("grid: {seed: []}", "has no values"),
        ("grid: {variant: [a, b]}", "under 'variants'"),
        ("variants: {no: [seed=1]}", "in quotes"),
        ("variants: {a: [seed=1]}\ngrid: {seed: [0, 1]}", "both swept and set by a variant"),
        ("grid: {optim.lr: [1, 2]}\ntune: [optim.lrr]", "Did you mean: optim.lr"),
        ("random: {space: {optim.lr: 'interval(0.1, 1)'}}", "number of draws"),
        ("random: {trials: 2, space: {optim.lr: 'tag(log, interval(0, 1))'}}", "above 0"),
        ("grid: {seed: range(1000000000)}", "10,000"),
        ("grid: {seed: range(200), train.steps: range(200)}", "40,000 trials"),
        ("", "sets nothing"),
        ("variants: {1.10: [seed=1]}", "in quotes"),
        ("grid:\n  optim.lr: [0,001, 0,01]", "line 2, '0,001' could be one number or two"),
        ("grid: {optim.lr: [0,05]}", "'0,05' could be"),
        ("grid: {model.dropout: [0,5, 1]}", "'0,5' could be"),
        ("grid: {optim.lr: [1,5e-3,\n  2,5e-3]}", "'1,5e-3' could be"),
        ("grid: {model.dropout: [0,5; 0,9]}", "'0,5' could be"),
        ("grid: {model.dropout: [0,5,0,9]}", "0 comes twice"),
        ("grid: {train.steps: [500,1,000]}", "'1,000' could be"),
        ("grid: {optim.betas: [[0,9, 0,99]]}", "'0,9' could be"),
        ("grid:\n  model.dropout: 0,5", "'0,5' could be"),
        ("grid:\n  model.dropout:\n  - 0,5", "'0,5' could be"),
        ("overrides: [model.dropout=0,5, seed=1]", "'0,5' could be"),
        ("random:\n  space:\n    optim.lr: interval(0,001, 0,01)", "'0,001' could be"),
    ],
)
def test_a_mistake_in_the_file_is_named(read, text, message):
    with pytest.raises(UsageError, match=re.escape(message)):
        points(read(text))


@pytest.mark.parametrize("override", ["optim.lr=0,001", "train.steps=1,000", "optim.betas=[0,9, 0,99]"])
def test_a_comma_within_a_number_is_refused_on_the_command_line(override):
    with pytest.raises(UsageError, match="could be one number or two"):
        typed(override)


@pytest.mark.parametrize(
    ("written", "values"),
    [
        ("[0,1,10]", ("0", "1", "10")),
        ("[0,1, # as in 0,001\n ]", ("0", "1")),
        ("[0,0.01, 0.1]", ("0", "0.01", "0.1")),
        ("[0.1,0.01, 0.5]", ("0.1", "0.01", "0.5")),
        ("[[1,2], [3,4]]", ("[1,2]", "[3,4]")),
        ("['a 0,001', b]", ("'a 0,001'", "b")),
        ("range(0,10,5)", ("0", "5")),
    ],
)
def test_commas_between_values_are_read(read, written, values):
    assert read(f"grid:\n  key: {written}").grid["key"].values == values


def test_random_draws_are_repeatable_and_on_their_scale():
    keys = ("optim.lr=tag(log,interval(1e-5,1e-1))", "model.layers=int(interval(2,4))")
    many = points(typed(*keys, draws=400))
    assert points(typed(*keys, draws=5)) == many[:5] != points(typed(*keys, draws=5, draw_seed=1))
    exponents = sorted(math.log10(float(point["optim.lr"])) for point in many)
    assert [exponents[index] for index in (0, 200, -1)] == pytest.approx([-5, -3, -1], abs=0.3)
    assert {point["model.layers"] for point in many} == {"2", "3", "4"}


def test_a_trial_is_known_by_what_shapes_its_result():
    def known_as(*overrides):
        spec = typed(*overrides)
        return [identity(spec, point, int(point.get("seed", 0)), {}) for point in points(spec)]

    [first] = known_as("optim.lr=1e-3", "method=dni")
    assert known_as("method=dni,local", "seed=0,1", "optim.lr=0.001", "logger=wandb")[0] == first
    assert known_as("optim.lr=1e-3", "method=dni", "train.steps=2") != [first]
    # Stored sweeps find their trials by these names.
    assert known_as("optim.lr=1e-3", "method=dni", "train.eval_every=7", "train.log_every=7") == [first]
    assert len(set(known_as("executor=serial,threads", "seed=0,1"))) == 4


@pytest.mark.parametrize(
    ("arguments", "status", "message"),
    [
        (["train.steps=5,0"], 2, "train.steps must be at least 1"),
        (["optim.lr=1,2", "--tune", "optim.lr", "--select", "test_error"], 2, "takes a validation metric"),
        (["seed=0,1,2", "--dry-run"], 0, "3 trials"),
    ],
)
def test_a_refused_sweep_and_a_dry_run_write_nothing(tmp_path, capsys, arguments, status, message):
    assert sweep([*arguments, f"out_dir={tmp_path}/out"]) == status
    assert message in "".join(capsys.readouterr())
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("gpus", "jobs", "trials", "shares", "threads"),
    [
        ([], None, 20, [None] * 8, 1),
        ([], None, 2, [None] * 2, 1),
        ([], 3, 20, [None] * 3, 2),
        (["4", "6"], None, 20, ["4", "6"], 4),
        (["4", "6"], 4, 20, ["4", "6", "4", "6"], 2),
    ],
)
def test_cores_and_gpus_are_shared_out(monkeypatch, gpus, jobs, trials, shares, threads):
    monkeypatch.setattr(launch, "cores", lambda: 8)
    monkeypatch.setattr(launch, "free_gpus", lambda configs: gpus)
    monkeypatch.setattr(launch, "ProcessWorker", lambda gpu: gpu)
    configs = [type("Config", (), {"device": "auto"})] * trials
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    assert launch._workers(configs, jobs, None, Spec(), None) == (shares, threads)
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    assert launch._workers(configs, jobs, None, Spec(), None) == (shares, 1)


def test_the_recorded_command_has_no_machine_paths(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    typed_in = [
        f"{tmp_path}/a/s.yaml",
        "data.root='/home/my name/sets'",
        "out_dir=~/x/y/",
        "data.path=/a/b,../c/d",
    ]
    assert portable_command(typed_in)[3:] == [
        "a/s.yaml",
        "data.root='.../sets'",
        "out_dir=.../y/",
        "data.path=.../b,.../d",
    ]


def test_the_command_of_a_wandb_agent_composes(monkeypatch):
    monkeypatch.setenv("WANDB_MODE", "offline")
    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
    from wandb.sdk.launch.sweeps.utils import create_sweep_command_args

    file = read_yaml(BUILT_IN / "wandb_sweep.yaml")[1]
    drawn = {key: {"value": each.get("min") or each["values"][-1]} for key, each in file.parameters.items()}
    words = list(map(str, file.command._content))
    assert words[-1] == "${args_no_hyphens}"
    agents = create_sweep_command_args({"args": drawn})["args_no_hyphens"]
    config = compose([*words[words.index("${program}") + 1 : -1], *agents])
    assert (config.optim["lr"], config.schedule.delay, config.logger["project"]) == (1e-4, 2, "sg")
