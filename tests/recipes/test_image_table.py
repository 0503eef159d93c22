from pathlib import Path

import pytest

from lightning_fax.cli import FaXCLI
from lightning_fax.recipes import ImageClassifier, ImageTable
from tests.recipes.files import noise, save

COLUMNS = {
    "file_column": "scan",
    "label_column": "finding",
    "group_column": "site",
    "keep_together": "patient",
}
# Patients have one to four scans, and some have both findings.
PATIENTS = [patient for patient in range(20) for _ in range(1 + patient % 4)]
ROWS = [
    {
        "patient": f"P{patient}",
        "scan": f"s.{k:02}",
        "finding": "bad" if k % 5 == 0 else "ok",
        "site": "AB"[patient % 2],
    }
    for k, patient in enumerate(PATIENTS)
]


@pytest.fixture(autouse=True)
def scans(isolated):
    for k, row in enumerate(ROWS):
        save(f"scans/part {k % 2}/{row['scan']}.png", noise(k, (4, 4)))


def loaded(rows=ROWS, state=None, **options):
    Path("table.csv").write_text(
        "\n".join(map(",".join, [rows[0], *(row.values() for row in rows)])), "utf-8"
    )
    data = ImageTable("scans", "table.csv", image_size=4, **{**COLUMNS, **options})
    data.setup("fit")
    if state:
        data.load_state_dict(state)
    return data


def read(data):
    """Return each scan's split, class and group."""
    found = {}
    for split in ("train", "val", "test"):
        dataset = getattr(data, f"{split}_dataloader")().dataset
        whole = getattr(dataset, "dataset", dataset)
        for row, (_, label) in zip(
            getattr(dataset, "indices", range(len(whole))), dataset, strict=True
        ):
            assert Path(whole.files[row]).stem not in found
            found[Path(whole.files[row]).stem] = split, data.class_names[label], whole.groups[row]
    return found


def splits_by_patient(found):
    return [
        {found[row["scan"]][0] for row in ROWS if row["patient"] == f"P{k}"} for k in range(20)
    ]


@pytest.mark.parametrize("seed", range(3))
def test_each_scan_has_its_rows_values_and_a_patient_has_one_split(seed):
    found = read(loaded(seed=seed))
    assert {scan: cells[1:] for scan, cells in found.items()} == {
        r["scan"]: (r["finding"], r["site"]) for r in ROWS
    }
    assert all(len(splits) == 1 for splits in splits_by_patient(found))
    assert len({cells[:2] for cells in found.values()}) == 6
    assert any(
        len(splits) > 1
        for splits in splits_by_patient(read(loaded(seed=seed, keep_together=False)))
    )


@pytest.mark.parametrize(
    "written",
    [
        "{scan}.png",
        "{scan}.JPG",
        "part {part}/{scan}",
        "scans\\part {part}\\{scan}.png",
        "{here}/scans/part {part}/{scan}",
    ],
)
def test_a_file_is_found_however_its_path_is_written(written):
    rows = [
        {**row, "scan": written.format(**row, part=k % 2, here=Path.cwd())}
        for k, row in enumerate(ROWS)
    ]
    assert read(loaded(rows[::-1])) == read(loaded())


def test_spellings_of_a_patient_and_a_group_are_one_and_an_empty_group_is_named():
    rows = [
        {**r, "patient": r["patient"].lower(), "site": r["site"].lower()} if k > 3 and k % 2 else r
        for k, r in enumerate(ROWS)
    ]
    assert read(loaded(rows)) == read(loaded())
    assert read(loaded([{**ROWS[0], "site": ""}, *ROWS[1:]]))["s.00"][2] == "unknown"


def test_a_new_scan_joins_its_patient_and_a_checkpoint_that_leaked_is_refused():
    first = loaded([row for k, row in enumerate(ROWS) if k % 3])
    before, after = read(first), read(loaded(state=first.state_dict(), seed=7))
    assert before.items() < after.items()
    assert all(len(splits) == 1 for splits in splits_by_patient(after))
    read(careless := loaded(keep_together=False))
    with pytest.raises(ValueError, match="Train again with `keep_together`"):
        read(loaded(state=careless.state_dict()))


def test_a_given_test_split_is_kept_and_validation_is_drawn_by_patient():
    rows = [
        {**row, "fold": "Testing" if k < 4 else "train"}
        for row, k in zip(ROWS, PATIENTS, strict=True)
    ]
    splits = splits_by_patient(read(loaded(rows, split_column="fold")))
    assert splits[:4] == [{"test"}] * 4
    assert {"".join(split) for split in splits[4:]} == {"train", "val"}
    with pytest.raises(
        ValueError, match="line 4: `patient` P1 is in test here, and in train on line 3"
    ):
        loaded([rows[0], {**rows[1], "fold": "train"}, *rows[2:]], split_column="fold")


def test_a_header_in_words_and_full_width_letters_read_the_same_and_a_stray_stop_is_named():
    rows = [
        {"Patient ID": r["patient"], **{k: r[k] for k in ("scan", "finding", "site")}}
        for r in ROWS
    ]
    rows[-1]["finding"] = "\uff4f\uff4b"
    assert read(loaded(rows, keep_together="patient_id")) == read(loaded())
    with pytest.raises(ValueError, match=r"'ok' and 'ok\.' would be two classes"):
        read(loaded([*ROWS[:-1], {**ROWS[-1], "finding": "ok."}]))


