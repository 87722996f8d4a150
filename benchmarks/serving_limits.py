"""`tieredkv serve` under requests that are too much: how soon each is refused, and what the others notice of it.

The server's address space is capped at 2 GB above its idle size, so this needs Linux.
"""

import json
import re
import resource
import sys
import tempfile
import threading
import time
import urllib.error
import urllib.request
from contextlib import ExitStack, contextmanager
from pathlib import Path

from common import make_parser, verdict
from records import Recorder
from serving import MODEL, serving, user

CAP, SIZE = 2 * 10**9, 8_000_000  # bytes
HELLO = [user("Hello")]


def with_schema(schema):
    return {"messages": HELLO, "response_format": {"type": "json_schema", "json_schema": {"schema": schema}}}


def too_much():
    links = {f"d{index}": {"properties": {"a": {"$ref": f"#/$defs/d{index + 1}"}}} for index in range(1000)}
    return {
        "1,000 definitions in a chain": with_schema({"$ref": "#/$defs/d0", "$defs": links | {"d1000": {}}}),
        "2,000 patterns for one string": with_schema({"allOf": [{"pattern": f"x{index}"} for index in range(2000)]}),
        "3,000 patterns for names": with_schema({"patternProperties": {f"^x{index}$": {} for index in range(3000)}}),
        "8 MB of empty messages": {"messages": SIZE // 3 * [{}]},
        "499,000 empty messages": {"messages": 499_000 * [{}]},
        "8 MB of numbers as messages": {"messages": SIZE // 2 * [0]},
        "8 MB of numbers in a schema": with_schema({"enum": SIZE // 2 * [0]}),
        "400,000 unknown options": {"messages": HELLO} | {f"k{index}": 1 for index in range(400_000)},
        "50,000 messages, the last wrong": {"messages": [*50_000 * HELLO, {}]},
        "a body of 100 MB": {"messages": [user(10**8 * "a")]},
    }


def status_kib(pid, name):
    return int(re.search(rf"{name}:\s*(\d+)", Path(f"/proc/{pid}/status").read_text())[1])


@contextmanager
def watched(server):
    """Fills a dict with the seconds taken, the slowest answer of /health, and the rise of the resident peak in MiB."""
    figures, over, url = {"health": 0.0}, threading.Event(), server.client.base_url.join("/health")

    def ask():
        while not over.wait(0.01):
            asked = time.perf_counter()
            server.client.get(url).raise_for_status()
            figures["health"] = max(figures["health"], time.perf_counter() - asked)

    Path(f"/proc/{server.pid}/clear_refs").write_text("5")  # resets the peak
    thread, before, started = threading.Thread(target=ask), status_kib(server.pid, "VmRSS"), time.perf_counter()
    thread.start()
    try:
        yield figures
    finally:
        figures["seconds"] = time.perf_counter() - started
        over.set()
        thread.join()
    figures["MiB"] = (status_kib(server.pid, "VmHWM") - before) / 1024


def refused(server, body):
    """Through urllib, which reads nothing until it has sent everything."""
    data, opener = (
        json.dumps(body, separators=(",", ":")).encode(),
        urllib.request.build_opener(urllib.request.ProxyHandler({})),
    )
    with watched(server) as figures:
        try:
            status = opener.open(f"{server.client.base_url}chat/completions", data).status
        except urllib.error.HTTPError as error:
            status = error.code
    return figures | {"status": status}


def short_answer(server, what):
    with watched(server) as figures:
        server.ask([user(what)], 8)
    return {f"8 tokens {what}": figures | {"status": 200}}


def beside_others(server, ends):
    def start(body):
        return connections.enter_context(server.client.stream("POST", "/completions", json=body | {"stream": True}))

    figures = short_answer(server, "alone")
    with ExitStack() as connections:
        start({"prompt": "1", "n": 8, "max_tokens": 1 << 20, "logit_bias": dict.fromkeys(ends, -100)})
        time.sleep(2)
        figures |= short_answer(server, "beside 8 endless answers")
    with ExitStack() as connections:
        thread = threading.Thread(target=start, args=({"prompt": SIZE // 16 * "One word of 16. "},))
        thread.start()
        time.sleep(1)
        figures |= short_answer(server, "while 8 MB of text are tokenised")
        thread.join()
    return figures


def main(arguments=None):
    parser = make_parser(__doc__)
    parser.add_argument("--model", default=MODEL, help="a name or a folder")
    parser.add_argument("--dtype", default="float32", help="of the weights and the memory")
    parser.add_argument("--ends", type=int, nargs="+", default=[0, 2], help="the model's end tokens")
    parser.set_defaults(memory="adaptive:budget=1024")
    args = parser.parse_args(arguments)
    recorder = Recorder("serving_limits", args)

    with tempfile.TemporaryDirectory() as folder, serving(args, folder) as server:
        server.ask(HELLO, 2)
        cap = 1024 * status_kib(server.pid, "VmSize") + CAP
        resource.prlimit(server.pid, resource.RLIMIT_AS, (cap, cap))
        refusals = {what: refused(server, body) for what, body in too_much().items()}
        figures = refusals | beside_others(server, args.ends)
    recorder.save(recorder.part("model", "dtype", "memory"), figures)
    met = [
        verdict("refused", sum(400 <= each["status"] < 500 for each in refusals.values()), at_least=len(refusals)),
        verdict("seconds to the slowest refusal", max(each["seconds"] for each in refusals.values()), at_most=2),
        verdict("seconds to the slowest /health", max(each["health"] for each in figures.values()), at_most=1),
    ]
    return all(met)


if __name__ == "__main__":
    sys.exit(not main())
