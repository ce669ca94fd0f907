"""A class and its checkpoint, and the other forms that hold the user's own network."""

import argparse
import collections
import datetime
import logging
from pathlib import Path

import numpy as np
import pytest
import safetensors.torch
import torch
from torch import nn

import ompcli
from helpers import SLOW
from ompcli.store.resolve import resolve_any
from own_network import (
    EFFORT,
    MEAN,
    SOURCE,
    STD,
    Net,
    audited,
    figures,
    held_out,
    reference,
    trained,
    write_data,
)

pytestmark = pytest.mark.filterwarnings("ignore")


class Settings(dict):
    pass


class Marker:
    """Would leave a file, if it were unpickled."""

    def __reduce__(self):
        return logging.FileHandler, ("ran",)


def keys(prefix, net=None):
    return {prefix + key: value for key, value in (net or trained()).state_dict().items()}


CHECKPOINTS = {
    "bare": lambda: keys(""),
    "parallel and compiled": lambda: {"net": keys("module._orig_mod."), "acc": torch.tensor(0.9)},
    "Lightning": lambda: {
        "state_dict": keys("model._orig_mod.") | {"criterion.weight": torch.ones(10)},
        "hyper_parameters": Settings(lr=0.1, width=6),
        "callbacks": {"best": {"score": torch.tensor(1.0), "path": Path("a")}},
    },
    "timm": lambda: {
        "state_dict": keys("", Net()),
        "state_dict_ema": keys("module."),
        "args": argparse.Namespace(lr=0.1),
    },
    "averaged under a prefix": lambda: (
        keys("model.", Net()) | keys("ema.module.") | {"ema.n_averaged": torch.tensor(3)}
    ),
    "a loop's": lambda: {
        "weights": keys(""),
        "optimiser": torch.optim.Adam(Net().parameters()).state_dict(),
        "best": np.float64(0.9),
        "history": collections.defaultdict(list, loss=[np.float32(1)]),
        "random": np.random.get_state(),
        "when": datetime.datetime(2020, 1, 1),
        "recent": collections.deque([1.0]),
        "other": Marker(),
    },
    "a list": lambda: [keys(""), 3],
}


def answers(reference, **options):
    write_data()
    model = resolve_any(reference, "data.npz", options=options)
    return model.module(held_out()[0]), model.describe()


@pytest.mark.parametrize("zipped", [True, False])
@pytest.mark.parametrize("name", CHECKPOINTS)
def test_a_checkpoint_gives_the_trained_networks_logits(name, zipped):
    torch.save(CHECKPOINTS[name](), "net.ckpt", _use_new_zipfile_serialization=zipped)
    logits, said = answers("net.py:Net", weights="net.ckpt", mean=MEAN, std=STD)
    torch.testing.assert_close(logits, trained()((held_out()[0] - MEAN) / STD))
    assert ("averaged" in said) == (name in ("timm", "averaged under a prefix"))
    assert not Path("ran").exists()


def test_one_command_gives_the_modules_figures(cli):
    write_data()
    safetensors.torch.save_file(keys(""), "net.safetensors")
    line = f"net.py:Net --weights net.safetensors --mean {MEAN} --std {STD} --data data.npz --json"
    (row,) = cli(f"attack {line} --audit 8/255 --effort {EFFORT}").json["results"]
    assert row["clean_accuracy"] == reference().clean_accuracy
    assert row["robust_accuracy"] == reference().robust_accuracy
    assert cli(f"export {line} --out net.onnx --limit 8").status == 0
    assert figures(audited("net.onnx")) == figures(reference())
    assert "drop --mean" in cli("attack net.onnx --mean 0.5 --data data.npz").err


def test_a_key_chooses_among_sets_of_weights():
    other = Net().eval()
    torch.save({"student": keys("", other), "teacher": keys("")}, "net.pt")
    with pytest.raises(ompcli.InputError, match=r"--weights net\.pt:student"):
        answers("net.py:Net", weights="net.pt")
    logits, _ = answers("net.py:Net", weights="net.pt:student")
    torch.testing.assert_close(logits, other(held_out()[0]))


def test_a_module_that_was_pickled_whole_gives_its_weights():
    net = nn.Sequential(nn.Flatten(), nn.Linear(784, 10))
    torch.save(net, "whole.pt")
    Path("line.py").write_text(
        "from torch import nn\ndef net(): return nn.Sequential(nn.Flatten(), nn.Linear(784, 10))"
    )
    torch.testing.assert_close(answers("line.py:net", weights="whole.pt")[0], net(held_out()[0]))


