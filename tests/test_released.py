"""What the released docs promised: its commands, its Python names and its JSON fields."""

import inspect
import json
import os
import shlex
import subprocess
import sys
from pathlib import Path

import figures
import pytest

import ompcli
from helpers import OMP, WCA
from ompcli.core import registry
from plugins import install
from test_docs import ROOT, blocks

COMMANDS = """
attack --pgd 8/255 --path 0
attack --audit 8/255 --path 0
attack MODEL --audit 0.5 --norm l2 --path 0 --effort 0.2
attack MODEL --autoattack 0 --path 0
attack MODEL --fgsm 1..12/255 --path 3 --plot curve.png
attack MODEL --pgd 0.5 --norm l2 --path random --save-adv adv.npz --save-png pictures
attack MODEL --path all --pgd 1..3/255 --protocol paper --report report.html
attack MODEL --pgd 8/255 --steps 3 --step-size 1/255 --restarts 2 --loss ce --path ensemble
attack WCA --fgsm 8/255 --pgd 8/255 --protocol wca --draws 5 --split train --seed 1 --batch-size 4
transfer MODEL WCA --pgd 8/255
transfer MODEL --source-path 5 --fgsm 1..3/255 --plot figure4.png
compare MODEL WCA --fgsm 8/255 --format latex --fresh
inspect MODEL --source WCA --plot maps.png
export --path 3
export WCA --noise --pgd 2/255 --out model.onnx
study bound WCA --pgd 0,1/255 --out bound.svg
train --omp c --adv pgd --recipe paper
train --omp-at block2_1 --paths 2 --lambda 0 --all-paths --omp-fixed
train --init MODEL --wca aniso --wca-loss code --wca-features 8
train --adv nfgsm --finish trades --adv-steps 2 --eps 2/255 --optimiser sgd --activation relu
train --baseline se-snn --augment crop-flip --lr 0.1 --image-size 32 --resume
"""
ROW = """
attack norm eps protocol loss steps step_size restarts random_start keep gradient_draws draws
eight_bit model path mode source source_path noisy data split n seed clean_accuracy robust_accuracy
interval clean_interval balanced_clean_accuracy balanced_robust_accuracy majority_share unbalanced
every_path_accuracy zero_gradients stages signs seconds kept
"""
FUNCTIONS = """
attack audit compare demo export inspect load recalibrate study_bound study_noise train transfer
zoo_import zoo_list zoo_pull zoo_push zoo_show InputError OmpError
"""


@pytest.mark.parametrize("line", COMMANDS.strip().splitlines())
def test_a_released_command_runs(line, cli):
    short = " --data sample --epochs 1 --limit 4" if line.startswith("train") else " --limit 2"
    finished = cli(line.replace("MODEL", OMP).replace("WCA", WCA) + short)
    assert finished.status == 0, finished.err
    named = [word for word in line.split() if Path(word).suffix[1:].isalpha()]
    assert all(Path(name).stat().st_size for name in named)


def test_the_released_names_and_fields_are_there(cli):
    result = cli(f"compare {OMP} {WCA} --fgsm 8/255 --limit 2 --json").json
    assert result.keys() >= {"results", "summary", "files", "images_per_rank", "entries"}
    assert result["results"][0].keys() >= set(ROW.split())
    assert all(callable(getattr(ompcli, name)) for name in FUNCTIONS.split())
    arguments = list(inspect.signature(ompcli.audit).parameters)
    assert arguments[:4] == ["module", "images", "labels", "eps"]
    assert set(arguments) >= {"norm", "batch_size", "device", "seed", "draws", "progress"}


def test_a_finished_run_of_format_2_still_shows_its_result(cli, tiny):
    run = ompcli.train(data=tiny, epochs=1).run
    result = ompcli.train(out=run, resume=True)
    old = result.model_dump_json(
        include=dict.fromkeys(dict(result), True) | {"pgd": set(ROW.split())}
    )
    (run / "result.json").write_text(old)
    assert "margin PGD-20 Linf 8/255" in cli("train --resume --out", run).out


def test_the_training_loop_on_the_attacks_page():
    (code,), names = blocks("docs/attacks.md", "python"), {}
    exec(code, names)
    assert (names["adversarial"] - names["images"]).abs().max() == pytest.approx(8 / 255)
    assert names["module"][1].weight.grad.any()


def test_an_attack_from_another_package(monkeypatch):
    example = ROOT / "examples/corners"
    page = "docs/adding-attacks.md"
    assert blocks(page, "python") == [(example / "ompcli_corners.py").read_text()]
    install(example, monkeypatch)
    monkeypatch.setenv("PYTHONPATH", os.pathsep.join(sys.path))
    # The flags are made at start-up, so the command needs a process of its own.
    command = [sys.executable, "-m", *shlex.split(blocks(page, "sh")[0]), "--limit", "4", "--json"]
    command.remove("20"), command.remove("--limit")
    rows = json.loads(subprocess.check_output(command))["results"]
    assert [row["title"] for row in rows] == ["margin PGD-20", *["random corners"] * 2]
    monkeypatch.setattr(registry, "attacks", registry.attacks.__wrapped__)
    (row,) = ompcli.attack(OMP, path=0, corners="l2:20", limit=10).results
    assert row.stages["corners"] == round(10 * (row.clean_accuracy - row.robust_accuracy)) > 0


@pytest.mark.parametrize("page", figures.PAGES, ids=lambda page: page.name)
def test_no_table_is_stale(page):
    text = page.read_text("utf-8")
    assert figures.current(text) == text, "run python benchmarks/figures.py"
