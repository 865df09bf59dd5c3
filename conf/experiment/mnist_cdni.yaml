# @package _global_
# The four-layer cDNI network of Jaderberg et al. (2017), for 3,000 of the paper's 500,000 steps.
defaults:
  - override /data: mnist
  - override /model: fcn
  - override /method: dni
  - override /predictor: linear

model:
  layers: 4

injection:
  every: 1

train:
  steps: 3000
  select_by: null
  batch_size: 256
  diagnose_every: 100
