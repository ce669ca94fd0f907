"""What a user leaves with, checked against a linear model's own answers."""

import base64
import csv
import io
import json
import re
import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

import ompcli
from helpers import OMP, WCA, sample, save_model
from ompcli.report.formats import FORMATS
from ompcli.report.grids import sheet

CLASSES = ["=cat", "dog", "<b>"]
COUNT, EPS = 60, 8 / 255
RNG = np.random.default_rng(0)
PIXELS = RNG.integers(40, 216, (COUNT, 4, 4, 3), np.uint8)
WEIGHTS = RNG.normal(size=(3, 48)).astype(np.float32)
LINE = "attack net.py:net --data labels.csv"


def answers(images):
    return ((images.reshape(len(images), -1) - 0.5) @ WEIGHTS.T).argmax(1)


CLEAN = answers(PIXELS.transpose(0, 3, 1, 2) / 255)
LABELS = np.where(np.arange(COUNT) % 10 == 3, (CLEAN + 1) % 3, CLEAN)


def certified(labels):
    """Whether no change within the radius can make a linear model's answer another."""
    gaps = WEIGHTS[labels, None] - WEIGHTS
    flat = PIXELS.transpose(0, 3, 1, 2).reshape(COUNT, 1, -1) / 255 - 0.5
    return ((gaps * flat).sum(2) - EPS * np.abs(gaps).sum(2) >= 0).all(1)


@pytest.fixture(autouse=True)
def files(own_folder):
    Path("net.py").write_text(
        "import torch\n"
        "class Net(torch.nn.Module):\n"
        f"    classes = {CLASSES}\n"
        "    def forward(self, x):\n"
        f"        return (x.flatten(1) - 0.5) @ torch.tensor({WEIGHTS.tolist()}).T\n"
        "def net(): return Net()\n"
        "def again(): return Net()\n"
    )
    Path("flat").mkdir()
    for row, image in enumerate(PIXELS):
        Image.fromarray(image).save(f"flat/{row:02}.png")
    rows = (f"flat/{row:02}.png,{CLASSES[label]}\n" for row, label in enumerate(LABELS))
    Path("labels.csv").write_text("file,label\n" + "".join(rows))


def read(file):
    return list(csv.DictReader(io.StringIO(Path(file).read_text("utf-8"))))


def numbers(lines, column):
    return [["'=cat", "dog", "<b>"].index(line[column]) for line in lines]


def test_per_image_and_per_class(cli):
    line = f"{LINE} --audit 8/255 --batch-size 1 --per-image out.csv --save-adv adv.npz --json"
    (row,), lines = cli(line).json["results"], read("out.csv")
    robust = certified(LABELS)
    assert 0.2 < robust.mean() < 0.8
    assert [line["file"] for line in lines] == [f"flat/{row:02}.png" for row in range(COUNT)]
    assert numbers(lines, "label") == LABELS.tolist()
    assert numbers(lines, "clean_prediction") == CLEAN.tolist()
    assert numbers(lines, "adversarial_prediction") == answers(np.load("adv.npz")["x_adv"]).tolist()
    assert [int(line["robust"]) for line in lines] == robust.tolist()
    settings = {(n["model"], n["attack"], n["norm"], float(n["radius"])) for n in lines}
    assert settings == {("net.py:net", "audit", "linf", EPS)}
    expected = sorted((robust[label == LABELS].mean(), CLASSES[label]) for label in range(3))
    assert [(each["robust_accuracy"], each["name"]) for each in row["per_class"]] == expected


