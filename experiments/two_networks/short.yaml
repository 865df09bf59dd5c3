# Two networks for two cores: the paper's three arms, and our critic, which is told the slow network's label.
overrides:
  - data=mnist_streams
  - model=two_rates
  - injection.after=[fast]
  - method=two_networks
  - optim.lr=6e-3
  - metrics.fast_error=sg.models.two_rates.fast_error
  - metrics.slow_error=sg.models.two_rates.slow_error
  - train.steps=800
  - train.batch_size=32
  - train.eval_every=100
  - train.kernels=default
  - train.select_by=null
variants:
  Locked: [method.arm=locked]
  No feedback: [method.arm=no_feedback]
  DNI: [predictor=mlp, predictor.hidden=64, predictor.conditioned=false, method.scale=0.1]
  DNI with critic: [predictor=critic, predictor.hidden=0, method.scale=3]
grid:
  seed: [0, 1, 2]