@pytest.mark.parametrize(
    ("labels", "message"), [(("1", "01"), "be two classes"), (("A", "a"), "be one class")]
)
def test_labels_that_may_be_one_or_two_are_named_and_missing_groups_are_one(labels, message):
    rows = [
        {**row, "finding": label, "site": site}
        for row, label, site in zip(ROWS, labels, ("nan", ""), strict=False)
    ]
    with pytest.raises(ValueError, match=message):
        read(loaded([*rows, *ROWS[2:]]))
    found = read(loaded([*rows, *ROWS[2:]], rename=dict.fromkeys(labels, "ok")))
    assert found["s.00"][2] == found["s.01"][2] == "unknown"


def with_column(name, cell):
    """Each patient has one finding here."""
    return [
        {"scan": row["scan"], "finding": "abc"[patient % 3], "site": "A", name: cell(k, patient)}
        for k, (row, patient) in enumerate(zip(ROWS, PATIENTS, strict=True))
    ]


@pytest.mark.parametrize(
    "name", ["patient", "PatientID", "lesion_id", "Subject No.", "tree_id", "Baum"]
)
def test_a_column_that_ties_rows_together_must_be_answered_for(name):
    rows = with_column(name, lambda k, patient: f"P{patient}")
    with pytest.raises(ValueError, match=f"45 rows share .* `keep_together: {name.lower()}`"):
        loaded(rows, keep_together=None)
    assert all(len(s) == 1 for s in splits_by_patient(read(loaded(rows, keep_together=name))))
    assert len(read(loaded(rows, keep_together=False))) == 50


@pytest.mark.parametrize(
    ("name", "cell"),
    [
        ("patient_id", lambda k, patient: f"P{k}"),
        ("patient_age", lambda k, patient: str(k % 17)),
        ("patient sex", lambda k, patient: "FM"[patient % 2]),
        ("class_id", lambda k, patient: str(patient % 3)),
        ("lesion", lambda k, patient: ["flat", "raised", "open"][k % 3]),
        ("notes", lambda k, patient: ""),
    ],
)
def test_other_columns_ask_nothing(name, cell):
    assert len(read(loaded(with_column(name, cell), keep_together=None))) == 50


@pytest.mark.parametrize(("answer", "column"), [("false", None), ("patient", "patient")])
def test_the_command_line_takes_either_answer(answer, column):
    loaded()
    settings = {**COLUMNS, "images": "scans", "table": "table.csv", "keep_together": answer}
    args = [f"--data.{name}={value}" for name, value in settings.items()]
    cli = FaXCLI(ImageClassifier, ImageTable, args=args, run=False, seed_everything_default=False)
    cli.datamodule.setup("fit")
    assert len(read(cli.datamodule)) == 50 and cli.datamodule.keep_together == column


def test_a_folder_for_each_patient_must_be_answered_for():
    for row, patient in zip(ROWS, PATIENTS, strict=True):
        (folder := Path(f"scans/patient{patient:03}")).mkdir(exist_ok=True)
        next(Path("scans").glob(f"part*/{row['scan']}.png")).rename(folder / f"{row['scan']}.png")
    with pytest.raises(ValueError, match="one folder such as patient003"):
        loaded(with_column("notes", lambda *_: ""), keep_together=None)


def test_a_patient_who_was_trained_on_is_left_out_of_a_later_test_split():
    read(first := loaded(ROWS[:-1], val_share=0, test_share=0, keep_together="patient"))
    save("scans/new.png", noise(999))
    rows = [{**row, "split": "test" if row["patient"] == "P19" else "train"} for row in ROWS]
    rows.append({**rows[-1], "patient": "P20", "scan": "new"})
    assert loaded(rows, first.state_dict()).test_dataloader().dataset.names == ["new.png"]


def test_rename_names_and_merges_labels():
    rows = [{**ROWS[0], "finding": "NA"}, {**ROWS[1], "finding": "2.0"}, *ROWS[2:]]
    found = read(loaded(rows, rename={"Bad": "tumour", 2: "tumour", "NA": "ok"}))
    assert [found[f"s.0{k}"][1] for k in (0, 1, 2, 5)] == ["ok", "tumour", "ok", "tumour"]


@pytest.mark.parametrize(
    ("change", "options", "message"),
    [
        (
            {},
            {"group_column": "sight"},
            "no header row with the columns .*sight.* It starts 'patient,scan",
        ),
        ({}, {"split_column": "fold"}, "no header row"),
        ({}, {"rename": {"bed": "tumour"}}, r"`rename` has \['bed'\]"),
        ({}, {"rename": {"bad": "ok"}}, "two or more classes"),
        ({"patient": ""}, {}, "line 2: `patient` is empty"),
        ({"scan": "part 1/s.00"}, {}, "line 2: part 1/s.00 is missing"),
        ({"patient": "NA"}, {}, "line 2: `patient` is NA, which marks a missing value"),
        ({"scan": "twin"}, {}, "line 2: twin fits several files"),
    ],
)
def test_a_fault_is_named(change, options, message):
    for part in (0, 1):
        save(f"scans/part {part}/twin.png", noise(0))
    with pytest.raises(ValueError, match=message):
        loaded([{**ROWS[0], **change}, *ROWS[1:]], **options)
