"""The rendered site in a browser, served from a subdirectory of a loopback server."""

import functools
import os
import re
import shutil
import threading
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer

import pytest
from playwright.sync_api import expect, sync_playwright

from tests.project import MARKUP_TEXT, Project

USER_CELLS = """
```{python}
import altair as alt
import hedgelens

events = hedgelens.results().labels.hedges
```

## Mine

```{python}
alt.Chart(events, title="Event positions").mark_bar().encode(x="position:Q", y="count()")
```
"""


class NoDirectoryIndexHandler(SimpleHTTPRequestHandler):
    """Like some static hosts, it does not serve index.html for a directory's URL."""

    def do_GET(self):
        if self.path.endswith("/"):
            self.send_error(404)
        else:
            super().do_GET()

    def log_message(self, *_):
        pass


@pytest.fixture(scope="package")
def project(tmp_path_factory):
    """The study "small" on a real model, run and rendered by one `quarto render`."""
    project = Project.create(tmp_path_factory.mktemp("site"))
    project.edit("paper/prompts/small.csv", "Explain your reasoning.", MARKUP_TEXT)
    with (project.directory / "paper/report.qmd").open("a") as file:
        file.write(USER_CELLS)
    process = project.run_process("quarto", "render", "--profile", "small")
    assert process.returncode == 0, process.stderr
    assert "Generating corpus" in process.stderr and not project.find_stale_reasons("small")
    assert re.findall(r".*(?:WARN:|\[WARNING|warning:).*", process.stderr) == []
    return project


@pytest.fixture(scope="package")
def results(project):
    return project.load_results("small")


@pytest.fixture(scope="package")
def site_url(project):
    handler = functools.partial(NoDirectoryIndexHandler, directory=project.directory)
    with ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}/_site/"
        server.shutdown()


@pytest.fixture(
    scope="package", params=["chromium", pytest.param("firefox", marks=pytest.mark.slow)]
)
def browser(request):
    with sync_playwright() as playwright:
        if request.param == "chromium":
            path = os.environ.get("CHROMIUM") or shutil.which("chromium")
            yield playwright.chromium.launch(executable_path=path, args=["--disable-quic"])
        elif path := os.environ.get("FIREFOX"):
            yield playwright.firefox.launch(channel="moz-firefox", executable_path=path)
        else:
            pytest.skip("the environment variable FIREFOX is not set")


@pytest.fixture
def browser_errors():
    """Must be empty after the test. A test that expects errors clears the list."""
    errors = []
    yield errors
    assert errors == []


@pytest.fixture
def page(browser, site_url, browser_errors):
    """A page that records console errors and failed requests, and blocks external requests."""
    page = browser.new_page(viewport={"width": 1280, "height": 720})

    def block_request(route):
        browser_errors.append(route.request.url)
        route.abort()

    def record_console_error(message):
        if message.type == "error":
            browser_errors.append(message.text)

    def record_failed_response(response):
        if response.status >= 400:
            browser_errors.append(response.url)

    page.route(re.compile(f"^(?!{re.escape(site_url)})http"), block_request)
    page.on("pageerror", lambda error: browser_errors.append(error))
    page.on("console", record_console_error)
    page.on("response", record_failed_response)
    yield page
    page.close()


@pytest.fixture
def open_page(page, site_url):
    """A function that opens the site's root, and then any link `name` of the navigation bar."""

    def navigate(name=None):
        page.goto(f"{site_url}index.html")
        expect(page).to_have_url(f"{site_url}paper/index.html")
        if name:
            page.locator(".navbar").get_by_role("link", name=name).click()
            expect(page).to_have_url(re.compile(f"{name.lower()}.html"))
        page.wait_for_load_state()

    return navigate


def expect_unobscured(locator):
    """Assert that the element is in the viewport, and that no other element covers it."""
    expect(locator).to_be_in_viewport()
    assert locator.evaluate(
        """node => {
            const {left, top, height} = node.getClientRects()[0];
            const topmost = document.elementFromPoint(left + 3, top + Math.min(height / 2, 8));
            return node.contains(topmost) || Boolean(node.closest("svg")?.contains(topmost));
        }"""
    )