def test_arguments_and_neighbours(cli):
    for folder, width in (("one", 2), ("two", 4)):
        Path(folder, "models").mkdir(parents=True)
        Path(folder, "models/__init__.py").touch()
        Path(folder, "models/base.py").write_text(SOURCE)
        Path(folder, "sizes.py").write_text(f"UNIT = {width}")
        Path(folder, "models/wide.py").write_text(
            "import argparse, sizes\nfrom .base import Net\n"
            "print(argparse.ArgumentParser().parse_args())\n"
            "class Wide(Net):\n    def __init__(self, times):\n"
            "        super().__init__(times * sizes.UNIT)\n"
        )
        torch.save((net := Net(3 * width).eval()).state_dict(), "net.pt")
        model = f"{folder}/models/wide.py:Wide"
        logits, _ = answers(model, weights="net.pt", model_arg=["times=3"])
        torch.testing.assert_close(logits, net(held_out()[0]))
    line = f"attack {model} --weights net.pt --data data.npz --fgsm 0 --json"
    assert cli(line, "--model-arg", "times=3").json["results"]
    assert "--model-arg NAME=VALUE" in cli(line).err
    torch.save({"state_dict": net.state_dict(), "hyper_parameters": {"times": 3}}, "net.pt")
    assert cli(line).json["results"]


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("attack net.pt", "net.py:Class --weights net.pt"),
        ("attack net.py:Net --weights net.pt --model-arg width=4", "conv.weight ((6, 1, 5, 5) in"),
        ("attack net.py:Net --weights deeper.pt", "the network lacks extra.weight"),
        ("attack net.py:Net --weights renamed.pt", "the file lacks head.weight, head.bias"),
        ("attack net.py:Net --weights absent.pt", "there is no file"),
        ("attack net.py:Net --std 0", "--std cannot be"),
        ("attack net.py:Net --mean 0.1,0.2", "--mean has 2 numbers"),
        ("attack net.py:Net --model-arg width", "write NAME=VALUE"),
        ("attack sample-wca --weights net.pt", "drop --weights"),
        ("attack script.pt", "torchscript:script.pt"),
        ("attack pt2:script.pt", "torchscript:script.pt"),
        ("compare net.py:Net timm:resnet18 --weights net.pt", "unclear which model"),
    ],
)
def test_a_slip_gets_one_line_that_names_it(cli, line, message):
    write_data()
    torch.save(keys(""), "net.pt")
    torch.save(keys("") | {"extra.weight": torch.ones(1)}, "deeper.pt")
    torch.save({key.replace("head", "fc"): v for key, v in keys("").items()}, "renamed.pt")
    torch.jit.trace(trained(), held_out()[0]).save("script.pt")
    status, _, err = cli(f"{line} --data data.npz")
    assert (status, err.count("\n")) == (2, 1)
    assert message in err


def test_one_class_is_compared_with_several_checkpoints():
    write_data()
    torch.save(keys(""), "good.pt")
    torch.save(keys("", Net()), "fresh.pt")
    options = {"weights": ["good.pt", "fresh.pt"], "mean": MEAN, "std": STD, "data": "data.npz"}
    good, fresh = ompcli.compare("net.py:Net", "net.py:Net", fgsm=0, **options).results
    assert (good.model, good.clean_accuracy) == ("net.py:Net good.pt", reference().clean_accuracy)
    assert fresh.clean_accuracy < 0.4


@pytest.mark.parametrize("form", ["torchscript", "pt2", pytest.param("any batch", marks=SLOW)])
def test_a_program_gets_the_modules_figures(form):
    example = held_out()[0][: 1 + (form != "pt2")]
    if form == "torchscript":
        torch.jit.trace(trained(), example).save("net.pt")
    else:
        shapes = None if form == "pt2" else [{0: torch.export.Dim("batch")}]
        program = torch.export.export(trained(), (example,), dynamic_shapes=shapes)
        torch.export.save(program, "net.pt2")
    name = "torchscript:net.pt" if form == "torchscript" else "pt2:net.pt2"
    assert figures(audited(name, mean=[MEAN], std=[STD])) == figures(reference())
    with pytest.raises(ompcli.InputError, match=f"name it as {name}"):
        audited(name.partition(":")[2])
