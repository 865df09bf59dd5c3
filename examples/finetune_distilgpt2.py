"""Fine-tune distilgpt2 on tiny Shakespeare, cut in the middle. Needs the `transformers` extra.

python examples/finetune_distilgpt2.py input.txt
"""

import argparse
import math
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import sg

LENGTH, BATCH = 32, 4


def perplexity(model: torch.nn.Module, held_out: torch.Tensor) -> float:
    with torch.no_grad():
        return math.exp(model.eval()(held_out, labels=held_out).loss)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", type=Path)
    parser.add_argument("--model", default="distilbert/distilgpt2")
    parser.add_argument("--steps", type=int, default=60)
    parser.add_argument(
        "--warmup", type=int, default=20, help="steps of true backprop, while the predictor learns"
    )
    parser.add_argument("--out", type=Path, help="a folder for the fine-tuned model")
    options = parser.parse_args()

    torch.manual_seed(0)
    tokenizer, model = (
        AutoTokenizer.from_pretrained(options.model),
        AutoModelForCausalLM.from_pretrained(options.model),
    )
    tokens = torch.tensor(tokenizer(options.text.read_text(encoding="utf-8-sig"), verbose=False).input_ids)
    rows = tokens.unfold(0, LENGTH, LENGTH)
    training, held_out = rows[:-32], rows[-32:]
    print(f"Held-out perplexity before: {perplexity(model, held_out):.1f}")

    # The embedding is also the output layer, so it would carry true gradients over the cut.
    net = sg.decouple(
        model, "transformer.h.2", example=training[:BATCH], loss=lambda output, _: output.loss, tied="freeze"
    )
    groups = [{"params": model.parameters(), "lr": 5e-5}, {"params": net.predictors.parameters(), "lr": 1e-3}]
    optimizer = torch.optim.Adam(groups, fused=True)
    net.train()
    for step in range(options.steps):
        ids = training[torch.randint(len(training), (BATCH,))]
        net.backprop_mix = 1.0 if step < options.warmup else 0.0
        optimizer.zero_grad()
        net(ids, labels=ids).loss.backward()
        optimizer.step()
        if step + 1 == options.warmup:
            print(f"Held-out perplexity after the warm-up: {perplexity(net, held_out):.1f}")
            net.train()

    ids = held_out[:BATCH]
    print(net.diagnose({"input_ids": ids, "labels": ids}, None))
    model = net.remove()
    print(f"Held-out perplexity after: {perplexity(model, held_out):.1f}")
    if options.out:
        model.save_pretrained(options.out)


if __name__ == "__main__":
    main()
