import io
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import yaml
from lightning.pytorch.cli import LightningCLI

from lightning_fax import objectives, sampling
from lightning_fax._commands import demo, main
from lightning_fax.cli import FaXCLI
from tests.commands.test_report import Sited
from tests.support import ROOT, Data, Net, Seen, confusion_of

QUIET = {"accelerator": "cpu", "devices": 1, "max_epochs": 2, "enable_progress_bar": False}
pytestmark = pytest.mark.filterwarnings("ignore:LightningCLI's args parameter")


class Blobs(Data):
    def __init__(self, batch_size: int = 16, classes: int = 3):
        super().__init__(batch_size=batch_size)
        self.save_hyperparameters()
        self.class_names = ["ant", "bee", "cat"]


def diagonal_product(confusion):
    return confusion.diagonal().prod()


def squared(progress):
    return progress**2


def fit(text, cli=FaXCLI, *arguments):
    Path("run.yaml").write_text(text, encoding="utf-8")
    return cli(
        Net,
        Blobs,
        args=["fit", "--config", "run.yaml", *arguments],
        trainer_defaults={**QUIET, "callbacks": [Seen()]},
    )


def callback(cli, name):
    return next(found for found in cli.trainer.callbacks if type(found).__name__ == name)


def command(monkeypatch, *arguments):
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.setattr(sys, "argv", ["lightning-fax", *map(str, arguments)])
    main.main()


def test_without_a_section_it_is_the_stock_cli():
    cli = fit("data: {batch_size: 8}")
    assert (type(cli.datamodule), cli.trainer.global_step) == (Blobs, 40)


def test_a_project_keeps_its_links_and_its_saved_config_reruns():
    class Linked(FaXCLI):
        def add_arguments_to_parser(self, parser):
            parser.link_arguments("data.classes", "model.classes")

    first = fit(
        "seed_everything: 1\ndata: {classes: 4}\nfax: {focus: torch.neg, duration: 2}", Linked
    )
    assert (first.model.head.out_features, callback(first, "AlphaScheduler").alpha) == (4, 0.5)
    again = fit(Path("lightning_logs/version_0/config.yaml").read_text(), Linked)
    assert torch.equal(again.model.head.weight, first.model.head.weight)


@pytest.mark.parametrize(
    ("text", "alpha"),
    [
        ("schedule: {class_path: Constant, init_args: {value: 0.3}}", 0.3),
        (
            "schedule: {class_path: lightning_fax.schedules.PiecewiseLinear, init_args: {points: [[0.5, 0.1]]}}",
            0.1,
        ),
        ("schedule: tests.commands.test_cli.squared", 0.25),
        ("interval: Step, duration: 38", 0.5),
    ],
)
@pytest.mark.slow
def test_schedules_from_yaml(text, alpha):
    cli = fit(f"fax: {{focus: {{class_path: torch.nn.ReLU}}, {text}}}")
    assert callback(cli, "AlphaScheduler").alpha == alpha


@pytest.mark.parametrize(
    "name", ["Grayscale", "RandomColor", "torchvision.transforms.v2.RandomInvert"]
)
def test_focuses_by_short_name_or_path(name):
    cli = FaXCLI(Net, Blobs, run=False, args=["--fax.focus", name])
    assert type(cli.datamodule.focusing.focus).__name__ == name.rpartition(".")[2]


FLOORS = """
    class_path: Constrained
    init_args:
      maximize: accuracy
      subject_to:
        - {class_path: RecallAtLeast, init_args: {floor: 0.5, classes: [Cat], confidence: 0.9}}
        - {class_path: PrecisionAtLeast, init_args: {floor: 0.1, classes: 0}}
        - {class_path: lightning_fax.objectives.CoverageAtLeast, init_args: {floor: 1e-3, head_tail: true}}
"""


