"""ONNX files as other tools write them."""

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from onnx import helper
from onnxruntime import quantization
from torch import nn

import ompcli
from helpers import as_split
from ompcli.attacks.bpda import can_soften
from ompcli.models.selection import select_model
from ompcli.store.resolve import resolve_any
from own_network import (
    EFFORT,
    EPS,
    MEAN,
    STD,
    Around,
    audited,
    figures,
    held_out,
    normalising,
    reference,
    trained,
    write_data,
)

pytestmark = pytest.mark.filterwarnings("ignore")


def export(module, example=None, axes=(0,), name="net.onnx", **options):
    example = torch.rand(1, 1, 28, 28) if example is None else example
    dynamic = {"x": {axis: f"axis{axis}" for axis in axes}}
    options = {"dynamo": False, "input_names": ["x"], "dynamic_axes": dynamic} | options
    torch.onnx.export(module.eval(), (example,), name, **options)
    return name


def around(call, shape=(1, 1, 28, 28), dtype=torch.float32, **options):
    return export(Around(normalising(), call), torch.ones(shape, dtype=dtype), **options)


def right(file, images, prepare=lambda x: x):
    """By onnxruntime alone, an image at a time."""
    session = onnxruntime.InferenceSession(file, providers=["CPUExecutionProvider"])
    logits = [session.run(None, {"x": prepare(x[None]).numpy()})[0] for x in images]
    return (np.concatenate(logits).argmax(1) == held_out()[1].numpy()).mean()


def weights_beside():
    model = onnx.load(export(normalising()))
    onnx.save(model, "net.onnx", save_as_external_data=True, location="net.data")
    return "net.onnx"


FILES = {
    "plain": lambda: export(normalising()),
    "batch of 1": lambda: export(normalising(), axes=()),
    "batch of 3": lambda: around(lambda n, x: n(x) + torch.zeros(3, 1), (3, 1, 28, 28), axes=()),
    "any size": lambda: export(normalising(), axes=(0, 1, 2, 3)),
    "unfolded": lambda: export(
        normalising(), do_constant_folding=False, keep_initializers_as_inputs=True
    ),
    "opset 9": lambda: export(normalising(), opset_version=9),
    "weights beside": weights_beside,
    "Keras": lambda: around(
        lambda n, x: n((x * (1 / 255)).permute(0, 3, 1, 2)[:, 0].unsqueeze(1)).softmax(1),
        (1, 28, 28, 1),
    ),
    "no channels": lambda: around(lambda n, x: n(x[:, None]), (1, 28, 28)),
    "flat": lambda: around(lambda n, x: n(x.view(-1, 1, 28, 28)), (1, 784)),
    "label and probability": lambda: around(lambda n, x: (n(x).argmax(1), n(x).softmax(1))),
    "top 3": lambda: around(lambda n, x: n(x).softmax(1).topk(3)),
    "features first": lambda: around(lambda n, x: (n.inner.features(x), n(x)[..., None, None])),
}


@pytest.mark.parametrize("name", FILES)
def test_a_float32_file_gets_its_sources_figures(name):
    assert figures(audited(FILES[name]())) == figures(reference())


def test_the_callers_normalisation_and_scale():
    row = audited(export(trained()), mean=255 * MEAN, std=255 * STD, input_scale=255)
    assert figures(row) == figures(reference())
    with pytest.raises(ompcli.InputError, match="add --input-scale 255"):
        audited("net.onnx", mean=255 * MEAN)


class Calibration(quantization.CalibrationDataReader):
    def __init__(self):
        self.images = iter(held_out()[0])

    def get_next(self):
        return next(({"x": image[None].numpy()} for image in self.images), None)


def quantised(form):
    if form is None:
        quantization.quantize_dynamic(export(normalising()), "int8.onnx", weight_type=UINT8)
    else:
        settings = {"quant_format": form, "per_channel": True, "activation_type": UINT8}
        quantization.quantize_static(export(normalising()), "int8.onnx", Calibration(), **settings)
    return "int8.onnx", lambda x: x


UINT8 = quantization.QuantType.QUInt8
LOW_PRECISION = {
    "float16": lambda: (
        export(normalising().half(), torch.rand(1, 1, 28, 28).half()),
        torch.Tensor.half,
    ),
    "uint8": lambda: (
        around(lambda n, x: n(x.float() / 255), dtype=torch.uint8),
        lambda x: (255 * x).round().byte(),
    ),
    "QDQ": lambda: quantised(quantization.QuantFormat.QDQ),
    "QOperator": lambda: quantised(quantization.QuantFormat.QOperator),
    "dynamic": lambda: quantised(None),
    "rounding": lambda: (around(lambda n, x: n((31 * x).round() / 31)), lambda x: x),
}


