import inspect
import os
import subprocess
import sys
import urllib.error
from pathlib import Path
from typing import get_args, get_type_hints

import pytest
import torch
import typer

import ompcli
from helpers import OMP, SLOW, SMALL, WCA, save_model
from ompcli.api.train import run_training
from ompcli.cli import app


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("train --arch resnet2O", "did you mean resnet20?"),
        ("train --omp d", "Choose from a, b, c"),
        ("train --data sample --omp-at block9", "unknown layer 'block9'"),
        ("train --data cifar-10", "did you mean cifar10?"),
        ("train --data sample --epochs 0", "--epochs cannot be 0"),
        ("train --data sample --epochs many", "--epochs"),
        ("train --data sample --eps 8/255", "without --adv"),
        ("train --data sample --lambda 0", "without --omp"),
        ("train --data sample --adv pgd --eps 8", "did you mean 8/255?"),
        (f"train --init {OMP} --arch vgg16", "is a resnet20"),
        ("attack --path 10", "choose from 0 to 9"),
        ("attack --path evry", "unknown path"),
        ("attack --pgd 8", "did you mean 8/255?"),
        ("attack --pdg 8/255", "--pgd"),
        ("attack --fgsm 8/255 --steps 5", "--steps has no effect on --fgsm: it is for --pgd"),
        ("attack --protocol paper --norm l2", "Linf only"),
        ("attack --data cifar10", "3x32x32 images and the model takes 1x28x28"),
        ("attack --data missing.npz", "no data at 'missing.npz'"),
        ("attack missing.pth", "no model at 'missing.pth'"),
        ("attack .", "has no config.json"),
        ("attack --save-adv images.png", "must end in .npz"),
        ("attack --clean --pgd 8/255", "--clean runs no attack"),
        ("attack --fail-under 101", "a percentage from 0 to 100"),
        ("attack --fail-under nan", "a percentage from 0 to 100"),
        ("attack --per-image out.xlsx", "must end in .csv"),
        ("attack --labels missing.npy", "no file at 'missing.npy'"),
        ("attack --classes missing.txt", "no file at 'missing.txt'"),
        (f"compare {OMP} {WCA} --name one", "give one for each"),
        (f"compare {OMP} {WCA} --name one --name one", "tell them apart"),
        ("attack --device gpu", "unknown --device"),
        ("attack --audit 8/255 --protocol paper", "it is for --fgsm and --pgd"),
        ("attack timm:resnett18", "did you mean resnet18"),
        ("attack timm:hf-hub:someone/model", "no folder at 'hf-hub:someone/model'"),
        ("attack torchvision:resnet19", "torchvision has no"),
        ("attack missing.py:build --data sample", "no file at 'missing.py'"),
        ("attack --image-size 64", "drop --image-size"),
        (f"transfer {OMP} --audit 8/255", "transfer badly"),
        ("train --data sample --baseline pin", "did you mean pni?"),
        ("train --data sample --baseline pni --omp c", "give one of them"),
        ("train --data sample --arch timm:resnet18 --omp a", "use --omp c"),
        ("train --data sample --finish trades", "without --adv"),
        ("zoo show sample-omp", "did you mean sample-omp-c?"),
        ("zoo pull hf://no-owner", "write hf://owner/repo"),
        ("zoo import missing.pth", "no file at"),
        ("zoo push authors-vgg16 someone/theirs", "no licence"),
        (f"recalibrate {OMP}", "use it as it is"),
        ("export --path each", "ensemble"),
        ("export --path 10", "choose from 0 to 9"),
        ("export --noise", "no noise"),
        (f"transfer {WCA}", "name a target"),
        (f"compare {OMP} --format tex", "did you mean latex?"),
        (f"study bound {OMP}", "has no noise"),
        ("attack --audit 8/255 --audit 0.5 --norm linf --norm=l2", "--norm takes one value"),
        ("train --epochs 1 --data sample --epochs 2", "was given 1 and 2"),
        ("export --pgd 1/255 --pgd 2/255", "--pgd takes one value"),
        ("study noise --out a.png --out b.png", "--out takes one value"),
        ("zoo import x.pth --name a --name b", "--name takes one value"),
    ],
)
def test_bad_input_gets_one_line_and_leaves_nothing(cli, line, message):
    status, out, err = cli(line)
    assert (status, out, err.count("\n")) == (2, "", 1)
    assert message in err
    assert list(Path().iterdir()) == []


