# MNIST row by row for 50 epochs, with the settings in Pemberton and Costa's code.
overrides:
  - data=mnist
  - model=rnn
  - model.width=30
  - injection.after=[]
  - optim.lr=3e-4
  - lr_schedule.kind=constant
  - train.steps=55000
  - train.batch_size=50
  - train.clip=1.0
  - train.eval_every=1100
  - train.select_by=null
  - train.kernels=default
variants:
  No BPTT: [method=accumulate_bp, method.trace_decay=0, method.scale=0]
  BP(0): [method=accumulate_bp, method.trace_decay=0]
  BP(1): [method=accumulate_bp]
  Truncated BPTT: [method=recurrent, method.window=4, method.synthetic=false]
  Truncated BPTT with SG:
    - method=recurrent
    - method.window=4
    - method.lookahead=0
    - method.scale=0.1
    - predictor=paper_cdni
  Full BPTT: [method=recurrent, method.window=null]
grid:
  seed: [0]
