import csv
import io
import shlex
from html.parser import HTMLParser
from pathlib import Path

import numpy as np
import pytest
from scipy import stats

import ompcli
from helpers import OMP, WCA, save_model, write_npz
from ompcli.evaluation.paired import differences
from ompcli.store.model import TorchModel

QUICK = {"fgsm": "8/255", "limit": 20, "path": 0}


def test_right_or_wrong_scores_get_mcnemars_test():
    first = np.array([[0.0] * 9 + [1] + [1] * 90])
    second = np.array([[1.0] * 9 + [0] + [1] * 90])
    (gap,) = differences(first, [second])
    assert (gap.test, gap.mean, gap.significant) == ("McNemar", 0.08, True)
    assert gap.p_value == pytest.approx(2 * (1 + 10) / 2**10)
    assert differences(first, [first])[0].p_value == 1


def test_expected_scores_get_the_paired_t_test_with_holms_correction():
    rng = np.random.default_rng(0)
    first = rng.random((1, 200))
    others = [first + rng.normal(shift, 0.1, (1, 200)) for shift in (0.015, 0.04)]
    weak, strong = (stats.ttest_rel(other[0], first[0]) for other in others)
    found = differences(first, others)
    assert [gap.p_value for gap in found] == pytest.approx([weak.pvalue, 2 * strong.pvalue])
    assert found[0].interval == pytest.approx(weak.confidence_interval())


def test_a_gap_within_the_spread_of_seeds_is_noise():
    def runs(*shares):
        return np.array([np.arange(5000) < 5000 * share for share in shares], float)

    first, second = runs(0.40, 0.50, 0.60), runs(0.45, 0.55, 0.62)
    (gap,) = differences(first, [second])
    assert gap.p_value == pytest.approx(
        stats.ttest_ind(first.mean(1), second.mean(1), equal_var=False).pvalue
    )
    assert not gap.significant


def test_runs_that_differ_only_in_seed_are_grouped(tiny):
    runs = [
        ompcli.train(data=tiny, epochs=1, **change).run
        for change in ({}, {"lr": 0.01}, {"seed": 1})
    ]
    result = ompcli.compare(*runs, fgsm=0.1)
    seeds, other = result.entries
    assert (seeds.models, other.models) == ([str(runs[0]), str(runs[2])], [str(runs[1])])
    robust = [result.results[place].robust_accuracy for place in (0, 2)]
    assert seeds.over_seeds.std == pytest.approx(np.std(robust, ddof=1))
    assert other.difference.mean == pytest.approx(other.robust_accuracy - np.mean(robust))


def test_one_column_never_mixes_two_protocols():
    result = ompcli.compare(OMP, WCA, protocol="paper", **QUICK)
    columns = [(entry.attack.protocol, entry.name) for entry in result.entries]
    assert columns == [("omp", OMP), ("omp", WCA), ("wca", OMP), ("wca", WCA)]


def kept(*models, **changes):
    return [row.kept for row in ompcli.compare(*models, **QUICK | changes).results]


def test_adding_a_model_costs_that_model(monkeypatch):
    assert kept(OMP) == [False]
    first = ompcli.compare(OMP, WCA, **QUICK)
    assert [row.kept for row in first.results] == [True, False]
    monkeypatch.setattr("ompcli.api.compare.evaluate", None)
    assert ompcli.compare(OMP, WCA, **QUICK).entries == first.entries


def test_whatever_could_change_a_result_is_in_its_key(monkeypatch):
    save_model(Path("model"))
    data = {"data": write_npz("data.npz")}
    assert kept("model", **data) + kept("model", **data) == [False, True]
    changes = [{"fgsm": 0.1}, {"seed": 1}, {"limit": 5}, {"split": "train"}, {"loss": "ce"}]
    for change in [*changes, {"norm": "l2"}, {"batch_size": 3}, {"fresh": True}]:
        assert kept("model", **data, **change) == [False]
    write_npz("data.npz", seed=1)
    assert kept("model", **data) == [False]
    save_model(Path("model"))
    assert kept("model", **data) == [False]
    for file in Path(".cache/results").iterdir():
        file.write_text("{")
    assert kept("model", **data) == [False]
    monkeypatch.setattr(TorchModel, "fingerprint", lambda self: None)
    assert kept("model", **data) + kept("model", **data) == [False, False]


class Page(HTMLParser):
    def __init__(self, file):
        super().__init__()
        self.tags, self.sources, self.texts = set(), [], []
        self.feed(Path(file).read_text(encoding="utf-8"))

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.sources += [value for name, value in attributes if name in ("src", "href")]

    def handle_data(self, text):
        self.texts.append(text)


NAMES = ["<script>", "=1+1", "_a&b|$^$"]


def test_names_stay_text(cli, tiny):
    for name in NAMES:
        save_model(Path(name), classes=("<script>", "=1+1", "<b>"))

    def printed(form):
        return cli(f"compare --fgsm 0.1 --format {form} --data", tiny, *NAMES).out

    lines = list(csv.DictReader(io.StringIO(printed("csv"))))
    assert [line["model"] for line in lines] == ["<script>", "'=1+1", "_a&b|$^$"]
    assert float(lines[1]["difference"]) == pytest.approx(
        float(lines[1]["robust_accuracy"]) - float(lines[0]["robust_accuracy"])
    )
    assert r"\textless{}script\textgreater{} &" in printed("latex")
    assert r"\_a\&b\textbar{}\$\textasciicircum{}\$ &" in printed("latex")
    assert r"| \<script\> |" in printed("markdown")
    assert r"| \_a\&b\|\$^\$ |" in printed("markdown")
    ompcli.compare(*NAMES, fgsm=0.1, data=tiny, report="report.html")
    page = Page("report.html")
    assert "script" not in page.tags
    assert {*NAMES, "<b>"} <= set(page.texts)


@pytest.mark.parametrize(
    "line", [f"attack {OMP} --path 1", f"transfer {OMP} {WCA}", f"compare {WCA} {OMP}"]
)
def test_a_report_stands_alone_and_reproduces_itself(line, cli):
    rows = cli(f"{line} --fgsm 2,8/255 --limit 10 --report out.html --json").json["results"]
    page = Page("out.html")
    assert len(page.sources) > 24
    assert all(source.startswith("data:image/png") for source in page.sources)
    assert f"{100 * rows[0]['robust_accuracy']:.2f}" in page.texts
    command = next(text for text in page.texts if text.startswith("ompcli "))
    again = cli("", *shlex.split(command)[1:], "--json").json["results"]
    assert [row["robust_accuracy"] for row in again] == [row["robust_accuracy"] for row in rows]
