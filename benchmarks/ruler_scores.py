"""Answering RULER's samples and keeping each score. peers.py uses this too, so it does not import tieredkv."""

import time

import records


def score(read, tokenizer, sample):
    """The share of the answers in the greedy continuation, as in the harness. `read`: ids -> the next logits."""
    ids, written, found = sample["question"], [], 0
    while len(written) < sample["new tokens"] and found < 1:  # more tokens could not lower it
        ids = [int(read(ids).argmax())]
        if ids == [tokenizer.eos_token_id]:
            break
        written += ids
        text = tokenizer.decode(written, skip_special_tokens=True).lower()
        found = sum(answer.lower() in text for answer in sample["answers"]) / len(sample["answers"])
    return found


def run(recorder, setting, samples, rows, again=()):
    """Score what is not kept yet, first samples first, so that a run can be stopped at any time.

    `samples` are by task. `rows` maps a name to a function from a sample to its score and the row's other figures.
    What is kept of the rows in `again` is replaced.
    """
    for index in range(max(map(len, samples.values()))):
        for task, made in samples.items():
            for name, answer in rows.items() if index < len(made) else ():
                part, digests = f"{setting} | {task} | {name}", [each["digest"] for each in made[: index + 1]]
                kept = records.load(recorder.folder, "ruler").get(part, {}).get("figures", {})
                if kept.get("samples", [])[: index + 1] == digests and name not in again:
                    continue
                start = time.perf_counter()
                got, figures = answer(made[index])
                scores = [*kept.get("scores", [])[:index], got]
                recorder.save(part, figures | {"samples": digests, "scores": scores}, quietly=True)
                print(f"{task} {index + 1}, {name}: {got:.2f} in {time.perf_counter() - start:.0f} s", flush=True)


def by_memory(kept):
    """{memory: {task: figures}}, of the records of one setting."""
    rows = {}
    for part, record in kept.items():
        _, task, name = part.split(" | ")
        rows.setdefault(name, {})[task] = record["figures"]
    return rows


def paired(first, second):
    """The sums over tasks of two memories' mean scores, on the samples that both have answered."""
    sums = [0, 0]
    for task in first.keys() & second.keys():
        scores = [dict(zip(row[task]["samples"], row[task]["scores"], strict=True)) for row in (first, second)]
        for sample in (common := scores[0].keys() & scores[1].keys()):
            sums = [total + each[sample] / len(common) for total, each in zip(sums, scores, strict=True)]
    return sums
