"""Each case stores a run with an edited copy of conf/, which stands for an earlier release, and then lists
the edits as the changes that led to today's."""

import inspect
import json
import shutil
from contextlib import contextmanager
from dataclasses import asdict, replace
from pathlib import Path

import pytest
from hydra.utils import get_object
from omegaconf import OmegaConf

from sg.errors import UsageError
from sg.models import FCN
from sg.reports.report import build_report
from sg.runs import RunFolder, compose, load_trained, migrations, run
from sg.runs.commands import train
from sg.runs.config.files import BUILT_IN
from sg.runs.config.schema import COMPONENTS, flatten
from sg.runs.migrations import ABSENT, Added, Changed, Removed, Renamed, built_in, reverted, value_at
from sg.sweeps.command import sweep
from sg.sweeps.task import run_trial

RELEASES = sorted(path.parent for path in Path(__file__).parents[1].glob("fixtures/*/conf.json"))
TINY = [
    "device=cpu",
    "executor=serial",
    "model.layers=2",
    "train.kernels=default",
    "train.batch_size=8",
    "lr_schedule.horizon=6",
]


def unexplained(release):
    """The keys of a release's conf/ that the entries do not lead to today's values."""
    revision = RunFolder(release / "runs/finished").record()["revision"]
    keys = []
    for file, content in json.loads((release / "conf.json").read_text()).items():
        pinned, derived = flatten(content), flatten(reverted(revision, file, built_in(file)))
        keys += [
            f"{file}: {key}" for key in pinned | derived if pinned.get(key, ...) != derived.get(key, ...)
        ]
    for index, change in enumerate(migrations.CHANGES):
        after = reverted(index + 1, change.file, built_in(change.file))
        if value_at(after, change.key) != getattr(change, "new", ABSENT):
            keys.append(f"{change.file}: {change.key}")
    return keys


@pytest.mark.parametrize("release", RELEASES, ids=lambda path: path.name)
def test_every_change_since_a_release_has_its_entry(release):
    assert not unexplained(release), "Add entries to CHANGES in sg/runs/migrations.py."
    command = json.loads((release / "commands.json").read_text())["runs"]["finished"]
    stored = RunFolder(release / "runs/finished").record()["config"]
    today = asdict(compose(command.split()))
    for section in COMPONENTS:
        del stored[section], today[section]
    assert flatten(stored).keys() == flatten(today).keys(), "Put the new key in conf/config.yaml too."


def undecided():
    """Changed defaults that their target's signature shares, and whose entries do not say since when."""
    return [
        change
        for change in migrations.CHANGES
        if isinstance(change, Changed)
        and change.in_python is None
        and (target := built_in(change.file).get("_target_"))
        and (argument := inspect.signature(get_object(target)).parameters.get(change.key))
        and argument.default == change.new
    ]


def test_entries_say_whether_the_signature_changed_too():
    assert not undecided(), "Give these in_python=True or False."
    declare(Changed, "method/dni", "backprop_mix", 0.5)
    assert undecided()


@pytest.fixture(autouse=True)
def _own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("sg.runs.lifecycle.plot_curves", lambda rows, path: None)
    monkeypatch.setattr(migrations, "CHANGES", list(migrations.CHANGES))


@contextmanager
def conf_with(file, key, value):
    folder = shutil.copytree(BUILT_IN, Path("edited").resolve())
    content = OmegaConf.load(folder / f"{file}.yaml")
    if key.startswith("defaults."):
        group = key.removeprefix("defaults.")
        next(item for item in content.defaults if item != "_self_" and group in item)[group] = value
    else:
        OmegaConf.update(content, key, value)
    OmegaConf.save(content, folder / f"{file}.yaml")
    with pytest.MonkeyPatch.context() as patch:
        for module in ("sg.runs.config.loader", "sg.runs.migrations"):
            patch.setattr(f"{module}.BUILT_IN", folder)
        built_in.cache_clear()
        yield
    built_in.cache_clear()
    shutil.rmtree(folder)


def declare(kind, file, key, old):
    migrations.CHANGES.append(kind(file, key, old, new=value_at(built_in(file), key)))


def weights(steps, *overrides, out="run", config_dir=None):
    config = compose([*TINY, f"train.steps={steps}", *overrides], config_dir)
    return run(replace(config, out_dir=out), progress=False)["weights_sha256"]


@contextmanager
def edited_config(folder="run"):
    path = Path(folder, "run.json")
    record = json.loads(path.read_text())
    yield record["config"]
    path.write_text(json.dumps(record))


