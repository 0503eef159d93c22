"""What an audit says of each split's scores, and of data from another source."""

from lightning_fax._audit.result import Audit
from lightning_fax._audit.shift_findings import Difference
from lightning_fax._render.findings import Figure, Finding
from lightning_fax._render.table import Table, number

NOT_CHECKED = (
    "No data from another source was checked, and a model can fail there whatever it scores here. "
    "Give unlabelled inputs from where it will be used as `new_data` (`--new_data` in the command)."
)
_LABELLING = (
    "Label a random sample of 100 to 200 new inputs, unless you have one, and give it to `compare` "
    "as the validation data. That measures the model there, and adapts it:"
)
_ADAPTING = 'rule = compare(model, {"train": training_loader, "val": labelled_loader}).rule()'
_NAMED_CLASSES = 8
_LEAST_SHARE = 0.001  # a share of 0 would tell the rule never to predict that class


def score_table(audit: Audit) -> Table:
    """Return each split's scores. An audit that an earlier release stored has none."""
    rows = [
        [split, *("-" if value is None else number(value) for value in scores.values())]
        for split, scores in audit.scores.items()
    ]
    notes = ["These scores include the near copies."] if audit.copies else []
    return Table(["Split", "Accuracy", "Mean recall", "ROC AUC"], rows, notes)


def finding(audit: Audit) -> tuple[Finding | None, list[str]]:
    """Return whether the new data differs and what to do, and a sentence for each thing that differs."""
    shift = audit.shift
    if shift is None:
        return None, []
    detail = (
        f"A linear classifier tells the two apart with an AUC of {shift.auc:.2f}, where chance is "
        f"0.5 (p = {shift.p_value:.3f})."
    )
    if shift.unfamiliar_share is not None:
        detail += f" To the model, {shift.unfamiliar_share:.0%} of the new samples are unfamiliar."
    step = shift.details.get("labelling", _LABELLING)
    code = shift.details.get("adapting", _ADAPTING)
    parts = list(shift.parts)

    if not shift.differs:
        headline = "No difference was found between the new data and the validation data."
        step = f"Only labels can show that the scores hold there. {step}"
    elif "frequencies" in shift.details:
        headline = "Only the class frequencies seem to differ in the new data."
        detail += " With the classes weighted alike in both, no difference is left."
        before, now = shift.details["frequencies"]
        changes = zip(audit.class_names, zip(before, now, strict=True), strict=True)
        largest = sorted(changes, key=lambda change: -abs(change[1][1] - change[1][0]))
        parts = [Difference(name, shares=shares) for name, shares in largest[:_NAMED_CLASSES]]
        step = (
            "If these frequencies are plausible, the first call below tunes for them with "
            "`AtPrior`, and needs no new labels. If not, one class may look like another in the "
            f"new data, and the second call is needed. {step}"
        )
        prior = [max(round(share, 3), _LEAST_SHARE) for share in now]
        tuning = f'rule = compare(model, data, objectives.AtPrior("accuracy", {prior})).rule()'
        if call := shift.details.get("call"):
            settings = f"{{objective: accuracy, prior: {prior}}}"
            tuning = f"{call} --objective '{{class_path: AtPrior, init_args: {settings}}}'"
        code = f"{tuning}\n\n{code}"
    else:
        headline = "The new data differs from the validation data."
        detail += " The validation scores may not hold there."
    gallery = [[Figure(example, None, example.caption)] for example in shift.examples]
    return Finding(headline, detail, step, gallery, code), list(map(_sentence, parts))


def _sentence(part: Difference) -> str:
    if part.shares:
        before, now = part.shares
        return f"{part.name}: {now:.0%} of the new data, and {before:.0%} of the validation data."
    return (
        f"{part.name}: swapping this alone makes {part.pull:.0%} of the samples pass for the "
        "other source."
    )
