"""Seven small tasks, each with its own kind of output, labels and loss."""

import re
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from typing import Any

import torch
import torch.nn.functional as F
import transformers
from sklearn.datasets import load_digits
from torch import Tensor, nn

import sg
from sg.losses import Loss

SPLITS = ("train", "val", "test")
VOCABULARY, WIDTH = 2048, 32
Batch = tuple[Any, Any]


@dataclass
class Task:
    model: nn.Module
    cuts: list[str]
    draw: Callable[[str], Batch]
    """A random batch of a split."""
    loss: Loss
    steps: int
    score: Callable[[str], Tensor] | None = None
    """On a random batch of a split; lower is better. By default the loss."""


def of_split(rows: Tensor, split: str) -> Tensor:
    """Every tenth row is for validation, and the next for the test."""
    place = (torch.arange(len(rows)) % 10 - 7).clamp_min(0)
    return rows[place == SPLITS.index(split)]


@cache
def passages(split: str) -> tuple[Tensor, Tensor]:
    """Tiny Shakespeare in passages of 128 words, and the eighth of the text that each comes from."""
    data = sg.data.tiny_shakespeare().train
    words = re.findall(r"\w+|\S", "".join(map(data.vocabulary.__getitem__, data.tokens.tolist())).lower())
    ids = {word: index for index, (word, _) in enumerate(Counter(words).most_common(VOCABULARY - 2), 2)}
    rows = torch.tensor([ids.get(word, 1) for word in words]).unfold(0, 128, 128)
    return of_split(rows, split), of_split(torch.arange(len(rows)) * 8 // len(rows), split)


def spans(split: str, count: int, length: int) -> tuple[Tensor, Tensor]:
    rows, parts = passages(split)
    chosen, starts = torch.randint(len(rows), (count,)), torch.randint(129 - length, (count, 1))
    return rows[chosen].gather(1, starts + torch.arange(length)), parts[chosen]


@cache
def all_digits(split: str) -> tuple[Tensor, Tensor]:
    data = load_digits()
    images, classes = torch.tensor(data.images / 16, dtype=torch.float32), torch.tensor(data.target)
    order = torch.randperm(len(images), generator=torch.Generator().manual_seed(0))
    return of_split(images[order], split), of_split(classes[order], split)


def digits(split: str, count: int) -> tuple[Tensor, Tensor]:
    images, classes = all_digits(split)
    chosen = torch.randint(len(images), (count,))
    return images[chosen], classes[chosen]


def cross_entropy(output: Any, labels: Tensor) -> Tensor:
    return F.cross_entropy(output.logits.flatten(0, -2), labels.flatten())


def mlp(inputs: int, outputs: int) -> nn.Sequential:
    hidden = [nn.Sequential(nn.Linear(width, 64), nn.ReLU()) for width in (inputs, 64, 64)]
    return nn.Sequential(hidden[0], hidden[1], nn.Sequential(hidden[2], nn.Linear(64, outputs)))


_SIZES = {"hidden_size": WIDTH, "intermediate_size": 64, "num_hidden_layers": 3, "num_attention_heads": 2}


def llama() -> Task:
    def draw(split: str) -> Batch:
        tokens, _ = spans(split, 16, 17)
        return tokens[:, :-1], tokens[:, 1:]

    config = transformers.LlamaConfig(vocab_size=VOCABULARY, use_cache=False, **_SIZES)
    return Task(
        transformers.LlamaForCausalLM(config), ["model.layers.0", "model.layers.1"], draw, cross_entropy, 600
    )


def classifier() -> Task:
    """From which eighth of the text does a span of 8 to 40 words come?"""

    def draw(split: str) -> Batch:
        tokens, parts = spans(split, 32, 40)
        mask = (torch.arange(40) < torch.randint(8, 41, (32, 1))).long()
        return {"input_ids": tokens * mask, "attention_mask": mask}, parts

    dropouts = {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0}
    config = transformers.BertConfig(vocab_size=VOCABULARY, num_labels=8, **_SIZES, **dropouts)
    cuts = ["bert.encoder.layer.0", "bert.encoder.layer.1"]
    return Task(transformers.BertForSequenceClassification(config), cuts, draw, cross_entropy, 200)


def encoder_decoder() -> Task:
    """Write every second one of 6 to 12 symbols, from last to first."""

    def draw(split: str) -> Batch:
        lengths, symbols = torch.randint(6, 13, (32, 1)), torch.randint(3, 24, (32, 12))
        mask, places = torch.arange(12) < lengths, lengths - 1 - 2 * torch.arange(6)
        target = symbols.gather(1, places.clamp_min(0))
        inputs = {
            "input_ids": symbols * mask,
            "attention_mask": mask.long(),
            "decoder_input_ids": F.pad(target[:, :-1], (1, 0), value=1),
        }
        return inputs, target.masked_fill(places < 0, -100)

    sizes = {"layers": 2, "attention_heads": 2, "ffn_dim": 64}
    sides = {f"{side}_{name}": size for side in ("encoder", "decoder") for name, size in sizes.items()}
    config = transformers.BartConfig(
        vocab_size=24,
        d_model=WIDTH,
        dropout=0.0,
        init_std=0.1,
        use_cache=False,
        tie_word_embeddings=False,
        **sides,
    )
    cuts = ["model.encoder.layers.0", "model.decoder.layers.0"]
    return Task(transformers.BartForConditionalGeneration(config), cuts, draw, cross_entropy, 600)


def segmenter() -> Task:
    """Two digits on a canvas. Each pixel is background, or belongs to one of the ten classes."""

    def draw(split: str) -> Batch:
        images, classes = digits(split, 32)
        labels = (images > 0.25) * (classes + 1).view(-1, 1, 1)
        shift = int(torch.randint(5, ()))
        canvas, labels = (
            F.pad(torch.cat(each.chunk(2), 2), (0, 0, shift, 4 - shift)) for each in (images, labels)
        )
        return canvas.unsqueeze(1), labels

    def layer(inputs: int, stride: int = 1) -> nn.Module:
        return nn.Sequential(nn.Conv2d(inputs, 16, 3, stride, 1), nn.GroupNorm(1, 16), nn.ReLU())

    last = nn.Sequential(layer(16), nn.Upsample(scale_factor=2), nn.Conv2d(16, 11, 3, padding=1))
    model = nn.Sequential(nn.Sequential(layer(1), layer(16, 2)), layer(16), last)
    return Task(model, ["0", "1"], draw, F.cross_entropy, 600)


def contrastive() -> Task:
    """InfoNCE between two shifted and noisy views of each digit, with no labels."""

    def draw(split: str) -> Batch:
        windows = F.pad(digits(split, 64)[0], (1, 1, 1, 1)).unfold(1, 8, 1).unfold(2, 8, 1).flatten(1, 2)
        views = windows[torch.arange(64).repeat(2), torch.randint(9, (128,))].flatten(1)
        return views + 0.1 * torch.randn_like(views), None

    def loss(output: Tensor, labels: None) -> Tensor:
        first, second = F.normalize(output, dim=1).chunk(2)
        return F.cross_entropy(first @ second.T / 0.2, torch.arange(len(first)))

    return Task(mlp(64, 16), ["0", "1"], draw, loss, 1000)


def policy_gradient() -> Task:
    """REINFORCE on a bandit that pays for naming a digit. The score is the chance of a wrong action."""
    model = mlp(64, 10)

    @torch.no_grad()
    def draw(split: str) -> Batch:
        images, classes = digits(split, 128)
        actions = torch.multinomial(model(images.flatten(1)).softmax(1), 1)
        rewards = (actions[:, 0] == classes).float()
        return images.flatten(1), (actions, rewards - rewards.mean())

    def loss(output: Tensor, labels: tuple[Tensor, Tensor]) -> Tensor:
        (actions, advantages), chances = labels, output.log_softmax(1)
        entropy = -(chances.exp() * chances).sum(1)
        return -(advantages * chances.gather(1, actions)[:, 0] + 0.1 * entropy).mean()

    def score(split: str) -> Tensor:
        images, classes = digits(split, 128)
        return 1 - model(images.flatten(1)).softmax(1).gather(1, classes.unsqueeze(1)).mean()

    return Task(model, ["0", "1"], draw, loss, 500, score)


class Denoiser(nn.Module):
    """Every block reads the timestep."""

    def __init__(self) -> None:
        super().__init__()
        self.first, self.last = nn.Conv2d(1, 16, 3, padding=1), nn.Conv2d(16, 1, 1)
        self.blocks = nn.ModuleList(TimedBlock() for _ in range(3))

    def forward(self, image: Tensor, time: Tensor) -> Tensor:
        hidden = self.first(image)
        for block in self.blocks:
            hidden = block(hidden, time)
        return self.last(hidden)


class TimedBlock(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.time, self.conv = nn.Linear(8, 32), nn.Conv2d(16, 16, 3, padding=1)

    def forward(self, hidden: Tensor, time: Tensor) -> Tensor:
        scale, shift = self.time((time[:, None] * torch.arange(1, 9)).cos())[..., None, None].chunk(2, 1)
        return hidden + self.conv(F.silu(hidden * (1 + scale) + shift))


def denoiser() -> Task:
    """Predict the noise that a cosine schedule has mixed into a digit."""

    def draw(split: str) -> Batch:
        images, time = 2 * digits(split, 32)[0].unsqueeze(1) - 1, torch.rand(32)
        noise, angle = torch.randn_like(images), time.view(-1, 1, 1, 1) * torch.pi / 2
        return (angle.cos() * images + angle.sin() * noise, time), noise

    return Task(Denoiser(), ["blocks.0", "blocks.1"], draw, F.mse_loss, 600)


TASKS = {
    each.__name__: each
    for each in (llama, classifier, encoder_decoder, segmenter, contrastive, policy_gradient, denoiser)
}