@pytest.mark.parametrize(
    ("file", "key", "value"),
    [
        ("config", "train.novelty", None),
        ("config", "schedule.delay", 7),
        ("method/dni", "novelty", 0),
        ("experiment/quickstart", "optim.lr", 0.5),
    ],
)
def test_a_change_without_an_entry_or_with_a_wrong_one_is_caught(file, key, value):
    old = value_at(built_in(file), key)
    kind = Added if key.endswith("novelty") else Changed
    with conf_with(file, key, value):
        assert f"{file}: {key}" in unexplained(RELEASES[-1])
        migrations.CHANGES.append(kind(file, key, old, new="wrong"))
        assert f"{file}: {key}" in unexplained(RELEASES[-1])
        migrations.CHANGES[-1] = kind(file, key, old, new=value)
        assert f"{file}: {key}" not in unexplained(RELEASES[-1])


@pytest.mark.parametrize(
    ("file", "key", "old", "command", "as_today"),
    [
        ("config", "schedule.delay", 3, [], "schedule.delay={}"),
        ("optim/adam", "lr", 0.03, [], "optim.lr={}"),
        ("config", "defaults.predictor", "paper_cdni", [], "predictor={}"),
        ("config", "defaults.optim", "sgd", ["optim.lr=0.02"], "optim={}"),
        ("experiment/quickstart", "model.width", 5, ["+experiment=quickstart"], "model.width={}"),
        (
            "predictor/mlp",
            "hidden",
            5,
            ["predictor_at.layer1=mlp"],
            "predictor_at.layer1={{kind:mlp,hidden:{}}}",
        ),
    ],
)
def test_the_same_command_keeps_a_default_that_has_changed(file, key, old, command, as_today):
    with conf_with(file, key, old):
        weights(2, *command)
        expected = weights(6, *command, out="whole")
    with pytest.raises(UsageError, match="other settings"):
        weights(4, *command)
    declare(Changed, file, key, old)
    with pytest.raises(UsageError, match="other settings"):
        weights(4, *command, as_today.format(value_at(built_in(file), key)))
    weights(4, *command)
    assert weights(6, *command) == expected
    assert weights(6, *command, out="new") != expected


def test_other_differences_are_still_refused_after_a_default_has_changed():
    with conf_with("optim/adam", "lr", 0.03):
        weights(2, "optim.eps=0.1")
        weights(2, "optim.lr=0.5", out="explicit")
    declare(Changed, "optim/adam", "lr", 0.03)
    with pytest.raises(UsageError, match=r"optim\.lr: the run has 0\.5"):
        weights(4, out="explicit")
    config = compose([*TINY, "train.steps=4", "out_dir=run"])
    with pytest.raises(UsageError, match=r"optim\.eps"):
        run(config)
    config.optim["eps"] = 0.1
    with pytest.raises(UsageError, match=r"optim\.lr"):
        run(replace(config, optim=config.optim | {"lr": 0.5}))
    assert run(config, progress=False)["steps"] == 4


def test_a_multirun_keeps_a_default_that_has_changed():
    command = ["--multirun", *TINY, "seed=0,1", "out_dir=runs"]
    with conf_with("optim/adam", "lr", 0.03):
        assert train([*command, "train.steps=2"]) == 0
        expected = weights(4, "seed=1")
    declare(Changed, "optim/adam", "lr", 0.03)
    assert train([*command, "train.steps=4"]) == 0
    assert RunFolder("runs/1").summary()["weights_sha256"] == expected


def test_every_rank_is_given_the_runs_defaults(monkeypatch):
    with conf_with("optim/adam", "lr", 0.03):
        weights(2)
    declare(Changed, "optim/adam", "lr", 0.03)
    monkeypatch.setattr("sg.engine.executors.Distributed.__init__", lambda self, **settings: None)
    monkeypatch.setattr("sg.runs.lifecycle.run_on_ranks", lambda config, *_: config.optim)
    assert run(compose([*TINY[2:], "executor=distributed", "out_dir=run"]))["lr"] == 0.03


@pytest.mark.parametrize(
    ("file", "section", "name", "old"),
    [
        ("config", "lr_schedule", "warmup", 5),
        ("method/dni", "method", "backprop_mix", 0.5),
        ("model/fcn", "model", "activation", "tanh"),
    ],
)
def test_a_run_from_before_a_key_keeps_its_behaviour(file, section, name, old):
    weights(2, f"{section}.{name}={old}")
    expected, model = weights(6, f"{section}.{name}={old}", out="whole"), repr(load_trained("run").model)
    with edited_config() as config:
        del config[section][name]
    declare(Added, file, f"{section}.{name}" if file == "config" else name, old)
    assert repr(load_trained("run").model) == model
    assert weights(6) == expected
    assert weights(6, out="new") != expected
    weights(6, f"{section}.{name}={old}", "seed=1", out="alike")
    assert [len(group.runs) for group in build_report([Path("run"), Path("alike"), Path("new")]).groups] == [
        2,
        1,
    ]


