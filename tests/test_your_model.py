"""The commands of docs/your-model.md, on files made as it describes them."""

import shlex
from pathlib import Path

import pytest
import timm
import torch
import transformers
from onnxruntime import quantization
from PIL import Image
from torch import nn

from own_network import Around
from test_docs import blocks

pytestmark = pytest.mark.filterwarnings("ignore")
SOURCE = """
from torch import nn

class Net(nn.Sequential):
    def __init__(self):
        super().__init__(nn.AvgPool2d(32), nn.Flatten(), nn.Linear(3, 2))
"""
COMMANDS = [block.strip() for block in blocks("docs/your-model.md", "sh")]


def write_files(command):
    """Red photos are of class 0, blue ones of class 1, and each network knows that."""
    for label, colour in enumerate(("red", "blue")):
        Path(f"photos/{label}").mkdir(parents=True)
        Image.new("RGB", (32, 32), colour).save(f"photos/{label}/a.png")
    Path("labels.csv").write_text("path,label\nphotos/0/a.png,0\nphotos/1/a.png,1\n")
    Path("net.py").write_text(SOURCE)
    exec(SOURCE, names := {})
    net, example = names["Net"]().eval(), torch.rand(1, 3, 32, 32)
    net[2].load_state_dict({"weight": torch.eye(3)[::2], "bias": torch.zeros(2)})
    torch.save({"state_dict": Around(net, None).state_dict()}, "last.ckpt")
    torch.jit.trace(net, example).save("model.pt")
    torch.onnx.export(net, (example,), "model.onnx", dynamo=False)
    quantization.quantize_dynamic("model.onnx", "int8.onnx")
    if "timm:" in command:
        network = timm.create_model("resnet18", num_classes=2)
        fit(network.eval(), network.fc, [0.485, 0.456, 0.406], [0.229, 0.224, 0.225])
        torch.save(
            {"state_dict": network.state_dict(), "args": {"img_size": 32}}, "model_best.pth.tar"
        )
    if "transformers:" in command:
        config = transformers.ResNetConfig(embedding_size=8, hidden_sizes=[8], depths=[1])
        network = transformers.ResNetForImageClassification(config).eval()
        fit(network, network.classifier[1], [0.5] * 3, [0.5] * 3)
        network.save_pretrained("my-classifier")
        transformers.ViTImageProcessor(size=32).save_pretrained("my-classifier")


def fit(network, head, mean, std):
    """Make the head choose the nearer of the two photos' features."""
    colours = (torch.eye(3)[::2] - torch.tensor(mean)) / torch.tensor(std)
    seen = []
    head.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0].detach()))
    network(colours[..., None, None].expand(-1, -1, 32, 32))
    head.weight, head.bias = nn.Parameter(seen[0]), nn.Parameter(-seen[0].square().sum(1) / 2)


@pytest.mark.parametrize("command", COMMANDS, ids=[" ".join(c.split()[1:5]) for c in COMMANDS])
def test_each_command_audits_the_model(cli, command):
    write_files(command)
    rows = cli(*shlex.split(command)[1:], "--effort", "0.02", "--json").json["results"]
    assert len(rows) == (3 if "compare" in command else 1)
    assert {(row["attack"], row["n"], row["clean_accuracy"]) for row in rows} == {("audit", 2, 1)}
