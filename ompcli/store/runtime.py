"""An ONNX graph, run by onnxruntime, as a torch module without gradients."""

import hashlib
import os
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from ompcli.core.errors import InputError, first_line

NOISE = "noise"
"""The second input of a graph that `export --noise` wrote."""
_CPU, _CUDA = "CPUExecutionProvider", "CUDAExecutionProvider"
_WEIGHTS_FOLDER = "session.model_external_initializers_file_folder_path"
_NO_TRIALS = {"cudnn_conv_algo_search": "HEURISTIC"}


def laid_out(images: Tensor, layout: str) -> Tensor:
    """Return images [N, C, H, W] with the axes that a graph takes. Brackets join axes in one."""
    if layout.replace("(", "").replace(")", "").endswith("C"):
        images = images.permute(0, 2, 3, 1)
    if "C" not in layout:
        images = images[:, 0]
    if "(" in layout:
        images = images.flatten(1)
    return images if layout.startswith("N") else images.squeeze(0)


def simplify(graph: bytes, file: Path) -> None:
    """Write the graph with its constants folded, in operators that ONNX itself has."""
    onnxruntime, settings = _runtime()
    settings.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_BASIC
    settings.optimized_model_filepath = str(file)
    settings.add_session_config_entry("session.disable_quant_qdq", "1")  # Folds int8 weights too.
    onnxruntime.InferenceSession(graph, settings, providers=[_CPU])


def _runtime() -> tuple[Any, Any]:
    """Return onnxruntime, and the settings of every session."""
    import onnxruntime  # Only this kind of model pays for the import.

    if os.environ.get("ORT_DISABLE_TELEMETRY") == "1":
        onnxruntime.disable_telemetry_events()  # On Windows, the variable alone is not enough.
    settings = onnxruntime.SessionOptions()
    settings.log_severity_level = 4
    settings.intra_op_num_threads = torch.get_num_threads()
    # Threads that spin between calls would starve torch's.
    settings.add_session_config_entry("session.intra_op.allow_spinning", "0")
    return onnxruntime, settings


class OnnxModule(nn.Module):
    def __init__(
        self,
        graph: bytes,
        device: torch.device,
        *,
        insist: bool = False,
        file: Path | None = None,
        layout: str = "NCHW",
        exact_int8: bool = False,
    ) -> None:
        """Load the graph for `device`.

        Args:
            insist: Falling back to the CPU is an error.
            file: Where the graph came from. Its weights may lie beside that.
            exact_int8: Avoid the usual int8 kernels, whose sums saturate on x86 without VNNI.
        """
        super().__init__()
        onnxruntime, settings = _runtime()
        self._digest, self._layout = hashlib.sha256(graph).hexdigest(), layout
        providers: list[object] = [_CPU]
        if device.type == "cuda" and _CUDA in onnxruntime.get_available_providers():
            onnxruntime.set_default_logger_severity(3)  # It warns of plugins that it does without.
            onnxruntime.preload_dlls()  # Finds the CUDA libraries that came with torch.
            providers.insert(
                0, (_CUDA, {"device_id": device.index or 0, "use_tf32": 0} | _NO_TRIALS)
            )
        if exact_int8:
            settings.add_session_config_entry("session.x64quantprecision", "1")
        if file:
            settings.add_session_config_entry(_WEIGHTS_FOLDER, str(file.absolute().parent))
        try:
            self.session = onnxruntime.InferenceSession(graph, settings, providers=providers)
        except Exception as error:  # onnxruntime's errors have no base class of their own.
            raise InputError(
                f"onnxruntime cannot load {file or 'the graph'} ({first_line(error)}): "
                "export it again"
            ) from None
        self.provider: str = self.session.get_providers()[0]
        if insist and device.type == "cuda" and self.provider != _CUDA:
            raise InputError(
                "onnxruntime cannot use the GPU: install the onnxruntime-gpu that matches torch's "
                "CUDA version, or use --device cpu"
            )
        inputs = {value.name: value for value in self.session.get_inputs()}
        self._noise_width: int = inputs.pop(NOISE).shape[1] if NOISE in inputs else 0
        (images,) = inputs.values()
        self._input, self._shape = images.name, images.shape
        kind = images.type.removeprefix("tensor(").removesuffix(")")
        self._type = np.dtype("float32" if kind == "float" else kind)

    def extra_repr(self) -> str:
        """Name the graph, for the key of a result that is kept."""
        return self._digest

    def forward(self, images: Tensor, noise: Tensor | None = None) -> Tensor:
        """Return the first output. A graph that takes noise gets none, unless it is given."""
        values = laid_out(images, self._layout).numpy(force=True)
        if self._type.kind != "f":
            values = values.round().clip(np.iinfo(self._type).min, np.iinfo(self._type).max)
        feeds = {self._input: np.ascontiguousarray(values, self._type)}
        if self._noise_width:
            noise = torch.zeros(len(images), self._noise_width) if noise is None else noise
            feeds[NOISE] = noise.contiguous().numpy(force=True)
        output = self.session.run(None, feeds)[0]
        return torch.from_numpy(np.asarray(output, np.float32)).to(images.device)

    def logit_noise(self) -> Tensor | None:
        """Return what `Network.logit_noise` gave at export. The logits are linear in the noise."""
        if not self._noise_width:
            return None
        noise = torch.eye(self._noise_width + 1)[:, 1:]
        logits = self(torch.zeros(len(noise), *self._shape[1:]), noise)
        return (logits[1:] - logits[0]).T[None]
