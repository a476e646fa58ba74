"""Each plot is drawn, and what it shows is read back from its artists."""

import re
import tempfile
from itertools import pairwise
from xml.etree import ElementTree

import answers
import matplotlib.pyplot as plt
import numpy as np
import pytest
import torch
from support import ROOT, python_with_torch
from torch import nn
from torch_support import Apply, Net, train

import analysis
import tracer
from analysis.plots import canvas

NAME = "<script>[bold]$x^$ $y$'; DROP\x1b"
SHOWN = NAME.replace("\x1b", "\\x1b")
TENSOR_PLOTS = ("histogram", "image")


@pytest.fixture(autouse=True)
def closed():
    yield
    plt.close("all")


@pytest.fixture(scope="module")
def made_up():
    with tempfile.TemporaryDirectory() as store:
        yield dict(
            wide=answers.generate(store, "r-wide", nodes=2000, steps=6),
            long=answers.generate(store, "r-long", nodes=22, steps=5000),
            ranks=answers.generate(store, "r-ranks", nodes=22, steps=20, ranks=3),
        )


@pytest.fixture
def record(finished):
    def record(model=None, steps=4, level=1_000_000, timing=True):
        torch.manual_seed(0)
        tracer.set_trace_level(level)
        tracer.set_node_timing(timing)
        train(model or Net(), steps)
        return finished()

    return record


def plot(run, name, node="Net.fc", **options):
    arguments = (node, 0) if name in TENSOR_PLOTS else ("lr",) if name == "scalars" else ()
    return getattr(run, f"plot_{name}")(*arguments, **options)


def words(ax):
    """The text of the drawn picture. A formula would come apart here, or fail to draw."""
    with plt.rc_context({"svg.fonttype": "none"}):
        ax.figure.savefig("plot.svg")
    return [text.text or "" for text in ElementTree.parse("plot.svg").iter("{http://www.w3.org/2000/svg}text")]


def rows_of(ax):
    return [label.get_text() for label in ax.get_yticklabels()]


def test_each_plot_draws_on_the_given_axes_and_names_stay_text(record):
    tracer.configure(histograms=1)
    run = record(tracer.watch(Net(), NAME))
    plots = (*answers.PLOTS, *TENSOR_PLOTS, "scalars", "updates", "exponents")
    assert {f"plot_{name}" for name in plots} == set(re.findall(r"plot_\w+", str(dir(run))))
    without_nodes = ("loss", "system", "ranks", "scalars", "exponents")
    for name in plots:
        ax = plt.figure(figsize=(12, 4)).add_subplot()
        assert plot(run, name, f"{NAME}.fc", ax=ax) is ax
        assert any(SHOWN in word for word in words(ax)) == (name not in without_nodes), name
        plt.close()
    assert SHOWN + ".fc" in words(run.plot_values(nodes=f"{NAME}.fc"))


@pytest.mark.parametrize("name", answers.PLOTS)
def test_2000_nodes_fit_in_the_picture(made_up, name):
    ax = plot(made_up["wide"], name)
    ax.figure.draw_without_rendering()
    drawn, page = ax.figure.get_tightbbox(), ax.figure.bbox_inches.padded(0.05)
    assert page.contains(*drawn.p0) and page.contains(*drawn.p1)
    labels = [label.get_window_extent() for label in ax.get_yticklabels()]
    assert len(ax.lines) <= 16 and not any(a.overlaps(b) for a, b in pairwise(labels))


def test_a_long_run_keeps_its_spike(made_up):
    run = made_up["long"]
    for ax in (run.plot_timing(), run.plot_values(), run.plot_loss()):
        steps, y = ax.lines[0].get_xydata().T
        assert len(steps) <= 500 and steps[y.argmax()] == 2500
    ax = run.plot_heatmap(top=3)
    cells, edges = ax.collections[0].get_array(), ax.collections[0].get_coordinates()[0, :, 0]
    row, column = np.unravel_index(cells.argmax(), cells.shape)
    assert cells.shape == (3, 200) and rows_of(ax)[row] == "Net.1.2" and edges[column] < 2500 < edges[column + 1]