@pytest.mark.parametrize(
    ("text", "title", "constraints"),
    [
        ("min_recall", "min recall", 0),
        ("tests.commands.test_cli.diagonal_product", "diagonal_product", 0),
        ("{class_path: MinRecall, init_args: {sharpness: 10}}", "min recall", 0),
        ("{class_path: MacroFBeta, init_args: {beta: 2}}", "macro F2", 0),
        (
            "{class_path: CostMatrix, init_args: {costs: [[0, 1, 1], [1, 0, 1], [9, 9, 0]]}}",
            "minus expected cost",
            0,
        ),
        (FLOORS, "accuracy", 4),
    ],
)
@pytest.mark.slow
def test_objectives_from_yaml(text, title, constraints):
    cli = fit(
        f"selmix:\n  lr: 1e-2\n  steps_per_epoch: 3\n  sampling: Proportional\n  objective: {text}"
    )
    selmix = callback(cli, "SelMixFineTune")
    assert (selmix.report.best.objective, len(selmix.report.best.constraints)) == (
        title,
        constraints,
    )
    assert isinstance(selmix._settings.sampling, sampling.Proportional)
    assert torch.equal(
        confusion_of(Net.load_from_checkpoint(selmix.best_model_path), Data().val_set),
        selmix.report.best.confusion,
    )


@pytest.mark.slow
def test_every_objective_without_arguments_has_a_short_name():
    for name in set(objectives.__all__) - {"Objective", "AtPrior", "Constrained", "CostMatrix"}:
        if issubclass(kind := getattr(objectives, name), objectives.Objective):
            cli = FaXCLI(Net, Blobs, run=False, args=["--selmix.objective", name])
            assert type(callback(cli, "SelMixFineTune")._objective) is kind


@pytest.mark.slow
def test_a_section_is_switched_on_and_off():
    assert callback(fit("selmix: true"), "SelMixFineTune").report.best.objective == "mean recall"
    assert type(fit("selmix: {lr: 0.1}", FaXCLI, "--selmix=false").datamodule) is Blobs


def test_a_config_as_windows_saves_it():
    Path("run.yaml").write_bytes(
        "\ufeffselmix:\r\n\r\n  objective: Min Recall\r\n  lr: 1e-3\r\n  class_names: [é, b, c]\r\n".encode()
    )
    selmix = callback(
        FaXCLI(Net, Blobs, run=False, args=["--config", "run.yaml"]), "SelMixFineTune"
    )
    assert (type(selmix._objective), selmix._options.lr) == (
        objectives.MinRecall,
        0.001,
    )


@pytest.mark.parametrize(
    ("wrapper", "options", "method"),
    [
        (
            "FaXDataModule",
            {"focus": "torch.neg"},
            {"class_path": "lightning_fax.AlphaScheduler", "init_args": {"duration": 2}},
        ),
        (
            "SelMixDataModule",
            {"steps_per_epoch": 3},
            {
                "class_path": "lightning_fax.SelMixFineTune",
                "init_args": {"objective": "min_recall"},
            },
        ),
    ],
)
@pytest.mark.slow
def test_class_paths_in_a_stock_cli(wrapper, options, method):
    base = {"class_path": "tests.commands.test_cli.Blobs", "init_args": {"batch_size": 8}}
    data = {"class_path": f"lightning_fax.{wrapper}", "init_args": {"base": base, **options}}
    Path("run.yaml").write_text(
        yaml.safe_dump({"data": data, "trainer": {**QUIET, "callbacks": [method]}})
    )
    cli = LightningCLI(Net, args=["fit", "--config", "run.yaml"])
    assert cli.datamodule.base.hparams.batch_size == 8
    assert cli.trainer.global_step == (40 if wrapper == "FaXDataModule" else 6)
    assert (
        torch.load(cli.trainer.checkpoint_callback.best_model_path)["datamodule_hyper_parameters"][
            "batch_size"
        ]
        == 8
    )


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("selmix: {objective: worst}", "Unknown objective 'worst'. Choose one of: mean_recall"),
        ("selmix: {head: fc}", "no nn.Linear named 'fc'"),
        ("selmix: {init_from: none.ckpt}", "no such file"),
        (
            "selmix: {objective: {class_path: MinRecall, init_args: {sharpness: -1}}}",
            "must be above 0",
        ),
        ("fax: {focus: torch.neg, strategy: fade}", "Choose one of: mix"),
        ("fax: {focus: Grayscale}", "needs RGB images"),
        (
            "fax: {focus: torch.neg, schedule: {class_path: Step, init_args: {at: 50}}}",
            r"must be in \[0, 1\]",
        ),
        ("selmix:\ndata: {batch_size: 8}", "section is empty"),
        ("ckpt_path: none.ckpt", "none.ckpt"),
        (
            "data: {batch_size: 8}\nmodel: {lr: 1}\ndata: {classes: 3}",
            "run.yaml gives `data` twice, on lines 1 and 3",
        ),
        (
            "trainer:\n  callbacks:\n  - class_path: Timer\n    class_path: Timer",
            "`class_path` twice, on lines 3 and 4",
        ),
    ],
)
@pytest.mark.slow
def test_a_mistake_ends_with_its_message_on_one_line(text, message):
    with pytest.raises(SystemExit, match=rf"\AError: .*{message}.*\Z"):
        fit(text)


