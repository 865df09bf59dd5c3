"""One trial, in the process that runs it. Importing this module does not import torch."""

import traceback
from contextlib import redirect_stderr, redirect_stdout
from dataclasses import dataclass

from sg.errors import NonFiniteError, UsageError
from sg.runs import Config, run
from sg.sweeps.folder import TrialFolder

INTERRUPTED = "interrupted"


@dataclass
class TrialTask:
    config: Config
    folder: TrialFolder
    commit: str
    threads: int


@dataclass
class Failure:
    cause: str
    is_crash: bool = True  # which may have left the process, or its GPU, in a bad state
    resumable: bool = False  # the scheduler ended the job, so another one can go on


def run_trial(task: TrialTask) -> Failure | None:
    import torch

    from sg.runs.loggers import Logger

    torch.set_num_threads(task.threads)
    # Drawing takes longer than a short trial, and reports draw their own. A logger has a use for the plot.
    plot = task.config.logger["_target_"] != f"{Logger.__module__}.{Logger.__name__}"
    task.folder.path.mkdir(parents=True, exist_ok=True)
    with (
        task.folder.log.open("a", buffering=1, encoding="utf-8") as log,
        redirect_stdout(log),
        redirect_stderr(log),
    ):
        try:
            earlier = task.folder.origins() if task.folder.saved_steps() else []
            task.folder.write_origins([*earlier, {"commit": task.commit, "hardware": _hardware(task)}])
            run(task.config, progress=False, plot=plot)
        except KeyboardInterrupt:
            return Failure(INTERRUPTED)
        except (UsageError, NonFiniteError) as error:
            print(error)
            return Failure(str(error), is_crash=False)
        except Exception as error:
            traceback.print_exc()
            return Failure(f"{type(error).__name__}: {error}")
    return None


def _hardware(task: TrialTask) -> str:
    import torch

    from sg.kernels import processor_name
    from sg.runs.assembly import resolve_device

    device = resolve_device(task.config.device)
    gpu = [] if device == "cpu" else [torch.cuda.get_device_name(device)]
    threads = f"{task.threads} thread{'s' * (task.threads > 1)} a trial"
    return ", ".join([*gpu, processor_name(), threads, f"PyTorch {torch.__version__}"])
