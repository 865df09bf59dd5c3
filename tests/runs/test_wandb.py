import io
import json
import struct
import time

import pytest

from sg.runs import RunFolder
from sg.runs.loggers import WandbLogger

OFFLINE = ("logger=wandb", "logger.mode=offline")


@pytest.fixture(autouse=True)
def _private_wandb(tmp_path, monkeypatch):
    for name in ("HOME", "WANDB_CACHE_DIR", "WANDB_CONFIG_DIR", "WANDB_DATA_DIR"):
        monkeypatch.setenv(name, str(tmp_path / "home"))
    monkeypatch.setenv("WANDB_MODE", "offline")
    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")


@pytest.fixture
def fake_wandb(tmp_path, monkeypatch):
    def install(source):
        (tmp_path / "fake").mkdir()
        (tmp_path / "fake/wandb.py").write_text(source)
        monkeypatch.setenv("PYTHONPATH", str(tmp_path / "fake"))

    return install


def logged_rows(path):
    """A .wandb file is a LevelDB log after a 7-byte header. These runs fit in its first block."""
    from wandb.proto.wandb_internal_pb2 import Record

    content = io.BytesIO(path.read_bytes()[7:])
    while header := content.read(7):
        _, length, _ = struct.unpack("<IHB", header)
        items = Record.FromString(content.read(length)).history.item
        yield {item.key or "/".join(item.nested_key): json.loads(item.value_json) for item in items}


def test_an_offline_run_continues_under_its_id(train, tmp_path):
    train(*OFFLINE)
    train(*OFFLINE, "train.steps=30")
    folder = RunFolder(tmp_path / "run")
    files = sorted(folder.path.glob("wandb/offline-run-*/*.wandb"))
    assert [file.name for file in files] == [f"run-{folder.record()['id']}.wandb"] * 2
    logged = {row["step"]: row for file in files for row in logged_rows(file) if "loss" in row}
    for row in folder.metrics():
        assert row.items() <= logged[row["step"]].items()


@pytest.mark.parametrize("source", ["raise RuntimeError('no login')", "import time; time.sleep(600)"])
def test_a_broken_wandb_does_not_end_the_run(train, fake_wandb, caplog, source):
    fake_wandb(source)
    assert train(*OFFLINE, "logger.timeout=0.5")["status"] == "finished"
    assert "wandb.log" in caplog.text


def test_a_hung_wandb_does_not_block_logging(fake_wandb, tmp_path):
    fake_wandb("import time; time.sleep(600)")
    logger, began = WandbLogger(timeout=0.1), time.monotonic()
    logger.start(RunFolder(tmp_path), "id", {})
    for step in range(20_000):  # far more than a pipe holds
        logger.log({"step": step, "loss": 0.123456789})
    logger.finish({"status": "finished"})
    assert time.monotonic() - began < 20
