"""Takes the picture of the chat page, with the default model and docs/: `python -m scripts.screenshot [QUESTION]`."""

import io
import re
import subprocess
import sys

from PIL import Image

from tests.page.browser import Tab, chromium

QUESTION = "After how many minutes does the server close an idle connection?"
TARGET = "docs/images/page.png"


def address_of(server: subprocess.Popen) -> str:
    for line in server.stderr:
        print(line, end="", file=sys.stderr)
        if found := re.search(r"at (http://\S+)/v1", line):
            return found[1]
    sys.exit("the server did not start")


def screenshot(url: str, question: str) -> bytes:
    with chromium() as browser:
        page = browser.new_page(viewport={"width": 1040, "height": 560}, device_scale_factor=2)
        page.goto(url)
        tab = Tab(page)
        tab.send(question)
        page.locator("article[aria-busy=false]").wait_for(timeout=600_000)
        print(tab.turns.inner_text())
        if not (sources := page.locator(".sources summary")).count():
            sys.exit("the answer has no source, so no picture was saved")
        sources.first.click()
        page.locator("#scroller").evaluate("node => node.scrollTo(0, 0)")
        return page.screenshot()


def main() -> None:
    command = [sys.executable, "-m", "tieredkv", "serve", "--documents", "docs/", "--port", "0"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as server:
        try:
            picture = screenshot(address_of(server), " ".join(sys.argv[1:]) or QUESTION)
        finally:
            server.terminate()
    Image.open(io.BytesIO(picture)).convert("RGB").quantize(256).save(TARGET, optimize=True)


if __name__ == "__main__":
    main()
