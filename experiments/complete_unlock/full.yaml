# The paper's protocol: four layers, each of which runs forward and backward with probability p.
overrides:
  - data=mnist
  - model=fcn
  - model.layers=4
  - method=unlocked
  - method.input_hidden=1024
  - method.input_depth=2
  - schedule.delay=0
  - optim.lr=3e-5
  - train.steps=500000
  - train.batch_size=256
  - train.log_every=1000
  - train.eval_every=10000
  - train.checkpoint_every=10000
  - train.select_by=null
variants:
  DNI: [predictor=paper_dni]
  cDNI: [predictor=paper_cdni]
grid:
  method.p: [0.05, 0.1, 0.2, 0.4, 0.6, 0.8, 1.0]
  seed: [0]
