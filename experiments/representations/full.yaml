# Twenty hidden layers on MNIST, trained as in Jaderberg et al. (2017).
overrides:
  - data=mnist
  - model=fcn
  - model.layers=21
  - predictor=paper_cdni
  - schedule.delay=0
  - optim.lr=3e-5
  - train.steps=500000
  - train.batch_size=256
  - train.log_every=1000
  - train.eval_every=10000
  - train.checkpoint_every=10000
  - train.select_by=null
variants:
  Backprop: [method=backprop, "injection.after=[]"]
  One SG: [method=dni, "injection.after=[layer10]"]
  SG at every layer: [method=dni]
grid:
  seed: [0, 1, 2]
