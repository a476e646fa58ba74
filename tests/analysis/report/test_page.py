"""`collector report`, read in a browser."""

import json
import runpy
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from pages import HOSTILE, drawn, row, shown_nodes, shown_times
from playwright.sync_api import expect
from support import NUMPY_PROGRAM, ROOT, collector, python, start_python, wait_until, write_script

import analysis
import tracer
from analysis.report import contents, pages, series
from tracer.protocol import paths


def show(page, run):
    Path("report.html").write_bytes(pages.report(run))
    page.goto(Path("report.html").absolute().as_uri())


def step_ranges(charts):
    return set(map(tuple, charts.evaluate_all("charts => charts.map(chart => chart.layout.xaxis.range)")))


def test_an_alarm_leads_to_its_node_and_history(page, finished):
    tracer.set_trace_level(1000)
    tracer.set_node_timing(True)
    tracer.set_checked_mode(True)
    runpy.run_path(str(ROOT / "tests/cases/sqrt_zero_distance.py"))
    run = finished()
    said = json.loads(collector("report", run.id, "--dir", run.dir, "-o", "twin.html", "--json").stdout)
    assert said == dict(run=run.id, file="twin.html", size_bytes=Path("twin.html").stat().st_size)
    page.goto(address := Path("twin.html").absolute().as_uri())

    expect(page.locator("#alarms")).to_contain_text("sqrt_zero_distance.py:12   return squared.sqrt()")
    for text in run.findings().iloc[0][["message", "evidence", "next_step"]]:
        expect(page.locator("#findings")).to_contain_text(text)
    assert drawn(page, "Loss", "median")[2] == pytest.approx(run.steps().loss[2], rel=1e-3)

    row(page, "Twin.encoder").click()
    expect(page.locator("#detail h3")).to_have_text("Twin.encoder")
    expect(page.locator("#detail")).to_contain_text("float32[8, 4] on cpu")
    rms = run.values(nodes="Twin.encoder", phase="forward").rms
    finite = {step: pytest.approx(rms[step], rel=1e-3) for step in range(4)}
    assert drawn(page, "Output", "rms") == finite | {4: None, 5: None}
    self_ns = run.timings(nodes="Twin.encoder", phase="backward").self_ns
    assert drawn(page, "Self time", "backward") == pytest.approx(dict(self_ns / 1e9), rel=1e-3)

    charts = page.locator("#detail .js-plotly-plot")
    charts.first.scroll_into_view_if_needed()
    box, whole = charts.first.bounding_box(), step_ranges(charts)
    page.mouse.move(box["x"] + 0.4 * box["width"], middle := box["y"] + box["height"] / 2)
    page.mouse.down()
    page.mouse.move(box["x"] + 0.7 * box["width"], middle, steps=3)
    page.mouse.up()
    wait_until(lambda: len(ranges := step_ranges(charts)) == 1 and ranges != whole)
    charts.last.dblclick()
    wait_until(lambda: step_ranges(charts) == whole)

    page.get_by_role("button", name="Slowest").click()
    assert shown_nodes(page) == list(shown_times(run).node)
    page.get_by_role("button", name="Slowest").click()
    row(page, "Twin.encoder#2").click()
    page.reload()
    expect(page.locator("#detail h3")).to_have_text("Twin.encoder#2")

    page.locator("#alarms").get_by_text("Show node").click()
    expect(page.locator("#detail h3")).to_have_text("Twin.distance")  # the op is no node, so its module
    assert set(page.requested) == {address}


def test_the_tree_folds_and_is_searched(page, finished):
    tracer.set_trace_level(1)
    blocks = (torch.nn.Sequential(torch.nn.Linear(2, 2), torch.nn.Tanh()) for _ in range(30))
    tracer.watch(torch.nn.Sequential(*blocks), "Net")(torch.ones(2))
    show(page, finished())
    expect(page.get_by_role("treeitem")).to_have_count(31)

    row(page, "Net.1").locator(".toggle").click()
    assert shown_nodes(page)[:6] == ["Net", "Net.0", "Net.1", "Net.1.0", "Net.1.1", "Net.2"]
    row(page, "Net.1").press("ArrowLeft")
    page.keyboard.press("ArrowDown")
    page.keyboard.press("Enter")
    expect(page.locator("#detail h3")).to_have_text("Net.2")
    assert len(shown_nodes(page)) == 31

    page.get_by_role("searchbox").fill("net.29*BIAS")
    assert shown_nodes(page) == ["Net", "Net.29", "Net.29.0", "Net.29.0.bias"]
    page.get_by_role("searchbox").fill("tanh")
    expect(page.get_by_role("tree")).to_contain_text("30 of 151 nodes match")
    page.get_by_role("searchbox").fill("")
    page.get_by_text("Unfold all").click()
    assert len(shown_nodes(page)) == 151
    page.get_by_text("Fold all", exact=True).click()
    assert shown_nodes(page) == ["Net"]

    expect(page.locator("#heading")).to_contain_text("no statistics. --level 1000, or tracer.set_trace_level(1000)")
    expect(page.locator("#detail")).to_contain_text("This node has no history")
    expect(page.locator("#slowest")).to_be_hidden()


