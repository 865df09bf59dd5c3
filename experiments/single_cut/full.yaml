# The paper's protocol, as recalled: six layers and one cut.
overrides:
  - data=mnist
  - model=fcn
  - model.layers=6
  - schedule.delay=0
  - optim.lr=3e-5
  - train.steps=500000
  - train.batch_size=256
  - train.log_every=1000
  - train.eval_every=10000
  - train.checkpoint_every=10000
  - train.select_by=null
variants:
  No backprop: [method=frozen]
  Backprop: [method=backprop]
  DNI: [method=dni, predictor=paper_dni]
grid:
  injection.after: [layer1, layer2, layer3, layer4, layer5]
  seed: [0]
