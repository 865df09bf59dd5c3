# Associative recall over a cut between two transformer blocks.
overrides:
  - data=recall
  - data.pairs=4
  - data.symbols=8
  - model=gpt
  - model.blocks=2
  - model.width=32
  - model.heads=2
  - "injection.after=[block1]"
  - optim=muon
  - train.clip=1.0
  - train.batch_size=32
  - train.steps=4000
  - train.eval_every=500
  - train.kernels=default
  - lr_schedule.kind=cosine
  - lr_schedule.warmup=100
  - executor=serial
variants:
  Backprop: [method=backprop]
  Local heads: [method=local]
  Default DNI: [method=dni]
  Corrected 1: [method=corrected, schedule.delay=1]
  Corrected 8: [method=corrected, schedule.delay=8]
  Undamped 8: [method=corrected, schedule.delay=8, method.damping=false]
grid:
  optim.lr: [2.5e-3, 5e-3]
  seed: [0, 1, 2]
tune: [optim.lr]
