"""Fine-tune distilgpt2, with its whole vocabulary, on tiny Shakespeare. It prints held-out perplexities.

python -m experiments.any_loss.distilgpt2
"""

import math
from functools import partial

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import sg
from experiments.any_loss.run import METHODS, share
from experiments.any_loss.tasks import cross_entropy

NAME, CUTS = "distilbert/distilgpt2", ["transformer.h.2", "transformer.h.4"]
STEPS, BATCH, LENGTH, RATE = 120, 4, 32, 1e-4


def windows(split: sg.data.Split) -> torch.Tensor:
    text = "".join(map(split.vocabulary.__getitem__, split.tokens.tolist()))
    tokens = AutoTokenizer.from_pretrained(NAME)(text, verbose=False).input_ids
    return torch.tensor(tokens).unfold(0, LENGTH + 1, LENGTH)


def main() -> None:
    data = sg.data.tiny_shakespeare()
    training, held_out = windows(data.train), windows(data.val)[::8]
    torch.manual_seed(0)
    batches = [(rows[:, :-1], rows[:, 1:]) for rows in training[torch.randint(len(training), (STEPS, BATCH))]]
    losses = {}
    for method in ("frozen", "backprop", "default", "corrected"):
        engine = sg.Engine(
            AutoModelForCausalLM.from_pretrained(NAME, use_cache=False),
            CUTS,
            example=batches[0],
            loss=cross_entropy,
            method=METHODS[method](),
            optimizer=partial(torch.optim.Adam, lr=RATE),
            tied="freeze",
            executor="serial",
        )
        engine.run(batches)
        losses[method] = cross_entropy(engine.predict(held_out[:, :-1]), held_out[:, 1:]).item()
        print(f"{method}: {math.exp(losses[method]):.1f}", flush=True)
    for method in ("default", "corrected"):
        print(f"{method} closes {share(losses[method], losses['frozen'], losses['backprop']):.0%} of the gap")


if __name__ == "__main__":
    main()
