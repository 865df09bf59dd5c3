# For W&B's own sweeps: `wandb sweep conf/wandb_sweep.yaml`, then `wandb agent ID` on each machine.
program: sg.train
method: bayes
run_cap: 20
metric:
  name: val_error
  goal: minimize
parameters:  # dotted names: the agent would pass a nested one as a mapping that Hydra cannot read
  optim.lr:
    distribution: log_uniform_values
    min: 0.0001
    max: 0.01
  schedule.delay:
    values: [0, 1, 2]
  predictor:
    values: [linear, critic]
command:
  - ${env}
  - python
  - -m
  - ${program}
  - +experiment=quickstart
  - logger=wandb
  - ${args_no_hyphens}
