# @package _global_
# A fast network counts odd digits in each 4. From its messages, a slow one counts the 3s in each 16.
defaults:
  - override /data: mnist_streams
  - override /model: two_rates
  - override /method: two_networks
  - override /predictor: critic

injection:
  after: [fast]

method:
  scale: 3.0

predictor:
  hidden: 0

optim:
  lr: 6e-3

metrics:
  fast_error: sg.models.two_rates.fast_error
  slow_error: sg.models.two_rates.slow_error

train:
  steps: 500
  select_by: null
  batch_size: 32
  eval_every: 250
  kernels: default
