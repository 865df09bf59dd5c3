# The paper's protocol for the Penn Treebank, at the unroll lengths that only BPTT has.
overrides:
  - data=penn_treebank
  - data.context=${method.window}  # so that a step is one window and one update
  - model=rnn
  - model.width=1024
  - injection.after=[]
  - method=recurrent
  - optim.lr=7e-5
  - lr_schedule.kind=constant
  - train.batch_size=256
  - train.log_every=1000
  - train.eval_every=5000
  - train.checkpoint_every=5000
  - train.select_by=null
variants:
  BPTT: [method.synthetic=false]
grid:
  method.window: [20, 40]
  train.steps: [30000, 60000, 125000, 250000]
  seed: [0]
tune: [train.steps]  # in place of early stopping
