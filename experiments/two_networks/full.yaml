# The paper's protocol for two networks that tick at different rates.
overrides:
  - data=mnist_streams
  - model=two_rates
  - model.width=256
  - model.message=256
  - injection.after=[fast]
  - method=two_networks
  - method.scale=10
  - predictor=mlp
  - predictor.hidden=256
  - predictor.conditioned=false
  - predictor.normalize=false
  - schedule.delay=0
  - optim.lr=1e-5
  - lr_schedule.kind=constant
  - metrics.fast_error=sg.models.two_rates.fast_error
  - metrics.slow_error=sg.models.two_rates.slow_error
  - train.steps=100000
  - train.batch_size=256
  - train.log_every=500
  - train.eval_every=1000
  - train.checkpoint_every=5000
  - train.select_by=null
variants:
  Locked: [method.arm=locked]
  No feedback: [method.arm=no_feedback]
  DNI: [method.arm=dni]
grid:
  seed: [0]