@pytest.mark.parametrize("command", ["train --data sample", "attack", "export", "demo"])
def test_cuda_without_a_gpu(cli, command, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    assert cli(f"{command} --device cuda") == (
        2,
        "",
        "error: --device cuda needs a GPU, and torch finds none: use --device cpu\n",
    )
    assert list(Path().iterdir()) == []


@pytest.mark.parametrize("data", ["cifar10", "mnist", "svhn"])
def test_no_network(cli, data, monkeypatch):
    def offline(*args, **kwargs):
        raise urllib.error.URLError("no route")

    monkeypatch.setattr("urllib.request.urlopen", offline)
    monkeypatch.setenv("OMPCLI_DATA", "empty")
    status, out, err = cli("train --data", data)
    assert (status, out, err.count("\n")) == (2, "", 1)
    assert "--data sample" in err
    assert not any(path.is_file() and path.stat().st_size for path in Path().rglob("*"))


def test_saving_over_the_data_is_refused(cli, tiny):
    assert "would overwrite" in cli("attack --data", tiny, "--save-adv", tiny).err


def test_attack_works_at_once_and_says_which_model_it_took(cli):
    status, out, _ = cli("attack --fgsm 8/255 --limit 20")
    assert status == 0
    assert out.startswith(f"Model: {OMP} ")
    assert max(map(len, out.splitlines()[1:])) <= 80
    assert all(words in out for words in ("mean", "deviation", "20 sample test images, seed 0"))


def test_json_is_one_document(cli):
    finished = cli("attack --fgsm 4/255 --pgd 8/255 --steps 2 --limit 5 --json")
    rows = finished.json["results"]
    assert [(row["attack"], row["path"]) for row in rows] == [
        (attack, path) for attack in ("fgsm", "pgd") for path in range(10)
    ]
    assert rows[0].keys() >= {
        "model",
        "eps",
        "n",
        "clean_accuracy",
        "robust_accuracy",
        "interval",
        "seconds",
    }
    assert len(finished.json["summary"]) == 2
    assert finished.err.startswith("Model: ")


def test_the_three_commands_follow_the_last_run(cli, tiny):
    trained = cli("train --omp c --paths 4 --epochs 2 --out elsewhere/[b]old --data", tiny)
    assert all(words in trained.out for words in ("clean", "PGD-20", "only clean images"))
    assert cli("attack --pgd 8/255").out.startswith("Model: elsewhere/[b]old ")
    exported = cli("export --path 3 --json").json
    assert (exported["file"], exported["data"]) == ("[b]old-path3.onnx", "tiny.npz")


@pytest.mark.parametrize("change", [{"arch": SMALL}, pytest.param({}, marks=SLOW)])
def test_the_demo_is_not_a_run(change, cli, monkeypatch):
    def train(folder, resume, progress, options, **more):
        return run_training(folder, resume, progress, options | change, **more)

    monkeypatch.setattr("ompcli.api.demo.run_training", train)
    result = cli("demo --json").json
    assert min(result["train"]["clean_accuracy"]) > 0.5
    assert Path(result["export"]["file"]).is_file()
    assert cli("attack --fgsm 0 --limit 1").out.startswith(f"Model: {OMP} ")


def test_ctrl_c_exits_with_130(cli, monkeypatch):
    def interrupt(*args):
        raise KeyboardInterrupt

    monkeypatch.setattr("ompcli.api.attack.resolve_any", interrupt)
    assert cli("attack").status == 130


@pytest.mark.parametrize("command", ["", "train", "attack", "compare", "export", "inspect", "zoo"])
def test_help_spells_out_its_terms(cli, command):
    said = " ".join(cli(f"{command} --help").out.split())
    for words in ("Orthogonal Multi-Path", "Weight-Covariance Alignment", "A path is"):
        assert words in said


def test_the_zoo_leads_with_what_is_ready_and_keeps_protocols_apart(cli):
    head, _, *lines = cli("zoo list").out.splitlines()
    places = [line.split()[-1] for line in lines if line.endswith(("bundled", "to pull"))]
    assert places == sorted(places)
    for name, own, other in [(OMP, "OMP", "WCA"), (WCA, "WCA", "OMP")]:
        line = next(line for line in lines if line.startswith(f"{name} "))
        mine, theirs = (line[head.index(paper) :][:9].strip() for paper in (own, other))
        figure = next(f for f in ompcli.zoo_show(name).measured if f.protocol == own.lower())
        assert (mine, theirs) == (f"{100 * figure.accuracy:.1f}", "")


@pytest.mark.parametrize(("line", "said"), [("attack --help", "--pgd"), ("zoo list", OMP)])
def test_help_and_the_list_do_not_import_torch(line, said):
    command = [sys.executable, "-X", "importtime", "-m", "ompcli", *line.split()]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    assert said in done.stdout
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert "typer" in imported
    assert not imported & {"torch", "numpy"}


@pytest.mark.parametrize("line", ["attack --fgsm 0 --limit 2", "inspect --limit 2", "zoo list"])
def test_a_pipe_in_an_ascii_locale(line):
    command = [sys.executable, "-m", "ompcli", *line.split()]
    environment = os.environ | {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}
    printed = subprocess.run(command, capture_output=True, check=True, env=environment).stdout
    assert b"clean" in printed
    assert max(map(len, printed.splitlines()[1:])) <= 80
    assert printed.isascii()
    assert b"\\u" not in printed
    assert b"\x1b" not in printed


@pytest.mark.parametrize(
    "name", ["train", "attack", "transfer", "compare", "export", "inspect", "recalibrate"]
)
def test_a_command_and_its_function_have_the_same_options(name):
    function = getattr(ompcli, name)
    (options,) = get_args(get_type_hints(function)["options"])
    keywords = {*inspect.signature(function).parameters, *get_type_hints(options)}
    flags = {parameter.name for parameter in typer.main.get_command(app).commands[name].params}
    assert flags - {"json", "format"} == keywords - {"options", "progress"}


def test_radii_accumulate_and_the_same_value_may_be_repeated(cli):
    line = f"attack {WCA} --fgsm 0 --limit 2 --fgsm 0.1 --limit 2 --json --json"
    assert [row["eps"] for row in cli(line).json["results"]] == [0, 0.1]


def test_control_characters_never_reach_the_terminal(cli, tiny):
    name = "a\x1b]0;b\x07\x7f\x9b\u202e\rc"
    save_model(Path(name), classes=(name, "b", "c"))
    Path("data/test/x", name).mkdir(parents=True)
    Path("data/test/x", name, "0.png").touch()
    lines = [f"compare --format {form}" for form in ("table", "markdown", "latex", "csv")]
    lines += ["attack --json", "attack --report page.html --plot plot.svg"]
    said = [cli(f"{line} --fgsm 0 --data", tiny, name) for line in lines]
    assert [finished.status for finished in said] == [0] * 6
    assert said[4].json["results"][0]["model"] == name
    said += [
        cli("attack --data data", name),
        cli("attack", f"no{name}"),
        cli("attack", f"--{name}"),
    ]
    texts = [each.out + each.err for each in said] + [Path("page.html").read_text("utf-8")]
    for text in texts:
        assert "x1b" in text
        assert not set(text) & set("\x1b\x07\x7f\x9b\u202e\r")


@pytest.mark.parametrize(("given", "expected"), [({}, "1"), ({"ORT_DISABLE_TELEMETRY": "0"}, "0")])
def test_telemetry_is_off_before_onnxruntime_is_imported(given, expected):
    code = (
        "import os, sys, ompcli\n"
        "print(os.environ['ORT_DISABLE_TELEMETRY'], 'onnxruntime' in sys.modules)"
    )
    environment = {k: v for k, v in os.environ.items() if k != "ORT_DISABLE_TELEMETRY"} | given
    printed = subprocess.check_output([sys.executable, "-c", code], env=environment, text=True)
    assert printed.split() == [expected, "False"]
