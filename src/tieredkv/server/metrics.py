"""/metrics, in Prometheus's text format."""

from collections import Counter

from tieredkv.server.runner import Runner

CONTENT_TYPE = "text/plain; version=0.0.4"


def render(runner: Runner, responses: Counter[int]) -> str:
    totals, store = runner.totals, runner.store
    figures = [
        ("prompt_tokens_total", "Tokens in prompts.", totals["prompt_tokens"]),
        ("cached_tokens_total", "Tokens in prompts that the prefix cache had.", totals["cached_tokens"]),
        ("completion_tokens_total", "Tokens generated.", totals["completion_tokens"]),
        ("decode_steps_total", "Decode steps, each for a whole batch.", totals["decode_steps"]),
        ("running", "Choices in the batch.", len(runner.running)),
        ("waiting", "Choices in the queue.", len(runner.waiting)),
        ("set_aside", "Those of them that were preempted.", len(runner.scheduler.preempted)),
        ("states_in_memory", "States kept in memory.", len(store.in_memory)),
        ("memory_bytes", "The size of those.", store.nbytes),
        ("states_on_disk", "States kept in the state folder.", len(store.on_disk)),
        ("disk_bytes", "The size of those.", store.disk_bytes),
    ]
    lines = _header("responses_total", "Responses of the routes that take a body.")
    lines += [f'tieredkv_responses_total{{status="{status}"}} {count}' for status, count in sorted(responses.items())]
    for name, meaning, value in figures:
        lines += [*_header(name, meaning), f"tieredkv_{name} {value}"]
    return "\n".join(lines) + "\n"


def _header(name: str, meaning: str) -> list[str]:
    kind = "counter" if name.endswith("_total") else "gauge"
    return [f"# HELP tieredkv_{name} {meaning}", f"# TYPE tieredkv_{name} {kind}"]
