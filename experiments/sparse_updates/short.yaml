# The first 5,000 steps of full.yaml.
overrides:
  - data=mnist
  - model=fcn
  - model.layers=4
  - method=sparse
  - schedule.delay=0
  - optim.lr=3e-5
  - lr_schedule.horizon=500000
  - train.steps=5000
  - train.batch_size=256
  - train.log_every=500
  - train.eval_every=1000
  - train.checkpoint_every=0
  - train.select_by=null
variants:
  DNI: [predictor=paper_dni]
  cDNI: [predictor=paper_cdni]
grid:
  method.p: [0.2, 1.0]
  seed: [0]
