# Five methods on a ResNet of eight stages, with augmentation. Each run's best validation step is tested.
overrides:
  - data=cifar10_jpeg
  - data.crop=4
  - data.flip=true
  - data.normalize=true
  - data.val_size=2000
  - model=resnet
  - model.width=8
  - injection=balanced
  - injection.stages=8
  - optim=adamw
  - lr_schedule.kind=cosine
  - lr_schedule.warmup=100
  - train.clip=1.0
  - train.batch_size=32
  - train.steps=3000
  - train.eval_every=500
variants:
  backprop: [method=backprop]
  dni: [method=dni]
  local: [method=local]
  delayed: [method=delayed, method.compensation=look_ahead]
  corrected: [method=corrected]
grid:
  optim.lr: [3e-3, 1e-2]
  seed: [0, 1, 2]
tune: [optim.lr]