def test_the_gallery_shows_what_the_run_broke(cli):
    cli(f"{LINE} --audit 8/255 --batch-size 1 --report page.html")
    page = Path("page.html").read_text("utf-8")
    assert page.index(f"{certified(LABELS).mean():.1%}") < page.index("<img") < page.index("<table")
    assert "band" not in re.sub(r'src="[^"]*"', "", page)
    assert "\\n" not in page
    shown = [int(row) for row in re.findall(r"flat/(\d+)\.png", page)]
    assert (len(shown), set(LABELS[shown])) == (8, {0, 1, 2})
    tiles = re.findall(r'alt="adversarial" src="data:image/png;base64,([^"]*)"', page)
    images = np.stack([Image.open(io.BytesIO(base64.b64decode(tile))) for tile in tiles])
    assert np.abs(images.astype(int) - PIXELS[shown]).max() <= 8
    assert (CLEAN[shown] == LABELS[shown]).all()
    assert (answers(images.transpose(0, 3, 1, 2) / 255) != LABELS[shown]).all()


def test_without_labels_the_figure_is_stability(cli):
    line = "attack net.py:net --audit 8/255 --data flat"
    (row,) = cli(f"{line} --json --per-image flat/out.csv").json["results"]
    assert (row["measure"], row["stability"]) == ("stability", certified(CLEAN).mean())
    assert numbers(read("flat/out.csv"), "label") == CLEAN.tolist()
    table = cli(f"{line} --format markdown").out
    assert "Stability" in table
    assert "ccuracy" not in table
    table = cli(f"{line}/00.png").out.split("\n\n")[1]
    assert re.search(r"radius +stability +95%", table)
    assert "no accuracy to measure" in cli("attack net.py:net --clean --data flat").err


def test_each_path_is_held_to_its_own_answers():
    omp_a = save_model(Path("model"), omp={"layer": "linear", "paths": 3})
    np.save("images.npy", sample(40).pixels.numpy())
    result = ompcli.attack(omp_a, data="images.npy", fgsm=[0, 0.1], per_image="out.csv")
    assert [(row.eps, row.path) for row in result.results] == [
        (eps, path) for eps in (0, 0.1) for path in range(3)
    ]
    assert [row.stability for row in result.results[:3]] == [1, 1, 1]
    own = torch.cat([ompcli.load(omp_a, path=n)(sample(40).images()).argmax(1) for n in range(3)])
    assert len(own.view(3, -1).unique(dim=0)) > 1
    assert [line["label"] for line in read("out.csv")[:120]] == list(map(str, own.tolist()))


@pytest.mark.parametrize(("model", "path"), [(WCA, 0), (OMP, "random"), (OMP, "all")])
def test_the_lines_add_up_to_the_rows(model, path):
    rows = ompcli.attack(model, path=path, fgsm=[0.05, 0.2], limit=12, per_image="o.csv").results
    scores = np.reshape([float(line["robust"]) for line in read("o.csv")], (len(rows), 12))
    assert scores.mean(1) == pytest.approx([row.robust_accuracy for row in rows])


def test_clean_and_the_gate(cli):
    passed, failed = (cli(f"{LINE} --clean --json --fail-under {n}") for n in (90, 90.01))
    (row,) = passed.json["results"]
    assert (row["attack"], row["clean_accuracy"], row["robust_accuracy"]) == ("clean", 0.9, 0.9)
    assert failed.status == 3
    assert json.loads(failed.out)["gate"]["failures"] == ["net.py:net (clean) has 90%"]
    assert "Failed --fail-under 90.01" in failed.err


def test_a_row_that_is_not_reliable_says_so_everywhere(cli, monkeypatch):
    monkeypatch.setattr("ompcli.evaluation.chunks._TOLERATED", -1)
    result = ompcli.attack("net.py:net", data="labels.csv", fgsm=0.01, fail_under=0)
    figure = f"{100 * result.results[0].robust_accuracy:.2f}"
    assert not result.gate.passed
    for text in (FORMATS["markdown"](result), FORMATS["latex"](result)):
        assert f"{figure} (not reliable)" in text
    assert next(csv.DictReader(io.StringIO(FORMATS["csv"](result))))["reliable"] == "False"
    assert "not reliable" in sheet(result).grids[0].sections[0][0]
    matrix = sheet(ompcli.transfer(OMP, fgsm=0.01, limit=2))
    assert all("not reliable" in grid.sections[0][0] for grid in matrix.grids)
    assert cli(f"{LINE} --fgsm 0.01 --fail-under 0 --report page.html").status == 3
    assert f"{figure} (not reliable)" in Path("page.html").read_text("utf-8")