def parsing_error(capsys, text, *arguments):
    """Return what is printed for settings that jsonargparse refuses."""
    with pytest.raises(SystemExit) as stop:
        fit(text, FaXCLI, *arguments)
    shown = capsys.readouterr().err
    assert stop.value.code == 2
    assert "Traceback" not in shown and "usage:" not in shown
    assert len([line for line in shown.splitlines() if line.startswith("Error")]) == 1, shown
    return shown


@pytest.mark.parametrize(
    ("text", "named"),
    [
        ("fax: {focus: Greyscale}", "focus.*Greyscale"),
        ("selmix: {objektive: min_recall}", "objektive"),
        ("selmix: {}", "selmix"),
        ("selmix: {lr: fast}", "selmix.*lr.*float.*fast"),
        ("selmix: {objective: {class_path: MinRecal}}", "objective.*MinRecal"),
        ("fax: {focus: {class_path: Foreground}}", "focus.*Foreground.*required: mask_key"),
        ("", "config"),
        ("trainer: {max_epochs: ten}", "trainer.max_epochs.*int.*ten"),
        ("trainer: {callbacks: [{class_path: EarlyStoping}]}", "trainer.callbacks.*EarlyStoping"),
        ("data: {batchsize: 8}", "data.batchsize"),
        ("data: none.yaml", "none.yaml"),
        ("trainer: {precision: 15}", "trainer.precision.*16-mixed.*15"),
        ("fax: {focus: {class_path: Hide, init_args: {colums: 3}}}", "focus.*'colums'"),
        ("fax: {focus: my.module.blur}", "No module named 'my'.*my.module.blur"),
        ("selmx: true", "selmx"),
        ("data: [", "line 2"),
        ("fax: {focus: torch.neg, schedule: {class_path: Linear, end: 0.9}}", "schedule.*Linear"),
        (
            "selmix: {objective: {class_path: Constrained, init_args: {maximize: accuracy, "
            "subject_to: [{class_path: RecallAtLeast, init_args: {floor: 90%}}]}}}",
            "subject_to.*floor.*float.*90%",
        ),
    ],
)
@pytest.mark.slow
def test_a_setting_that_cannot_be_parsed_is_named(text, named, capsys):
    shown = parsing_error(capsys, text)
    assert re.search(named, shown, re.DOTALL), shown


@pytest.mark.parametrize(
    ("arguments", "named"),
    [
        (["--selmix.objective=MinRecall", "--selmix.objective.sharpness", "x"], "sharpness"),
        (["--selmix.objective=MinRecall", "--selmix.objective.init_args.sharp=1"], "sharp"),
        (["--data", "part.yaml"], "batch_size"),
    ],
)
def test_a_mistake_in_an_override_or_a_sections_file_is_named(arguments, named, capsys):
    Path("part.yaml").write_text("batch_size: many")
    assert named in parsing_error(capsys, "model: {lr: 1e-3}", *arguments)


