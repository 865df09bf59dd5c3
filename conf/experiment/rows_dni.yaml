# @package _global_
# MNIST row by row: 28 steps in windows of 4, with the label at the end.
defaults:
  - override /data: mnist
  - override /model: rnn
  - override /method: recurrent
  - override /predictor: critic

injection:
  after: []

model:
  width: 32

method:
  window: 4
  positions: 6
  predictor_lr_factor: 3.0

predictor:
  hidden: 0

optim:
  lr: 4e-3

train:
  steps: 2000
  select_by: null
  batch_size: 64
  kernels: default
