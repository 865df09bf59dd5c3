# @package _global_
# Fine-tunes distilgpt2, in two stages, on the text at data.path.
defaults:
  - override /data: tokens
  - override /model: hf
  - override /method: corrected  # on a pretrained model, dni is no better than frozen blocks
  - override /injection: named
  - override /optim: adamw

model:
  name: distilbert/distilgpt2

data:
  tokenizer: ${model.name}
  context: 64
  max_held_out: 2048

injection:
  after: [transformer.h.2]
  tied: freeze  # the embedding is also the readout

optim:
  lr: 1e-4

groups:
  no_decay: {params: vectors, weight_decay: 0.0}

train:
  steps: 200
  batch_size: 2
  accumulate: 2
  clip: 1.0
  log_every: 10
  eval_every: 100

lr_schedule:
  kind: cosine
  warmup: 10