def test_a_repeated_key_is_found_in_a_sections_file_and_a_merge_is_not_one():
    Path("part.yaml").write_text("batch_size: 8\nbatch_size: 4")
    with pytest.raises(SystemExit, match=r"part\.yaml gives `batch_size` twice"):
        fit("data: part.yaml")
    assert fit("data: {<<: {batch_size: 4}, batch_size: 8}").datamodule.batch_size == 8


def test_a_console_that_is_not_utf8_gets_escapes(monkeypatch):
    monkeypatch.setattr(
        sys, "stdout", console := io.TextIOWrapper(io.BytesIO(), "cp1252", write_through=True)
    )
    fit("selmix: {steps_per_epoch: 1, class_names: [caf\xe9 \u732b, b, c]}")
    assert b"\ncaf\xe9 \\u732b " in console.buffer.getvalue()


def test_a_second_run_in_one_folder_names_the_way_out():
    fit("trainer: {logger: false}")
    with pytest.raises(SystemExit, match="Give each run its own"):
        fit("trainer: {logger: false}")


@pytest.mark.slow
def test_the_digits_chain(monkeypatch, capsys):
    def run(subcommand, name, *extra):
        command(
            monkeypatch,
            subcommand,
            "--config",
            ROOT / f"configs/digits/{name}.yaml",
            *(f"--trainer.{k}={v}" for k, v in QUIET.items() if k != "max_epochs"),
            *extra,
        )
        return capsys.readouterr().out

    def min_recall(*extra):
        (line,) = (
            line for line in run("test", "test", *extra).splitlines() if "test_min_recall" in line
        )
        return float(line.replace("│", " ").split()[-1])

    run("fit", "train")
    assert "recall before" in run("fit", "finetune")
    assert min_recall() > min_recall("--ckpt_path", "runs/digits/plain.ckpt") + 0.1
    assert "val_accuracy" in run("validate", "finetune", "--ckpt_path", "runs/digits/selmix.ckpt")
    run("predict", "test")
    with pytest.raises(SystemExit, match="untrained weights"):
        run("test", "finetune")


@pytest.mark.slow
def test_preview_draws_a_config(monkeypatch):
    command(
        monkeypatch, "preview", "--config", ROOT / "configs/digits/fax.yaml", "--out", "grid.png"
    )
    assert Path("grid.png").read_bytes().startswith(b"\x89PNG")
    with pytest.raises(SystemExit, match="a `fax` section"):
        command(monkeypatch, "preview", "--config", ROOT / "configs/digits/train.yaml")


@pytest.mark.slow
def test_the_command_finds_the_users_modules_and_exits_non_zero():
    Path("mine.py").write_text("from tests.support import Net\nclass Mine(Net): pass\n")
    arguments = [
        "fit",
        "--model=mine.Mine",
        "--data=tests.commands.test_cli.Blobs",
        "--selmix.head=fc",
    ]
    done = subprocess.run(
        [sys.executable, "-P", "-m", "lightning_fax", *arguments],
        capture_output=True,
        text=True,
        check=False,
    )
    assert done.returncode == 1
    assert done.stderr.splitlines()[-1].startswith("Error: The model has no nn.Linear named 'fc'")
    assert "Traceback" not in done.stderr


@pytest.mark.slow
def test_the_demo_shows_both_methods_winning(capsys):
    demo.main(["--seeds", "0"])
    lines = capsys.readouterr().out.splitlines()
    rows = [(line[:26].strip(), line[26:].split()) for line in lines if line.endswith(")")]
    assert any(line.startswith("refit ") for line in lines[-12:])
    (plain, gray, random), (_, adjusted, selmix) = (
        [float(r[1][0]) for r in rows[:3]],
        [float(r[1][4]) for r in rows[3:]],
    )
    assert plain + 0.2 < min(gray, random)
    assert selmix > adjusted


