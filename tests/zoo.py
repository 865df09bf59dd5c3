"""Tiny models of many architectures, with cuts, a loss, and batches whose sizes, lengths and padding vary.

`specimen(name)` builds one. Nothing is downloaded: the weights are random, and the same in every call.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

import torch
import torch.nn.functional as F
import transformers
from torch import nn

from sg.trees import map_tensors

VOCABULARY, WIDTH, CLASSES = 23, 16, 5
# Rows and lengths. The first is the example, and shorter than the sliding windows that others exceed.
SHAPES = [(3, 4), (2, 9), (4, 6), (1, 7), (3, 4), (2, 11)]
WINDOW = 5


@dataclass
class Specimen:
    model: nn.Module
    cuts: list[str]
    batches: list
    loss: Callable

    def double(self):
        batches = map_tensors(lambda each: each.double() if each.is_floating_point() else each, self.batches)
        return replace(self, model=self.model.double(), batches=batches)


def specimen(name, dropout=0.0):
    """`dropout` is the rate of every dropout that the architecture's config offers."""
    with torch.random.fork_rng():
        torch.manual_seed(0)
        found = ZOO[name](dropout)
    found.model.train()
    return found


# Batches


def padded(rows, length, index):
    """Tokens, their mask and labels. Odd batches have no padding, which takes another way in many models."""
    mask = torch.ones(rows, length, dtype=torch.long)
    if index % 2 == 0:
        mask[0, -1 - index % 3 :] = 0
    tokens, labels = torch.randint(3, VOCABULARY, (2, rows, length))
    return tokens * mask, mask, labels.masked_fill(mask == 0, -100)


def text(per_token=True):
    batches = []
    for index, (rows, length) in enumerate(SHAPES):
        tokens, mask, labels = padded(rows, length, index)
        labels = labels if per_token else torch.randint(CLASSES, (rows,))
        batches.append(({"input_ids": tokens, "attention_mask": mask}, labels))
    return batches


def with_targets(sources):
    batches = []
    for index, (source, (rows, length)) in enumerate(zip(sources, SHAPES, strict=True)):
        tokens, mask, labels = padded(rows, length + 1, index + 1)
        batches.append(({**source, "decoder_input_ids": tokens, "decoder_attention_mask": mask}, labels))
    return batches


def translations():
    return with_targets([inputs for inputs, _ in text()])


def classified(name, shape_for):
    return [
        ({name: torch.randn(rows, *shape_for(length))}, torch.randint(CLASSES, (rows,)))
        for rows, length in SHAPES
    ]


def images(resizes=False):
    return classified("pixel_values", lambda length: (3, 16, 16 + 8 * (length % 3) * resizes))


def waveforms():
    batches = classified("input_values", lambda length: (40 + 8 * length,))
    for index, (inputs, _) in enumerate(batches):
        inputs["attention_mask"] = torch.ones_like(inputs["input_values"], dtype=torch.long)
        inputs["attention_mask"][0, 60:] = index % 2
    return batches


def spectrograms():
    return with_targets([{"input_features": torch.randn(rows, 6, 16)} for rows, _ in SHAPES])


def noised(resizes):
    batches = []
    for rows, length in SHAPES:
        image, noise = torch.randn(2, rows, 2, 8, 8 + 4 * (length % 3) * resizes)
        batches.append(((image + noise, torch.rand(rows), torch.randint(CLASSES, (rows,))), noise))
    return batches


# Losses


def cross_entropy(output, labels):
    return F.cross_entropy(output.logits.flatten(0, -2), labels.flatten())


def with_router_loss(output, labels):
    return cross_entropy(output, labels) + 0.1 * output.aux_loss


# Hugging Face models

