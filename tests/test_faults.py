"""Real processes that are killed, starved or run side by side."""

import json
import os
import random
import signal
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest
import torch

import ompcli
from helpers import OMP, SLOW, SMALL, WCA, weights
from ompcli.core.options import command_line

OMPCLI = [sys.executable, "-m", "ompcli"]
ONE_THREAD = {"OMP_NUM_THREADS": "1"}


def training(data, out, epochs):
    options = f"--omp b --paths 2 --adv nfgsm --batch-size 16 --device cpu --epochs {epochs}"
    return [
        "train",
        "--resume",
        "--data",
        str(data),
        "--out",
        out,
        "--arch",
        SMALL,
        *options.split(),
    ]


def start(command, **more):
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    return subprocess.Popen(command, text=True, env=os.environ | ONE_THREAD, **pipes, **more)


def finish(command, **more):
    process = start(command, **more)
    out, err = process.communicate(timeout=300)
    return process.returncode, out, err


@pytest.mark.parametrize("kills", [1, pytest.param(20, marks=SLOW)])
def test_a_run_that_is_killed_resumes_bit_for_bit(kills, tiny):
    rng, epochs = random.Random(0), 7 * (kills + 2)
    unbroken = start([*OMPCLI, *training(tiny, "whole", epochs)])
    for sent, status in [(signal.SIGINT, 130), (signal.SIGTERM, 143)] + [
        (signal.SIGKILL, -9)
    ] * kills:
        # A job in the background would pass on that it ignores Ctrl-C.
        with start(
            [*OMPCLI, *training(tiny, "broken", epochs)],
            preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
        ) as process:
            next(line for line in process.stdout if line.startswith("epoch"))
            time.sleep(0.15 * rng.random())
            process.send_signal(sent)
            assert process.wait() == status
            assert "Traceback" not in process.stderr.read()
    assert finish([*OMPCLI, *training(tiny, "broken", epochs)])[0] == 0
    unbroken.communicate()
    assert weights("broken") == weights("whole")
    assert {p.name for p in Path("broken").iterdir()} == {p.name for p in Path("whole").iterdir()}


def test_a_full_disk_keeps_the_last_checkpoint(tiny, monkeypatch):
    options = {"data": tiny, "epochs": 3, "batch_size": 16, "device": "cpu"}
    write, written = Path.write_bytes, []

    def filling(path, content):
        written.append("checkpoint" in path.name)
        if sum(written) == 2:
            write(path, content[:100])
            raise OSError(28, "No space left on device")
        return write(path, content)

    with monkeypatch.context() as patch:
        patch.setattr(Path, "write_bytes", filling)
        with pytest.raises(ompcli.OmpError, match="no room for run/checkpoint"):
            ompcli.train(out="run", **options)
    notes = []
    ompcli.train(out="run", resume=True, progress=notes.append, **options)
    assert "Resuming after epoch 1" in str(notes)
    assert weights("run") == weights(ompcli.train(**options).run)


def test_two_comparisons_share_one_cache():
    command = [
        *OMPCLI,
        "compare",
        OMP,
        WCA,
        *["--fgsm", "4/255", "--limit", "20", "--json", "--device", "cpu"],
    ]
    both = [json.loads(p.communicate()[0])["entries"] for p in (start(command), start(command))]
    again = ompcli.compare(OMP, WCA, fgsm="4/255", limit=20, device="cpu")
    assert all(row.kept for row in again.results)
    assert both[0] == both[1] == again.model_dump(mode="json")["entries"]


def torchrun(*arguments, script=("-m", "ompcli")):
    place = (
        "--nproc-per-node 2 --rdzv-backend c10d --rdzv-endpoint 127.0.0.1:0 --local-addr 127.0.0.1"
    )
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("GLOO_SOCKET_IFNAME", "lo0" if sys.platform == "darwin" else "lo")
        patch.setenv("CUDA_VISIBLE_DEVICES", "")
        return finish(
            [sys.executable, "-m", "torch.distributed.run", *place.split(), *script, *arguments]
        )


def test_two_ranks_give_the_same_verdict_on_each_image():
    options = {"path": 1, "pgd": "24/255", "audit": "24/255", "effort": 0.2, "limit": 21}
    line = command_line("attack", [OMP], options | {"json": True, "save_adv": "two.npz"})
    status, out, err = torchrun(*line.split()[1:])
    assert status == 0, err
    shared = json.loads(out)
    alone = ompcli.attack(OMP, **options, save_adv="one.npz", device="cpu")
    assert (shared["images_per_rank"], alone.images_per_rank) == ([11, 10], [21])
    module = ompcli.load(OMP, path=1)
    for files in zip(shared["files"], alone.files, strict=True):
        two, one = (np.load(file) for file in files)
        right = [
            module(torch.from_numpy(f["x_adv"])).argmax(1).numpy() == f["y"] for f in (two, one)
        ]
        assert two["index"].tolist() == list(range(21))
        assert right[0].tolist() == right[1].tolist()
        assert 0 < right[0].sum() < 21


@pytest.mark.parametrize("command", ["transfer", "compare"])
def test_a_rank_may_have_no_image(command):
    status, out, err = torchrun(
        command, OMP, WCA, *["--path", "0", "--fgsm", "4/255", "--limit", "1", "--json"]
    )
    assert status == 0, err
    assert json.loads(out)["images_per_rank"] == [1, 0]


RANK_SCRIPT = """
import os, sys, torch
from ompcli.cli import main
from ompcli.training.trainer import Trainer

run_epoch = Trainer.epoch

def epoch(self, number, report):
    if str(number) == os.environ.get("STOP_AT"):
        raise KeyboardInterrupt
    loss = run_epoch(self, number, report)
    torch.save(self.net.state_dict() | {"radii": self.memory}, f"rank{os.environ['RANK']}.pt")
    return loss

Trainer.epoch = epoch
main()
"""


def test_two_ranks_keep_equal_weights_and_resume(tiny, monkeypatch):
    Path("rank.py").write_text(RANK_SCRIPT)
    line = "train --omp b --paths 3 --adv iaat --adv-steps 1 --epochs 3 --batch-size 15 --lr 0.05"

    def train(out):
        return torchrun(
            *line.split(),
            *("--arch", SMALL, "--data", tiny, "--out", out, "--resume", "--json"),
            script=["rank.py"],
        )

    status, out, err = train("whole")
    assert status == 0, err
    assert json.loads(out)["images_per_rank"] == [24, 24]
    first, second = (torch.load(f"rank{rank}.pt") for rank in (0, 1))
    torch.testing.assert_close(first, second, rtol=0, atol=0)
    assert first["radii"].any()
    with monkeypatch.context() as patch:
        patch.setenv("STOP_AT", "2")
        assert train("broken")[0] != 0
    assert "Resuming after epoch 2" in train("broken")[2]
    assert weights("broken") == weights("whole")