@pytest.mark.parametrize("encoding", ["utf-16", "cp1252"])
def test_a_config_in_another_encoding_is_refused(encoding):
    Path("run.yaml").write_text("# café\ndata: {batch_size: 8}", encoding=encoding)
    with pytest.raises(SystemExit, match="Save it as UTF-8"):
        FaXCLI(Net, Blobs, args=["fit", "--config", "run.yaml"])


@pytest.mark.parametrize("arguments", [["test"], ["fit", "--selmix.steps_per_epoch=1"]])
@pytest.mark.slow
def test_a_run_on_initial_weights_says_so(arguments):
    with pytest.warns(UserWarning, match="the model's initial weights"):
        FaXCLI(Net, Blobs, args=arguments, trainer_defaults=QUIET)


@pytest.mark.parametrize(
    ("text", "kinds"),
    [
        ("ColorJitter", ["ColorJitter"]),
        ("{class_path: Hide, init_args: {columns: [0, 1], fill: 0.5}}", ["Hide"]),
        ("{class_path: Swapped, init_args: {focus: Grayscale}}", ["Swapped", "Grayscale"]),
        ("{class_path: PerSample, init_args: {transform: torch.neg}}", ["PerSample"]),
        (
            "{class_path: Compose, init_args: {focuses: [Grayscale, torch.neg, "
            "{class_path: Swapped, init_args: {focus: {class_path: Hide, init_args: {region: [0, 0, 2, 2]}}}}]}}",
            ["Compose", "Grayscale", "builtin_function_or_method", "Swapped", "Hide"],
        ),
    ],
)
@pytest.mark.slow
def test_focuses_nest_by_their_short_names(text, kinds):
    def walk(found):
        inner = getattr(found, "focuses", [found.focus] if hasattr(found, "focus") else [])
        return [type(found).__name__, *(name for part in inner for name in walk(part))]

    config = f"fax: {{focus: {text}, strategy: mirror, mirror_scale: 3}}"
    focusing = FaXCLI(Net, Blobs, run=False, args=["--config", config]).datamodule.focusing
    assert (walk(focusing.focus), focusing.strategy, focusing.mirror_scale) == (kinds, "mirror", 3)


@pytest.mark.slow
def test_bounds_priors_and_groups_from_yaml():
    cli = fit(
        """
        selmix:
          steps_per_epoch: 1
          offsets: false
          group_key: 2
          drop_keys: [2]
          objective:
            class_path: Constrained
            init_args:
              maximize: {class_path: AtPrior, init_args: {objective: accuracy, prior: [0.2, 0.2, 0.6]}}
              subject_to:
                - {class_path: AtLeast, init_args: {objective: {class_path: FBeta, init_args: {classes: 2}}, floor: 0}}
                - {class_path: AtMost, init_args: {objective: Specificity, ceiling: 1}}
                - {class_path: GapAtMost, init_args: {objective: accuracy, ceiling: 1}}
                - {class_path: RecallAtLeast, init_args: {floor: 0, groups: each}}
        """,
        lambda model, _, **options: FaXCLI(model, Sited, **options),
        "--trainer.max_epochs=1",
    )
    assert [
        check.at_most for check in callback(cli, "SelMixFineTune").report.best.constraints
    ] == [0, 1, 1, *[0] * 6]


def test_selmix_follows_the_focus_of_a_config_with_both_sections():
    cli = fit(
        "fax: {focus: {class_path: Hide, init_args: {columns: 5}}, duration: 2}\nselmix: {steps_per_epoch: 2}"
    )
    assert (type(cli.datamodule.base).__name__, cli.trainer.global_step) == ("FaXDataModule", 4)
    assert callback(cli, "SelMixFineTune").report.view == "swapped"