def test_hostile_names_stay_text(page, finished):
    tracer.configure(run=(title := f"</title>{' '.join(HOSTILE)}"))
    tracer.set_trace_level(1000)
    tracer.set_checked_mode(True)
    for number, name in enumerate(HOSTILE):
        tracer.node(name=name)(np.full)(2, float(number))
    tracer.node(name=(guilty := HOSTILE[1] * 2))(lambda: np.full(2, np.nan))()
    show(page, finished())

    expect(page.locator("#detail h3")).to_have_text(guilty)
    assert page.title() == f"{title} · nodetrace"
    expect(page.locator("h1")).to_contain_text(title)
    expect(page.locator("#alarms")).to_contain_text(guilty)
    for number, name in enumerate(HOSTILE):
        page.get_by_role("searchbox").fill(name)
        row(page, name).click()
        expect(page.locator("#detail h3")).to_have_text(name)
        assert list(drawn(page, "Output", "rms").values()) == [number]
    page.reload()
    expect(page.locator("#detail h3")).to_have_text(HOSTILE[-1])
    assert page.locator("img, #injected").count() == 0 and page.locator("script").count() == 4


@pytest.mark.parametrize(
    ("program", "said"),
    [
        ("tracer.set_trace_level(0); tracer.step()", "The run has no nodes. tracer.set_trace_level(1000)"),
        ("tracer.set_trace_level(1); layer(np.ones(2))", "The run has no node times. --timing, or"),
        ("tracer.set_trace_level(1000); layer(np.ones(2)); layer(None)", "The run crashed (TypeError)."),
    ],
    ids=["empty", "level 1", "crashed"],
)
def test_a_thin_run_says_what_it_lacks(page, finished, shared_daemon, program, said):
    python(write_script(".", NUMPY_PROGRAM, program), status=int("crashed" in said))
    assert said in collector("report", "--dir", shared_daemon.store, "-o", "thin.html").stderr
    page.goto(Path("thin.html").absolute().as_uri())
    expect(page.locator("#heading")).to_contain_text(said)
    page.wait_for_selector("main[aria-busy=false]")
    assert page.locator("#nodes").is_visible() == ("no nodes" not in said)


def test_ranks_share_a_page(page, finished, shared_daemon):
    program = """
        tracer.set_trace_level(1000)
        tracer.set_checked_mode(True)
        for step in range(3):
            layer(np.array([10.0 * int(os.environ["RANK"]) + step, np.nan if step == 2 else 0]))
    """
    script = write_script(".", NUMPY_PROGRAM, program)
    jobs = [start_python(script, env=dict(TRACER_RUN_ID="page", RANK=rank)) for rank in "01"]
    assert [job.communicate(timeout=120) and job.returncode for job in jobs] == [0, 0]
    show(page, analysis.open_run(shared_daemon.store, "page"))
    expect(page.locator("#alarms article")).to_contain_text("On ranks 0, 1.")
    expect(page.locator("#detail")).to_contain_text("A point covers 2 ranks")
    assert drawn(page, "Output", "most") == {0: 11, 1: 12, 2: 13}
    assert drawn(page, "Output", "least") == {0: 1, 1: 1, 2: 3}


def test_a_run_of_the_first_format(page):
    show(page, run := analysis.open_run(ROOT / "tests/stored/format-1"))
    page.get_by_text("Unfold all").click()
    assert set(shown_nodes(page)) == set(run.nodes().node)


def test_thinning_keeps_spikes_and_the_budget(finished, monkeypatch):
    tracer.set_trace_level(1000)
    probe = tracer.node(name="probe")(np.array)
    for step in range(3000):
        probe([{1234: 500.0, 2000: np.inf}.get(step, 1.0), -70.0 if step == 77 else 0.0])
    monkeypatch.setattr(series, "BUDGET", 500)
    (history,) = series.histories(finished())
    assert history["step"] == list(range(0, 3000, 30)) and history["width"] == 30
    unusual = {
        name: {step: y for step, y in zip(history["step"], history[name], strict=True) if y != usual}
        for name, usual in dict(max=1, min=0, faults=0).items()
    }
    assert unusual == dict(max={1230: 500}, min={60: -70}, faults={1980: 1})


def test_a_node_whose_owner_never_runs_hangs_from_the_nearest_that_does(finished):
    tracer.set_trace_level(1)
    x = torch.ones(1, 2, 4)
    tracer.watch(torch.nn.MultiheadAttention(4, 2), "Net")(x, x, x)
    parents = {node["node"]: node["parent"] for node in contents.tree(finished(), [], [])}
    assert parents["Net.out_proj.weight"] == "Net" and parents["Net"] is None


def test_bad_arguments(tmp_path):
    assert "there is no run in" in collector("report", "--dir", tmp_path, "-o", "r.html", status=2).stderr
    store = ROOT / "tests/stored/format-1"
    assert "no/r.html" in collector("report", "--dir", store, "-o", "no/r.html", status=2).stderr


@pytest.mark.parametrize(("command", "table"), [("report", "timings"), ("export", "system")])
def test_a_damaged_file_is_named_and_no_half_is_left(command, table):
    store = Path(shutil.copytree(ROOT / "tests/stored/format-1", "store"))
    (damaged := paths.table_files(store, table, *paths.run_ids(store))[0].path).write_text("damaged")
    said = collector(command, "--dir", store, "-o", "out", status=2).stderr
    assert damaged.name in said and "Traceback" not in said and not Path("out").exists()


def test_a_node_shows_its_usual_shape_and_not_the_last_batch_s(page, finished):
    tracer.set_trace_level(1)
    layer = tracer.node(name="layer")(np.ones)
    for size in (5, 32, 32, 32, 7):
        layer(size)
    show(page, finished())
    row(page, "layer").click()
    expect(page.locator("body")).to_contain_text("float64[32] on cpu, the usual one of 3 shapes")
