import json
import time

import pytest
import torch
from torch import nn

import sg
from sg import methods
from sg.engine.executors import Distributed
from sg.engine.executors.distributed.simulated_link import SimulatedLink
from sg.engine.executors.distributed.statistics import hiding_delay
from tests.networks import batches, engine_for

DATA = batches(3, size=100, dtype=torch.float32)
ACTIVATION, LABELS = 100 * 250 * 4, 100 * 8


def over_a_link(rank, folder, codec):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(5, 250), nn.Linear(250, 250), nn.Linear(250, 4))
    executor = Distributed(link={"latency_ms": 10, "megabits": 40})
    with engine_for(model, DATA, methods.Backprop(), executor=executor, codec=codec, trace=True) as engine:
        began = time.perf_counter()
        metrics = engine.run(DATA)
        seconds = time.perf_counter() - began
        advice = executor.suggest_delay() if rank == 0 else None
    assert metrics == engine_for(model, DATA, methods.Backprop(), codec=codec).run(DATA)
    if rank == 0 and codec is None:
        engine.timeline.save(folder)
    return seconds, executor.statistics, advice


def test_a_simulated_link_takes_its_time_and_the_ranks_count_their_bytes(trio, tmp_path):
    (seconds, ranks, advice), *_ = trio.call(over_a_link, tmp_path, None)
    one_way = 0.010 + 8 * ACTIVATION / 40e6
    assert seconds >= 3 * 4 * one_way and advice["round_trip_ms"] >= 2e3 * one_way
    assert advice["suggested_delay"] == hiding_delay(advice["round_trip_ms"], ranks) > 1
    sent = [ACTIVATION + LABELS, 2 * ACTIVATION + LABELS, ACTIVATION]
    assert [(each["bytes_sent"] / 3, each["transfers"]) for each in ranks] == list(
        zip(sent, (3, 6, 3), strict=True)
    )
    assert all(0 < each["busy_share"] < 0.8 and each["peak_memory_mb"] > 50 for each in ranks)
    assert json.loads((tmp_path / "trace.json").read_text())["otherData"]["ranks"] == ranks
    (_, ranks, _), *_ = trio.call(over_a_link, tmp_path, "int8")
    assert ranks[2]["bytes_sent"] / 3 == ACTIVATION / 4 + 100 * 4


def test_packets_queue_for_the_bandwidth_and_share_the_latency():
    link = SimulatedLink(latency_ms=50, megabits=8)
    arrivals = [link.arrival(posted, 100_000) for posted in (0.0, 0.0, 1.0)]
    assert arrivals == pytest.approx([0.15, 0.25, 1.15])


def test_the_suggested_delay_fills_the_round_trip_with_the_slowest_ranks_steps():
    assert hiding_delay(100, [{"busy_ms_per_step": 5}, {"busy_ms_per_step": 30}]) == 5


@pytest.mark.parametrize(
    "link", [{"latency": 5}, {"latency_ms": -1}, {"megabits": 0}, {"megabits": "fast"}, 50]
)
def test_an_absurd_link_is_refused(link):
    with pytest.raises(sg.UsageError, match=r"executor\.link"):
        SimulatedLink.from_settings(link, 60)
