# The paper's eleven convolutions with three cuts on CIFAR-10. It needs a GPU.
overrides:
  - data=cifar10
  - model=plain_cnn
  - injection.after=[layer2,layer5,layer8]
  - schedule.delay=0
  - optim=sgd
  - optim.lr=0.1
  - optim.weight_decay=1e-4
  - lr_schedule.drops=[0.4,0.6,0.8]
  - train.steps=100000
  - train.batch_size=320
  - train.log_every=500
  - train.eval_every=2000
  - train.checkpoint_every=2000
  - train.select_by=null
variants:
  Backprop: [method=backprop]
  No backprop: [method=frozen]
  Direct SG: [method=dni, predictor=conv, predictor.depth=2, predictor.hidden=128, method.predictor_lr_factor=0.01]
  Gradient only: [method=sobolev, method.value_weight=0, method.predictor_lr_factor=0.01]
  Critic: [method=critic, method.predictor_lr_factor=0.01]
  Sobolev: [method=sobolev, method.predictor_lr_factor=0.01]
grid:
  seed: [0, 1, 2]
