"""The heat map, the ranks, the metrics, the zoom and the comparison of runs, read in a browser."""

import time
from pathlib import Path

import numpy as np
import pytest
import torch
from pages import HOSTILE, drawn, row, shown_times
from playwright.sync_api import expect
from support import NUMPY_PROGRAM, collector, start_python, wait_until, write_script
from torch import nn
from torch_support import Apply, Net, batch, train

import analysis
import tracer
from analysis.overview import Overview
from analysis.report import pages
from analysis.source import Source


def show(page, run, hash=""):
    Path("report.html").write_bytes(pages.report(run))
    page.goto(Path("report.html").absolute().as_uri() + hash)
    page.wait_for_selector("main[aria-busy=false]")


def chart(page, title):
    return page.locator("figure", has=page.locator("figcaption b", has_text=title)).locator(".js-plotly-plot")


def cell(page, column, columns, layer, layers):
    """Where a cell of the heat map is."""
    box = page.locator("#heat-cells").bounding_box()
    return dict(x=box["width"] * (column + 0.5) / columns, y=box["height"] * (layer + 0.5) / layers)


def test_the_heat_map_shows_which_layers_lost_their_gradient_and_when(page, finished):
    tracer.set_trace_level(1000)
    tracer.set_node_timing(True)
    factor = torch.ones(())
    model = nn.Sequential(nn.Linear(4, 4), Apply(lambda x: x.detach() + (x - x.detach()) * factor), nn.Linear(4, 2))
    train(model, 10)
    factor.fill_(1e-6)
    train(model, 10)
    show(page, run := finished())
    assert page.locator("#heat-choice option").all_inner_texts() == [
        "Gradient size",
        "Output size",
        "Update ratio",
        "Time",
    ]
    assert page.locator("#heat-layers span").all_inner_texts() == [f"Sequential.{at}" for at in range(3)]
    canvas = page.locator("#heat-cells")
    greens = canvas.evaluate(
        "c => [...c.getContext('2d').getImageData(0, 0, 20, 3).data.filter((_, at) => at % 4 == 1)]"
    )
    assert (np.reshape(greens, (3, 20)) < 80).tolist() == [[False] * 10 + [True] * 10, [False] * 20, [False] * 20]

    canvas.hover(position=cell(page, 12, 20, 0, 3))
    name, _, value = page.locator("#heat-cell").inner_text().partition(": ")
    assert name == "Sequential.0, step 12"
    assert float(value) == pytest.approx(run.values(nodes="Sequential.0", phase="backward").rms[12], rel=0.06)
    canvas.click(position=cell(page, 12, 20, 0, 3))
    expect(page.locator("#detail h3")).to_have_text("Sequential.0")
    expect(page.locator("#detail figcaption").first).to_contain_text("step 12")
    assert page.url.endswith("#node=Sequential.0&step=12")


def test_the_zoom_fits_the_y_axis_lasts_and_is_in_the_link(page, finished):
    tracer.set_trace_level(1000)
    first, second = (tracer.node(name=name)(np.array) for name in "ab")
    for step in range(100):
        second(first([9.0 if step == 5 else 1 + step / 1000]))
    show(page, finished())
    output = chart(page, "Output")
    assert output.evaluate("chart => chart.layout.yaxis.range[1]") > 9
    output.scroll_into_view_if_needed()
    box = output.bounding_box()
    page.mouse.move(box["x"] + 0.5 * box["width"], middle := box["y"] + box["height"] / 2)
    page.mouse.down()
    page.mouse.move(box["x"] + 0.8 * box["width"], middle, steps=3)
    page.mouse.up()
    wait_until(lambda: output.evaluate("chart => chart.layout.yaxis.range[1]") < 1.2)
    zoom = output.evaluate("chart => chart.layout.xaxis.range")
    row(page, "b").click()
    page.reload()
    expect(page.locator("#detail h3")).to_have_text("b")
    assert chart(page, "Output").evaluate("chart => chart.layout.xaxis.range") == zoom and 30 < zoom[0] < zoom[1] < 90


def test_a_missing_node_a_mask_and_the_slowest_list(page, finished):
    tracer.set_trace_level(1000)
    tracer.set_node_timing(True)
    mask = Apply(lambda x: x.masked_fill(torch.tensor([True, False]), -torch.inf))
    model = nn.Sequential(Net(), mask, nn.Softmax(1))
    train(tracer.watch(model, name := "a_very_long_name_" * 8), 3)
    show(page, run := finished(), f"#node={HOSTILE[1]}")
    expect(page.get_by_role("status")).to_have_text(f"This run has no node “{HOSTILE[1]}”.")

    row(page, f"{name}.1").click()
    expect(page.get_by_role("status")).to_be_hidden()
    expect(page.locator("#detail")).to_contain_text("Inf that does no harm")
    assert "NaN or Inf" not in page.locator("main").inner_text()

    page.get_by_role("button", name="Slowest").click()
    slowest = shown_times(run).iloc[0]
    expect(row(page, slowest.node)).to_contain_text(f"{slowest.share:.1%}")
    assert row(page, slowest.node).locator(".name").evaluate("name => name.scrollWidth <= name.clientWidth")


