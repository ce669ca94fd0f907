import csv
import io
import shlex
from functools import partial
from html.parser import HTMLParser
from pathlib import Path

import numpy as np
import pytest
import torch
from scipy import stats

import ompcli
from helpers import OMP, WCA, config, save_model, warmed, write_npz, write_photos
from ompcli.data import load_split
from ompcli.data.split import Split
from ompcli.evaluation.paired import differences, tango_interval
from ompcli.store.folder import save_folder
from ompcli.store.resolve import resolve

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
    monkeypatch.setattr("ompcli.evaluation.job.Job.attack", None)
    assert ompcli.compare(OMP, WCA, **QUICK).entries == first.entries


def test_whatever_could_change_a_result_is_in_its_key():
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
    assert kept("model", **data) == [True]
    Path("own.py").write_text(
        "from torch import nn\n"
        "def net(): return nn.Sequential(nn.AdaptiveAvgPool2d((1, 3)), nn.Flatten())"
    )
    assert kept("own.py:net", **data) + kept("own.py:net", **data) == [False, False]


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
    rows = cli(f"{line} --fgsm 2,64/255 --limit 40 --report out.html --json").json["results"]
    page = Page("out.html")
    assert len(page.sources) > 24
    assert all(source.startswith("data:image/png") for source in page.sources)
    assert f"{100 * rows[0]['robust_accuracy']:.2f}" in page.texts
    command = next(text for text in page.texts if text.startswith("ompcli "))
    again = cli("", *shlex.split(command)[1:], "--json").json["results"]
    assert [row["robust_accuracy"] for row in again] == [row["robust_accuracy"] for row in rows]


def test_tangos_interval_has_its_published_value():
    # The worked example of Fagerland, Lydersen and Laake (2014).
    assert tango_interval(1, 7, 21, corrected=False) == pytest.approx((-0.517, -0.026), abs=5e-4)


@pytest.mark.parametrize("count", [1, 20, 45])
def test_the_paired_interval_never_says_more_than_the_exact_test(count):
    for wins in range(count + 1):
        for losses in range(min(wins, count - wins) + 1):
            low, high = tango_interval(wins, losses, count)
            assert -1 <= low <= (wins - losses) / count <= high <= 1
            assert high - low > 1 / count
            if 2 * stats.binom.cdf(losses, wins + losses, 0.5) > 0.05:
                assert low < 0 < high


@pytest.mark.parametrize("shares", [(0.02, 0.0), (0.1, 0.1), (0.3, 0.05), (0.6, 0.3)])
def test_the_paired_interval_covers_the_truth(shares):
    covered = 0
    for wins in range(21):
        for losses in range(21 - wins):
            low, high = tango_interval(wins, losses, 20)
            counts, chances = (wins, losses, 20 - wins - losses), (*shares, 1 - sum(shares))
            covered += (low <= shares[0] - shares[1] <= high) * stats.multinomial.pmf(
                counts, 20, chances
            )
    assert 0.95 <= covered <= 1 + 1e-9


def test_an_interval_agrees_with_the_corrected_p_value():
    first = np.zeros((1, 20))
    others = [(np.arange(20) < wins)[None].astype(float) for wins in (6, 0, 15, 6)]
    found = differences(first, others)
    assert [gap.significant for gap in found] == [False, False, True, False]
    assert [gap.interval[0] > 0 for gap in found] == [False, False, True, False]
    assert found[1].interval[0] == pytest.approx(-found[1].interval[1])
    assert found[1].interval[1] > 0.1


def test_each_model_gets_its_own_preprocessing_in_any_order():
    write_photos("photos", count=5, parts=["test"])
    names = {"whole": ("blue", "red"), "cropped": ("red", "blue"), "numbered": ("0", "1")}
    for name, classes in names.items():
        side = 32 if name == "numbered" else 28
        model = config(shape=(3, side, side), classes=classes)
        inputs = model.preprocessing.model_copy(update={"crop": 0.5 if name == "cropped" else 1.0})
        model = model.model_copy(update={"preprocessing": inputs})
        save_folder(Path(name), model, warmed(model), "")
    seen = []

    def figures(job, *models):
        rows = job(*models, data="photos", fgsm=0.1).results
        return {row.model: (row.clean_accuracy, row.robust_accuracy) for row in rows}

    with pytest.MonkeyPatch.context() as patch:
        digest = Split.digest
        patch.setattr(Split, "digest", lambda split: seen.append(digest(split)) or digest(split))
        together = figures(ompcli.compare, "cropped", "whole")
    assert together == figures(ompcli.attack, "whole") | figures(ompcli.attack, "cropped")
    own = [load_split("photos", "test", model=resolve(name).config) for name in together]
    assert set(seen) == {split.digest() for split in own}
    assert not torch.equal(own[0].pixels, own[1].pixels)
    forwards = figures(ompcli.compare, "whole", "numbered")
    assert figures(partial(ompcli.compare, fresh=True), "numbered", "whole") == forwards


def test_the_first_model_does_not_choose_the_data(tiny):
    run = ompcli.train(data=tiny, epochs=1).run
    with pytest.raises(ompcli.InputError, match="different data: give --data"):
        ompcli.compare(OMP, run)


def test_the_order_of_targets_changes_no_figure():
    targets = [save_model(Path(name), **{name: {}}) for name in ("pni", "l2p")]

    def figures(*models):
        rows = ompcli.transfer(WCA, *models, fgsm=0.1, limit=20, draws=2).results
        return {row.model: (row.clean_accuracy, row.robust_accuracy) for row in rows}

    assert figures(*targets) == figures(*targets[::-1])
