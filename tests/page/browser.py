"""The Chromium that is installed, and the page in it as a user handles it."""

import base64
import os
import shutil
from contextlib import contextmanager

from playwright.sync_api import expect, sync_playwright

NAMES = ["chromium", "chromium-browser", "google-chrome"]
SECONDS = 120
# Names under .local lead to loopback, and a page from one is no secure context. Nothing else can be reached.
_NETWORK = ["--no-proxy-server", "--host-resolver-rules=MAP *.local 127.0.0.1, MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"]
_DROP = """([name, encoded]) => {
    const dataTransfer = new DataTransfer();
    dataTransfer.items.add(new File([Uint8Array.from(atob(encoded), (byte) => byte.charCodeAt(0))], name));
    document.body.dispatchEvent(new DragEvent("drop", {dataTransfer, bubbles: true, cancelable: true}));
}"""


@contextmanager
def chromium():
    path = os.environ.get("CHROMIUM") or next(filter(None, map(shutil.which, NAMES)), None)
    if not path:
        raise FileNotFoundError("no Chromium is on PATH: install it, as in `apt install chromium`, or set CHROMIUM")
    expect.set_options(timeout=SECONDS * 1000)
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=path, args=["--disable-gpu", "--disable-quic", *_NETWORK])
        yield browser
        browser.close()


class Tab:
    def __init__(self, page):
        self.page = page
        self.box, self.notice = page.get_by_role("textbox", name="Message"), page.locator("#notice")
        self.turns, self.answers = page.locator("article"), page.locator(".answer")
        self.listed = page.get_by_role("navigation").get_by_role("listitem").get_by_role("link")

    def button(self, name):
        return self.page.get_by_role("button", name=name, exact=True)

    def send(self, text):
        self.box.fill(text)
        self.box.press("Enter")

    def answered(self, text):
        """Waits until the last answer holds the text, has ended, and is stored."""
        expect(self.page.locator("article:last-child[aria-busy=false] .answer")).to_contain_text(text)

    def drop(self, name, content):
        self.page.evaluate(_DROP, [name, base64.b64encode(content).decode()])
