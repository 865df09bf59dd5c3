import csv
import io
import json
import math
import os
import subprocess
import sys
from html.parser import HTMLParser

import pytest
from markdown_it import MarkdownIt
from scipy import stats

from sg.reports.command import report
from sg.reports.figures import pictures
from sg.reports.files import page
from sg.reports.formats import latex, markdown, spreadsheet
from sg.reports.published import read_published
from sg.reports.report import build_report
from sg.reports.tables import tables
from sg.runs.migrations import latest_revision
from sg.sweeps.folder import SweepFolder
from sg.sweeps.grammar import spell


def result(test, val=1.0):
    return {"status": "finished", "steps": 20, "val_error": val, "test_error": test, "train_seconds": 2.0}


def write_run(folder, summary, config):
    """The summary's "record" goes to run.json."""
    summary = dict(summary)
    folder.path.mkdir(parents=True)
    folder.write_record({"config": config, "revision": latest_revision()} | summary.pop("record", {}))
    folder.write_summary(summary)
    for step in range(10, summary["steps"] + 1, 10):
        error = (summary.get("val_error") or 0) + 20 - step
        folder.append_metrics(
            {"step": step, "wall_seconds": step / 10, "val_error": error, "cut/a/cosine": 0.5}
        )


@pytest.fixture
def make_sweep(tmp_path):
    """Each trial is its point with its summary, which is None if it never started."""

    def make(trials, name="sweep", fixed=(), **manifest):
        folder, entries = SweepFolder(tmp_path / name), []
        folder.path.mkdir()
        for index, (point, summary) in enumerate(trials):
            command = ["python", "-m", "sg.sweep", "s.yaml", f"out_dir={folder.path}"]
            entries.append(
                {"folder": str(index), "seed": point.get("seed", 0), "overrides": fixed, "command": command}
                | {"point": {key: spell(value) for key, value in point.items()}}
            )
            if summary:
                write_run(folder.trial(str(index)), summary, {})
                folder.trial(str(index)).write_origins([{"commit": "abc123", "hardware": "A processor"}])
        content = {"format": 1, "revision": latest_revision(), "tune": [], "select": None, "trials": entries}
        (folder.path / "sweep.json").write_text(json.dumps(content | manifest))
        return folder.path

    return make


@pytest.fixture
def grid(make_sweep):
    return make_sweep(
        [
            *(
                ({"method": "a", "depth": 3, "seed": s}, result(e, val=e))
                for s, e in enumerate([1.0, 2.0, 6.0])
            ),
            ({"method": "b", "depth": 3, "seed": 0}, result(4.0)),
            ({"method": "b", "depth": 3, "seed": 1}, {"status": "interrupted", "steps": 5}),
            ({"method": "a", "depth": 4, "seed": 0}, None),
        ]
    )


def rows(*paths, **options):
    return tables(build_report(paths, metrics=["test_error"], **options))[0].rows


def test_mean_deviation_and_count_over_seeds(grid):
    assert rows(grid) == [
        ["a", "3", "3", "3.00 ± 2.65"],
        ["b", "3", "1 of 2", "4.00"],
        ["a", "4", "0 of 1", "not run"],
    ]
    first, second, third = csv.DictReader(io.StringIO(spreadsheet(build_report([grid]))))
    assert float(first["test_error_std"]) == pytest.approx(math.sqrt(7))
    assert (second["status"], second["test_error_std"], third["test_error_mean"]) == ("partial", "", "")


def test_columns_with_published_values(grid, tmp_path):
    file = tmp_path / "published.yaml"
    file.write_text(
        "source: S\nvalues:\n- {method: a, depth: 3, value: 1.8}\n- {method: b, depth: 5, value: 9}"
    )
    assert rows(grid, columns="method", published=read_published(file)) == [
        ["3", "3.00 ± 2.65 (n=3)", "1.8", "4.00 (n=1 of 2)", "-"],
        ["4", "not run", "-", "not run", "-"],
        ["5", "not run", "-", "not run", "9"],
    ]


