# @package _global_
# Copy, with a curriculum on its length. The result is solved_length.
defaults:
  - override /data: symbols
  - override /model: rnn
  - override /method: recurrent
  - override /predictor: critic

injection:
  after: []

data:
  longest: 16

model:
  width: 48
  embedding: 16

method:
  window: 3
  curriculum: copy
  positions: 12
  predictor_lr_factor: 3.0
  lookahead: 16

predictor:
  hidden: 0

optim:
  lr: 1e-2

lr_schedule:
  kind: constant

train:
  steps: 1200
  select_by: null
  batch_size: 64
  kernels: default
