"""Characters whose meaning depends on how they are set: in a symbol font, or raised."""

import re

RAISED = "\ufdd0"  # put before raised text, since anydoc does not report it. Unicode keeps this code for internal use
UNKNOWN = "\ufffd"

_POWER = re.compile(rf"([^\s{RAISED}]?){RAISED}((?:[-+−–]{RAISED}?)?\d[\d{RAISED}]*)")
_FONTS = {  # stretches of characters, by their first code
    "symbol": {
        0x20: " !∀#∃%&∋()∗+,−./0123456789:;<=>?≅ΑΒΧΔΕΦΓΗΙϑΚΛΜΝΟΠΘΡΣΤΥςΩΞΨΖ[∴]⊥_‾αβχδεφγηιϕκλµνοπθρστυϖωξψζ{|}∼",
        0xA0: "€ϒ′≤⁄∞ƒ♣♦♥♠↔←↑→↓°±″≥×∝∂•÷≠≡≈…⏐⎯↵ℵℑℜ℘⊗⊕∅∩∪⊃⊇⊄⊂⊆∈∉∠∇®©™∏√⋅¬∧∨⇔⇐⇑⇒⇓◊⟨®©™∑",
        0xF1: "⟩∫",
    },
    "wingdings": {
        0x20: " ✏✂✁👓🔔📖🕯☎✆✉",
        0x36: "⌛⌨",
        0x3F: "✍✍✌👌👍👎☜☞☝☟🖐☺😐☹💣☠⚐🏱✈☼💧❄✝✞🕈✠✡☪☯ॐ☸♈♉♊♋♌♍♎♏♐♑♒♓&&●❍■□◻❑❒⬧⧫◆❖⬥⌧⮹⌘❀✿❝❞",
        0x80: "⓪①②③④⑤⑥⑦⑧⑨⑩⓿❶❷❸❹❺❻❼❽❾❿",
        0x9E: "·•▪○○○◉◎○▪☐▲✦★✶✴✹✵",
        0xD8: "➢",
        0xDF: "←→↑↓↖↗↙↘←→↑↓↖↗↙↘⇦⇨⇧⇩⬄⇳",
        0xFB: "✗✓☒☑",
    },
    "wingdings 2": {0x4F: "✗✓☒☑☒☒", 0xA3: "☐"},
    "wingdings 3": {},
    "webdings": {0x61: "✓"},
}
_TABLES = {
    font: {base + code: known.get(code, UNKNOWN) for code in range(0x21, 0x100) for base in (0, 0xF000)} | {0xF020: " "}
    for font, stretches in _FONTS.items()
    for known in [{code: each for first, stretch in stretches.items() for code, each in enumerate(stretch, first)}]
}


def is_symbolic(font: str) -> bool:
    return font.lower() in _TABLES


def shown(text: str, font: str) -> str:
    """What `text` looks like in `font`. Office stores a symbol as its code in the font, or as that plus 0xF000."""
    table = _TABLES.get(font.lower())
    return text.translate(table) if table else text


def with_powers(text: str) -> str:
    """`10^6`, but `1st`."""
    if RAISED in text:
        text = _POWER.sub(lambda power: power[1] + "^" * len(power[1]) + power[2], text)
    return text.replace(RAISED, "")