def test_a_seed_that_is_not_finite_is_not_dropped(make_sweep):
    assert rows(make_sweep([({"seed": 0}, result(1.0)), ({"seed": 1}, result(math.inf))])) == [
        ["2", "not finite"]
    ]


def test_selection_follows_the_mean_validation_score_of_complete_values(make_sweep):
    scores = {1: [(0.0, 9.0), (0.0, 1.0)], 2: [(7.0, 4.0), (7.0, 4.0)], 3: [(0.0, 0.1), None]}
    trials = [
        ({"lr": rate, "seed": seed}, score and result(*score))
        for rate, seeds in scores.items()
        for seed, score in enumerate(seeds)
    ]
    path = make_sweep(trials, tune=["lr"])
    assert rows(path) == [["2", "2", "7.00 ± 0.00"]]
    assert rows(path, criterion="max:val_error")[0][0] == "1"
    assert len(rows(path, every_value=True)) == 3


def test_runs_with_other_settings_are_never_averaged(make_sweep, tmp_path):
    short = make_sweep([({"seed": 0}, result(1.0))], "short", ["train.steps=2"])
    long = make_sweep([({"seed": 1}, result(3.0))], "long", ["train.steps=9"])
    assert rows(short, long, short) == [["2", "1", "1.00"], ["9", "1", "3.00"]]

    for name, (method, seed) in enumerate([("DNI", 0), ("DNI", 1), ("Local", 0)]):
        config = {"seed": seed, "out_dir": str(name), "method": {"_target_": f"sg.{method}", method: 1}}
        write_run(SweepFolder(tmp_path).trial(str(name)), result(float(name)), config)
    assert rows(tmp_path / "trials") == [["dni", "2", "0.500 ± 0.707"], ["local", "1", "2.00"]]


def recorded(test, config=None, data="aaaaaaaa", **summary):
    versions = {"sg": "9.9", "torch": "2.0"}
    record = {"config": config or {"optim": {"lr": 1}}, "data_fingerprint": data, "versions": versions}
    return result(test) | summary | {"record": record}


@pytest.mark.parametrize(
    ("first", "second", "labels"),
    [
        ({}, {"config": {"optim": {"lr": 2}}}, ["1", "2"]),
        ({}, {"data": "bbbbbbbb"}, ["aaaaaaaa", "bbbbbbbb"]),
        ({"engine": {"model_parameters": 5}}, {"engine": {"model_parameters": 6}}, ["5", "6"]),
        ({}, {"best_step": 10}, ["last step", "best step"]),
        (*({"best_step": 10, "config": {"train": {"eval_every": n}}} for n in (5, 10)), ["5", "10"]),
    ],
)
def test_seeds_that_were_trained_or_scored_otherwise_get_their_own_row(make_sweep, first, second, labels):
    trials = [recorded(1.0, **first), recorded(3.0, **second), recorded(5.0, **second), None]
    path = make_sweep([({"seed": seed}, summary) for seed, summary in enumerate(trials)])
    assert rows(path) == [[labels[0], "1", "1.00"], [labels[1], "2 of 3", "4.00 ± 1.41"]]


def test_single_runs_on_other_data_are_not_averaged(tmp_path):
    for seed, data in enumerate(["aaaaaaaa", "aaaaaaaa", "bbbbbbbb"]):
        write_run(SweepFolder(tmp_path).trial(str(seed)), recorded(1.0, {"seed": seed}, data), {})
    assert [row[:2] for row in rows(tmp_path / "trials")] == [["aaaaaaaa", "2"], ["bbbbbbbb", "1"]]


def test_rows_say_when_the_data_changed_between_them(make_sweep):
    path = make_sweep([({"method": "a"}, recorded(1.0)), ({"method": "b"}, recorded(2.0, data="bbbbbbbb"))])
    assert [row[:2] for row in rows(path)] == [["a", "aaaaaaaa"], ["b", "bbbbbbbb"]]


def test_the_machine_that_got_a_trial_makes_no_row(make_sweep):
    configs = [{"device": f"cuda:{i}", "train": {"kernels": k}} for i, k in enumerate(["default", "onednn"])]
    assert len(rows(make_sweep([({"seed": i}, recorded(1.0, each)) for i, each in enumerate(configs)]))) == 1


