# Nothing leaves the machine.
_target_: sg.runs.loggers.Logger
