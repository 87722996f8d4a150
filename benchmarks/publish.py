"""Make the tables and plots of docs/benchmarks.md from the figures that the benchmarks kept."""

import argparse
import hashlib
import json
import re
import sys
from pathlib import Path

import records
import tables

DOCS = Path(__file__).parent.parent / "docs"
PLACE = re.compile(r"(<!-- (\w+)\.json -->\n).*?(<!-- end -->)", re.DOTALL)
PLOTS = {  # the setting that each shows
    "per_byte": "SmolLM2-135M, 2048 tokens",
    "speed": "135M.gguf",
}


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__)
    records.add_option(parser)
    parser.add_argument("--docs", type=Path, default=DOCS, help="the folder of benchmarks.md and images")
    parser.add_argument("--check", action="store_true", help="change nothing, and fail if anything is out of date")
    args = parser.parse_args(arguments)

    def fill(place):
        text = tables.render(place[2], records.load(args.results, place[2]))
        return place[1] + (text and f"\n{text}\n\n") + place[3]

    page, stale = args.docs / "benchmarks.md", []
    if (text := PLACE.sub(fill, page.read_text("utf-8"))) != page.read_text("utf-8"):
        stale.append(page)
        if not args.check:
            page.write_text(text, "utf-8")
    for benchmark, setting in PLOTS.items():
        kept = records.load(args.results, benchmark)
        shown = {part: record for part, record in kept.items() if tables.setting(part) == setting}
        # Pixels differ between versions of matplotlib, so a picture carries a digest of what it shows.
        digest = hashlib.sha256(json.dumps(shown).encode()).hexdigest()
        picture = args.docs / "images" / f"{benchmark.replace('_', '-')}.png"
        if not shown and picture.exists():
            raise SystemExit(f"{picture} shows {setting}, and {benchmark}.json has no such figures")
        if shown and not (picture.exists() and digest.encode() in picture.read_bytes()):
            stale.append(picture)
            if not args.check:
                import charts  # matplotlib is an extra

                getattr(charts, benchmark)(shown).savefig(picture, metadata={"Source": digest})
    for path in stale:
        print(f"{path} is out of date: run benchmarks/publish.py" if args.check else f"wrote {path}")
    return not (args.check and stale)


if __name__ == "__main__":
    sys.exit(not main())
