# Why is cDNI at p = 0.2 behind the paper's after 5,000 steps, which are 1,000 updates of each layer?
overrides:
  - data=mnist
  - model=fcn
  - model.layers=4
  - method=sparse
  - predictor=paper_cdni
  - schedule.delay=0
  - optim.lr=3e-5
  - lr_schedule.horizon=500000
  - train.steps=5000
  - train.batch_size=256
  - train.eval_every=0
  - train.select_by=null
variants:
  Every update at once: [method.p=1, train.steps=1000]
  Backprop for as many updates: [method=backprop, train.steps=1000]
  Predictors five times as fast: [method.p=0.2, method.predictor_lr_factor=5]
  Adam counts skipped steps: [method.p=0.2, optim.lr=6.7e-5]
grid:
  seed: [0]
