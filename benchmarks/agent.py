"""An agent's long loop against `tieredkv serve`: the wait for a step, and what can be recalled.

Each step is a forced call, since a small model seldom makes one by itself, and then the tool's result. Every result has
the same form, so all the others are distractors for the one that is asked about.
"""

import argparse
import json
import random
import sys
import time
from pathlib import Path
from statistics import mean, median

from common import verdict
from records import Recorder, add_option
from serving import launched, user

from tieredkv.cli.inputs import read_text
from tieredkv.cli.options import DEFAULT_MODEL
from tieredkv.memory import spec

TIMED, TOOLS, NOTES = 5, 28, 930  # steps; tools; characters of prose in a result
TASK = "Go through the shipments one by one, and look each up."
SYLLABLES = ["ka", "lo", "mi", "ren", "tor", "va", "zu", "bel", "dra", "fen", "gos", "ny"]


def tools_of(text):
    def tool(name, description, properties):
        parameters = {"type": "object", "properties": properties, "required": list(properties)}
        return {"type": "function", "function": {"name": name, "description": description, "parameters": parameters}}

    fields = {name: {"type": "string", "description": f"The {name} of the record."} for name in ("owner", "title")}
    others = [tool(f"records_{index}", text[250 * index :][:250], fields) for index in range(1, TOOLS)]
    return [tool("next_shipment", "Look up the next shipment.", {}), *others]


def shipment(step, chance, notes):
    depot, signer = ("".join(chance.choices(SYLLABLES, k=4)).title() for _ in range(2))
    return {"step": step, "depot": depot, "signed_by": signer, "seal": chance.randrange(10**5, 10**6), "notes": notes}


def loop(server, args, text):
    """The messages, the tools, the results, and the seconds and the prompt's tokens of each step that was requested."""
    messages = [{"role": "system", "content": "You are a clerk. " + text[:1000]}, user(TASK)]
    tools, chance, results, waits, tokens = tools_of(text[1000:]), random.Random(0), [], [], []
    choice = {"type": "function", "function": {"name": "next_shipment"}}
    for step in range(1, args.steps + 1):
        call = {"id": f"c{step}", "type": "function", "function": {"name": "next_shipment", "arguments": "{}"}}
        message = {"role": "assistant", "content": None, "tool_calls": [call]}
        if not args.at_once:
            body = {"messages": messages, "tools": tools, "tool_choice": choice, "temperature": 0}
            before = time.perf_counter()
            reply = server.client.post("/chat/completions", json=body).raise_for_status().json()
            waits.append(time.perf_counter() - before)
            tokens.append(reply["usage"]["prompt_tokens"])
            message = reply["choices"][0]["message"]
            print(f"step {step}: {waits[-1]:.2f} seconds, {reply['usage']}", file=sys.stderr, flush=True)
        results.append(shipment(step, chance, text[10_000 + NOTES * step :][:NOTES]))
        content = json.dumps(results[-1], ensure_ascii=False)
        messages += [message, {"role": "tool", "tool_call_id": message["tool_calls"][0]["id"], "content": content}]
    return messages, tools, results, waits, tokens


def quotes(server, messages, tools, question, result):
    body = {"messages": [*messages, user(question)], "tools": tools, "tool_choice": "none"}
    reply = server.client.post("/chat/completions", json=body | {"temperature": 0, "max_tokens": 64})
    answer = reply.raise_for_status().json()["choices"][0]["message"]["content"]
    print(f"{question} ({result['seal']}) {answer!r}", file=sys.stderr, flush=True)
    return str(result["seal"]) in answer


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", type=Path)
    parser.add_argument("--model", default=DEFAULT_MODEL, help="a name or a folder")
    parser.add_argument("--memory", default=spec.DEFAULT)
    parser.add_argument("--skip", type=int, default=30_000, help="characters of front matter to pass over")
    parser.add_argument("--steps", type=int, default=300)
    parser.add_argument(
        "--at-once", action="store_true", help="send the whole history in one request, and time no step"
    )
    parser.add_argument("--state-dir", type=Path, help="a folder that keeps what was read, for later runs")
    add_option(parser)
    args = parser.parse_args(arguments)
    recorder = Recorder("agent", args)

    kept = ["--state-dir", args.state_dir] if args.state_dir else []
    with launched(["--model", args.model, "--memory", args.memory, *kept]) as server:
        server.client.timeout = None
        messages, tools, results, waits, tokens = loop(server, args, read_text(args.text)[args.skip :])
        asked = results[2 :: max(1, args.steps // 10)]
        by_name, by_step = (
            [quotes(server, messages, tools, question.format(**each), each) for each in asked]
            for question in (
                "What is the seal of the shipment at the {depot} depot?",
                "What was the seal in step {step}?",
            )
        )
    found = {"a name in it": by_name, "the step's number": by_step}
    figures = {
        f"results that are quoted when asked for by {label}, of {len(asked)}": sum(found[label]) for label in found
    }
    met = verdict("results that are quoted", mean(by_name + by_step), at_least=0.85)
    if waits:
        early, late = median(waits[1 : 1 + TIMED]), median(waits[-TIMED:])
        figures[f"seconds for the first step, of {tokens[0]:,} tokens"] = waits[0]
        figures[f"seconds for a step, in steps 2 to {1 + TIMED}"] = early
        figures[f"the same in the last {TIMED} of {args.steps}, at {tokens[-1]:,} tokens"] = late
        met &= verdict("late / early", late / early, at_most=1.5)
    recorder.save(recorder.part("model", "memory"), figures)
    return met


if __name__ == "__main__":
    sys.exit(not main())
