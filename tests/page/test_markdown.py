"""Markdown, as the browser builds it."""

import random
import re

import pytest

RENDER = """async (texts) => {
    const {markdown} = await import("./page/markdown.js");
    return texts.map((text) => markdown(text).map((node) => node.outerHTML).join(""));
}"""
# The characters that regular expressions were run over, and the nodes that were made.
WORK = """async (texts) => {
    const {markdown} = await import("./page/markdown.js");
    const {exec} = RegExp.prototype, {append} = Element.prototype;
    let work;
    RegExp.prototype.exec = function (text) {
        const start = this.global || this.sticky ? this.lastIndex : 0, found = exec.call(this, text);
        work += 1 + (found ? found.index + found[0].length : this.sticky ? start : text.length) - start;
        return found;
    };
    Element.prototype.append = function (node) { work++; append.call(this, node); };
    return texts.map((text) => { work = 0; markdown(text); return work; });
}"""
CASES = {
    "# A #\nb\nc\n\nD\n===\n\n***": "<h1>A</h1><p>b\nc</p><h1>D</h1><hr>",
    "*a* **b** ***c*** ~~d~~": "<p><em>a</em> <strong>b</strong> <em><strong>c</strong></em> <del>d</del></p>",
    "**a (*b*)** **c:**d": "<p><strong>a (<em>b</em>)</strong> <strong>c:</strong>d</p>",
    r"snake_case_name, 2 * 3 * 4, \*a\*, C:\dir, **open": r"<p>snake_case_name, 2 * 3 * 4, *a*, C:\dir, **open</p>",
    "`*a*` `` b`c `` `open": "<p><code>*a*</code> <code>b`c</code> `open</p>",
    "```py\n\tif a:\n\n  # b\n```\nc": "<pre><code>\tif a:\n\n  # b</code></pre><p>c</p>",
    "````\n```\n<b>": "<pre><code>```\n&lt;b&gt;</code></pre>",
    "a\n\n    b": "<p>a</p><pre><code>b</code></pre>",
    "> a\n> > b\n\nc": "<blockquote><p>a</p><blockquote><p>b</p></blockquote></blockquote><p>c</p>",
    "- a\n    - b\n- c": "<ul><li><p>a</p><ul><li><p>b</p></li></ul></li><li><p>c</p></li></ul>",
    "3. a\n  * b\n\n4. c": '<ol start="3"><li><p>a</p><ul><li><p>b</p></li></ul></li><li><p>c</p></li></ol>',
    "- a\n  ```\n  b\n\n   c\n  ```": "<ul><li><p>a</p><pre><code>b\n\n c</code></pre></li></ul>",
    "a | b\n-|-:\n| `c\\|d` | 1 |": (
        '<table><thead><tr><th class="left">a</th><th class="right">b</th></tr></thead>'
        '<tbody><tr><td class="left"><code>c|d</code></td><td class="right">1</td></tr></tbody></table>'
    ),
    '[*a*](http://b.test/c_(d) "e")': '<p><a href="http://b.test/c_(d)"><em>a</em></a></p>',
    "(http://a.test/b_c_d).": '<p>(<a href="http://a.test/b_c_d">http://a.test/b_c_d</a>).</p>',
    "![](http://a.test/b.png)": '<p><a href="http://a.test/b.png">http://a.test/b.png</a></p>',
    "[a](javascript:b) [c](/metrics) d[0]": "<p>[a](javascript:b) [c](/metrics) d[0]</p>",
}
ODD = ["*a ", "*a _b ", "a* ", "[", "[a](", "](()", "` ", "> ", "- ", "- a\n", "|a\n|-\n", " #", "<http://", "\\"]


@pytest.fixture(scope="module")
def page(browser, server):
    with browser.new_page() as opened:
        opened.goto(server.url)
        yield opened


def test_each_form(page):
    rendered = page.evaluate(RENDER, list(CASES))
    plain = [re.sub(r' (tabindex|title|target|rel)="[^"]*"', "", html) for html in rendered]
    assert dict(zip(CASES, plain, strict=True)) == CASES


def test_no_word_is_lost_however_the_marks_are_mixed(page):
    rng = random.Random(0)
    marks = [*"*_`[]()|>#-\\\t \n\n\n", "**", "~~", "![", "- ", "  ", "|-|", "<b>", "===", "日"]
    texts = ["".join(rng.choices(marks, k=40)) for _ in range(500)]
    for text, html in zip(texts, page.evaluate(RENDER, texts), strict=True):
        assert "<b>" not in html and ("```" in text or html.count("日") == text.count("日")), text


def test_work_grows_in_step_with_odd_input(page):
    def texts(count):
        wide_table = f"{'|a' * count}\n{'|-' * count}\n" + "|\n" * count
        return [piece * count for piece in ODD] + ["*a " * count + "b* " * count, wide_table]

    small, large = (page.evaluate(WORK, texts(count)) for count in (250, 1000))
    assert [text[:12] for text, less, more in zip(texts(9), small, large, strict=True) if more > 4.5 * less] == []
