import json
from types import SimpleNamespace

import pytest
import torch

from sg import methods
from sg.bench import main
from sg.benchmark import contenders, suite
from sg.benchmark.resources import close_and_measure_graphs, peak_bytes, step_operations
from sg.benchmark.workload import EngineTrainer, Workload

CPU = torch.device("cpu")


def test_the_command_times_every_contender_and_writes_both_files(tmp_path):
    main(["fcn", "--batch", "4", "--seconds", "0.01", "--out", str(tmp_path)])
    (case,) = json.loads((tmp_path / "bench.json").read_text())["cases"]
    assert {"sg.Engine", "sg.train", "sg.decouple", "plain DNI", "backprop, tuned"} <= set(case["results"])
    assert all(len(result["rounds_ms"]) == 5 for result in case["results"].values())
    assert "Check against the reference: passed" in (tmp_path / "bench.md").read_text()


def test_the_check_fails_a_path_that_gives_other_numbers(monkeypatch):
    monkeypatch.setattr(contenders, "engine_options", lambda device: {"wrong": {"method": methods.Frozen()}})
    assert not contenders.checks(Workload("fcn-8", 16, CPU))["wrong"]["passed"]


def test_operations_are_those_of_the_matrix_products():
    # Forward, weight gradient and input gradient; the first layer and the predictors need no input gradient.
    products = 2 * 784 * 256 + 3 * (2 * 256 * 256 + 256 * 10) + 2 * 3 * 256 * 256
    assert step_operations(Workload("fcn", 8, CPU)) == 2 * 8 * products


def test_an_unknown_case_is_refused(capsys):
    with pytest.raises(SystemExit):
        main(["fnc"])
    assert "Did you mean: fcn" in capsys.readouterr().err


@pytest.mark.parametrize(("deadline", "cases_run"), [(1000, 6), (100, 6), (45, 2)])
def test_the_benchmark_ends_by_its_deadline(deadline, cases_run, monkeypatch):
    clock, shares = [0.0], []

    def entry(name, size, device, seconds, rate):
        clock[0] += 10 + seconds
        shares.append(seconds)

    monkeypatch.setattr(suite, "monotonic", lambda: clock[0])
    monkeypatch.setattr(suite, "_entry", entry)
    monkeypatch.setattr(suite.gc, "collect", lambda: 0)
    list(suite._entries([("fcn", 4)] * 6, CPU, 120, 1.0, deadline))
    assert clock[0] <= deadline and len(shares) >= cases_run
    assert (shares == [20] * 6) == (deadline == 1000)


def test_an_engines_memory_includes_the_pools_of_its_own_graphs(monkeypatch):
    sizes = {(0, 0): 1, (0, 7): 20, (0, 8): 300}
    monkeypatch.setattr(
        torch.cuda,
        "memory_snapshot",
        lambda: [{"segment_pool_id": pool, "total_size": size} for pool, size in sizes.items()],
    )
    engine = SimpleNamespace(
        device=torch.device("cuda"), close=lambda: [sizes.pop((0, 0)), sizes.pop((0, 8))]
    )
    assert close_and_measure_graphs(engine) == 300


def activation_bytes(**options):
    """The part of the peak that grows with the batch."""
    peaks = []
    for size in (512, 768):
        workload = Workload("deep", size, CPU)
        trainer = EngineTrainer(
            workload.engine(executor="serial", kernels="default", **options), workload.batches()
        )
        trainer(1)
        peaks.append(peak_bytes(trainer, CPU, steps=2))
    return (peaks[1] - peaks[0]) / 256


def test_sixteen_serial_stages_hold_a_quarter_of_backprops_activations():
    backprop = activation_bytes(after=[], method=methods.Backprop())
    assert backprop > 30 * 256 * 4
    assert 0 < activation_bytes() <= backprop / 4


@pytest.mark.parametrize("name", ["recurrent-text", "recipe", "vit"])
def test_each_contender_of_a_comparison_trains(name):
    for trainer in suite.EXTRAS[name][2](Workload("fcn", 2, CPU)).values():
        trainer(1)
        assert not isinstance(trainer, EngineTrainer) or trainer.engine.step == 1