def test_many_spikes_are_dots_and_none_is_lost(tmp_path):
    run = answers.generate(tmp_path, "r-busy", nodes=22, steps=200)
    (file,) = (tmp_path / "timings").rglob("*.parquet")
    rows = run.timings()
    rows.loc[rows.step % 10 == 5, "self_ns"] *= 10
    rows.to_parquet(file)
    ax = run.plot_timing(nodes="Net.0.0", phase="forward")
    assert (
        list(ax.collections[0].get_offsets()[:, 0]) == list(range(5, 200, 10)) and len(ax.lines[0].get_xdata()) == 180
    )


def test_depth_folds_the_nodes_under_it(made_up):
    run = made_up["ranks"]
    lines = {line.get_label(): line for line in run.plot_timing(depth=1, phase="backward", rank=0).lines}
    assert set(lines) == {"Net backward", "Net.0 backward", "Net.1 backward"}
    stored = run.timings(nodes="Net.0", phase="backward", rank=0).total_ns / 1e6
    assert list(lines["Net.0 backward"].get_ydata()) == pytest.approx(list(stored))
    ax = run.plot_gradient_flow(depth=1, steps=3)
    stored = [run.values(nodes=f"Net.{block}.*.weight", steps=3, phase="backward").rms.max() for block in (0, 1)]
    assert rows_of(ax) == ["Net.0", "Net.1"] and list(ax.lines[0].get_xdata()) == pytest.approx(stored)


def test_a_flame_s_bars_are_the_times_and_lie_under_their_caller(record):
    run = record()
    spans = [
        [(path.vertices[:, 0].min(), np.ptp(path.vertices[:, 0])) for path in bars.get_paths()]
        for bars in run.plot_flame(step=2).collections
    ]
    (backward,), (forward,), _, children = spans
    stored = run.timings(steps=2, phase="forward").set_index("node").total_ns / 1e6
    assert forward == pytest.approx((0, stored["Net"])) and backward[0] == pytest.approx(stored["Net"])
    assert [width for _, width in children] == pytest.approx(list(stored[["Net.fc", "Net.act", "Net.head"]]))


def test_gradient_flow_runs_from_the_input_and_marks_zeros(record):
    run = record(tracer.watch(nn.Sequential(nn.Linear(4, 4), Apply(torch.round), Net()), "Top"))
    ax = run.plot_gradient_flow()
    assert rows_of(ax) == ["Top.0", "Top.2.fc", "Top.2.head"]
    assert ax.lines[-1].get_label() == "exactly 0" and list(ax.lines[-1].get_ydata()) == [0]


def test_a_nan_and_its_alarm_are_marked(record):
    model, shifts = Net(), iter([9, 9, 0, 9])
    model.act = Apply(lambda x: (x + next(shifts)).sqrt())
    tracer.set_checked_mode(True)
    run = record(model)
    ax = run.plot_heatmap()
    _, nans, alarms = ax.collections
    row = rows_of(ax).index("Net.act")
    assert alarms.get_offsets().tolist() == [[2, row]] and list(~nans.get_array().mask[row]) == [0, 0, 1, 1]
    marks = {line.get_label(): line.get_xdata()[0] for line in run.plot_loss().lines}
    assert marks["alarm"] == marks["first NaN or Inf"] == 2


def test_ranks_stand_side_by_side(made_up):
    run = made_up["ranks"]
    ax = run.plot_ranks()
    assert rows_of(ax) == ["rank 0", "rank 1", "rank 2"]
    step_ms = run.steps(steps=slice(1, None), rank=1).duration_ns.mean() / 1e6
    assert sum(bars[1].get_width() for bars in ax.containers) == pytest.approx(step_ms)
    for ax in (None, plt.figure().add_axes((0.1, 0.1, 0.8, 0.8))):
        memory, cpu = run.plot_system(ax).figure.axes
        assert list(memory.lines[2].get_ydata()) == pytest.approx(list(run.system(rank=2).rss_bytes / 1e6))
        assert list(cpu.lines[2].get_ydata()) == pytest.approx(list(run.system(rank=2).cpu_percent))


