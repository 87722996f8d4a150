import json

import claims
import plan
import pytest
import report
from noise import FAILS, HOLDS, verdict

LOOSEST_SUM = plan.swept(plan.LOOSEST, "sum")

# Made-up results in which everything is as the papers say: (loss, floor), where not (2.06, 0.4).
AS_CLAIMED = {
    plan.STOCK: (2.6, 0.4),
    plan.SINK: (2.2, 0.4),
    plan.KMEANS_128: (4.2, 0.35),
    plan.KMEANS_64: (4.4, 0.2),
    plan.KMEANS_32: (4.6, 0.1),
    plan.DPMEANS_128: (5.0, 0.1),
    plan.DPMEANS_64: (5.0, 0.1),
    plan.NO_ROPE: (5.0, 0.1),
    plan.REINDEXED: (5.0, 0.1),
    plan.NEITHER: (2.1, 0.2),
    plan.LONG_RING: (2.0, 0.1),
    LOOSEST_SUM: (3.0, 0.1),
}


def write_results(path, figures):
    results = {"setting": {"model": "models/$made-up$", "trained_length": 16, "seeds": 3, "passages": 3}}
    results["setting"]["temperature"] = 1
    results |= {"text_ratio": 0.5} | {kind: {} for kind in plan.PLAN}
    for kind, names in plan.PLAN.items():
        for name in names:
            loss, floor = figures.get(name, (2.06, 0.4))
            losses, floors = ([value + offset for offset in (-0.03, 0, 0.03)] for value in (loss, floor))
            results[kind][name] = {
                "difference": 1e-5,
                "largest_logit": 10,
                "empty": [70, 70],
                "full": [30, 31] if "kmeans" in name else [68, 69],
                "losses": losses,
                "past_trained": losses,
                "by_position": [loss] * 32,
                "ratios": [[0.5, each] for each in floors],
                "floors": floors,
                "tokens": [[0] * 8] * 3,
                "counts": {
                    "births": 3 if "dpmeans" in name else 128,
                    "nerode_merges": 0 if "g=1" in name else 50,
                    "refusals": 9 if "g=1" in name else 0,
                },
            }
    path.write_text(json.dumps(results))
    return path


def verdicts_of(path):
    return {each.title: verdict(each.checks) for each in claims.findings(claims.Results(path)) if each.checks}


def test_the_papers_own_story_holds_throughout(tmp_path):
    assert list(verdicts_of(write_results(tmp_path / "a.json", AS_CLAIMED)).values()) == [HOLDS] * 12


@pytest.mark.parametrize(
    ("change", "title"),
    [
        ({plan.DPMEANS_64: (5.5, 0.1)}, "K-Means 2"),
        ({plan.NO_ROPE: (5.0, 0.5)}, "K-Means 3"),
        ({plan.REINDEXED: (5.0, 0.5)}, "K-Means 4"),
        ({plan.LONG_RING: (2.0, 0.4)}, "Tiered 2"),
        ({LOOSEST_SUM: (3.0, 0.4)}, "Tiered 3"),
        ({plan.BOTH: (2.5, 0.4)}, "Tiered 5"),
        ({plan.GATED_32: (2.06, 0.2)}, "Tiered 6"),
        ({plan.KMEANS_32: (4.6, 0.3)}, "Tiered 6"),
        ({plan.SINK: (2.0, 0.4)}, "Sink baseline"),
        ({plan.STOCK: (2.0, 0.4)}, "Standing best"),
        ({plan.STOCK: (4.5, 0.4)}, "Frozen tax"),
    ],
)
def test_a_contrary_result_fails_its_finding_alone(change, title, tmp_path):
    verdicts = verdicts_of(write_results(tmp_path / "a.json", AS_CLAIMED | change))
    assert {name: each for name, each in verdicts.items() if each != HOLDS} == {title: FAILS}


def test_the_report_has_a_verdict_for_each_model_and_draws_every_plot(tmp_path, capsys):
    paths = write_results(tmp_path / "a.json", AS_CLAIMED), write_results(tmp_path / "b.json", {})
    report.main([*map(str, paths), "--plots", str(tmp_path / "plots")])
    rows = capsys.readouterr().out.split("\n\n")[1].splitlines()[2:]
    assert len(rows) == 13
    assert rows[0].count("cannot be tested") == 2
    assert rows[-1].endswith(f"| **{HOLDS}**: 4.200 against 2.600 | **{FAILS}**: 2.060 against 2.060 |")
    assert len(list((tmp_path / "plots").glob("*.png"))) == 6


def test_an_unfinished_run_is_refused(tmp_path):
    path = write_results(tmp_path / "a.json", {})
    path.write_text(json.dumps(json.loads(path.read_text()) | {"stream": {}}))
    with pytest.raises(SystemExit, match="not a finished run"):
        report.main([str(path)])
