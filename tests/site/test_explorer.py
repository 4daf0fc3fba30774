"""The explorer, operated by clicks and key presses."""

import re

import numpy as np
import pytest
from playwright.sync_api import expect
from scipy.special import expit

from hedgelens import find_diagonals
from hedgelens.experiments.interventions.activation_patching import find_strongest_choice
from hedgelens.reporting.explorer import data
from hedgelens.reporting.probe_views import collect_probe_views
from hedgelens.reporting.results import Results
from tests.project import MARKUP_TEXT
from tests.site.conftest import expect_unobscured


@pytest.fixture
def locate(page):
    """A function that returns the element with the id `explorer-NAME`."""
    return lambda name: page.locator(f"#explorer-{name}")


@pytest.fixture
def open_explorer(page, site_url, locate, open_page):
    """A function that opens the explorer from the navigation bar, or at the URL `fragment`."""

    def navigate(fragment=None):
        if fragment is None:
            open_page("Explorer")
        else:
            page.goto("about:blank")
            page.goto(f"{site_url}paper/explorer.html#{fragment}")
        expect(locate("root")).to_have_attribute("data-shown", re.compile("response"))

    return navigate


@pytest.fixture
def cancellation_links(open_explorer, locate):
    """The event list's links, for the untuned probe's cancellations at the lowest threshold."""
    open_explorer()
    locate("probe").select_option(label="Untuned")
    locate("threshold").fill("0")
    expect(locate("threshold-value")).to_have_text("0.05")
    locate("totals").get_by_label("Cancellation").click()
    expect(locate("cell")).to_contain_text("Cancellation")
    return locate("events").get_by_role("link")


def load_untuned_heatmaps(results):
    """Return the untuned probe's heatmap of each response."""
    view = collect_probe_views(results)["direct"]
    return np.split(view.load_heatmap(results), view.load_labels(results).first_rows[1:])


def test_opens_on_the_tuned_probe_with_under_two_megabytes(open_explorer, page, locate):
    open_explorer()
    expect(locate("probe").locator(":checked")).to_have_text("Tuned")
    expect_unobscured(locate("text"))
    sum_bytes = "performance.getEntries().reduce((n, e) => n + (e.decodedBodySize ?? 0), 0)"
    assert 0 < page.evaluate(sum_bytes) < 2e6


def test_totals_match_the_report_and_follow_the_threshold(open_explorer, locate, results):
    def locate_counts(kind):
        return locate("totals").locator("tr", has_text=kind).locator("td")

    open_explorer()
    locate("probe").select_option(label="Untuned")
    published_count = f"{results.detected.cancellation.count.value:.0f}"
    expect(locate_counts("Cancellation")).to_have_text([published_count, published_count])
    locate("threshold").fill("0")
    expect(locate("threshold-value")).to_have_text("0.05")
    expected = sum(len(find_diagonals(heatmap, 0.05)) for heatmap in load_untuned_heatmaps(results))
    rows = [locate_counts(kind).all_inner_texts() for kind in ("Hit", "Near-miss", "Cancellation")]
    assert sum(int(count) for count, _ in rows) == expected > 0
    assert rows[2][1] == published_count


def test_events_can_be_filtered_and_sorted(cancellation_links, locate):
    locate("order").select_option(label="Furthest ahead")
    spans = [re.search(r"(\d+)→(\d+)", text) for text in cancellation_links.all_inner_texts()]
    offsets = [int(span[2]) - int(span[1]) for span in spans]
    assert offsets == sorted(offsets, reverse=True)
    locate("order").select_option(label="As written")
    ids = [text.split(",")[0] for text in cancellation_links.locator("small").all_inner_texts()]
    assert ids == sorted(ids) and len(set(ids)) > 1
    locate("filter").fill(ids[-1].upper())
    texts = cancellation_links.all_inner_texts()
    assert 0 < len(texts) < len(ids) and all(ids[-1] in text for text in texts)