def test_tensors_of_every_form(finished):
    spotted = torch.zeros(1000, 900)
    spotted[777, 3] = torch.nan
    tensors = dict(
        spotted=spotted,
        scalar=torch.tensor(3.0),
        flags=torch.ones(7, dtype=torch.bool),
        brain=torch.randn(70, 3, 5, 5).bfloat16(),
        complex=torch.randn(3, 3, dtype=torch.complex64),
        huge=torch.tensor([-1e308, 1e308], dtype=torch.float64),
        wide=torch.tensor([-3e38, 3e38]),
        lost=torch.full([2, 2], torch.inf),
        empty=torch.ones(0, 3),
    )
    tracer.set_trace_level(1_000_000)
    for name, tensor in tensors.items():
        tracer.watch(nn.Identity(), name)(tensor)
    run = finished()
    steps = dict(run.nodes()[["node", "step"]].to_numpy())
    for name, tensor in list(tensors.items())[:-1]:
        histogram, image = run.plot_histogram(name, steps[name]), run.plot_image(name, steps[name])
        assert sum(patch.get_data().values.sum() for patch in histogram.patches) == tensor.isfinite().sum()
        pixels = image.images[0].get_array()
        is_green = np.isclose(pixels[..., 1], 0xC9 / 255) & (pixels[..., 0] < 0.1)
        assert is_green.sum() == (~tensor.isfinite()).sum() and max(pixels.shape) <= 400
        assert all(name in " ".join(words(ax)) for ax in (histogram, image))
        plt.close("all")
    with pytest.raises(ValueError, match=r"no elements to plot: its shape is \[0, 3\]"):
        run.plot_image("empty", steps["empty"])


def test_a_difference_s_growth(record):
    torch.manual_seed(0)
    a = record(tracer.watch(Net(), NAME), level=1000)
    found = analysis.diff(a, record(tracer.watch(Net(), NAME), level=1000))
    ax = found.plot()
    assert list(ax.lines[0].get_ydata()) == list(found.growth.largest) and SHOWN in " ".join(words(ax))
    assert "Difference between the runs: none" in words(analysis.diff(a, a, rtol=0).plot())


def test_runs_that_lack_the_data_say_what_records_it(record, finished):
    level_1 = record(level=1, timing=False)
    tracer.set_trace_level(1000)
    tracer.step()
    empty = finished()
    advice = dict.fromkeys(["timing", "flame"], "set_node_timing")
    advice |= dict.fromkeys(["values", "heatmap", "gradient_flow"], r"set_trace_level\(1000\)")
    for run, more in ((level_1, dict.fromkeys(TENSOR_PLOTS, "level 1000000")), (empty, dict(loss="no finite loss"))):
        for name, message in (advice | more).items():
            with pytest.raises(analysis.NotFound, match=message):
                plot(run, name)
    assert not plt.get_fignums()
    assert len(level_1.plot_loss().lines[0].get_xdata()) == 4 and rows_of(level_1.plot_ranks()) == ["rank 0"]


def test_a_crashed_run_and_an_old_one_show_what_they_have():
    crash = """
import os, numpy, tracer
tracer.set_trace_level(1000), tracer.set_node_timing(True)
for step in range(3):
    tracer.step(), tracer.node(numpy.exp)(numpy.ones(2))
tracer.flush(), os._exit(1)
"""
    python_with_torch("-c", crash, status=1)
    for run in (analysis.open_run("traces"), analysis.open_run(ROOT / "tests/stored/format-1")):
        for name in ("timing", "values", "flame", "heatmap", "ranks"):
            assert plot(run, name).has_data(), name
        assert run.id in run._repr_html_()


