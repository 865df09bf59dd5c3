"""Compare the peak memory of four ranks with that of one process, on a GPT of 403M parameters with AdamW.

Each job trains, validates, diagnoses and saves, and is then started again to resume. The ranks run under a
cap on their data segments, which the single process is shown to exceed. It needs Linux, 12 GB of memory and
20 GB of temporary files. Further arguments are overrides, such as method=backprop.
"""

import argparse
import json
import os
import resource
import socket
import subprocess
import sys
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

RANKS = 4
SETTINGS = [
    "device=cpu",
    "data=tiny_shakespeare",
    "data.context=64",
    "data.val_fraction=0.0003",
    "data.test_fraction=0.0003",
    "model=gpt",
    "model.blocks=32",
    "optim=adamw",
    "optim.lr=1e-4",
    f"injection.stages={RANKS}",
    "lr_schedule.horizon=4",
    "train.batch_size=2",
    "train.eval_every=2",
    "train.diagnose_every=2",
    "train.select_by=null",
]
TINY, LARGE = ["model.width=16"], ["model.width=1024", "model.heads=16"]


def peaks(overrides: list[str], ranks: int, cap: int = resource.RLIM_INFINITY) -> list[float] | None:
    """Each process's largest resident set in MB, from its start to its exit. None if one failed."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    shared = {"WORLD_SIZE": str(ranks), "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(port)}
    shared |= {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}
    shared["MALLOC_MMAP_THRESHOLD_"] = str(2**21)  # as sharded ranks set it, so that like meets like
    executor = ["executor=serial"] if ranks == 1 else ["executor=distributed", "train.shard=true"]
    processes = [
        subprocess.Popen(
            [sys.executable, "-m", "sg.train", *SETTINGS, *executor, *overrides],
            env=os.environ | shared | {"RANK": str(rank)},
            stdout=subprocess.DEVNULL,
            preexec_fn=partial(resource.setrlimit, resource.RLIMIT_DATA, (cap, cap)),
        )
        for rank in range(ranks)
    ]
    endings = [os.wait4(process.pid, 0) for process in processes]
    failed = any(status for _, status, _ in endings)
    return None if failed else [usage.ru_maxrss * 1024 / 1e6 for _, _, usage in endings]


def measure(overrides: list[str], ranks: int, cap: int = resource.RLIM_INFINITY) -> tuple[float, str]:
    """The largest peak of a first start and a resume, and the hash of the weights."""
    with TemporaryDirectory() as folder:
        largest = 0.0
        for steps in (2, 4):
            found = peaks([*overrides, f"train.steps={steps}", f"out_dir={folder}"], ranks, cap)
            if found is None:
                sys.exit(f"The job on {ranks} processes failed.")
            print(f"{ranks} x {' '.join(overrides)}, to step {steps}: {[round(each) for each in found]} MB")
            largest = max(largest, *found)
        return largest, json.loads(Path(folder, "summary.json").read_text())["weights_sha256"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cap", type=float, default=3.0, help="in GB")
    options, overrides = parser.parse_known_args()
    cap, large = round(options.cap * 1e9), [*LARGE, *overrides]
    on_ranks, weights = measure(large, RANKS, cap)
    alone, expected = measure(large, 1)
    tiny_on_ranks, tiny_alone = (measure([*TINY, *overrides], ranks)[0] for ranks in (RANKS, 1))
    with TemporaryDirectory() as folder:
        fits = peaks([*large, "train.steps=2", f"out_dir={folder}"], 1, cap) is not None
    print(
        f"Over a tiny model's, the largest rank has {(on_ranks - tiny_on_ranks) / (alone - tiny_alone):.2f}"
    )
    print(f"of one process's peak. The weights are {'the same' if weights == expected else 'DIFFERENT'}.")
    print(f"Under the cap of {options.cap:g} GB, one process {'runs too' if fits else 'fails'}.")


if __name__ == "__main__":
    main()