def test_a_new_argument_reaches_each_use_of_its_target_and_no_other(user_conf):
    folder = user_conf("predictor/mine.yaml", "_target_: sg.predictors.MLP\n_partial_: true\n")
    command = ["model.layers=4", "predictor=mine", "predictor_at.layer1=mlp", "predictor_at.layer2=linear"]
    weights(2, *command, config_dir=folder)
    with edited_config() as config:
        del config["predictor_at"]["layer1"]["depth"]
    declare(Added, "predictor/mlp", "depth", built_in("predictor/mlp")["depth"])
    weights(4, *command, config_dir=folder)
    config = RunFolder("run").record()["config"]
    nodes = config["predictor"], *config["predictor_at"].values()
    assert ["depth" in node for node in nodes] == [True, True, False]


def test_an_argument_that_the_users_file_leaves_out_keeps_its_default(user_conf, monkeypatch):
    mine = {"config_dir": user_conf("model/mine.yaml", "_target_: sg.models.FCN\n")}
    defaults = FCN.__init__.__defaults__
    with monkeypatch.context() as patch:
        patch.setattr(
            FCN.__init__, "__defaults__", tuple({"relu": "tanh"}.get(each, each) for each in defaults)
        )
        weights(2, "model=mine", **mine)
        expected = weights(6, "model=mine", out="whole", **mine)
    migrations.CHANGES.append(Changed("model/fcn", "activation", "tanh", "relu", in_python=True))
    assert weights(6, "model=mine", **mine) == expected
    assert weights(6, "model=mine", out="new", **mine) != expected


def test_a_renamed_key_keeps_its_value_and_its_earlier_default():
    weights(2, "model.width=5")
    expected = weights(6, "model.width=5", out="whole")
    with edited_config() as config:
        config["model"]["units"] = config["model"].pop("width")
    migrations.CHANGES += [Changed("model/fcn", "units", 5, 256), Renamed("model/fcn", "units", to="width")]
    assert load_trained("run").model
    assert weights(6) == expected


def test_a_removed_key_ends_only_the_runs_that_used_it():
    for folder, value in (("run", 0), ("used", 1)):
        weights(2, out=folder)
        with edited_config(folder) as config:
            config["method"]["bygone"] = value
    migrations.CHANGES.append(Removed("method/dni", "bygone", old=0))
    assert weights(6) == weights(6, out="whole")
    with pytest.raises(UsageError, match=r"method\.bygone: the run has 1"):
        weights(6, out="used")


def test_a_run_of_a_newer_revision_is_refused():
    declare(Changed, "optim/adam", "lr", 0.03)
    weights(2)
    migrations.CHANGES.pop()
    with pytest.raises(UsageError, match="newer sg"):
        weights(4)


@pytest.fixture
def swept(monkeypatch):
    """Runs a sweep in this process, and returns the configs of the trials that it started."""

    def swept(*words):
        started = []

        def run_here(tasks, workers):
            started.extend(task.config for task in tasks)
            return [(task, failure.cause) for task in tasks if (failure := run_trial(task))]

        monkeypatch.setattr("sg.sweeps.launch.run_tasks", run_here)
        assert sweep([*TINY, "train.steps=2", "out_dir=out", "--jobs=1", *words]) == 0
        return started

    return swept


def test_seeds_that_join_a_sweep_take_its_defaults(swept):
    with conf_with("optim/adam", "lr", 0.03):
        swept("seed=0,1")
    declare(Changed, "optim/adam", "lr", 0.03)
    for seed in (2, 3):
        assert [(each.seed, each.optim["lr"]) for each in swept(f"seed=0,{seed}")] == [(seed, 0.03)]
    assert [len(group.finished) for group in build_report([Path("out")]).groups] == [4]


def test_a_sweep_keeps_its_trials_when_a_key_is_renamed(swept):
    def network(input_shape, num_outputs, layers, units, **others):
        return FCN(input_shape, num_outputs, layers=layers, width=units, **others)

    with conf_with("model/fcn", "units", 256), pytest.MonkeyPatch.context() as patch:
        file = Path("edited/model/fcn.yaml")
        file.write_text(file.read_text().replace("width: 256\n", ""))
        patch.setattr("sg.models.FCN", network)
        swept("model.units=3,4", "--tune=model.units")
    migrations.CHANGES.append(Renamed("model/fcn", "units", to="width"))
    assert build_report([Path("out")]).tuned == ["model.width"]
    assert [each.model["width"] for each in swept("model.width=4,5")] == [5]
    assert [group.labels["model.width"] for group in build_report([Path("out")]).groups] == ["3", "4", "5"]
