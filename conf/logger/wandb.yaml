_target_: sg.runs.loggers.WandbLogger
project: sg
entity: null
group: null
name: null  # the run folder's name
tags: []
mode: null  # online or offline; null leaves it to WANDB_MODE
timeout: 60.0  # seconds that a finished run waits for the upload
