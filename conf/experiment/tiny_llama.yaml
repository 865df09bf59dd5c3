# @package _global_
# Pre-trains a Llama of four blocks, in two stages, on the bytes of the text at data.path.
defaults:
  - override /data: tokens
  - override /model: hf
  - override /injection: named
  - override /optim: muon

data:
  tokenizer:
    _target_: transformers.ByT5Tokenizer  # needs no download
  context: 64
  max_held_out: 20000

model:
  config:
    model_type: llama
    hidden_size: 64
    intermediate_size: 192
    num_hidden_layers: 4
    num_attention_heads: 4

injection:
  after: [model.layers.1]

groups:
  no_decay: {params: vectors, weight_decay: 0.0}

train:
  steps: 1000
  batch_size: 16
  clip: 1.0
  eval_every: 250

lr_schedule:
  kind: cosine
  warmup: 20
