"""Runs of `transformers` models, and the folders that they leave for `from_pretrained`."""

import pytest
import torch

from sg import UsageError
from sg.runs import compose, load_trained, run

transformers = pytest.importorskip("transformers")

SMALL = [
    "+experiment=tiny_llama",
    "model.config.hidden_size=16",
    "model.config.intermediate_size=16",
    "model.config.num_hidden_layers=2",
    "injection.after=[model.layers.0]",
    "data.context=8",
    "train.batch_size=4",
    "lr_schedule.warmup=0",
    "lr_schedule.horizon=6",
]
TIED = "+model.config.tie_word_embeddings=true"


@pytest.fixture
def on_text(tmp_path):
    (tmp_path / "text.txt").write_text("A stage learns from what it predicts. " * 30)

    def train(*overrides, name="run"):
        places = [f"data.path={tmp_path / 'text.txt'}", f"out_dir={tmp_path / name}", "device=cpu"]
        return run(compose([*overrides, *places]), progress=False, plot=False)

    return train


def assert_exported(folder):
    """Returns the exported model, which scores as the run did."""
    model = transformers.AutoModelForCausalLM.from_pretrained(folder / "pretrained")
    trained, data = load_trained(folder)
    torch.testing.assert_close(model.state_dict(), trained.state_dict(), rtol=0, atol=0)
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder / "pretrained")
    assert tokenizer.encode("A stage") == data.tokenizer.encode("A stage")
    assert model.config.use_cache and model.config.eos_token_id == tokenizer.eos_token_id
    return model


@pytest.mark.parametrize(
    ("overrides", "tied"),
    [([], False), ([TIED, "method=backprop"], True), ([TIED, "injection.tied=untie"], False)],
    ids=["plain", "tied", "untied"],
)
def test_the_result_loads_with_from_pretrained(on_text, tmp_path, overrides, tied):
    on_text(*SMALL, *overrides, "train.steps=4")
    model = assert_exported(tmp_path / "run")
    assert torch.equal(model.lm_head.weight, model.model.embed_tokens.weight) == tied


def test_the_whole_recipe_resumes_exactly_and_the_folder_follows_the_result(on_text, tmp_path):
    recipe = [*SMALL, "train.accumulate=2", "train.clip=0.1", "train.select_by=null"]
    first = on_text(*recipe, "train.steps=3")
    whole = on_text(*recipe, "train.steps=6", name="whole")
    assert on_text(*recipe, "train.steps=6")["weights_sha256"] == whole["weights_sha256"]
    assert whole["weights_sha256"] != first["weights_sha256"]
    assert_exported(tmp_path / "run")
    on_text(*recipe, "train.steps=3")
    assert_exported(tmp_path / "run")


def test_a_saved_model_is_fine_tuned_from_its_weights(on_text, tmp_path):
    on_text(*SMALL, TIED, "method=backprop", "train.steps=2", name="base")
    base = tmp_path / "base/pretrained"
    own = [f"model.name={base}", "injection.after=[model.layers.0]", "data.context=8", "train.steps=4"]
    on_text("+experiment=finetune_distilgpt2", *own)
    before, after = transformers.AutoModelForCausalLM.from_pretrained(base), assert_exported(tmp_path / "run")
    assert torch.equal(after.lm_head.weight, before.lm_head.weight)
    assert 0 < (after.model.norm.weight - before.model.norm.weight).abs().max() < 1e-3


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("+model.config.num_layers=2", "num_hidden_layers"),
        ("+model.config.vocab_size=400", "data.vocab_size=400"),
        ("+model.config.max_position_embeddings=4", "data.context=8"),
        ("model.name=somewhere", "either model.name or"),
        ("groups.no_decay.params=nrom", "nrom"),
    ],
)
def test_a_bad_setting_is_refused_by_name(on_text, override, message):
    with pytest.raises(UsageError, match=message):
        on_text(*SMALL, override, "train.steps=1")


def test_an_optimiser_without_a_rate_takes_a_constant_schedule(on_text):
    rateless = [*SMALL, "optim._target_=transformers.Adafactor", "train.steps=2"]
    with pytest.raises(UsageError, match=r"lr_schedule\.kind=constant"):
        on_text(*rateless)
    assert on_text(*rateless, "lr_schedule.kind=constant")["status"] == "finished"
