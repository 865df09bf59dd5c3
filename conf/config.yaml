defaults:
  - _self_
  - data: digits
  - model: fcn
  - method: dni
  - predictor: auto
  - injection: every
  - optim: adam
  - executor: auto
  - logger: none
  - override hydra/job_logging: none

seed: 0
device: auto  # cuda where there is one, else cpu
out_dir: null  # a new folder under outputs/; name one to be able to resume

injection:
  tied: refuse  # what to do with a parameter that two stages share
  skips: true  # whether `every` and `stages` may cut where a tensor goes round the cut
  count_predictors: false  # whether `stages` counts the predictors' cost, so that cuts depend on the method

predictor_at: {}  # cut name -> a kind, or {kind: NAME, ...arguments}; other cuts use `predictor`

schedule:
  delay: 1  # a predictor learns from batch t - delay while its stage works on batch t
  free_running: false  # a stage that is still busy sits a batch out
  replay: null  # the folder of a free-running run, whose order to follow

train:
  steps: 3000
  batch_size: 256
  clip: null  # the largest norm of an update's gradient
  accumulate: 1  # batches in an update, which uses their mean; a step is still one batch
  codec: null  # in which activations and gradients cross the cuts: bf16, int8, or a class's dotted path
  shard: null  # whether a rank holds only its own stages; null: for models of over 16M parameters
  precision: fp32
  kernels: auto
  log_every: 50
  eval_every: 500  # 0: only at the end
  select_by: auto  # the score whose best step is tested: val_loss, max:val_NAME, ...; null: the last step
  patience: null  # stop after this many validations without a better score
  diagnose_every: 0  # 0: never; each diagnosis is a full backward pass, with its memory
  checkpoint_every: 500  # 0: only at the end and when interrupted
  trace: false

groups: {}  # name -> {params: names or patterns, ...the optimiser's settings for them}

lr_schedule:
  kind: step  # constant, step or cosine
  horizon: null  # steps; train.steps of the run's first start
  warmup: 0  # steps
  drops: [0.6, 0.8]  # shares of the horizon, for `step`
  factor: 0.1  # each drop of `step`, and where `cosine` ends

loss: null  # cross-entropy for integer targets, else mean squared error
metrics: {}  # name -> dotted path of metric(output, y)

hydra:
  output_subdir: null
  sweep:
    dir: ${out_dir}
