# Five methods on a ResNet of four stages, with augmentation. Each run's best validation step is tested.
overrides:
  - data=cifar10_jpeg
  - data.crop=4
  - data.flip=true
  - data.normalize=true
  - data.val_size=1000
  - model=resnet
  - model.blocks=4
  - model.width=8
  - injection=balanced
  - injection.stages=4
  - optim=adamw
  - optim.lr=3e-3
  - lr_schedule.kind=cosine
  - lr_schedule.warmup=20
  - train.clip=1.0
  - train.batch_size=32
  - train.steps=800
  - train.eval_every=100
variants:
  backprop: [method=backprop]
  dni: [method=dni]
  local: [method=local]
  delayed: [method=delayed]
  corrected: [method=corrected]
grid:
  seed: [0, 1, 2]