@pytest.mark.parametrize("width", [1280, 390])
def test_selected_diagonal_scrolls_into_view(cancellation_links, page, locate, width):
    page.set_viewport_size({"width": width, "height": 720})
    link = cancellation_links.filter(has_not_text="(the end)").last
    token, target = link.locator("mark").inner_text(), re.search(r"→(\d+)", link.inner_text())[1]
    link.click()
    expect(locate("cell")).to_contain_text(f"point at token {target}")
    expect(locate("cell").locator("mark")).to_have_text(token)
    expect(locate("text").locator(".target")).to_have_text(token)
    for selector in (".chosen", "text.target", "text:text-is('Tokens ahead, k')"):
        expect_unobscured(locate("heatmap").locator(selector).first)
    expect_unobscured(locate("cell").locator("mark"))
    expect_unobscured(locate("key"))
    count_widths = "cells => new Set(cells.map(cell => cell.getAttribute('width'))).size"
    assert locate("heatmap").locator(".cell").evaluate_all(count_widths) == 1


def test_response_is_shown_verbatim_with_its_target_probability(open_explorer, locate, results):
    open_explorer()
    locate("response").select_option("3")
    expect(locate("text")).to_have_text(results.answers["response"][3].replace("\n", "¶"))
    labels = results.labels
    probabilities = labels.select_anchor_rows(results.mass)[labels.row_responses == 3]
    locate("text").locator(".word").nth(int(probabilities.argmax())).click()
    expected = float(f"{probabilities.max():.2g}")
    expect(locate("cell")).to_contain_text(f"Next-token probability at the target: {expected}.")


def test_prediction_and_rollouts_belong_to_the_selected_cell(open_explorer, page, locate, results):
    cells = results.truth.cells.drop_duplicates(["response", "anchor", "offset"])
    cell = next(cells.nlargest(1, "q").itertuples())
    response_id = results.answers["id"][cell.response]
    open_explorer(f"response={response_id}&probe=direct&anchor={cell.anchor}&offset={cell.offset}")
    probability = load_untuned_heatmaps(results)[cell.response][cell.anchor, cell.offset - 1]
    prediction = f"{probability:.2f}" if probability else "below 0.02"
    expected = f"Prediction: {prediction}. Rollout probability: {cell.q:.2g}."
    expect(locate("cell")).to_contain_text(expected)
    expect_unobscured(locate("heatmap").locator(".selected"))
    summary = locate("rollouts").locator("summary", has_text="temperature 1 ")
    summary.click()
    counts = summary.locator("+ ul li", has=page.locator(".hedge")).locator("small")
    event_count = sum(int(text.strip("× ")) for text in counts.all_inner_texts())
    expect(summary).to_contain_text(f"{event_count} of {results.study.grounding.rollouts} rollouts")

    locate("cell").get_by_role("link", name="Rollout probability").click()
    expect_unobscured(page.locator("#term-truth"))
    expect(locate("cell")).to_contain_text(f"anchor {cell.anchor}")

    set_zero = f"file.truth = [[{cell.anchor}, {cell.offset}, 0]]"
    page.evaluate(
        f"loadFile('answer-{cell.response}').then(file => {{ {set_zero}; renderPage() }})"
    )
    expect(locate("cell")).to_contain_text("Rollout probability: 0.")


def test_patching_panel_follows_the_pair_and_the_offset(open_page, page, locate, results):
    open_page()
    page.locator("#fig-transplant").get_by_role("link", name="Explore").click()
    expect_unobscured(locate("pair"))
    locate("pair").select_option("2")
    rows = results.transplants[find_strongest_choice(results)].pairs
    rows = rows.query("kind == 'all_layers' and not own")
    for row in rows[rows["pair"] == rows["pair"].unique()[1]].itertuples():
        locate("from").select_option(str(row.offset))
        percentage = float(f"{100 * expit(row.first_given):.2g}")
        expect(locate("moved").locator(".bar").nth(1)).to_contain_text(f"{percentage:g}%")
    expect_unobscured(locate("moved").locator(".bar").last)