def test_scalars_updates_costs_and_histograms(page, finished):
    tracer.configure(histograms=1)
    tracer.set_trace_level(1000)
    tracer.set_node_costs(True)
    model = Net()
    for step in range(3):
        train(model)
        tracer.log({HOSTILE[1]: step})
    show(page, run := finished(), "#node=Net.fc.weight")
    expect(page.locator("#outcome")).to_have_text("completed")
    assert drawn(page, HOSTILE[1], "median") == {0: 0, 1: 1, 2: 2} and drawn(page, "lr", "median")[2] == 0.01
    assert drawn(page, "Update ratio", "ratio") == pytest.approx(
        dict(run.updates(nodes="Net.fc.weight").ratio), rel=1e-3
    )
    assert 0.06 < drawn(page, "Sizes of the values", "forward")[0] < 0.5
    expect(page.locator("#detail")).to_contain_text("would round to 0")
    page.locator("#cost-table").get_by_text("Net.act").click()
    expect(page.locator("#detail")).to_contain_text("160 B")
    assert page.locator("img").count() == 0


def test_the_parts_of_a_step_show_a_wait_for_data(page, finished):
    tracer.set_node_timing(True)
    train(Net(), 4, inputs=lambda: time.sleep(0.1) or batch())
    show(page, run := finished())
    share = Overview(Source(run.dir, run.id)).step_part_rows()[0][1]
    waiting = page.locator("#step-parts tr", has_text="Waiting for data")
    expect(waiting).to_contain_text(f"{share:.1%}")
    assert share > 0.5


def test_each_rank_by_itself(page, finished, shared_daemon):
    program = """
        tracer.set_trace_level(1000)
        rank = int(os.environ["RANK"])
        for step in range(3):
            layer(np.array([50.0 if rank == 2 else step + rank / 100]))
            tracer.session.current.core.steps.at_backward().add_loss(10.0 if rank == 2 else 1 + rank / 100)
    """
    script = write_script(".", NUMPY_PROGRAM, program)
    jobs = [start_python(script, env=dict(TRACER_RUN_ID="views", RANK=str(rank))) for rank in range(4)]
    assert [job.communicate(timeout=120) and job.returncode for job in jobs] == [0] * 4
    show(page, analysis.open_run(shared_daemon.store, "views"))
    assert drawn(page, "Loss of each rank", "rank 2 (stands out)") == {0: 10, 1: 10, 2: 10}
    assert drawn(page, "Loss of each rank", "rank 1")[0] == 1.01
    expect(page.locator(".tiles")).to_contain_text("Loss, mean of the ranks3.26 → 3.26")
    page.get_by_role("button", name="By rank").click()
    expect(page.locator("#detail")).to_contain_text("Output rms of each rank")
    assert drawn(page, "Output rms of each rank", "rank 2 (stands out)")[1] == 51
    assert drawn(page, "Output rms of each rank", "rank 3")[1] == 2.03


def test_runs_are_compared(page, finished):
    runs = []
    for name, rate in [(HOSTILE[1], 0.01), ("faster", 0.1), ("same", 0.01)]:
        torch.manual_seed(0)
        tracer.configure(run=name)
        tracer.set_trace_level(1000)
        train(model := Net(), 3 + (name == "faster"), torch.optim.SGD(model.parameters(), rate))
        runs.append(finished())
    collector(
        "report", runs[0].id, "--compare", "faster", "--compare", "same", "--dir", runs[0].dir, "-o", "three.html"
    )
    page.goto(Path("three.html").absolute().as_uri())
    expect(page.locator("figcaption").first).to_contain_text(HOSTILE[1])
    assert drawn(page, "Loss", "run 2") == pytest.approx(dict(enumerate(runs[1].steps().loss, 1)), rel=1e-3)
    expect(page.locator("#setup")).to_contain_text("training steps343")
    assert "NaN" not in page.locator("figcaption").first.inner_text()
    expect(page.locator("#differences pre").first).to_contain_text("first difference: step 1, forward, Net.fc.weight")
    expect(page.locator("#differences pre").last).to_contain_text("no difference")
    assert page.locator("img").count() == 0


def test_a_constant_rate_is_not_drawn_as_0_and_a_comparison_marks_nan(page, finished):
    runs = []
    for factor in (1, float("nan")):
        tracer.set_trace_level(0)
        train(model := Net(), 3, torch.optim.SGD(model.parameters(), 0.01), loss=lambda y, k=factor: y.sum() * k)
        runs.append(finished())
    collector("report", runs[0].id, "--compare", runs[1].id, "--dir", runs[0].dir, "-o", "two.html")
    page.goto(Path("two.html").absolute().as_uri())
    expect(page.locator("figcaption").first).to_contain_text("NaN or Inf")
    chart = page.locator('figure[data-key^="lr of"] .chart')
    assert chart.evaluate("chart => chart._fullLayout.yaxis.range") == [0, 0.02]
