"""How the runs of a report were made: what a reader needs to repeat them."""

import shlex
from collections import defaultdict
from collections.abc import Iterable

from sg.reports.sources import Run
from sg.sweeps.grammar import plain, spell
from sg.sweeps.origin import without_paths
from sg.sweeps.trials import shapes_results

Facts = list[tuple[str, str]]
_SECTIONS = {
    "Data": "data",
    "Model": "model",
    "Optimiser": "optim",
    "Learning-rate schedule": "lr_schedule",
    "Training": "train",
}
# Several values of these say nothing that the other facts do not.
_LEFT_OUT = ("_target_", "_partial_", "mirror", "timeout", "num_workers", "steps")


def facts_of(runs: list[Run], shown: list[Run]) -> Facts:
    """`shown` are the runs that are left once tuned values have been selected."""
    finished = [run for run in runs if run.finished]
    origins = [origin for run in finished for origin in run.folder.origins()]
    commands = distinct(shlex.join(map(without_paths, run.command)) for run in runs if run.command)
    unrecorded = ["not recorded for single runs"] if any(not run.folder.origins() for run in finished) else []
    scored = [run for run in shown if run.finished]
    versions = [run.record["versions"] for run in finished if "versions" in run.record]
    facts = [
        *(("Command", command) for command in commands),
        *((name, _section(scored, section)) for name, section in _SECTIONS.items()),
        ("Runs", f"{len(finished)} of {len(runs)} finished"),
        ("Seeds", ", ".join(map(str, sorted({run.seed for run in runs})))),
        ("Steps", _steps(scored)),
        ("Scores", _scored_at(scored)),
        ("Version", "; ".join(distinct(f"sg {each['sg']}, PyTorch {each['torch']}" for each in versions))),
        ("Commit", "; ".join(distinct(origin["commit"] for origin in origins) + unrecorded)),
        ("Hardware", "; ".join(distinct(origin["hardware"] for origin in origins) + unrecorded)),
    ]
    return [(name, text) for name, text in facts if text]


def distinct(items: Iterable[str]) -> list[str]:
    return list(dict.fromkeys(items))


def _section(runs: list[Run], section: str) -> str:
    """As `FCN (layers=3 or 4, width=256)`, for each `_target_`."""
    arguments: dict[str, dict[str, list[str]]] = defaultdict(lambda: defaultdict(list))
    for config in (run.config for run in runs):
        target = str(config.get(f"{section}._target_", ""))
        of_target = arguments[target.rpartition(".")[2] if target.startswith(("sg.", "torch.")) else target]
        for key, value in config.items():
            name = key.removeprefix(f"{section}.")
            if name != key and name not in _LEFT_OUT and shapes_results(key):
                of_target[name].append(without_paths(plain(spell(value))))
    texts = []
    for target, values in arguments.items():
        listed = ", ".join(
            f"{name}={' or '.join(distinct(each))}" for name, each in values.items() if set(each) != {"null"}
        )
        texts.append(f"{target} ({listed})" if target and listed else target or listed)
    return "; ".join(filter(None, texts))


def _steps(runs: list[Run]) -> str:
    allowed = [run.config.get("train.steps", run.summary["steps"]) for run in runs]
    text = ", ".join(f"{steps:,}" for steps in sorted(set(allowed)))
    early = [
        run.summary["steps"] for run, limit in zip(runs, allowed, strict=True) if run.summary["steps"] < limit
    ]
    if not early:
        return text
    span = " to ".join(distinct(f"{steps:,}" for steps in (min(early), max(early))))
    return f"at most {text}; {len(early)} of {len(runs)} runs stopped early, after {span}"


def _scored_at(runs: list[Run]) -> str:
    best = sum("best_step" in run.summary for run in runs)
    if 0 < best < len(runs):
        return f"at the best validation step for {best} runs, and at the last step for {len(runs) - best}"
    return "at each run's best validation step" if best else "at the last step" if runs else ""
