"""`decouple` in the Hugging Face Trainer and in Lightning."""

import runpy
from pathlib import Path

import pytest
import torch
from torch import nn

import sg

transformers = pytest.importorskip("transformers")
pytest.importorskip("accelerate")

from sg.trainer import DecoupledTrainer  # noqa: E402

IDS = torch.randint(11, (24, 6), generator=torch.Generator().manual_seed(0))
CLIP = 0.05


def decoupled():
    torch.manual_seed(0)
    config = transformers.LlamaConfig(
        vocab_size=11, hidden_size=8, intermediate_size=8, num_hidden_layers=2, num_attention_heads=2
    )
    model = transformers.LlamaForCausalLM(config)
    return sg.decouple(model, "model.layers.0", example=IDS[:2], num_classes=11)


class InOrder(DecoupledTrainer):
    def _get_train_sampler(self, *_):
        return torch.utils.data.SequentialSampler(IDS)


def trainer_for(net, folder, batch_size=2, **options):
    arguments = transformers.TrainingArguments(
        str(folder),
        per_device_train_batch_size=batch_size,
        gradient_accumulation_steps=2,
        max_steps=6,
        optim="adamw_torch",
        learning_rate=1e-2,
        lr_scheduler_type="constant",
        max_grad_norm=CLIP,
        eval_strategy="steps",
        eval_steps=2,
        save_steps=3,
        use_cpu=True,
        report_to="none",
        disable_tqdm=True,
    )
    rows = [{"input_ids": each, "labels": each} for each in IDS]
    options |= {"train_dataset": rows, "eval_dataset": rows[:2], "predictor_lr": 3e-3}
    return InOrder(net, arguments, labels=lambda batch: batch["labels"][:, 1:], **options)


def by_hand():
    net = decoupled()
    groups = [{"params": net.model.parameters()}, {"params": net.predictors.parameters(), "lr": 3e-3}]
    optimizer = torch.optim.Adam(groups, 1e-2)
    for batch in IDS.split(4):
        optimizer.zero_grad()
        for ids in batch.split(2):
            with net.conditioned_on(ids[:, 1:]):
                (net(ids, labels=ids).loss / 2).backward()
        for module in (net.model, net.predictors):
            nn.utils.clip_grad_norm_(module.parameters(), CLIP)
        optimizer.step()
    return net


def test_the_trainer_equals_a_plain_loop_resumes_and_saves_for_from_pretrained(tmp_path):
    net, resumed = decoupled(), decoupled()
    trainer_for(net, tmp_path / "whole").train()
    torch.testing.assert_close(net.state_dict(), by_hand().state_dict(), rtol=1e-3, atol=1e-4)

    trainer_for(resumed, tmp_path / "resumed").train(str(tmp_path / "whole/checkpoint-3"))
    torch.testing.assert_close(resumed.state_dict(), net.state_dict(), rtol=0, atol=0)

    loaded = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "whole/checkpoint-6")
    torch.testing.assert_close(loaded.state_dict(), net.model.state_dict(), rtol=0, atol=0)
    assert net.generate(IDS[:1], max_new_tokens=4).equal(loaded.generate(IDS[:1], max_new_tokens=4))


def test_what_would_lose_the_model_or_its_predictors_is_refused(tmp_path):
    net = decoupled()
    with pytest.raises(sg.UsageError, match="DecoupledTrainer"):
        transformers.Trainer(net, transformers.TrainingArguments(str(tmp_path), report_to="none"))
    with pytest.raises(sg.UsageError, match=r"net\.predictors"):
        trainer_for(net, tmp_path, optimizers=(torch.optim.Adam(net.model.parameters()), None))


def test_the_lightning_example_learns_and_its_checkpoint_holds_the_predictors(tmp_path):
    pytest.importorskip("lightning")
    example = runpy.run_path(str(Path(__file__).parents[2] / "examples/lightning_digits.py"))
    trainer = example["main"](str(tmp_path), epochs=2)
    assert trainer.callback_metrics["accuracy"] > 0.8
    loaded = example["Classifier"].load_from_checkpoint(trainer.checkpoint_callback.best_model_path, "cpu")
    torch.testing.assert_close(loaded.state_dict(), trainer.lightning_module.cpu().state_dict())
    pairs = zip(
        loaded.net.predictors.parameters(), example["Classifier"]().net.predictors.parameters(), strict=True
    )
    assert any(not trained.equal(new) for trained, new in pairs)
