# The default method=dni against backprop, on a small character-level GPT.
overrides:
  - data=tiny_shakespeare
  - data.context=32
  - model=gpt
  - model.width=64
  - train.batch_size=16
  - train.steps=1200
  - optim.lr=1e-2
  - lr_schedule.warmup=100
  - train.eval_every=0
variants:
  backprop: [method=backprop, "injection.after=[]"]
  dni-2: [method=dni, injection.stages=2]
  dni-4: [method=dni, injection.stages=4]
grid:
  seed: [0, 1, 2]
