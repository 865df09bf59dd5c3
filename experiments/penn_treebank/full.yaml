# The paper's protocol for the Penn Treebank, at the unroll lengths that all three methods have.
overrides:
  - data=penn_treebank
  - data.context=${method.window}  # so that a step is one window and one update
  - model=rnn
  - model.width=1024
  - injection.after=[]
  - method=recurrent
  - method.lookahead=0
  - method.scale=0.1
  - predictor=mlp
  - predictor.hidden=1024
  - predictor.normalize=false
  - optim.lr=7e-5
  - lr_schedule.kind=constant
  - train.batch_size=256
  - train.log_every=1000
  - train.eval_every=5000
  - train.checkpoint_every=5000
  - train.select_by=null
variants:
  BPTT: [method.synthetic=false]
  DNI: [method.synthetic=true]
  DNI+Aux: [method.auxiliary=1]
grid:
  method.window: [2, 3, 4, 5, 8]
  train.steps: [125000, 250000, 500000, 1000000]
  seed: [0]
tune: [train.steps]  # in place of early stopping