def test_paths_that_end_alike_are_told_apart(make_sweep):
    path = make_sweep([({"data.path": f"/home/me/{name}/t.npz"}, result(1.0)) for name in "ab"])
    assert [row[0] for row in rows(path)] == [".../a/t.npz", ".../b/t.npz"]


def test_runs_that_stopped_early_share_their_row(make_sweep):
    config = {"train": {"steps": 30}}
    ends = [(10, 10), (20, 10), (30, 30)]
    path = make_sweep(
        [
            ({"seed": s}, recorded(2.0, config, steps=end, best_step=best))
            for s, (end, best) in enumerate(ends)
        ]
    )
    built = build_report([path])
    [table] = tables(built)
    assert dict(zip(table.header, *table.rows, strict=True))["Best step"] == "16.7 ± 11.5"
    assert dict(built.facts)["Steps"] == "at most 30; 2 of 3 runs stopped early, after 10 to 20"
    assert "best validation step" in dict(built.facts)["Scores"]
    assert "first seed stopped" in next(p for p in pictures(built) if p.name == "validation-steps").caption


@pytest.fixture
def paired(make_sweep):
    errors = {
        ("a", 3): {0: 10.0, 1: 20.0, 2: 30.0, 3: 90.0},
        ("b", 3): {2: 36.0, 1: 22.0, 0: 11.0, 4: 0.0},
        ("a", 4): {0: 5.0},
        ("b", 4): {0: 4.0},
        ("b", 5): {0: 1.0},
    }
    return make_sweep(
        [
            ({"method": method, "model.layers": layers, "seed": seed}, result(error))
            for (method, layers), seeds in errors.items()
            for seed, error in seeds.items()
        ]
    )


def test_differences_are_paired_by_seed_and_by_the_other_keys(paired):
    built = build_report([paired], metrics=["test_error"], baseline=["a"])
    assert tables(built)[1].rows == [
        ["b", "3", "3", "+3.00 [-3.57, +9.57]"],
        ["b", "4", "1", "-1.00"],
        ["b", "5", "no baseline", "-"],
    ]
    interval = stats.ttest_rel([11, 22, 36], [10, 20, 30]).confidence_interval()
    row = list(csv.DictReader(io.StringIO(spreadsheet(built))))[1]
    assert [float(row[f"test_error_difference_{end}"]) for end in ("low", "high")] == pytest.approx(interval)
    [axes] = next(each for each in pictures(built) if each.name == "differences").figure.axes
    assert axes.containers[0].lines[2][0].get_segments()[0][:, 1] == pytest.approx(interval)


def test_any_number_of_the_summary_can_be_shown(make_sweep):
    summary = result(1.0) | {"engine": {"helper_parameters": 23376, "executor": {"graph_steps": 7}}}
    path = make_sweep([({"seed": seed}, summary) for seed in (0, 1)])
    [table] = tables(build_report([path], metrics=["predictor_parameters", "engine.executor.graph_steps"]))
    assert (table.header[1], table.rows) == ("Predictor parameters", [["2", "23,376", "7"]])


def test_panels_share_their_axes_and_lines_differ_in_grey(make_sweep):
    path = make_sweep(
        [
            ({"method": f"m{method}", "model.layers": layers}, result(1.0, val=100.0**layers))
            for method in range(12)
            for layers in (1, 2)
        ]
    )
    figures = {picture.name: picture.figure for picture in pictures(build_report([path]))}
    left, right = figures["validation-steps"].axes
    assert left.get_ylim() == right.get_ylim() and left.get_ylim()[1] > 10_000
    assert len({(line.get_marker(), str(line._unscaled_dash_pattern)) for line in left.lines}) == 12
    assert (left.get_title(), figures["scores"].axes[0].get_xlabel()) == ("Layers: 1", "Layers")


