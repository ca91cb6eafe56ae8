"""The page in a real browser, opened from a file and used as a reader would."""

import shutil
from math import nan

import pytest

from monitorkit.cli import main
from tests.report.records import finding, layout, monitor, values, write, write_incident, write_job

CHROMIUM = next(filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None)
pytestmark = pytest.mark.skipif(CHROMIUM is None, reason="there is no Chromium on PATH")
playwright = pytest.importorskip("playwright.sync_api")

MARKUP = ["</script><mark>x</mark>", '<a href="#x">link</a>', "<i>a</i> &amp; %{y} {{ 7 * 7 }}"]
BLOCKS = [f"blocks.{index}" for index in range(24)]
MONITORS = {"loss": monitor("run", "loss"), "norm": monitor("grad", "l2"), "moe": monitor("router", "load")}


def training():
    """The loss falls from 100, but for a spike at step 70. Block i's values are about i."""
    yield layout("loss", ["loss"], ["total"])
    yield layout("norm", ["l2"], ["total", *BLOCKS], id=1)
    yield layout("q", ["p100", "p5", "p50", "p25", "p75"], BLOCKS, id=2)
    yield layout("moe", ["load"], ["blocks.13.gate"], id=3)
    for step in range(100):
        yield values(step, [1e6 if step == 70 else 100 - step])
        yield values(step, [50, *(nan if step == 7 else index for index in range(24))], id=1)
        yield values(step, *([q + index for index in range(24)] for q in (100, 5, 50, 25, 75)), id=2)
        yield values(step, [{"low": -0.5, "high": 2.5, "counts": [0, 1, 2]}], id=3)
    yield layout("h", ["histogram", "dtype"], BLOCKS, id=4)
    yield values(99, [{"low": 0, "high": 4, "counts": [1, index]} for index in range(24)], ["bf16"] * 24, id=4)
    yield finding(7, "nonfinite", monitor="norm", threshold=None)
    yield finding(70, monitor="loss", layer="blocks.13.fc.weight")


@pytest.fixture(scope="module")
def browser():
    with playwright.sync_playwright() as driver:
        yield driver.chromium.launch(executable_path=CHROMIUM)


@pytest.fixture(scope="module")
def usual(tmp_path_factory):
    folder = tmp_path_factory.mktemp("usual")
    write(folder, *training(), monitors=MONITORS)
    write_incident(folder)
    return written(folder)


def written(folder):
    main(["report", str(folder), "-o", str(folder / "report.html")])
    return (folder / "report.html").as_uri()


@pytest.fixture
def visit(browser):
    """Opens a page, which must raise no error and ask for nothing else."""
    pages, faults = [], []

    def open_page(address, width=1300, height=700, **options):
        page = browser.new_page(viewport={"width": width, "height": height}, **options)
        page.set_default_timeout(20_000)
        page.on("pageerror", faults.append)
        page.on("request", lambda x: x.url.startswith((address, "data:", "blob:")) or faults.append(x.url))
        page.goto(address)
        pages.append(page)
        return page

    yield open_page
    for page in pages:
        page.close()
    assert faults == []


def card(page, title, within="main"):
    return page.locator(f"{within} figure").filter(has=page.get_by_role("heading", name=title, exact=True)).first


def press(page, *keys):
    for key in keys:
        page.keyboard.press(key)


def plot(figure):
    """Scrolls to a figure, and gives its traces and layout once they are current."""
    figure.scroll_into_view_if_needed()
    figure.locator(".js-plotly-plot").wait_for()
    figure.page.evaluate("new Promise((done) => requestAnimationFrame(() => requestAnimationFrame(done)))")
    figure.page.wait_for_selector("body[aria-busy=false]")
    return figure.locator(".chart").evaluate("({ data, layout }) => [data, layout]")


def test_it_opens_on_the_verdict_beside_the_loss_and_a_drag_zooms_and_refits_every_chart(visit, usual):
    page = visit(usual)
    loss = card(page, "Loss")
    assert plot(loss)[1]["yaxis"]["type"] == "log"
    verdict, box = page.locator("h1").bounding_box(), loss.locator(".nsewdrag").first.bounding_box()
    assert verdict["x"] + verdict["width"] < box["x"]
    assert box["y"] + box["height"] < 700

    middle = box["y"] + box["height"] / 2
    page.mouse.move(box["x"] + 0.2 * box["width"], middle)
    page.mouse.down()
    page.mouse.move(box["x"] + 0.5 * box["width"], middle, steps=3)
    page.mouse.up()
    first, last = int(page.input_value("#from")), int(page.input_value("#to"))
    assert (first, last) == pytest.approx((20, 50), abs=2)
    assert plot(loss)[1]["yaxis"]["range"] == pytest.approx([100 - last, 100 - first], abs=3)
    (heatmap, *_), axes = plot(card(page, "Gradient norm", "#layers"))
    assert (axes["xaxis"]["range"], heatmap["x"]) == ([first, last], [*range(first, last + 1)])

    loss.locator(".nsewdrag").first.dblclick(force=True)
    playwright.expect(page.locator("#from")).to_have_value("")
    assert plot(loss)[1]["yaxis"]["type"] == "log"


