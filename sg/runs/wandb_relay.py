"""The process that `WandbLogger` starts. It passes JSON lines from standard input on to W&B."""

import json
import sys
from pathlib import Path

import wandb


def main() -> None:
    messages = (json.loads(line) for line in sys.stdin if line.endswith("\n"))
    run = wandb.init(**next(messages)["init"], resume="allow", allow_val_change=True)
    # W&B drops rows whose own step goes backwards, as it does after a resume from an older checkpoint.
    run.define_metric("step")
    run.define_metric("*", step_metric="step")
    finished = False
    for message in messages:
        if "row" in message:
            run.log(message["row"])
            continue
        run.log({Path(image).stem: wandb.Image(image) for image in message["images"]})
        run.summary.update(message["summary"])
        finished = message["summary"]["status"] == "finished"
        break
    run.finish(exit_code=0 if finished else 1)


if __name__ == "__main__":
    main()
