"""The report, the Check page, and the links between them."""

import html
import shutil
from urllib.parse import unquote, urldefrag, urlsplit

import numpy as np
import pandas as pd
import pypdf
import pytest
from playwright.sync_api import expect

from hedgelens.pipeline.probe_stages import build_untuned_probe
from tests.project import MARKUP_TEXT
from tests.site.conftest import expect_unobscured

PAGE_NAMES = ["index.html", "explorer.html", "check.html"]


def read_reproducible_files(directory):
    """Return the generated files that `hedgelens prepare` must write identically, by path."""
    return {
        path.relative_to(directory): path.read_bytes()
        for path in directory.rglob("[!.]*.*")
        if path.suffix not in (".yml", ".md", ".pdf") and "own-" not in path.name
    }


def test_report_states_the_results_and_keeps_a_prompt_as_text(project, results):
    directory = project.directory / "_site/paper"
    text, event_count = (directory / "index.html").read_text(), len(results.labels.hedges)
    assert event_count and f"{event_count} hedges in" in text
    assert "<title>Does SmolLM2-135M-Instruct commit to a hedge before" in text
    assert "No longer supported" not in text and "{python}" not in text
    assert html.escape(MARKUP_TEXT, quote=False) in text and "?@" not in text
    assert 'property="og:image"' in text

    pdf_pages = pypdf.PdfReader(directory / "hedgelens.pdf").pages
    pdf_text = "".join("".join(page.extract_text().split()) for page in pdf_pages)
    assert "".join(MARKUP_TEXT.split()) in pdf_text
    assert "Offsetk(tokensahead)" in pdf_text  # an axis title, so a chart was embedded

    [csv_path] = (directory / "figures").glob("own-*.csv")
    assert csv_path.name in text and csv_path.read_text().count("\n") == event_count + 1
    assert 'alt="Event positions"' in text
    assert pdf_text.rindex("References") > pdf_text.rindex("Mine")
    assert "Eventpositions" in pdf_text and "alt.Chart" not in text + pdf_text


@pytest.mark.parametrize("width", [1280, 390])
@pytest.mark.parametrize("name", PAGE_NAMES)
def test_page_loads_and_fits_the_viewport(page, site_url, name, width):
    page.set_viewport_size({"width": width, "height": 800})
    page.goto(f"{site_url}paper/{name}", wait_until="networkidle")
    assert page.evaluate("document.documentElement.scrollWidth") <= width
    assert page.evaluate("[...document.images].every(image => image.naturalWidth && image.alt)")
    image_urls = page.evaluate("[...document.images].map(image => image.currentSrc)")
    assert bool(image_urls) == (name == "index.html")
    assert all(("/narrow-" in url) == (width < 600) for url in image_urls)


def test_every_internal_link_resolves(page, site_url, project):
    links, ids_by_url = set(), {}
    for name in PAGE_NAMES:
        page.goto(f"{site_url}paper/{name}")
        links |= set(page.evaluate("[...document.links].map(link => link.href)"))
        ids_by_url[page.url] = page.evaluate(
            "[...document.querySelectorAll('[id]')].map(e => e.id)"
        )
    internal_links = [urldefrag(link) for link in links if urlsplit(link).hostname == "127.0.0.1"]
    assert sum(url.endswith(".csv") for url, _ in internal_links) > 15
    for url, fragment in internal_links:
        assert url.startswith(site_url)
        assert (project.directory / urlsplit(url).path[1:]).is_file(), url
        if fragment and "=" not in fragment:  # a fragment with parameters is an explorer view
            assert unquote(fragment) in ids_by_url[url], fragment


def test_link_targets_are_not_under_the_navigation_bar(page, site_url, open_page):
    open_page()
    page.locator(".citation a").first.click()
    expect_unobscured(page.locator("#ref-original"))
    page.goto("about:blank")
    page.goto(f"{site_url}index.html#sec-provenance")
    expect(page).to_have_url(f"{site_url}paper/index.html#sec-provenance")
    expect_unobscured(page.locator("#sec-provenance h2"))


def test_summary_links_a_finding_to_its_section(page, open_page):
    open_page()
    question = "better than the text does?"
    page.locator("#sec-findings li", has_text=question).get_by_role("link").click()
    expect_unobscured(page.locator("#sec-text-baselines h3"))
    finding = page.locator("#sec-text-baselines li", has_text=question)
    expect(finding).to_contain_text("Difference in AUC")


def test_phone_shows_contents_legible_labels_and_row_names(page, open_page):
    page.set_viewport_size({"width": 390, "height": 720})
    open_page()
    expect_unobscured(page.locator("#TOC-body a").first)
    scales = page.evaluate("[...document.images].map(image => image.width / image.naturalWidth)")
    assert min(scales) > 0.89
    row_name = page.locator("#tbl-forecasters tbody td").first
    row_name.scroll_into_view_if_needed()
    scroll_right = "node => (node.scrollLeft = 999, node.scrollLeft)"
    assert page.locator("#tbl-forecasters [aria-describedby]").evaluate(scroll_right) > 0
    expect_unobscured(row_name)


def test_check_page_starts_with_the_command_and_has_selectable_hashes(page, open_page, results):
    open_page("Check")
    expect(page.locator("main section h2").first).to_have_text("Check the bytes")
    expect_unobscured(page.locator("#check-the-bytes pre"))
    expect_unobscured(page.locator("#TOC").get_by_text("Keys"))
    expect(page.locator("#check-the-bytes pre")).to_contain_text("git clone")
    page.locator("[id^=model-] code").click()
    checksum = results.context.datasets.model.metadata["gguf_sha256"]
    assert page.evaluate("getSelection().toString()").strip() == checksum
    listed_names = set(page.locator("#keys td code").all_inner_texts())
    stored_names = {path.name for path in results.context.graph.cache.root.glob("records/*/*")}
    assert listed_names and listed_names <= stored_names


def test_figure_links_to_its_data_its_code_and_the_model(page, open_page, project, results):
    open_page()
    assert page.locator(".sources").count() == page.locator("figure, #mine").count()
    figure_number = page.locator("#fig-placebos figcaption").inner_text().partition(":")[0]
    page.locator("#fig-placebos").get_by_text("Code and keys").click()
    expect(page.locator("#code-fig-placebos h3")).to_have_text(f"{figure_number} of the report")
    expect_unobscured(page.locator("#code-fig-placebos h3"))
    page.locator("#code-fig-auc summary").click()
    expect(page.locator("#code-fig-auc pre")).to_contain_text("def plot_auc(")
    record_name = build_untuned_probe(results.context).predictions.auc.name
    page.locator("#code-fig-auc").get_by_role("link", name=record_name).click()
    for name in ("corpus", "the model"):
        expect_unobscured(page.locator(":target"))
        row = page.locator("tr", has=page.locator(":target"))
        row.get_by_role("link", name=name, exact=True).click()
    checksum = results.context.datasets.model.metadata["gguf_sha256"]
    expect(page.locator(":target")).to_contain_text(checksum)
    data = pd.read_csv(project.directory / "_site/paper/figures/fig-auc.csv")
    np.testing.assert_allclose(data["value"][data["series"] == "Probe"], results.auc.curve["value"])


@pytest.mark.slow
def test_preparing_again_writes_identical_files(project, tmp_path):
    copy = project.copy(tmp_path / "copy")
    shutil.rmtree(copy.directory / "paper/figures")
    copy.run_process("hedgelens", "prepare", "small")
    expected = read_reproducible_files(project.directory / "_site/paper/figures")
    assert len(expected) > 50
    assert read_reproducible_files(copy.directory / "paper/figures") == expected
