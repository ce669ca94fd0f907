import statistics

import numpy as np
import pytest
import torch
from scipy import stats

import ompcli
from helpers import OMP, sample
from ompcli.data.classes import numbered_classes
from ompcli.evaluation.scores import figures, wilson_interval


def right(module, file):
    saved = np.load(file)
    return module(torch.from_numpy(saved["x_adv"])).argmax(1).numpy() == saved["y"]


@pytest.mark.parametrize(("hits", "count"), [(0, 1), (0, 50), (17, 50), (50, 50), (2358, 10000)])
def test_the_interval_is_scipys(hits, count):
    expected = stats.binomtest(hits, count).proportion_ci(method="wilson")
    assert wilson_interval(hits / count, count) == pytest.approx(expected)


def test_one_answer_for_everything_is_shown_up():
    labels = torch.tensor([0] * 90 + [1] * 10)
    row = figures(labels == 0, labels == 0, labels, "ab")
    assert (row["robust_accuracy"], row["majority_share"]) == (0.9, 0.9)
    assert row["balanced_robust_accuracy"] == 0.5
    assert row["unbalanced"]
    assert not figures(torch.ones(100), torch.ones(100), sample(100).labels, numbered_classes(10))[
        "unbalanced"
    ]


def test_each_path_is_attacked_as_it_would_be_alone(omp_a, device):
    options = {"pgd": "8/255", "steps": 4, "limit": 30, "device": device}
    each = ompcli.attack(omp_a, **options)
    (alone,) = ompcli.attack(omp_a, path=2, **options).results
    assert [row.path for row in each.results] == [0, 1, 2]
    own = {"seconds", "method"}
    assert each.results[2].model_dump(exclude=own) == alone.model_dump(exclude=own)
    assert each.results[2].method.startswith(f"{alone.method}; each path starts from")
    robust = [row.robust_accuracy for row in each.results]
    assert each.summary[0].robust_accuracy.model_dump() == pytest.approx(
        {
            "mean": np.mean(robust),
            "std": np.std(robust, ddof=1),
            "min": min(robust),
            "max": max(robust),
        }
    )


def test_all_and_random_score_one_perturbation_on_every_path(omp_a, device):
    options = {"pgd": "8/255", "steps": 4, "limit": 30, "device": device}
    rows = ompcli.attack(omp_a, path="all", **options).results
    (random,) = ompcli.attack(omp_a, path="random", save_adv="adv.npz", **options).results
    table = np.array([right(ompcli.load(omp_a, path=path), "adv.npz") for path in range(3)])
    assert [row.robust_accuracy for row in rows] == pytest.approx(table.mean(1))
    assert random.robust_accuracy == pytest.approx(table.mean())
    assert random.every_path_accuracy == pytest.approx(table.all(0).mean())
    assert random.clean_accuracy == pytest.approx(statistics.fmean(r.clean_accuracy for r in rows))
    assert random.robust_accuracy < random.clean_accuracy


def test_the_ensemble_is_the_mean_of_the_logits(omp_a):
    paths = [ompcli.load(omp_a, path=path) for path in range(3)]
    result = ompcli.attack(omp_a, path="ensemble", fgsm="8/255", limit=30, save_adv="adv.npz")
    scores = right(lambda images: sum(path(images) for path in paths), "adv.npz")
    assert result.results[0].robust_accuracy == pytest.approx(scores.mean())


def test_saved_images_give_the_rows_figures():
    result = ompcli.attack(OMP, path=3, pgd="0,24/255", steps=5, limit=40, save_adv="out/adv.npz")
    assert [file.name for file in result.files] == [
        "adv-pgd-0-path3.npz",
        "adv-pgd-24_255-path3.npz",
    ]
    clean, module = sample(40).images().numpy(), ompcli.load(OMP, path=3)
    for row, file in zip(result.results, result.files, strict=True):
        saved = np.load(file)
        assert (saved["x_adv"].dtype, saved["x_adv"].shape) == (np.float32, (40, 1, 28, 28))
        assert saved["index"].tolist() == list(range(40))
        assert np.abs(saved["x_adv"] - clean).max() == pytest.approx(row.eps, abs=1e-6)
        assert right(module, file).mean() == row.robust_accuracy
    assert result.results[0].robust_accuracy == result.results[0].clean_accuracy


@pytest.mark.parametrize("classes", [4, 10, 1000])
def test_even_classes_are_balanced_however_many_the_model_has(classes):
    for each in (3, 50):
        labels = torch.arange(4).repeat(each)
        assert not figures(labels >= 0, labels >= 0, labels, numbered_classes(classes))[
            "unbalanced"
        ]


def test_accuracy_near_chance_is_called_a_slip(cli):
    split = sample(50)
    np.savez("shifted.npz", x_test=split.pixels, y_test=(split.labels + 1) % 10)
    line = f"attack {OMP} --fgsm 0"
    said = cli(f"{line} --data shifted.npz").out
    assert said.count("nearly always a slip") == 1
    assert all(said.index(word) < said.index("robust") for word in ("weights", "normal", "labels"))
    assert "slip" in cli(f"compare {OMP} --fgsm 0 --data shifted.npz --json").err
    assert "slip" not in cli(f"{line} --limit 5").out
