# @package _global_
# Synthetic gradients on scikit-learn's 8x8 digits: no download, a few seconds.
defaults:
  - override /data: digits
  - override /model: fcn
  - override /predictor: linear

model:
  layers: 4
  width: 128

train:
  steps: 500
  select_by: null
  batch_size: 64
  log_every: 25
  eval_every: 50
  diagnose_every: 25
