import copy

import pytest
import torch
import torch.nn.functional as F

import sg
from tests.injection.reference import Zero, assert_same, gradients

transformers = pytest.importorskip("transformers")

CUTS = ["transformer.h.0", "transformer.h.1"]


def gpt2():
    config = transformers.GPT2Config(
        vocab_size=30, n_positions=16, n_embd=8, n_layer=3, n_head=2, bos_token_id=0, eos_token_id=0
    )
    return transformers.GPT2LMHeadModel(config)


def decoupled(model, **options):
    example = torch.zeros(1, 4, dtype=torch.long)
    return sg.decouple(model, CUTS, example=example, num_classes=30, **{"tied": "untie", **options})


def padded(size=3, length=7):
    ids, mask = torch.randint(30, (size, length)), torch.ones(size, length, dtype=torch.long)
    mask[0, -2:] = 0
    return {"input_ids": ids, "attention_mask": mask, "labels": ids.masked_fill(mask == 0, -100)}


def step(net, inputs, factor=1.0, **extra):
    torch.manual_seed(1)
    net.zero_grad()
    with net.conditioned_on(inputs["labels"][:, 1:]):
        loss = net(**inputs, **extra).loss
    (factor * loss).backward()
    return [None if each is None else each / factor for each in gradients(net)]


def moved(model):
    return {name for name, each in model.named_parameters() if each.grad is not None and each.grad.any()}


@pytest.mark.parametrize("tied", ["freeze", "untie"])
@pytest.mark.parametrize("extra", [{}, {"output_hidden_states": True}])
def test_gpt2_with_a_zero_gradient_trains_only_its_last_stage(tied, extra):
    net = decoupled(gpt2(), tied=tied, predictor=Zero)
    for shape in [(3, 7), (2, 11)]:
        step(net, padded(*shape), **extra)
        last = ("transformer.h.2", "transformer.ln_f", "lm_head")
        assert moved(net.model) == {name for name, _ in net.model.named_parameters() if name.startswith(last)}


def test_gpt2s_tie_is_named_and_survives_a_failure():
    model = gpt2()
    with pytest.raises(sg.LeakError, match=r"transformer\.wte\.weight = lm_head\.weight"):
        decoupled(model, tied="refuse")
    with pytest.raises(sg.UsageError, match="predictor"):
        decoupled(model, predictor="none")
    assert model.config.tie_word_embeddings and model.lm_head.weight is model.transformer.wte.weight


def test_gpt2_with_a_mix_of_one_is_backprop():
    plain, inputs = gpt2(), padded()
    net = decoupled(copy.deepcopy(plain), tied="freeze", backprop_mix=1)
    plain.lm_head.requires_grad_(False)
    torch.manual_seed(1)
    plain(**inputs).loss.backward()
    step(net, inputs)
    assert_same(gradients(net.model), gradients(plain), 0)


class Echo(Zero):
    def forward(self, activation, labels):
        return labels[..., None].expand_as(activation).float()


def test_each_token_gets_its_next_label_and_its_share_of_the_loss():
    net, inputs, seen = decoupled(gpt2(), predictor=Echo), padded(), []
    net.injectors[CUTS[0]].register_full_backward_pre_hook(lambda module, grads: seen.extend(grads))
    step(net, inputs, factor=5.0)
    following = inputs["labels"][:, 1:]
    torch.testing.assert_close(seen[0][:, :-1, 0], 5 * following / (following != -100).sum())


def test_asking_for_hidden_states_changes_no_gradient():
    net, inputs = decoupled(gpt2(), predictor=Echo), padded()
    assert_same(step(net, inputs, output_hidden_states=True), step(net, inputs), 0)


def test_labels_that_are_not_shifted_are_refused():
    net, inputs = decoupled(gpt2()), padded()
    with net.conditioned_on(inputs["labels"]), pytest.raises(sg.UsageError, match="next token"):
        net(**inputs).loss.backward()


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("before", [False, True])
def test_gpt2_gradient_checkpointing_changes_nothing(reentrant, before):
    model, inputs = gpt2(), padded()
    expected = step(decoupled(copy.deepcopy(model)), inputs)
    net = None if before else decoupled(model)
    model.activation_checkpointing_enable({"use_reentrant": reentrant})
    net = net or decoupled(model)
    assert_same(step(net, inputs, factor=8.0, use_cache=False), expected)
    assert len(net.diagnose(inputs, inputs["labels"][:, 1:], lambda output, _: output.loss)) == 8


@pytest.mark.parametrize("tied", ["freeze", "untie"])
def test_a_trained_gpt2_loads_into_the_original_class(tied, tmp_path):
    model, inputs = gpt2().eval(), padded()
    keys = list(model.state_dict())
    net = decoupled(model, tied=tied)
    step(net, inputs)
    torch.optim.SGD(net.parameters(), lr=0.1).step()
    assert moved(net.predictors) and list(model.state_dict()) == keys
    expected = net.eval()(**inputs).logits
    net.remove().save_pretrained(tmp_path)
    assert all(each.requires_grad for each in model.parameters())
    assert type(model).from_pretrained(tmp_path)(**inputs).logits.equal(expected)


def test_rules_and_patterns_find_gpt2s_blocks():
    for after in ("transformer.h.*", sg.Every(1)):
        net = sg.decouple(gpt2(), after, example=padded(), tied="freeze")
        assert list(net.injectors) == [*CUTS, "transformer.h.2"]
    with pytest.raises(sg.LeakError, match="skip path"):
        sg.decouple(gpt2(), "transformer.h.0.mlp", example=padded(), tied="freeze")


@pytest.mark.parametrize("predictor", [Zero, "auto", "conv"])
def test_resnet(predictor):
    config = transformers.ResNetConfig(
        embedding_size=4, hidden_sizes=[4, 8], depths=[1, 1], layer_type="basic", num_labels=3
    )
    model = transformers.ResNetForImageClassification(config)
    x, y = torch.randn(4, 3, 16, 16), torch.randint(3, (4,))
    net = sg.decouple(model, "resnet.encoder.stages.0", example=x[:1], num_classes=3, predictor=predictor)
    optimizer = torch.optim.SGD(net.parameters(), lr=0.01)
    for images in (x, F.pad(x, (0, 8, 0, 4))):
        with net.conditioned_on(y):
            net(images, labels=y).loss.backward()
        optimizer.step()
    names = {name for name, _ in model.named_parameters()}
    last = {name for name in names if name.startswith(("resnet.encoder.stages.1", "classifier"))}
    assert moved(model) == (last if predictor is Zero else names)