@pytest.mark.parametrize("name", LOW_PRECISION)
def test_low_precision_is_scored_on_the_file_and_ends_no_higher_than_by_transfer(name):
    file, prepare = LOW_PRECISION[name]()
    row = audited(file, save_adv="found.npz")
    found = torch.from_numpy(np.load("found.npz")["x_adv"])
    assert (row.attack, row.reliable) == ("audit", True)
    assert row.clean_accuracy == right(file, held_out()[0], prepare)
    assert row.robust_accuracy == right(file, found, prepare)
    assert row.robust_accuracy <= right(file, reference().adversarial, prepare) + 0.02


@pytest.mark.parametrize("form", quantization.QuantFormat)
def test_an_int8_file_has_its_sources_gradient_on_black_pixels_too(form):
    net = nn.Sequential(nn.Conv2d(1, 8, 4, 4), nn.ReLU(), nn.Flatten(), nn.Linear(392, 10))
    quantization.quantize_static(export(net), "int8.onnx", Calibration(), quant_format=form)
    images, labels = (each[:16] for each in held_out())
    split, options = as_split(images, labels, 10), {"device": "cpu", "batch_size": None}
    model = select_model(resolve_any("int8.onnx"), 0, split, options).whole.model
    points = images.clone().requires_grad_()
    found, expected = (
        torch.autograd.grad(logits[:, 0].sum(), points)[0][images == 0]
        for logits in (model.forward(points)[0], net(points))
    )
    assert torch.cosine_similarity(found, expected, dim=0) > 0.9
    assert can_soften(model, images[:2])  # Its ReLU, which the quantiser folded away.


@pytest.mark.parametrize("last", [nn.Identity(), nn.Sigmoid(), nn.Hardsigmoid()])
def test_one_output_for_two_classes(last):
    images, linear = held_out()[0], nn.Sequential(nn.Flatten(), nn.Linear(784, 1))
    labels = (linear(images)[:, 0] > 0).long()
    twin = Around(linear, lambda net, x: torch.cat([0 * net(x), net(x)], 1))
    np.savez("two.npz", x_test=images, y_test=labels)
    (row,) = ompcli.attack(export(nn.Sequential(linear, last)), data="two.npz", audit=0.01).results
    assert figures(row) == figures(ompcli.audit(twin, images, labels, 0.01))
    assert 0 < row.robust_accuracy < 1


def unconvertible():
    """The plain file, with an operator that only onnxruntime has."""
    model = onnx.load(export(normalising()))
    output = model.graph.output[0]
    model.graph.initializer.append(onnx.numpy_helper.from_array(np.eye(10, dtype="f"), "eye"))
    node = helper.make_node("FusedMatMul", [output.name, "eye"], ["y"], domain="com.microsoft")
    model.graph.node.append(node)
    model.opset_import.append(helper.make_opsetid("com.microsoft", 1))
    output.name = "y"
    onnx.save(model, "fused.onnx")
    return "fused.onnx"


def test_a_file_that_cannot_be_converted_is_black_box_and_says_why(cli):
    write_data()
    line = f"attack {unconvertible()} --data data.npz --limit 4"
    assert "FusedMatMul" in cli(line, "--pgd", "8/255").err
    said = cli(line, "--audit", "64/255", "--json")
    (row,) = said.json["results"]
    assert (row["attack"], row["robust_accuracy"]) == ("black-box", 0)
    said = cli("compare net.onnx fused.onnx --data data.npz --limit 4 --audit 2/255 --effort 0.05")
    assert said.status == 0
    assert "black-box" in said.out


def test_a_conversion_that_disagrees_is_not_used(monkeypatch):
    monkeypatch.setattr("onnx2pytorch.ConvertModel.forward", lambda _, x: x.flatten(1)[:, :10])
    notes = []
    row = audited(export(normalising()), limit=2, effort=0.02, progress=notes.append)
    assert row.attack == "black-box"
    assert "does not give onnxruntime's logits" in str(notes)


def test_compare_and_transfer_take_a_source_and_its_files():
    write_data()
    torch.save(trained().state_dict(), "net.pt")
    options = {"weights": "net.pt", "mean": MEAN, "std": STD, "data": "data.npz"}
    result = ompcli.compare("net.py:Net", export(trained()), audit=EPS, effort=EFFORT, **options)
    assert [figures(row) for row in result.results] == [figures(reference())] * 2
    (row,) = ompcli.transfer("net.onnx", "net.py:Net", pgd=EPS, **options).results
    assert row.robust_accuracy == pytest.approx(reference().robust_accuracy, abs=0.051)
