"""The HTML page, in a real browser."""

import itertools
import shutil

import pytest

from tests.cli.models import HOSTILE

CHROMIUM = next(filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None)
pytestmark = [pytest.mark.slow, pytest.mark.skipif(CHROMIUM is None, reason="needs Chromium on PATH")]


@pytest.fixture(scope="module")
def browser():
    with pytest.importorskip("playwright.sync_api").sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=CHROMIUM, args=["--disable-gpu"])


@pytest.fixture
def opened(browser, cli, tmp_path):
    """Writes a page and opens it offline. It may fetch nothing, and raise no error or dialog."""
    path, events = tmp_path / "diff.html", []
    page = browser.new_page(offline=True, viewport={"width": 1500, "height": 900})
    for kind in ("pageerror", "dialog", "console"):
        page.on(kind, lambda event: events.append(event))
    page.on("request", lambda request: events.append(request.url))

    def open_page(*words):
        cli("diff", *words, "--html", path)
        page.goto(path.as_uri())
        return page

    yield open_page
    page.close()
    assert events == [path.as_uri()]


def node(page, side, name):
    return page.locator(f'[data-side={side}] [data-name="{name}"]')


def test_32_layers_fold_and_a_click_gives_the_derivation(opened):
    page = opened(":deep", "--train", "--set", "fp8.scaling=proven")
    assert page.locator("#modules button").count() <= 6
    assert page.inner_text("#heading h2") == "layers.{0..31}.up"
    left, right = (node(page, side, "addmm").bounding_box() for side in ("before", "after"))
    assert left["x"] + left["width"] < right["x"]
    shapes = [
        node(page, *place).locator("rect")
        for place in (("before", "permute"), ("after", "input_cast"), ("after", "bias"))
    ]
    assert len({shape.evaluate("element => getComputedStyle(element).fill") for shape in shapes}) == 3

    node(page, "after", "input_cast").click()
    details = page.inner_text("#details")
    assert all(word in details for word in ("[48, 64]", "e4m3", "proven", "cast input", "Derivation"))
    assert "layers.0.norm.weight" in page.inner_text("#details ol")

    page.fill("#search", "17.down")
    page.locator("#modules button").click()
    page.get_by_role("button", name="backward", exact=True).click()
    assert "wgrad matmul" in page.inner_text("#heading")
    boxes = [each.bounding_box() for each in page.locator("[data-side=after] .node").all()]
    assert len(boxes) > 15 and min(box["height"] for box in boxes) >= 20
    for a, b in itertools.combinations(boxes, 2):
        assert any(
            a[at] + a[size] <= b[at] or b[at] + b[size] <= a[at] for at, size in (("x", "width"), ("y", "height"))
        )


def test_names_are_text_and_never_markup(opened):
    page = opened(":hostile")
    assert page.text_content("#heading h2") == repr(HOSTILE)[1:-1]  # as Dynamo spells it
    node(page, "after", "weight_cast").click()
    assert page.locator("img").count() == 0 and "measured" in page.inner_text("#details")


def test_a_page_with_nothing_to_draw(opened):
    page = opened(":nothing")
    assert page.inner_text("#heading") == "No changes." and "nothing to convert" in page.inner_text("#notes")
