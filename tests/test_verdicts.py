"""The audit, held to AutoAttack's recorded verdicts on the first images of the benchmark."""

import pytest
from networks import CASES, PUBLIC

import ompcli

QUICK = {"cifar10-omp-c-adv": 100, "cifar10-omp-b-adv": 100, "mnist-madry-tiny": 200}
QUICK |= {"cifar10-wong-l2": 200, "cifar10-resnet4b": 100}


@pytest.mark.parametrize("case", [c for c in CASES if c.network in QUICK], ids=lambda c: c.name)
def test_the_audit_leaves_no_more_than_autoattack(case, cifar):
    if case.network not in ompcli.store.zoo.zoo_folders() and not PUBLIC.is_dir():
        pytest.skip("needs the public networks: set OMPCLI_PUBLIC")
    images, labels = case.images_and_labels(QUICK[case.network])
    found = ompcli.audit(case.module(), images, labels, case.eps, norm=case.norm)
    assert (found.reliable, found.masked) == (True, 0)
    assert found.scores.sum() <= case.verdicts()[: len(labels)].sum() + 1
