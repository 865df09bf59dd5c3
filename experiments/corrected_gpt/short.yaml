# Corrected synthetic gradients against local heads and delayed gradients, on a GPT in four stages.
overrides:
  - data=tiny_shakespeare
  - data.context=32
  - model=gpt
  - model.width=32
  - "injection.after=[block1,block2,block3]"
  - optim=muon
  - train.clip=1.0
  - train.batch_size=16
  - train.steps=3000
  - train.eval_every=0
  - train.kernels=default
  - lr_schedule.kind=cosine
  - lr_schedule.warmup=300
  - executor=serial
variants:
  Backprop: [method=backprop]
  Local heads: [method=local]
  Corrected 1: [method=corrected, schedule.delay=1]
  Corrected 4: [method=corrected, schedule.delay=4]
  Corrected 16: [method=corrected, schedule.delay=16]
  Delayed 1: [method=delayed, schedule.delay=1]
  Delayed 4: [method=delayed, schedule.delay=4]
  Error feedback 1: [method=delayed, method.compensation=error_feedback, schedule.delay=1]
  Error feedback 4: [method=delayed, method.compensation=error_feedback, schedule.delay=4]
  Look-ahead 1: [method=delayed, method.compensation=look_ahead, schedule.delay=1]
  Look-ahead 4: [method=delayed, method.compensation=look_ahead, schedule.delay=4]
  # The first stage waits for three others, so a constant 3 hides the same round trip as delay 1 above.
  Constant 1: [method=delayed, method.constant=true, method.compensation=error_feedback, schedule.delay=1]
  Constant 3: [method=delayed, method.constant=true, method.compensation=error_feedback, schedule.delay=3]
grid:
  optim.lr: [2.5e-3, 5e-3, 1e-2, 2e-2, 4e-2]
  seed: [0, 1, 2]
tune: [optim.lr]
