"""The README's table, which repeats one figure of each of several others."""

from statistics import mean

from benchmarks import _remedy_tables, _tagging_tables
from benchmarks._markdown import markdown, runs_by_row
from benchmarks._remedy_tables import PICK


def _row(title: str, plain: float, simple: dict[str, float], ours: float, how: str) -> list[str]:
    """The alternative that is shown has the highest test score, which favours it."""
    best = max(simple, key=simple.__getitem__)
    return [
        title,
        f"{100 * plain:.1f}",
        f"{100 * simple[best]:.1f}, {best}",
        f"{100 * ours:.1f}, {how}",
    ]


def _of_fax(title: str, task: str, augmentation: str) -> list[str]:
    runs = runs_by_row("shortcuts")[task]
    test = {name: mean(run["test"][name] for run in runs) for name in runs[0]["test"]}
    simple = {augmentation: test["augmentation"], "always focused": test["focused"]}
    return _row(title, test["plain"], simple, test["swap"], "FaX with swapping")


def _of_selmix(title: str, objective: str) -> list[str]:
    runs = runs_by_row("supervised")[f"SelMix: {objective}"]
    test = {name: mean(run[name] for run in runs) for name in runs[0] if name.endswith("_value")}
    simple = {"logit adjustment": test["adjusted_value"], "tuned offsets": test["offsets_value"]}
    return _row(title, test["plain_value"], simple, test["selmix_value"], "SelMix")


def _of_compare(title: str, table: str, task: str, baselines: tuple[str, ...]) -> list[str]:
    seeds = _remedy_tables.tasks(table)[task]
    methods = [method for method in ("plain", PICK, *baselines) if method in seeds[0]]
    test = {method: mean(seed[method]["value"] for seed in seeds) for method in methods}
    plain = test.pop("plain")
    ours = test.pop(PICK)
    return _row(title, plain, test, ours, "`compare`")


def _of_tags(title: str, task: str) -> list[str]:
    runs = _tagging_tables.tasks_of("F1")[task]
    test = {name: mean(run[name] for run in runs) for name in _tagging_tables.METHODS}
    plain = test.pop("as_is")
    simple = {
        _tagging_tables.METHODS[name].lower(): score
        for name, score in test.items()
        if name not in ("offsets", "refit", "best")
    }
    return _row(title, plain, simple, test["best"], "`compare_outputs`")


def headline() -> str:
    remedies = _remedy_tables.REMEDIES
    over_groups = tuple(name for name in _remedy_tables.GROUPS if name != "fine_tune_head")
    header = ["Test data, in percent", "Plain", "The strongest simple alternative", "This library"]
    rows = [
        _of_fax("CIFAR-10 with a colour cast, accuracy", "Colour cast", "colour jitter"),
        _of_fax("CIFAR-10 with a printed tag, accuracy", "Tag", "noise over the tag"),
        _of_selmix("Long-tailed CIFAR-10, min recall", "min_recall"),
        _of_compare("HAM10000, mean recall", "remedies", "HAM10000: mean recall", remedies),
        _of_compare("Adult, worst recall by class and sex", "groups", "Adult", over_groups),
        _of_tags("Bibtex, 159 tags, macro F1", "Bibtex, 1,500 rows"),
    ]
    return markdown(header, rows)
