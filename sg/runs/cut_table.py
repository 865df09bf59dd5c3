"""The table that `python -m sg.cuts` prints."""

from dataclasses import replace

from sg.partition import survey
from sg.runs.assembly import build_data, build_model, training_batches
from sg.runs.config import Config


def cut_table(config: Config) -> str:
    data = build_data(config)
    x, _ = next(training_batches(replace(config, device="cpu"), data, 0))
    rows = [("after", "output", "cost up to it", "also crosses the cut")]
    for candidate in survey(build_model(config, data), x):
        shapes = ", ".join("x".join(map(str, shape)) for shape in candidate.shapes)
        rows.append((candidate.name, shapes, f"{candidate.cost_share:.1%}", "; ".join(candidate.crossings)))
    names, shapes_width = (max(len(row[column]) for row in rows) for column in (0, 1))
    return "\n".join(
        f"{name:<{names}}  {shapes:<{shapes_width}}  {cost:>13}  {crossings}".rstrip()
        for name, shapes, cost, crossings in rows
    )