def test_the_page_names_the_data_the_model_the_optimiser_and_the_version(make_sweep):
    def config(rate):
        return {
            "data": {"_target_": "sg.data.npz", "path": "/home/me/t.npz", "root": "/home/me"},
            "model": {"_target_": "mine.Net", "width": 8},
            "optim": {"_target_": "torch.optim.SGD", "_partial_": True, "lr": rate},
        }

    trials = [({"optim.lr": rate}, recorded(1.0, config(rate), val_error=rate)) for rate in (0.1, 0.2)]
    text = page(build_report([make_sweep(trials, tune=["optim.lr"])]), [])
    for fact in ("npz (path=.../t.npz)", "mine.Net (width=8)", "SGD (lr=0.1)", "sg 9.9"):
        assert fact in text


class Cells(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.texts = []
        self.feed(html)

    def handle_data(self, data):
        if self.lasttag == "td" and data.strip():
            self.texts.append(data)


def test_a_label_stays_text(make_sweep):
    name = r"=1+1 <b>x</b> | *a* _b_ [c](d) &amp; $\e{f}$ 5% `g`"
    built = build_report([make_sweep([({"variant": name}, result(1.0)), ({"variant": "b"}, result(2.0))])])
    assert Cells(page(built, [])).texts[0] == name
    assert Cells(MarkdownIt().enable("table").render(markdown(built))).texts[0] == name
    assert list(csv.reader(io.StringIO(spreadsheet(built))))[1][0] == f"'{name}"
    assert r"\_b\_ {[}c{]}(d) \&amp; \$\textbackslash{}e\{f\}\$ 5\%" in latex(built)
    next(pictures(built)).figure.draw_without_rendering()  # as mathematics, \e would raise


def test_curves_are_means_over_seeds(grid):
    figures = {picture.name: picture.figure for picture in pictures(build_report([grid]))}
    assert figures["validation-steps"].axes[0].lines[0].get_xydata().tolist() == [[10, 13], [20, 3]]
    assert figures["validation-time"].axes[0].lines[0].get_xydata().tolist() == [[1, 13], [2, 3]]
    assert [axes.get_title() for axes in figures["sg-cosine"].axes] == ["a", "b"]


def test_files_need_no_torch_and_carry_their_origin_without_paths(make_sweep, tmp_path):
    path, out = make_sweep([({"seed": 5}, result(1.0))]), tmp_path / "out"
    code = "import runpy, sys; sys.modules['torch'] = None; runpy.run_module('sg.report', None, '__main__')"
    ascii_only = os.environ | {"PYTHONIOENCODING": "ascii"}
    subprocess.run([sys.executable, "-c", code, path, "--out", out], env=ascii_only, check=True)
    for suffix in ("md", "csv", "tex", "html"):
        text = (out / f"report.{suffix}").read_text(encoding="utf-8")
        assert all(fact in text for fact in ("sg.sweep s.yaml", "abc123", "A processor"))
    assert (
        (out / "report.html").read_text(encoding="utf-8").count("data:image/png")
        == len(list(out.glob("*.pdf")))
        == 3
    )
    assert not any(str(tmp_path).encode() in file.read_bytes() for file in out.iterdir())


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--columns", "metod"], "Did you mean: method"),
        (["--metrics", "test_eror"], "Did you mean: test_error"),
        (["--published", "comma.yaml"], "decimal point"),
        (["--baseline", "method=aa"], "Did you mean: a"),
        (["--baseline", "depth=4", "--baseline", "b"], "No other row agrees"),
        (["nowhere"], "no folder 'nowhere'"),
    ],
)
def test_a_mistake_is_named(grid, tmp_path, monkeypatch, capsys, arguments, message):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "comma.yaml").write_text("source: S\nvalues: [{method: a, value: 1,8}]")
    assert report([str(grid), *arguments]) == 2
    assert message in capsys.readouterr().err


def test_a_curriculums_level_is_shown_by_default(make_sweep):
    sweep = make_sweep([({"seed": 0}, result(1.0) | {"solved_length": 7})])
    assert build_report([sweep]).metrics == ["val_error", "test_error", "solved_length", "train_seconds"]