@pytest.mark.parametrize(
    "name, options, message",
    [
        ("heatmap", dict(statistic="norm"), "statistic must be one of"),
        ("heatmap", dict(top=0), "top must be 1 or more"),
        ("timing", dict(depth=-1), "depth must be 0 or more"),
        ("gradient_flow", dict(depth=0.5), "depth must be 0 or more"),
        ("gradient_flow", dict(phase="forward"), "gradients are in the phase 'backward'"),
        ("flame", dict(step=99), "no timings with step=99"),
        ("values", dict(ax="rms"), "ax must be a matplotlib Axes"),
        ("loss", dict(nodes="Net"), "no node to filter by"),
    ],
)
def test_bad_arguments(made_up, name, options, message):
    with pytest.raises((TypeError, ValueError, analysis.NotFound), match=message):
        plot(made_up["ranks"], name, **options)


def test_gradient_flow_keeps_models_that_take_turns_apart(finished):
    tracer.set_trace_level(1000)
    maker, judge = (tracer.watch(nn.Sequential(*(nn.Linear(4, 4) for _ in range(3))), name) for name in "GD")
    for step in range(9):  # five evenly spaced steps would all be the judge's
        judge(maker(torch.ones(4)) if step % 2 else torch.ones(4)).sum().backward()
    run = finished()
    ax = run.plot_gradient_flow()
    assert rows_of(ax) == ["G.0", "G.1", "G.2", "D.0", "D.1", "D.2"] and ax.lines[0].get_label() == "steps 0 to 1"
    assert all(np.isfinite(line.get_xdata()).all() for line in ax.lines)
    for nodes, rows in {"D.1": ["D.1"], "G": ["G.0", "G.1", "G.2"], "*.2.bias": ["G.2", "D.2"]}.items():
        assert rows_of(run.plot_gradient_flow(nodes=nodes)) == rows


@pytest.fixture
def validated(finished):
    """Steps 3 and 4 validate, and step 6 has a NaN."""
    tracer.set_trace_level(1000)
    tracer.set_node_timing(True)
    model = Net()
    for step in range(8):
        with torch.set_grad_enabled(step not in (3, 4)):
            loss = model(torch.full((2, 4), torch.nan if step == 6 else 1.0)).sum()
        if loss.requires_grad:
            loss.backward()
    return finished()


def test_lines_mark_validation_and_the_first_nan(validated):
    for ax in (validated.plot_timing(), validated.plot_values()):
        assert [(band.get_x(), band.get_width()) for band in ax.patches] == [(2.5, 2)] and "not training" in words(ax)
    assert (ax.lines[-1].get_label(), ax.lines[-1].get_xdata()[0]) == ("first NaN", 6)
    assert not {"not training", "first NaN"} & set(words(validated.plot_values(steps=range(3))))


def test_a_filter_that_finds_nothing_is_not_blamed_on_the_settings(validated):
    for name, options, cause in [
        ("timing", dict(steps=range(90, 99)), "It has steps 0 to 7, on rank 0."),
        ("flame", dict(rank=2), "It has steps 0 to 7, on rank 0."),
        ("heatmap", dict(steps=3, phase="backward"), "None of those steps trains"),
        ("gradient_flow", dict(steps=3), "None of those steps trains"),
        ("loss", dict(steps=[3, 4]), "None of those steps trains"),
        ("timing", dict(nodes="Net.fc.weight"), "Only other nodes have timings"),
        ("gradient_flow", dict(nodes="Net.act"), "Only other nodes"),
    ]:
        with pytest.raises(analysis.NotFound, match=cause):
            plot(validated, name, **options)


def test_long_names_stay_distinct():
    names = [
        f"BertForSequenceClassification{model}.bert.encoder.layer.{layer}.intermediate.intermediate_act_fn"
        for model in ("", "@2")
        for layer in range(12)
    ]
    labels = set(map(canvas.shortened, [*names, "x" * 99]))
    assert len(labels) == 25 and max(map(len, labels)) <= 48
    assert "BertForS…@2…11.intermediate.intermediate_act_fn" in labels
