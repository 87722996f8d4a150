"""`tieredkv serve`: the wait for a first token late in a long chat, the gain from batching, and its memory over time.

The client is plain HTTP, since the `openai` package itself takes longer the more messages it is given.
"""

import json
import re
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from itertools import count
from pathlib import Path
from statistics import median

import httpx
from common import make_parser, verdict
from records import MIB, Recorder

from tieredkv.cli.inputs import read_text
from tieredkv.server.store import MOST_BYTES

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
MESSAGE = 300  # characters
TIMED, RESTARTS, CLIENTS, FULL_STATES = 5, 3, 8, 200


class Server:
    def __init__(self, url, pid):
        self.client, self.pid = httpx.Client(base_url=url, timeout=600, trust_env=False), pid

    def ask(self, messages, tokens):
        """The answer, the seconds to its first piece, and the usage."""
        body = {"messages": messages, "max_tokens": tokens, "temperature": 0, "stream": True}
        body["stream_options"] = {"include_usage": True}
        started, wait, text = time.perf_counter(), None, ""
        with self.client.stream("POST", "/chat/completions", json=body) as reply:
            for line in reply.raise_for_status().iter_lines():
                if line.startswith("data: {"):
                    chunk = json.loads(line.removeprefix("data: "))
                    for choice in chunk["choices"]:
                        text += choice["delta"].get("content", "")
                        if wait is None and (text or choice["finish_reason"]):
                            wait = time.perf_counter() - started
        return text, wait, chunk["usage"]

    def resident_bytes(self):
        return 1024 * int(subprocess.check_output(["ps", "-o", "rss=", "-p", str(self.pid)]))


def serving(args, folder):
    options = ["--model", args.model, "--memory", args.memory, "--device", args.device]
    return launched([*options, "--state-dir", folder, "--max-disk", "512"])


@contextmanager
def launched(options):
    """It ends as by kill -9."""
    line = [sys.executable, "-m", "tieredkv", "serve", "--port", "0", *options]
    with subprocess.Popen(line, stderr=subprocess.PIPE, text=True) as child:
        try:
            for said in child.stderr:
                if found := re.search(r"at (http://\S+)", said):
                    yield Server(found[1], child.pid)
                    return
                print(said, end="", file=sys.stderr)
            raise SystemExit("the server did not start")
        finally:
            child.kill()


def user(text):
    return {"role": "user", "content": text}


def long_chat(args, texts):
    """Between the timed turns the history grows by turns whose answers are taken from the text too."""
    messages = []

    def turn(server):
        messages.append(user(next(texts)))
        text, wait, usage = server.ask(messages, 16)
        messages.append({"role": "assistant", "content": text})
        time.sleep(0.5)  # a reader's pause, in which the server saves
        return wait, usage["prompt_tokens"]

    with tempfile.TemporaryDirectory() as folder:
        with serving(args, folder) as server:
            early, tokens = [turn(server)[0] for _ in range(1 + TIMED)][1:], 0
            while tokens < args.tokens:
                messages += [{"role": role, "content": next(texts)} for role in 10 * ["user", "assistant"]]
                tokens = turn(server)[1]
            late, restarted = [turn(server)[0] for _ in range(TIMED)], []
        for _ in range(RESTARTS):
            with serving(args, folder) as server:
                restarted.append(turn(server)[0])
    early, late, restarted = map(median, (early, late, restarted))
    figures = {
        f"seconds to the first token in turns 2 to {1 + TIMED}": early,
        f"the same after {tokens:,} tokens in {len(messages):,} messages": late,
        "the same there, as the first request after `kill -9`": restarted,
    }
    return figures, [
        verdict("late / early", late / early, at_most=1.5),
        verdict("restarted / early", restarted / early, at_most=1.5),
    ]


def clients(args, texts):
    """Each way has a new server, so that no prompt has been read before."""
    requests, speeds, answers = [[user(f"Go on with this story.\n\n{next(texts)}")] for _ in range(CLIENTS)], [], []
    for many in (1, CLIENTS):
        with tempfile.TemporaryDirectory() as folder, serving(args, folder) as server, ThreadPoolExecutor(many) as pool:
            started = time.perf_counter()
            replies = list(pool.map(lambda messages, server=server: server.ask(messages, args.answer), requests))
            speeds.append(sum(usage["completion_tokens"] for *_, usage in replies) / (time.perf_counter() - started))
        answers.append([text for text, *_ in replies])
    same = sum(alone == together for alone, together in zip(*answers, strict=True))
    figures = {
        "tokens generated a second, prefill included, for one client": speeds[0],
        f"the same for {CLIENTS} clients": speeds[1],
        f"greedy answers that are the same together as alone, of {CLIENTS}": same,
    }
    return figures, [
        verdict("together / alone", speeds[1] / speeds[0], at_least=2.5),
        verdict("the same answers", same, at_least=CLIENTS),
    ]


def conversations(args, texts):
    sizes, few = [], args.conversations // 10
    with tempfile.TemporaryDirectory() as folder, serving(args, folder) as server, ThreadPoolExecutor(CLIENTS) as pool:
        for more in (few, args.conversations - few):
            list(pool.map(lambda text: server.ask([user(text[:100])], 4), [next(texts) for _ in range(more)]))
            sizes.append(server.resident_bytes())
    counts = (few, args.conversations)
    figures = {f"resident MiB after {n:,} conversations": size / MIB for n, size in zip(counts, sizes, strict=True)}
    return figures, [verdict("later / earlier", sizes[1] / sizes[0], at_most=1.1)]


def full_states(args, texts):
    """Each conversation follows the same long text, which is read once, so each leaves states of the full size."""
    opening = [
        user("".join(next(texts) for _ in range(args.opening // MESSAGE))),
        {"role": "assistant", "content": "Yes."},
    ]
    with launched(["--model", args.model, "--memory", args.memory]) as server:
        idle, peak = server.resident_bytes(), 0
        tokens = server.ask([*opening, user("Go on.")], 1)[2]["prompt_tokens"]
        for number in range(FULL_STATES):
            server.ask([*opening, user(f"{number}. {next(texts)[:40]}")], 2)
            peak = max(peak, server.resident_bytes())
    figures = {
        "resident MiB before the first request": idle / MIB,
        f"the most after any of {FULL_STATES} conversations of {tokens:,} tokens": peak / MIB,
    }
    return figures, [verdict("rise / --max-memory", (peak - idle) / MOST_BYTES, at_most=1.25)]


def main(arguments=None):
    parts = {part.__name__: part for part in (long_chat, clients, conversations, full_states)}
    parser = make_parser(__doc__)
    parser.add_argument("text", type=Path)
    parser.add_argument("--model", default=MODEL, help="a name, a folder or a GGUF file")
    parser.add_argument("--tokens", type=int, default=50_000, help="of the long chat")
    parser.add_argument("--answer", type=int, default=128, help="the most tokens that each of several clients gets")
    parser.add_argument("--conversations", type=int, default=1000)
    parser.add_argument("--opening", type=int, default=10_000, help="characters before each full conversation")
    parser.add_argument("--only", nargs="+", choices=parts, default=list(parts))
    args = parser.parse_args(arguments)
    recorder = Recorder("serving", args)

    text = read_text(args.text)[args.skip :]
    texts = (text[start % (len(text) - MESSAGE) :][:MESSAGE] for start in count(0, MESSAGE))
    met = []
    for name in args.only:
        figures, verdicts = parts[name](args, texts)
        recorder.save(f"{recorder.part('model', 'memory')} | {name}", figures)
        met += verdicts
    return all(met)


if __name__ == "__main__":
    sys.exit(not main())
