"""A backbone as data: a list of tensor operators, so that its folder needs none of its code."""

import hashlib
import json
import logging
import operator
import warnings
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, redirect_stderr
from io import StringIO
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import has_torch_function

from ompcli.core.errors import InputError, first_line

_WHOLE = (
    "adaptive_avg_pool2d adaptive_max_pool2d conv1d conv2d group_norm hardsigmoid hardswish "
    "layer_norm linear matmul max_pool2d mish pad relu6 roll scaled_dot_product_attention silu "
    "softplus upsample_bicubic2d"
)
"""Operators that are quicker than the core ones that they would be taken apart into."""
_WITHOUT_PARTS = (
    "_fft_c2c _fft_c2r _fft_r2c _upsample_bicubic2d_aa _upsample_bilinear2d_aa cumprod "
    "linalg_vector_norm median var_mean view_as_complex view_as_real"
)
_PYTHON = ("getitem", "add", "sub", "mul", "floordiv", "mod", "neg")
"""What takes a result out of a tuple, and arithmetic on the size of a batch."""
_IGNORED = ("layout", "memory_format", "pin_memory")
_IMAGES = "images"


class Traced(nn.Module):
    """Runs a graph that `trace` recorded. Only operators that compute on tensors are taken."""

    def __init__(self, graph: str, tensors: Mapping[str, Tensor]) -> None:
        super().__init__()
        self.graph = graph
        fields = json.loads(graph)
        self._output, self._steps = fields["output"], fields["steps"]
        self._last_use: dict[str, int] = {}
        for place, (_, name, *arguments) in enumerate(self._steps):
            _operator(name)
            self._last_use |= dict.fromkeys(_references(arguments), place)
        self._last_use.pop(self._output, None)
        for name, tensor in tensors.items():
            self.register_buffer(name, tensor)

    def extra_repr(self) -> str:
        """Name the graph, for the key of a result that is kept."""
        return hashlib.sha256(self.graph.encode()).hexdigest()

    def forward(self, images: Tensor) -> Tensor:
        # torch records a graph for two images or more.
        if not torch.compiler.is_exporting() and len(images) == 1:
            return self(torch.cat([images, images]))[:1]
        values = {**dict(self.named_buffers(remove_duplicate=False)), _IMAGES: images}

        def read(value: Any) -> Any:
            if isinstance(value, list):
                return [read(item) for item in value]
            if not isinstance(value, dict):
                return value
            if "value" in value:
                return values[value["value"]]
            return _DTYPES[value["dtype"]] if "dtype" in value else images.device

        # What watches each operation, as BPDA does, knows it by its name without the overload's.
        is_watched = has_torch_function((images,)) and not torch.compiler.is_exporting()
        for place, (result, name, args, keys, kwargs) in enumerate(self._steps):
            function = _operator(name)
            function = getattr(function, "overloadpacket", function) if is_watched else function
            values[result] = function(*read(args), **dict(zip(keys, read(kwargs), strict=True)))
            for used in _references([args, kwargs]):
                if self._last_use.get(used) == place:
                    values.pop(used, None)
        return values[self._output]


def trace(module: nn.Module, images: Tensor) -> Traced:
    """Return what a module in evaluation mode does to any number of such images."""
    table, whole = torch.export.default_decompositions(), _WHOLE.split()
    for each in [each for each in table if each.overloadpacket.__name__ in whole]:
        table.pop(each)
    try:
        with _quietly(), _symbolic_len(module):
            shapes = ({0: torch.export.Dim.DYNAMIC},)
            program = torch.export.export(module, (images,), dynamic_shapes=shapes)
            program = program.run_decompositions(table)
    except Exception as error:  # It is the user's own code.
        raise InputError(
            f"torch cannot export this network ({first_line(error)}): write that step with tensor "
            "operations, for any size of batch"
        ) from None
    signature, held = program.graph_signature, {**program.state_dict, **program.constants}
    names = {signature.user_inputs[0]: _IMAGES}
    output = next(node for node in program.graph.nodes if node.name == signature.user_outputs[0])

    def written(value: Any) -> Any:
        if isinstance(value, torch.fx.Node):
            return {"value": names.get(value.name, value.name)}
        if isinstance(value, list | tuple):
            return [written(item) for item in value]
        if isinstance(value, torch.dtype):
            return {"dtype": str(value)}
        return {"device": None} if isinstance(value, torch.device) else value

    needed, steps = {output.name}, []
    for node in reversed(program.graph.nodes):
        if node.name in needed and node.op == "call_function":
            needed |= {each.name for each in node.all_input_nodes}
            kwargs = {key: value for key, value in node.kwargs.items() if key not in _IGNORED}
            name = node.target.__name__
            steps.append(
                [node.name, name, *map(written, (node.args, [*kwargs], [*kwargs.values()]))]
            )
    tensors = {
        spec.arg.name: held[spec.target].detach()
        for spec in signature.input_specs
        if spec.target and spec.arg.name in needed
    }
    return Traced(json.dumps({"steps": steps[::-1], "output": output.name}), tensors)


_DTYPES = {str(each): each for each in vars(torch).values() if isinstance(each, torch.dtype)}
_OPERATORS: dict[str, Callable[..., Any]] = {
    **{name: getattr(operator, name) for name in _PYTHON},
    # The graph was recorded in torch's usual layout, and may run channels-last.
    "view.default": torch.reshape,
    "as_strided.default": lambda tensor, *args: tensor.contiguous().as_strided(*args),
    "_to_copy.default": lambda tensor, **kind: tensor.to(**kind),
    "sym_size.int": lambda tensor, axis: tensor.shape[axis],
}


def _operator(name: str) -> Callable[..., Any]:
    """Return an operator of Core ATen, a pointwise one or one that is listed here."""
    if name not in _OPERATORS:
        stem, _, overload = name.partition(".")
        found = getattr(getattr(torch.ops.aten, stem, None), overload, None)
        tags = set(getattr(found, "tags", ()))
        is_listed = found is not None and stem in f"{_WHOLE} {_WITHOUT_PARTS}".split()
        is_known = is_listed or tags & {torch.Tag.core, torch.Tag.pointwise}
        if not is_known or "backward" in stem or found._schema.is_mutable:  # type: ignore[union-attr]
            raise InputError(
                f"the network uses {name}, which a model folder cannot hold: write that step with "
                "other tensor operations"
            )
        _OPERATORS[name] = found  # type: ignore[assignment]
    return _OPERATORS[name]


def _references(value: Any) -> Iterator[str]:
    if isinstance(value, list):
        for item in value:
            yield from _references(item)
    elif isinstance(value, dict) and "value" in value:
        yield value["value"]


@contextmanager
def _symbolic_len(module: nn.Module) -> Iterator[None]:
    """Let a forward pass call `len` on a batch. Python's own would fix the batch's size."""

    def length(value: Any) -> Any:
        return value.shape[0] if isinstance(value, Tensor) else len(value)

    outside_torch = (
        each for each in module.modules() if not type(each).__module__.startswith("torch.")
    )
    spaces = [getattr(type(each).forward, "__globals__", {}) for each in outside_torch]
    spaces = [space for space in spaces if "len" not in space]
    try:
        for space in spaces:
            space["len"] = length
        yield
    finally:
        for space in spaces:
            space.pop("len", None)


@contextmanager
def _quietly() -> Iterator[None]:
    """Silence torch's exporter, which warns of its own internals."""
    before = logging.root.manager.disable
    logging.disable(logging.CRITICAL)
    try:
        with warnings.catch_warnings(action="ignore"), redirect_stderr(StringIO()):
            yield
    finally:
        logging.disable(before)