def test_findings_lead_to_their_evidence(visit, usual):
    page = visit(usual)
    page.get_by_role("link", name="Incident at step 7").click()
    incident = page.locator(".incident")
    playwright.expect(incident).to_be_in_viewport()
    assert incident.locator("pre").inner_text().splitlines()[1] == "    return x.log() if x<mark else x"
    (_, red, origin), axes = plot(incident.locator("figure"))
    assert axes["yaxis"]["ticktext"] == ["a", "b", "c"]
    assert ([row[-2:] for row in red["z"]], origin["x"], origin["y"]) == (
        [[None, None], [None, 1], [None, 1]],
        [7],
        [1],
    )

    page.get_by_role("link", name="Gradient norm, by layer").click()
    playwright.expect(card(page, "Gradient norm", "#layers")).to_be_in_viewport()
    page.get_by_role("button", name="step 70").click()
    assert plot(card(page, "Loss"))[1]["xaxis"]["range"] == [45, 95]
    page.get_by_role("button", name="blocks.13.fc.weight").click()
    assert page.inner_text("#followed h2") == "blocks.13"


def test_any_layer_is_followed_through_all_its_stats_by_keyboard(visit, usual):
    page = visit(usual)
    press(page, *"/.13", "Enter")
    (curve, crosses, *_), _ = plot(card(page, "Gradient norm, blocks.13"))
    assert (curve["y"], crosses["x"]) == ([13] * 7 + [None] + [13] * 92, [7])
    bands, _ = plot(card(page, "percentiles, blocks.13"))
    expected = [(18, None), (113, "tonexty"), (38, None), (88, "tonexty"), (63, None)]
    assert [(trace["y"][0], trace.get("fill")) for trace in bands[:5]] == expected
    assert [(bars["x"], bars["y"]) for bars in plot(card(page, "histogram, blocks.13"))[0]] == [([1, 3], [1, 13])]
    (experts, *_), _ = plot(card(page, "Load of each expert, blocks.13.gate"))
    assert [row[0] for row in experts["text"]] == ["expert 0: 0", "expert 1: 1", "expert 2: 2"]
    assert page.locator("#followed td").all_inner_texts() == ["blocks.13", "bf16"]

    press(page, *"/ks.2", "Enter")
    assert page.inner_text("#followed [role=status]") == "5 layers match."
    press(page, "Tab", "Tab", "Tab", "Enter")  # past the button that closes it, to the second match
    assert page.inner_text("#followed h2") == "blocks.20"
    press(page, "Tab", "Enter", "Tab", *"10", "Tab", *"20", "Tab")
    assert page.locator("#followed").is_hidden()
    assert plot(card(page, "Loss"))[1]["xaxis"]["range"] == [10, 20]
    histogram = card(page, "histogram")
    histogram.get_by_role("combobox").press("End")
    assert plot(histogram)[0][0]["y"] == [1, 23]


def test_on_a_phone_it_fits_scrolls_under_a_finger_and_follows_dark_mode(visit, usual):
    page = visit(usual, width=400, has_touch=True, is_mobile=True)
    loss = card(page, "Loss")
    assert plot(loss)[1]["template"]["layout"]["paper_bgcolor"] == "#fff"
    box, before = loss.locator(".chart").bounding_box(), page.evaluate("scrollY")
    screen = page.context.new_cdp_session(page)
    for move, kind in enumerate(["touchStart", *["touchMove"] * 5, "touchEnd"]):
        points = [{"x": 200, "y": box["y"] + 150 - 25 * move}] if kind != "touchEnd" else []
        screen.send("Input.dispatchTouchEvent", {"type": kind, "touchPoints": points})
    assert page.evaluate("scrollY") > before + 50
    assert page.input_value("#from") == ""

    page.emulate_media(color_scheme="dark")
    for figure in (page.locator(".incident figure"), loss):
        assert plot(figure)[1]["template"]["layout"]["paper_bgcolor"] == "#1a202a"
    assert page.evaluate("document.documentElement.scrollWidth") == 400


def test_a_spike_shows_among_thousands_of_layers_and_a_click_follows_its_row(visit, tmp_path):
    calm = [0.0, *[1.0] * 6_143]
    spiky = [*calm[:3_333], 1e4, *calm[3_334:]]
    write(tmp_path, layout("m", ["l2"], [f"t{index}" for index in range(6_144)]), values(0, calm), values(1, spiky))
    page = visit(written(tmp_path))
    (heatmap,), _ = plot(figure := card(page, "l2"))
    assert [row for row in heatmap["z"] if row != [0, 0]] == [[0, 4]]  # a zero leaves the scale logarithmic
    assert "A row has the most extreme of 48" in figure.inner_text()
    figure.locator(".nsewdrag").click(force=True, delay=20)
    playwright.expect(page.locator("#followed figure")).to_have_count(1)


def test_names_are_text_everywhere_in_a_sweep_whose_runs_can_be_hidden(visit, tmp_path):
    lines = [layout(MARKUP[0], ["loss", MARKUP[1]], ["total", *MARKUP])]
    lines += [values(step, [1, 2, 3, step], MARKUP[:1] * 4) for step in range(4)]
    for job, name in enumerate(MARKUP[:2]):
        fired = finding(1, MARKUP[0], monitor=MARKUP[0], layer=MARKUP[1], text=MARKUP[2])
        write_job(tmp_path / str(job), [name], {MARKUP[0]: name}, *lines, fired)
    write_incident(tmp_path / "0/monitorkit/launch", layers=MARKUP)
    page = visit(written(tmp_path), height=2600)
    page.get_by_role("button", name=MARKUP[1]).first.click()
    assert [line["y"] for line in plot(card(page, f"Loss, {MARKUP[1]}"))[0][:2]] == [[3] * 4] * 2
    assert page.locator(".incident g.ytick").all_text_contents() == MARKUP
    assert page.locator(".finding b").first.inner_text() == MARKUP[0]
    assert page.locator("mark, i, [href='#x'], svg a, [src]").count() == 0

    page.get_by_role("checkbox", name=MARKUP[0]).uncheck()
    assert sum("line" in trace for trace in plot(card(page, "Loss"))[0]) == 1
