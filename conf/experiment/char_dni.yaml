# @package _global_
# Characters in windows of 2, with the state carried between batches. Set data.path for a text of your own.
defaults:
  - override /data: text_stream
  - override /model: rnn
  - override /method: recurrent
  - override /predictor: critic

injection:
  after: []

method:
  window: 2
  lookahead: 2
  scale: 0.3

predictor:
  hidden: 0

optim:
  lr: 3e-3

train:
  steps: 200
  select_by: null
  batch_size: 32
  log_every: 10
  eval_every: 50
  kernels: default