_TOKENS = {"vocab_size": VOCABULARY, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
_SIZES = {
    **_TOKENS,
    "hidden_size": WIDTH,
    "intermediate_size": 24,
    "num_hidden_layers": 3,
    "num_attention_heads": 2,
    "max_position_embeddings": 32,
}
_GROUPED = {"num_key_value_heads": 1, "head_dim": 8}
_EXPERTS = {"num_experts_per_tok": 2, "output_router_logits": True, "experts_implementation": "eager"}
_BART = {"d_model": WIDTH, "decoder_start_token_id": 1, **_TOKENS} | {
    f"{side}_{name}": size
    for side in ("encoder", "decoder")
    for name, size in {"layers": 2, "attention_heads": 2, "ffn_dim": 24}.items()
}
_T5 = {"vocab_size": VOCABULARY, "d_model": WIDTH, "d_kv": 8, "d_ff": 24, "num_layers": 2, "num_heads": 2}
_VIT = {"image_size": 16, "patch_size": 4, "num_labels": CLASSES}
_WAVE = {
    "conv_dim": (8, 8),
    "conv_stride": (4, 2),
    "conv_kernel": (6, 3),
    "num_conv_pos_embeddings": 4,
    "num_conv_pos_embedding_groups": 2,
    "classifier_proj_size": 8,
    "num_labels": CLASSES,
    "mask_time_length": 2,
    "mask_time_prob": 0.2,
}


def hugging_face(kind, cuts, batches, dropout, loss=cross_entropy, **settings):
    kind = getattr(transformers, kind)
    config = kind.config_class(**settings)
    for name, value in config.to_dict().items():
        if ("dropout" in name or "pdrop" in name or "drop_path" in name) and isinstance(value, int | float):
            setattr(config, name, dropout)
    return Specimen(kind(config), cuts, batches(), loss)


def stacked(kind, layers, batches=text, **settings):
    """Three layers, with a cut after the first two."""
    return partial(hugging_face, kind, [f"{layers}.0", f"{layers}.1"], batches, **(_SIZES | settings))


def decoder(family, **settings):
    return stacked(f"{family}ForCausalLM", "model.layers", **(_GROUPED | settings))


def experts(family, **settings):
    return decoder(family, loss=with_router_loss, **_EXPERTS, **settings)


def encoder(family, layers, **settings):
    batches = partial(text, per_token=False)
    return stacked(f"{family}ForSequenceClassification", layers, batches, num_labels=CLASSES, **settings)


def cut_at(kind, cuts, batches, **settings):
    return partial(hugging_face, kind, cuts, batches, **settings)


# Diffusion models


class Conditioning(nn.Module):
    """A learned embedding of the time and the class, which every block reads."""

    def __init__(self):
        super().__init__()
        self.time = nn.Sequential(nn.Linear(8, WIDTH), nn.SiLU(), nn.Linear(WIDTH, WIDTH))
        self.label = nn.Embedding(CLASSES, WIDTH)

    def forward(self, time, label):
        angles = time[:, None] * math.pi * torch.arange(1, 5, device=time.device)
        return self.time(torch.cat([angles.sin(), angles.cos()], dim=1)) + self.label(label)


class ConvBlock(nn.Module):
    def __init__(self, inputs, outputs, dropout):
        super().__init__()
        self.conv, self.norm = nn.Conv2d(inputs, outputs, 3, padding=1), nn.GroupNorm(2, outputs)
        self.shift, self.dropout = nn.Linear(WIDTH, outputs), nn.Dropout(dropout)

    def forward(self, x, condition):
        return self.dropout(F.silu(self.norm(self.conv(x)) + self.shift(condition)[..., None, None]))


class UNet(nn.Module):
    def __init__(self, dropout):
        super().__init__()
        self.conditioning = Conditioning()
        self.down = nn.ModuleList([ConvBlock(2, 4, dropout), ConvBlock(4, 6, dropout)])
        self.middle = ConvBlock(6, 6, dropout)
        self.up = nn.ModuleList([ConvBlock(12, 6, dropout), ConvBlock(10, 4, dropout)])
        self.head = nn.Conv2d(4, 2, 1)

    def forward(self, x, time, label):
        condition, skips = self.conditioning(time, label), []
        for block in self.down:
            skips.append(block(x, condition))
            x = F.avg_pool2d(skips[-1], 2)
        x = self.middle(x, condition)
        for block in self.up:
            x = block(torch.cat([F.interpolate(x, scale_factor=2), skips.pop()], dim=1), condition)
        return self.head(x)


class ModulatedBlock(nn.Module):
    def __init__(self, dropout):
        super().__init__()
        self.modulation = nn.Linear(WIDTH, 3 * WIDTH)
        self.attention = nn.MultiheadAttention(WIDTH, 2, dropout, batch_first=True)
        self.mlp = nn.Sequential(nn.Linear(WIDTH, 24), nn.GELU(), nn.Linear(24, WIDTH))

    def forward(self, x, condition):
        shift, scale, gate = self.modulation(F.silu(condition))[:, None].chunk(3, dim=-1)
        hidden = F.layer_norm(x, [WIDTH]) * (1 + scale) + shift
        x = x + gate * self.attention(hidden, hidden, hidden, need_weights=False)[0]
        return x + self.mlp(F.layer_norm(x, [WIDTH]))


class DiffusionTransformer(nn.Module):
    def __init__(self, dropout):
        super().__init__()
        self.patches, self.conditioning = nn.Conv2d(2, WIDTH, 2, stride=2), Conditioning()
        self.blocks = nn.ModuleList(ModulatedBlock(dropout) for _ in range(3))
        self.head = nn.Linear(WIDTH, 8)

    def forward(self, x, time, label):
        grid, condition = self.patches(x), self.conditioning(time, label)
        hidden = grid.flatten(2).transpose(1, 2)
        for block in self.blocks:
            hidden = block(hidden, condition)
        return F.pixel_shuffle(self.head(hidden).transpose(1, 2).unflatten(2, grid.shape[2:]), 2)


def diffusion(kind, cuts, dropout):
    return Specimen(kind(dropout), cuts, noised(resizes=True), F.mse_loss)


ZOO = {
    "gpt2": stacked("GPT2LMHeadModel", "transformer.h"),
    "gpt-neox": stacked("GPTNeoXForCausalLM", "gpt_neox.layers"),
    "opt": stacked("OPTForCausalLM", "model.decoder.layers", ffn_dim=24, word_embed_proj_dim=WIDTH),
    "bloom": stacked("BloomForCausalLM", "transformer.h"),
    "falcon": stacked("FalconForCausalLM", "transformer.h"),
    "llama": decoder("Llama"),
    "qwen3": decoder("Qwen3"),
    "phi3": decoder("Phi3"),
    "mistral": decoder("Mistral", sliding_window=WINDOW),
    "gemma2": decoder("Gemma2", sliding_window=WINDOW),
    "gemma3": decoder(
        "Gemma3",
        sliding_window=WINDOW,
        layer_types=["sliding_attention", "full_attention", "sliding_attention"],
    ),
    "mamba": stacked("MambaForCausalLM", "backbone.layers", state_size=4),
    "mixtral": experts("Mixtral", num_local_experts=4),
    "qwen3-moe": experts("Qwen3Moe", num_experts=4, moe_intermediate_size=8),
    "bert": stacked("BertForMaskedLM", "bert.encoder.layer"),
    "roberta": encoder("Roberta", "roberta.encoder.layer"),
    "distilbert": encoder("DistilBert", "distilbert.transformer.layer", hidden_dim=24),
    "modernbert": encoder("ModernBert", "model.layers", local_attention=4, cls_token_id=1, sep_token_id=2),
    "deberta-v3": encoder(
        "DebertaV2",
        "deberta.encoder.layer",
        relative_attention=True,
        position_buckets=8,
        norm_rel_ebd="layer_norm",
        share_att_key=True,
        pos_att_type=["p2c", "c2p"],
        position_biased_input=False,
        pooler_hidden_size=WIDTH,
    ),
    "t5": cut_at("T5ForConditionalGeneration", ["encoder.block.0", "decoder.block.0"], translations, **_T5),
    "bart": cut_at(
        "BartForConditionalGeneration",
        ["model.encoder.layers.0", "model.decoder.layers.0"],
        translations,
        **_BART,
    ),
    "vit": stacked("ViTForImageClassification", "vit.layers", images, **_VIT),
    "swin": cut_at(
        "SwinForImageClassification",
        ["swin.encoder.layers.0.blocks.0", "swin.encoder.layers.0"],
        partial(images, resizes=True),
        embed_dim=8,
        depths=[2, 1],
        num_heads=[2, 2],
        window_size=2,
        **_VIT,
    ),
    "convnext": cut_at(
        "ConvNextForImageClassification",
        ["convnext.embeddings", "convnext.encoder.stages.0"],
        partial(images, resizes=True),
        num_stages=2,
        hidden_sizes=[6, 8],
        depths=[1, 1],
        layer_scale_init_value=0.5,
        num_labels=CLASSES,
    ),
    "resnet": cut_at(
        "ResNetForImageClassification",
        ["resnet.embedder", "resnet.encoder.stages.0"],
        partial(images, resizes=True),
        embedding_size=8,
        hidden_sizes=[8, 16],
        depths=[1, 1],
        num_labels=CLASSES,
    ),
    "wav2vec2": stacked(
        "Wav2Vec2ForSequenceClassification", "wav2vec2.encoder.layers", waveforms, layerdrop=0.3, **_WAVE
    ),
    "whisper": cut_at(
        "WhisperForConditionalGeneration",
        ["model.encoder.layers.0", "model.decoder.layers.0"],
        spectrograms,
        num_mel_bins=6,
        max_source_positions=8,
        max_target_positions=16,
        **_BART,
    ),
    "unet": partial(diffusion, UNet, ["down.1", "up.0"]),
    "dit": partial(diffusion, DiffusionTransformer, ["blocks.0", "blocks.1"]),
}