def compared(cli, form, *names):
    line = "compare net.py:net net.py:again --data labels.csv --audit 8/255 --fgsm l2:0.1,0.2"
    return cli(f"{line} --format {form}", *(f"--name={name}" for name in names)).out


def test_one_table_for_a_paper(cli):
    table, caption = compared(cli, "markdown", "AT (8/255)", "Ours").split("\n\n")
    head, _, *lines = ([c.strip() for c in line.split("|")[1:-1]] for line in table.splitlines())
    assert len(head) == 5
    robust = f"{100 * certified(LABELS).mean():.2f}"
    cells = [(line[0], line[1], line[head.index("audit Linf 8/255")]) for line in lines]
    assert cells == [("AT (8/255)", "90.00", robust), ("Ours", "90.00", f"{robust} (p = 1.000)")]
    assert caption.count(". ") == 1


@pytest.mark.skipif(not shutil.which("pdflatex"), reason="needs pdflatex with booktabs")
def test_the_latex_compiles_with_any_name(cli):
    signs = "".join(map(chr, [*range(33, 127), *range(0xA1, 0x180), *range(0x370, 0x400)]))
    table = compared(cli, "latex", f"[{signs}", "*模型 ✅ ≤ ℓ∞ – “x” → †")  # noqa: RUF001
    assert table.count(r"\begin{table}") == 1
    start = r"\documentclass{article}\usepackage{booktabs}\begin{document}"
    Path("paper.tex").write_text(f"{start}\n{table}\\end{{document}}", "utf-8")
    done = subprocess.run(["pdflatex", "-halt-on-error", "paper.tex"], capture_output=True)
    assert done.returncode == 0, done.stdout[-600:]


@pytest.mark.skipif(not shutil.which("pdflatex"), reason="needs pdflatex with booktabs")
def test_wide_tables_fit_the_page_and_lose_no_figure():
    tables = []
    for count, name in [(2, "A"), (4, "A"), (6, "WRN-28-10 (TRADES)"), (9, "A"), (24, "x" * 40)]:
        options = {"data": "labels.csv", "fgsm": f"1..{count}/255", "pgd": "l2:0.5"}
        for result in (
            ompcli.attack("net.py:net", name=name, **options),
            ompcli.compare("net.py:net", "net.py:again", name=[name, "B"], **options),
        ):
            tables.append(FORMATS["latex"](result))
            lines = (line for line in tables[-1].splitlines() if line.startswith(f"{name} &"))
            figures = re.findall(r"& (\d+\.\d\d)", "".join(lines))
            expected = [entry.robust_accuracy for entry in result.entries if entry.name == name]
            assert figures == [f"{100 * share:.2f}" for share in (0.9, *expected)]
    start = r"\documentclass{article}\usepackage{booktabs}\begin{document}"
    Path("paper.tex").write_text("\n".join([start, *tables, r"\end{document}"]))
    done = subprocess.run(["pdflatex", "-halt-on-error", "paper.tex"], capture_output=True)
    assert done.returncode == 0
    assert b"Overfull" not in done.stdout, done.stdout


def test_new_outputs_never_replace_an_input(cli):
    Path("mine.csv").write_text("mine")
    before = {file: file.read_bytes() for file in Path().rglob("*.*") if file.is_file()}
    for line, message in [
        (f"{LINE} --per-image labels.csv --overwrite", "an input"),
        (f"{LINE} --plot flat/00.png --overwrite", "an input"),
        (f"{LINE} --per-image mine.csv", "add --overwrite"),
        ("attack net.py:net --data flat --labels labels.csv --per-image labels.csv", "an input"),
        ("attack net.py:net --data flat --plot flat/plot.png", "into the data"),
    ]:
        assert message in cli(line).err
    assert all(file.read_bytes() == content for file, content in before.items())
    assert [cli(f"{LINE} --clean --per-image out.csv").status for _ in range(2)] == [0, 0]
