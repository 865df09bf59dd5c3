import inspect
import subprocess
import sys

import pytest
from hydra.utils import get_object
from omegaconf import OmegaConf

from sg.errors import UsageError
from sg.runs import compose
from sg.runs.config.files import BUILT_IN
from sg.runs.config.schema import COMPONENTS, RateSchedule
from sg.runs.rates import rate_factor

HEADER = "# @package _global_\n"
BODY = "defaults:\n  - override /model: cnn\nmodel:\n  channels: 7\ntrain:\n  steps: 11\n"


def test_defaults():
    config = compose()
    assert (config.optim["lr"], config.schedule.delay, config.injection.every) == (1e-3, 1, 1)
    assert config.method["_target_"] == "sg.methods.DNI"
    assert config.logger == {"_target_": "sg.runs.loggers.Logger"}


@pytest.mark.parametrize(
    "text",
    [
        HEADER + BODY,
        "\ufeff" + HEADER + BODY,
        "# Mine.\n# @author someone or other\n" + HEADER + BODY,
        "---\n" + HEADER + BODY,
        "# @package _global\n" + BODY,
        (HEADER + BODY).replace("\n", "\r\n"),
        BODY,
    ],
)
def test_an_experiment_loads_however_it_was_saved(user_conf, text):
    config = compose(["+experiment=mine"], user_conf("experiment/mine.yaml", text))
    assert (config.model["_target_"], config.model["channels"], config.train.steps) == (
        "sg.models.CNN",
        7,
        11,
    )


def test_hydras_search_path_is_read_in_the_same_way(user_conf):
    folder = user_conf("experiment/mine.yaml", "\ufeff" + HEADER + BODY)
    assert compose([f"hydra.searchpath=['file://{folder}']", "+experiment=mine"]).train.steps == 11


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("train.stpes=1", "Did you mean: train.steps"),
        ("+train.stpes=1", "Did you mean: train.steps"),
        ("++trian.steps=1", "Did you mean: train.steps"),
        ("+model.widht=1", "Did you mean: model.width"),
        ("++optim.lrr=1", "Did you mean: optim.lr"),
        ("lr=1", "optim.lr"),
        ("executor.workers=2", "has no settings"),
        ("+experimnt=quickstart", "Did you mean: experiment"),
        ("+experiment=quikstart", "Did you mean: quickstart"),
        ("model=fnc", "fcn"),
        ("predictor_at.layer1=linaer", "Did you mean: linear"),
        ("predictor_at.layer1={kind:mlp,banana:3}", "predictor_at.layer1.banana"),
        ("train.precision=fp16", "bf16"),
        ("train.steps=many", "train.steps"),
        ("train.steps=0", "at least 1"),
        ("schedule.delay=-1", "from 0 to 1000"),
        ("lr_schedule.drops=[300,400]", "from 0 to 1"),
        ("optim.lr=fast", "must be a number"),
        ("injection=named", "exactly one of injection.after"),
        ("seed=0,1", "--multirun"),
        ("out_dir=é", "in quotes"),
        ("~seed", "seed needs a value"),
        ("~injection.every", "exactly one"),
        ("optim=null", "optim"),
        ("loss=nowhere.loss", "cannot import"),
        ("metrics.error=math.sqrt", "built-in metric"),
        ("hydra.run.dir=x", "out_dir"),
    ],
)
def test_a_bad_override_is_refused_by_name(override, message):
    with pytest.raises(UsageError, match=message):
        compose([override])


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("train:\n  stpes: 3\n", "train.steps"),
        ("train.steps: 3\n", "Nest it"),
        ("default:\n  - override /model: cnn\n", "defaults"),
        ("model: cnn\n", "override /model: cnn"),
        ("defaults:\n  - model: cnn\n", "override /"),
        ("train:\n", "section"),
        ("injection:\n", "needs keys"),
        ("train:\n  steps: 010\n", "line 2: YAML reads 010 as 8"),
        ("train:\n  steps: 1:30\n", "reads 1:30 as 90"),
        ("optim:\n  lr: 0,001\n", "must be a number"),
        ("optim:\n  lr:0.5\n", "needs keys"),
        ("train:\n\tsteps: 3\n", "not valid YAML"),
        ("seed: 1\nseed: 2\n", "duplicate key"),
        (HEADER, "sets nothing"),
        ("- seed\n", "key: value"),
        ("seed: 1\n".encode("utf-16"), "Save it as UTF-8"),
    ],
)
def test_a_bad_experiment_file_is_refused_by_cause(user_conf, content, message):
    with pytest.raises(UsageError, match=message):
        compose(["+experiment=mine"], user_conf("experiment/mine.yaml", content))


