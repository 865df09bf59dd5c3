import inspect
import re
import shlex
from pathlib import Path

import pytest
from hydra import compose, initialize_config_dir
from hydra.utils import get_object, instantiate
from omegaconf import OmegaConf

REPOSITORY = Path(__file__).parents[2]
CONF = REPOSITORY / "conf"
EXAMPLES = re.findall(
    r"```python\n(.*?)```\s+```sh\npython -m sg.train (.*?)```",
    (REPOSITORY / "docs/data.md").read_text(encoding="utf-8"),
    re.DOTALL,
)


@pytest.mark.parametrize("path", sorted([*CONF.glob("data/*"), *CONF.glob("model/*")]), ids=lambda p: p.stem)
def test_a_config_lists_every_argument_with_its_default(path):
    config = OmegaConf.to_container(OmegaConf.load(path))
    parameters = inspect.signature(get_object(config.pop("_target_"))).parameters.values()
    expected = {p.name: "???" if p.default is p.empty else p.default for p in parameters}
    if path.parent.name == "model":
        del expected["input_shape"], expected["num_outputs"]
        expected.pop("tokenizer", None)  # the data's
        if "config" in expected:
            expected["config"] = {}  # a mapping, so that overrides can add to it
    assert config == expected


@pytest.mark.parametrize(
    ("index", "task"), list(enumerate(["regression", "classification", "language", "classification"]))
)
def test_the_examples_in_the_manual(tmp_path, monkeypatch, index, task):
    code, command = EXAMPLES[index]
    monkeypatch.chdir(tmp_path)
    (tmp_path / "my_data.py").write_text(code)
    monkeypatch.syspath_prepend(tmp_path)
    exec(code, {})
    overrides = re.sub(r"(?<!\S)(data|model)=", r"+\1=", command.replace("\\\n", ""))
    with initialize_config_dir(str(CONF), version_base=None):
        config = compose(overrides=shlex.split(overrides))
    data = instantiate(config.data)
    model = instantiate(config.model, input_shape=data.input_shape, num_outputs=data.num_outputs)
    x, y = next(data.train.training_batches(8, seed=0))
    assert data.task == task and len(data.train) >= 256
    assert model(x).shape == (y.shape if task == "regression" else (*y.shape, data.num_outputs))
