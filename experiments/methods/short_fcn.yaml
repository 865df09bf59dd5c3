# Every method with its defaults, on one fully connected network of six stages, for 14 epochs.
overrides:
  - data=fashion_mnist
  - model=fcn
  - model.layers=6
  - model.width=128
  - train.batch_size=128
  - train.steps=6000
  - train.eval_every=1000
  - train.checkpoint_every=0
variants:
  backprop: [method=backprop, "injection.after=[]"]
  frozen: [method=frozen, optim.lr=3e-3]
  dni: [method=dni]
  dni-linear: [method=dni, predictor=linear]
  corrected: [method=corrected]
  sg_prop: [method=sg_prop, optim.lr=3e-3]
  critic: [method=critic, optim.lr=3e-3]
  sobolev: [method=sobolev]
  sparse: [method=sparse, optim.lr=3e-3]
  unlocked: [method=unlocked, optim.lr=3e-3]
  local: [method=local, optim.lr=3e-3]
  delayed: [method=delayed]
  delayed-feedback: [method=delayed, method.compensation=error_feedback]
  dfa: [method=dfa, optim.lr=3e-3]
  backprop-muon: [method=backprop, "injection.after=[]", optim=muon]
  dni-muon: [method=dni, optim=muon]
  corrected-muon: [method=corrected, optim=muon]
grid:
  seed: [0]
