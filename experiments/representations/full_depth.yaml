# One SG in the middle of up to 50 hidden layers, against backprop.
overrides:
  - data=mnist
  - model=fcn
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
  Backprop 4: [model.layers=5, method=backprop, "injection.after=[]"]
  One SG 4: [model.layers=5, method=dni, "injection.after=[layer2]"]
  Backprop 20: [model.layers=21, method=backprop, "injection.after=[]"]
  One SG 20: [model.layers=21, method=dni, "injection.after=[layer10]"]
  Backprop 50: [model.layers=51, method=backprop, "injection.after=[]"]
  One SG 50: [model.layers=51, method=dni, "injection.after=[layer25]"]
grid:
  model.activation: [relu, sigmoid]
  seed: [0]