def test_failed_download_hides_the_previous_response_and_can_be_retried(
    open_explorer, page, locate, browser_errors
):
    open_explorer()
    previous_text, pending_routes = locate("text").inner_text(), []
    response = "5" if locate("response").input_value() != "5" else "6"
    page.route(f"**/answer-{response}.js", lambda route: pending_routes.append(route), times=1)
    locate("response").select_option(response)
    expect(locate("status")).to_have_text("Loading…")
    expect(locate("text")).to_be_hidden()
    while not pending_routes:
        page.wait_for_timeout(20)
    pending_routes[0].abort()
    expect(locate("status")).to_contain_text("did not load")
    expect(locate("text")).to_be_hidden()
    locate("status").get_by_role("button", name="Try again").click()
    expect(locate("text")).to_be_visible()
    assert locate("text").inner_text() != previous_text and not locate("status").inner_text()
    browser_errors.clear()


@pytest.mark.parametrize(
    "fragment", ["response=nobody", "threshold=0.17", "probe=constructor", "offset=99", "pair=999"]
)
def test_invalid_url_parameter_is_reported(open_explorer, locate, fragment):
    open_explorer(fragment)
    expect(locate("status")).to_contain_text(f"“{fragment.partition('=')[2]}”")
    expect_unobscured(locate("status"))


def test_history_and_urls_restore_a_view(cancellation_links, open_explorer, page, locate):
    first_text = locate("cell").inner_text()
    cancellation_links.last.click()
    expect(locate("cell")).not_to_have_text(first_text, use_inner_text=True)
    second_text, second_url = locate("cell").inner_text(), page.url
    page.go_back()
    expect(locate("cell")).to_have_text(first_text, use_inner_text=True)
    open_explorer(second_url.partition("#")[2])
    expect(locate("cell")).to_have_text(second_text, use_inner_text=True)
    expect_unobscured(locate("heatmap").locator(".selected"))


def test_keyboard_moves_and_clears_the_selection(open_explorer, page, locate, results):
    open_explorer(f"response={results.answers['id'][1]}&anchor=5&offset=2")
    expect(page.get_by_role("slider", name="Threshold")).to_be_visible()
    locate("heatmap").locator(".cell").nth(1).click()
    anchor = int(re.search(r"anchor=(\d+)", page.url)[1])
    page.keyboard.press("ArrowRight")
    expect(locate("cell")).to_contain_text(f"(anchor {anchor + 1}), is the token 2 ahead")
    page.keyboard.press("ArrowUp")
    expect(locate("cell")).to_contain_text(f"(anchor {anchor + 1}), is the token 3 ahead")
    expect(locate("heatmap")).to_be_focused()
    expect_unobscured(locate("heatmap").locator(".selected"))
    page.keyboard.press("Escape")
    expect(locate("heatmap").locator(".selected")).to_have_count(0)


def test_works_without_a_server(page, locate, project, browser_errors):
    page.goto((project.directory / "_site/index.html").as_uri())
    page.locator(".navbar").get_by_role("link", name="Explorer").click()
    expect_unobscured(locate("text"))
    expect(locate("heatmap").locator(".cell").first).to_be_visible()
    assert [error for error in browser_errors if "explorer/" in str(error)] == []
    browser_errors.clear()  # Quarto's own JavaScript modules need a server


def test_markup_in_responses_stays_text(
    open_explorer, page, locate, results, tmp_path, monkeypatch
):
    pieces = [*MARKUP_TEXT.encode().split(), b"<img/src=x>"]
    monkeypatch.setattr(data, "get_response_values", lambda table, _: [pieces * 6] * len(table))
    data.write_explorer_data(Results(results.pipeline, tmp_path))
    directory = tmp_path / "figures/explorer"
    page.route(
        "**/figures/explorer/*",
        lambda route: route.fulfill(path=directory / route.request.url.rpartition("/")[2]),
    )
    open_explorer(f"response={results.answers['id'][0]}&kind=<b>&anchor={len(pieces)}")
    expect(locate("cell")).to_contain_text("<img/src=x>")
    expect(locate("status")).to_contain_text("<b>")
    expect(locate("prompt")).to_contain_text(MARKUP_TEXT)
    expect(locate("text")).to_contain_text(b"".join(pieces).decode())