def test_a_file_that_would_be_ignored_is_refused(user_conf):
    with pytest.raises(UsageError, match="same name"):
        compose(["+experiment=quickstart"], user_conf("experiment/quickstart.yaml", BODY))
    with pytest.raises(UsageError, match=r"end in \.yaml"):
        compose(["+experiment=mine"], user_conf("experiment/mine.yml", BODY))


def test_a_function_with_its_modules_name_is_found(tmp_path, monkeypatch):
    (tmp_path / "own_losses").mkdir()
    (tmp_path / "own_losses/__init__.py").write_text("from own_losses.hinge import hinge\n")
    (tmp_path / "own_losses/hinge.py").write_text("def hinge(output, y): ...\n")
    monkeypatch.syspath_prepend(tmp_path)
    assert compose(["loss=own_losses.hinge"]).loss == "own_losses.hinge"


def test_a_switch_given_as_text_is_not_true():
    assert compose(["model.batch_norm=no"]).model["batch_norm"] is False


def test_a_swapped_group_starts_from_its_own_file(user_conf, caplog):
    fresh = compose(["model=cnn"]).model
    assert compose(["+experiment=quickstart", "model=cnn"]).model == fresh
    assert "model.layers, model.width" in caplog.text
    assert compose(["+experiment=quickstart", "model=fcn"]).model["width"] == 128
    child = "defaults:\n  - quickstart\n  - override /model: cnn\nmodel:\n  channels: 7\n"
    config = compose(["+experiment=child"], user_conf("experiment/child.yaml", child))
    assert (config.model, config.train.batch_size) == (fresh | {"channels": 7}, 64)


def test_another_target_is_checked_against_its_own_signature(user_conf):
    folder = user_conf("experiment/mine.yaml", "model:\n  _target_: torch.nn.Linear\n  in_features: 3\n")
    config = compose(["+experiment=mine", "model.bias=false"], folder)
    assert config.model == {"_target_": "torch.nn.Linear", "in_features": 3, "bias": False}
    with pytest.raises(UsageError, match=r"model\.bias"):
        compose(["+experiment=mine", "model.bais=false"], folder)


@pytest.mark.parametrize("choice", ["every", "balanced", "named"])
def test_the_last_way_to_cut_wins(choice):
    def rules(override):
        injection = compose([f"injection={choice}", override]).injection
        return injection.after, injection.every, injection.stages

    assert rules("injection.after=layer2") == (["layer2"], None, None)
    assert rules("injection.every=2") == (None, 2, None)
    assert rules("injection.stages=3") == (None, None, 3)


def test_a_cut_with_dots_in_its_name_gets_its_predictor():
    config = compose(["predictor=mlp", "predictor_at.blocks.0=mlp"])
    assert config.predictor_at == {"blocks.0": config.predictor}


def test_built_in_files_list_every_argument():
    """Keys are checked against these files, so an argument that is missing there cannot be set."""
    supplied = {"input_shape", "num_outputs", "predictor", "tokenizer"}
    mismatches = {}
    for group in set(COMPONENTS) - {"optim"}:
        for file in (BUILT_IN / group).glob("*.yaml"):
            node = OmegaConf.to_container(OmegaConf.load(file))
            if "_target_" not in node or "defaults" in node:
                continue
            parameters = inspect.signature(get_object(node["_target_"])).parameters
            optional = {
                name for name, parameter in parameters.items() if parameter.default is not parameter.empty
            }
            keys = set(node) - {"_target_", "_partial_"}
            if wrong := (optional - supplied - keys) | (keys - set(parameters)):
                mismatches[f"{group}/{file.name}"] = wrong
    assert not mismatches


@pytest.mark.parametrize(("argument", "status"), [("--help", 0), ("+model.widht=3", 2), ("--cfg", 0)])
def test_answers_come_without_torch_or_a_traceback(argument, status):
    done = subprocess.run(
        [sys.executable, "-X", "importtime", "-m", "sg.train", argument], capture_output=True, text=True
    )
    assert done.returncode == status
    assert "Traceback" not in done.stderr
    assert "| hydra" in " ".join(done.stderr.split())
    assert "torch" not in done.stderr


def test_rate_schedules():
    def factors(kind, warmup, steps):
        return [rate_factor(RateSchedule(kind, 100, warmup, [0.6, 0.8], 0.1), step) for step in steps]

    assert factors("step", 0, [0, 59, 60, 79, 80, 500]) == pytest.approx([1, 1, 0.1, 0.1, 0.01, 0.01])
    assert factors("constant", 4, [0, 1, 3, 99]) == [0.25, 0.5, 1, 1]
    assert factors("cosine", 20, [9, 20, 60, 100, 500]) == pytest.approx([0.5, 1, 0.55, 0.1, 0.1])


@pytest.mark.parametrize("override", ["model.width=1.5", "method.buffer=2.5"])
def test_a_fraction_for_a_whole_number_is_refused(override):
    with pytest.raises(UsageError, match="must be a whole number"):
        compose([override])
