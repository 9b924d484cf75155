"""Chromium, and the tab as a reader sees it. The screenshot script uses this too, which is why it has types."""

import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any
from urllib.parse import quote, urljoin

from playwright.sync_api import Browser, ConsoleMessage, Dialog, Frame, Locator, Page, Route, expect, sync_playwright

PATIENCE_MS = 60_000
VIEWS = ("overview", "buckets", "memory", "time", "communication", "plan", "compare", "runs")

_FLAGS = (
    "--disable-gpu",
    "--disable-quic",
    "--no-first-run",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
)
_OUR_ROUTES = "/data/plugin/ddp_buckets/"
_IS_SETTLED = "document.querySelector('h1') && !document.querySelector('[aria-busy=true]')"


def chromium_path() -> str | None:
    names = (os.environ.get("CHROMIUM"), "chromium", "chromium-browser", "google-chrome")
    return next((path for name in names if name and (path := shutil.which(name))), None)


@contextmanager
def running_chromium() -> Iterator[Browser]:
    """Without a Chromium on PATH or in ``CHROMIUM``, this takes the one from ``playwright install chromium``."""
    expect.set_options(timeout=PATIENCE_MS)
    with (
        sync_playwright() as playwright,
        playwright.chromium.launch(executable_path=chromium_path(), args=_FLAGS) as browser,
    ):
        yield browser


def place_hash(**place: object) -> str:
    tokens = (f"&p.ddp_buckets.{name}={quote(str(value), safe='')}" for name, value in place.items())
    return "#ddp_buckets" + "".join(tokens)


class Tab:
    """Our page, inside TensorBoard or exported. It may load only what lies under ``home``."""

    def __init__(self, page: Page, home: str) -> None:
        self.page = page
        self.home = home
        #: Requests that tried to leave, uncaught exceptions, dialogs, and errors that our frame wrote to the console.
        self.faults: list[str] = []
        page.set_default_timeout(PATIENCE_MS)
        page.route(lambda url: not url.startswith(home), self._refuse)
        page.on("pageerror", lambda error: self.faults.append(f"uncaught: {error.stack}"))
        page.on("console", self._note_error)
        page.on("dialog", self._note_dialog)

    def _refuse(self, route: Route) -> None:
        # TensorBoard's own page asks its server for fonts without the `--path_prefix`.
        if not route.request.url.startswith(urljoin(self.home, "/font-roboto/")):
            self.faults.append(f"request: {route.request.url}")
        route.abort()

    def _note_dialog(self, dialog: Dialog) -> None:
        self.faults.append(f"dialog: {dialog.message}")
        dialog.dismiss()

    def _note_error(self, message: ConsoleMessage) -> None:
        is_ours = _OUR_ROUTES in message.location["url"] or self.home.startswith("file:")
        if message.type == "error" and is_ours:
            self.faults.append(f"console: {message.text} ({message.location['url']})")

    @property
    def frame(self) -> Frame:
        if self.home.startswith("file:"):
            return self.page.main_frame
        frame = self.page.wait_for_selector("iframe[src*='name=ddp_buckets']", state="attached")
        content = frame and frame.content_frame()
        assert content
        return content

    def open(self, address: str) -> None:
        self.page.goto(address)
        self.settle()

    def show(self, **place: object) -> None:
        """Go to a place by the address bar, without loading TensorBoard again."""
        self.page.evaluate(
            """hash => location.hash === hash || new Promise(done => {
                addEventListener("hashchange", () => setTimeout(done), { once: true });
                location.hash = hash;
            })""",
            place_hash(**place),
        )
        self.settle()

    def settle(self) -> None:
        self.frame.wait_for_function(f"() => {_IS_SETTLED}", polling=50)

    def set_theme(self, theme: str) -> None:
        """Choose "light" or "dark" in TensorBoard's own menu."""
        root = self.frame.locator("html")
        if root.get_attribute("data-theme") != theme:
            self.page.locator("app-header-dark-mode-toggle").get_by_role("button").click()
            self.page.get_by_role("menuitem", name=theme).click()
        expect(root).to_have_attribute("data-theme", theme)

    def enter(self, label: str, text: str) -> None:
        field = self.frame.get_by_label(label)
        field.fill(text)
        field.press("Enter")

    def card(self, title: str) -> Locator:
        return self.frame.get_by_role("region", name=title, exact=True)

    def link(self, name: str) -> Locator:
        return self.frame.get_by_role("link", name=name, exact=True)

    @property
    def heading(self) -> Locator:
        return self.frame.locator("h1")

    def screenshot(self, path: Path) -> None:
        """Photograph the whole view, however long it is."""
        size = self.page.viewport_size
        assert size
        hidden_px = self.frame.evaluate("document.documentElement.scrollHeight - innerHeight")
        self.page.set_viewport_size({"width": size["width"], "height": size["height"] + hidden_px})
        self.page.screenshot(path=path)
        self.page.set_viewport_size(size)


@contextmanager
def opened_tab(browser: Browser, home: str, suffix: str = "#ddp_buckets", **options: Any) -> Iterator[Tab]:
    """Open ``home + suffix`` in a fresh profile, at the size of a laptop's screen. Any fault fails the caller."""
    with browser.new_context(**{"viewport": {"width": 1440, "height": 900}, **options}) as context:
        tab = Tab(context.new_page(), home)
        tab.open(home + suffix)
        yield tab
        assert not tab.faults, tab.faults


def cell_texts(within: Locator, text: str) -> list[str]:
    """The cells of the first table row that has ``text``."""
    row = within.locator("tr").filter(has_text=text).first
    row.wait_for()
    return [cell.strip() for cell in row.locator("> *").all_inner_texts()]
