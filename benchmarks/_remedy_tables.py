"""The tables that set `compare` beside its baselines, each as a header and rows."""

import statistics
from collections import Counter
from typing import Any

from benchmarks._markdown import Table, spread
from benchmarks._runs import read

Seeds = list[dict[str, Any]]
PICK = "`compare`'s pick"
REMEDIES = (
    "logit adjustment",
    "tuned offsets",
    "class weights",
    "class weights, offsets",
    "class weights, all rows",
    "tuned threshold",
)
GROUPS = (
    "plain",
    "group-balanced sampling",
    "group weights",
    "DFR",
    "ExponentiatedGradient",
    "ThresholdOptimizer",
    "fine_tune_head",
)


def tasks(table: str) -> dict[str, Seeds]:
    """Join each seed's baselines and ours. A seed counts once `compare` has run on it."""
    found: dict[str, dict[int, dict[str, Any]]] = {}
    for line in sorted(read(table), key=lambda line: line["row"].split(":")[0]):
        found.setdefault(line["row"].partition(" | ")[0], {}).setdefault(line["seed"], {}).update(
            line["scores"]
        )
    ran = {
        row: [{**s, PICK: s[s["pick"]]} for s in seeds.values() if "pick" in s]
        for row, seeds in found.items()
    }
    return {row: seeds for row, seeds in ran.items() if seeds}


def _mean(seeds: Seeds, method: str, key: str = "value") -> float:
    return 100 * statistics.mean(seed[method][key] for seed in seeds)


def _lead(seeds: Seeds, method: str) -> list[float]:
    return [seed[PICK]["value"] - seed[method]["value"] for seed in seeds]


def remedies() -> Table:
    def shown(seeds: Seeds, method: str) -> str:
        if method not in seeds[0]:
            return "-"
        shortfall = _mean(seeds, method, "violation")
        return f"{_mean(seeds, method):.1f}" + (f" ({shortfall:.1f})" if shortfall else "")

    found, rows = tasks("remedies"), []
    for row, seeds in found.items():
        best = max(
            (method for method in REMEDIES if method in seeds[0]),
            key=lambda method: _mean(seeds, method),
        )
        rows.append(
            [
                row,
                *(shown(seeds, method) for method in ("plain", *REMEDIES, PICK)),
                spread(_lead(seeds, best), "+"),
                str(len(seeds)),
            ]
        )
    leads = (
        [statistics.mean(_lead(s, method)) for s in found.values() if method in s[0]]
        for method in REMEDIES
    )
    rows.append(
        [
            "The pick's mean lead",
            "",
            *(f"{100 * statistics.mean(lead):+.1f}" for lead in leads),
            "",
            "",
            "",
        ]
    )
    return [
        "",
        *(method.capitalize() for method in ("plain", *REMEDIES)),
        PICK,
        "Lead over the best",
        "Seeds",
    ], rows


def _picks(seeds: Seeds) -> str:
    return ", ".join(
        f"{name} {times}" for name, times in Counter(seed["pick"] for seed in seeds).most_common()
    )


def estimates() -> Table:
    return [
        "",
        "Picks",
        "The pick's validation score",
        "Estimate",
        "Test",
        "Estimate less test",
    ], [
        [
            row,
            _picks(seeds),
            f"{_mean(seeds, PICK, 'validation'):.1f}",
            f"{100 * statistics.mean(seed['estimate'] for seed in seeds):.1f}",
            f"{_mean(seeds, PICK):.1f}",
            spread([seed["estimate"] - seed[PICK]["value"] for seed in seeds], "+"),
        ]
        for row, seeds in (tasks("estimates") | tasks("remedies")).items()
    ]


def kept_classes() -> Table:
    """Each class's recall under the floor on melanoma."""
    seeds = tasks("remedies")["HAM10000: accuracy, melanoma recall 0.9"]

    def row(method: str) -> list[str]:
        by_class = zip(*(seed[method]["recalls"] for seed in seeds), strict=True)
        return [
            f"{_mean(seeds, method):.1f}",
            *(f"{100 * statistics.mean(recalls):.0f}" for recalls in by_class),
        ]

    methods = {
        "Plain": "plain",
        "Free offsets": "tuned offsets",
        "Class weights, all rows": "class weights, all rows",
    }
    header = ["", "Accuracy", "akiec", "bcc", "bkl", "df", "mel", "nv", "vasc"]
    return header, [
        [title, *row(method)]
        for title, method in {**methods, "`offsets`": "offsets", PICK: PICK}.items()
    ]


def new_source() -> Table:
    peers, rows = ("new rows alone", "all rows"), []
    for row, seeds in tasks("new_source").items():
        scores = (
            f"{_mean(seeds, method):.1f}" for method in ("as_is", *peers, "dfr", "refit", PICK)
        )
        lead = _lead(seeds, max(peers, key=lambda peer: _mean(seeds, peer)))
        rows.append([row, *scores, spread(lead, "+"), str(len(seeds))])
    return [
        "",
        "Plain",
        "New rows alone",
        "All rows",
        "`dfr`",
        "`refit`",
        PICK,
        "Lead over the better",
        "Seeds",
    ], rows


def groups() -> Table:
    def shown(seeds: Seeds, method: str) -> str:
        if method not in seeds[0]:
            return "-"
        return f"{spread([seed[method]['value'] for seed in seeds])} ({_mean(seeds, method, 'accuracy'):.1f})"

    found = tasks("groups")
    return ["", *found], [
        [method, *(shown(seeds, method) for seeds in found.values())] for method in (*GROUPS, PICK)
    ]
