# @package _global_
# Repeat Copy, with a curriculum on its length and repeats in turn. The result is solved_length.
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
  embedding: 16

method:
  window: 3
  curriculum: repeat_copy
  stagger: true
  lookahead: 16

predictor:
  hidden: 0

optim:
  lr: 3e-3

lr_schedule:
  kind: constant

train:
  steps: 2000
  batch_size: 32
  kernels: default
