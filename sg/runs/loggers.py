"""Where metrics go besides metrics.jsonl, which is always the record."""

import json
import logging
import os
import subprocess
import sys
import threading
from contextlib import suppress
from dataclasses import asdict, dataclass, field
from pathlib import Path
from queue import SimpleQueue
from typing import Any

from sg.errors import UsageError, unknown
from sg.runs.folder import Row, RunFolder

log = logging.getLogger(__name__)
SECONDS_AFTER_A_STOP = 5.0


class Logger:
    """Sends nothing. Subclass it to send the metrics somewhere."""

    def start(self, folder: RunFolder, run_id: str, config: dict[str, Any]) -> None:
        """Called at each start of the run, always with the same `run_id`."""

    def log(self, row: Row) -> None:
        """Called with each row of metrics.jsonl."""

    def finish(self, summary: dict[str, Any]) -> None:
        """Called however the run ends."""


@dataclass
class WandbLogger(Logger):
    """Weights & Biases, in a process of its own: it can crash or hang there, and training goes on."""

    project: str = "sg"
    entity: str | None = None
    group: str | None = None
    name: str | None = None
    tags: list[str] = field(default_factory=list)
    mode: str | None = None
    timeout: float = 60.0

    def __post_init__(self) -> None:
        if self.mode not in (None, "online", "offline"):
            raise unknown("logger.mode", str(self.mode), ["online", "offline"])
        if not isinstance(self.timeout, int | float) or self.timeout <= 0:
            raise UsageError(f"logger.timeout must be a positive number of seconds, not {self.timeout}.")

    def start(self, folder: RunFolder, run_id: str, config: dict[str, Any]) -> None:
        self._folder = folder.path.resolve()
        self._output = self._folder / "wandb.log"
        self._messages: SimpleQueue[dict[str, Any]] = SimpleQueue()
        self._process: subprocess.Popen[bytes] | None = None
        options = {key: value for key, value in asdict(self).items() if key not in ("mode", "timeout")}
        options |= {"id": run_id, "name": self.name or self._folder.name, "dir": str(self._folder)}
        self._messages.put({"init": options | {"config": config}})
        environment = dict(os.environ, **({"WANDB_MODE": self.mode} if self.mode else {}))
        if environment.get("WANDB_MODE", "online") != "online":
            environment["WANDB_ERROR_REPORTING"] = "false"
        try:
            with self._output.open("ab") as output:
                self._process = subprocess.Popen(
                    # -P: the script's folder holds modules with names that other packages use.
                    [sys.executable, "-P", str(Path(__file__).with_name("wandb_relay.py"))],
                    stdin=subprocess.PIPE,
                    stdout=output,
                    stderr=output,
                    env=environment,
                    start_new_session=True,  # Ctrl-C is for the run, which then closes this in order
                )
        except OSError as error:
            log.warning("W&B could not start (%s). The run goes on without it.", error)
            return
        threading.Thread(target=self._feed, args=[self._process], name="wandb", daemon=True).start()

    def log(self, row: Row) -> None:
        if self._process and self._process.poll() is not None:
            self._give_up("stopped")
        if self._process:
            self._messages.put({"row": row})

    def finish(self, summary: dict[str, Any]) -> None:
        if not self._process:
            return
        self._messages.put({"summary": summary, "images": [str(p) for p in self._folder.glob("*.png")]})
        patience = (
            self.timeout if summary["status"] == "finished" else min(self.timeout, SECONDS_AFTER_A_STOP)
        )
        try:
            if self._process.wait(patience) != 0:
                self._give_up("stopped")
        except subprocess.TimeoutExpired:
            self._give_up(f"did not finish within {patience:g} s")

    def _feed(self, process: subprocess.Popen[bytes]) -> None:
        """On a thread, because a pipe that is not read blocks its writer."""
        assert process.stdin is not None
        message: dict[str, Any] = {}
        with suppress(OSError), process.stdin as pipe:
            while "summary" not in message:
                message = self._messages.get()
                pipe.write(json.dumps(message).encode() + b"\n")
                pipe.flush()

    def _give_up(self, what_happened: str) -> None:
        assert self._process is not None
        self._process.kill()
        self._process.wait()
        self._process = None
        self._messages.put({"summary": None})  # ends the feeding thread
        log.warning("W&B %s; see %s. The run and its files are not affected.", what_happened, self._output)
