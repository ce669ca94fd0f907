"""An ONNX graph, run by onnxruntime, as a torch module without gradients."""

import hashlib
import os
from pathlib import Path

import torch
from torch import Tensor, nn

from ompcli.core.errors import InputError, first_line
from ompcli.store.graphs import NOISE

_CPU, _CUDA = "CPUExecutionProvider", "CUDAExecutionProvider"
_NO_TRIALS = {"cudnn_conv_algo_search": "HEURISTIC"}


class OnnxModule(nn.Module):
    def __init__(self, graph: bytes | Path, device: torch.device, *, insist: bool = False) -> None:
        """Load the graph for `device`. With `insist`, falling back to the CPU is an error."""
        import onnxruntime  # Only this kind of model pays for the import.

        super().__init__()
        if os.environ.get("ORT_DISABLE_TELEMETRY") == "1":
            onnxruntime.disable_telemetry_events()  # On Windows, the variable alone is not enough.
        content = graph if isinstance(graph, bytes) else graph.read_bytes()
        self._digest = hashlib.sha256(content).hexdigest()
        providers: list[object] = [_CPU]
        if device.type == "cuda" and _CUDA in onnxruntime.get_available_providers():
            onnxruntime.set_default_logger_severity(3)  # It warns of plugins that it does without.
            onnxruntime.preload_dlls()  # Finds the CUDA libraries that came with torch.
            providers.insert(
                0, (_CUDA, {"device_id": device.index or 0, "use_tf32": 0} | _NO_TRIALS)
            )
        settings = onnxruntime.SessionOptions()
        settings.log_severity_level = 4
        settings.intra_op_num_threads = torch.get_num_threads()
        # Threads that spin between calls would starve torch's.
        settings.add_session_config_entry("session.intra_op.allow_spinning", "0")
        try:
            self.session = onnxruntime.InferenceSession(graph, settings, providers=providers)
        except Exception as error:  # onnxruntime's errors have no base class of their own.
            name = graph if isinstance(graph, Path) else "the graph"
            reason = first_line(error)
            raise InputError(
                f"onnxruntime cannot load {name} ({reason}): export it again"
            ) from None
        self.provider: str = self.session.get_providers()[0]
        if insist and device.type == "cuda" and self.provider != _CUDA:
            raise InputError(
                "onnxruntime cannot use the GPU: install the onnxruntime-gpu that matches torch's "
                "CUDA version, or use --device cpu"
            )
        shapes = {value.name: value.shape for value in self.session.get_inputs()}
        self._noise_width: int = shapes.pop(NOISE, (0, 0))[1]
        ((self._input, self._shape),) = shapes.items()

    def extra_repr(self) -> str:
        """Name the graph, for the key of a result that is kept."""
        return self._digest

    def forward(self, images: Tensor, noise: Tensor | None = None) -> Tensor:
        """Return the logits. A graph that takes noise gets none, unless it is given."""
        feeds = {self._input: images.detach().cpu()}
        if self._noise_width:
            feeds[NOISE] = (
                torch.zeros(len(images), self._noise_width) if noise is None else noise.cpu()
            )
        # Many graphs have their batch size baked in, so the last batch is filled with repeats.
        size = self._shape[0] if isinstance(self._shape[0], int) else len(images)
        rows = torch.arange(-(-len(images) // size) * size) % len(images)
        logits = [
            self.session.run(
                None, {n: feed[batch].contiguous().numpy() for n, feed in feeds.items()}
            )[0]
            for batch in rows.split(size)
        ]
        return torch.cat([torch.from_numpy(part) for part in logits])[: len(images)].to(
            images.device
        )

    def logit_noise(self) -> Tensor | None:
        """Return what `Network.logit_noise` gave at export. The logits are linear in the noise."""
        if not self._noise_width:
            return None
        noise = torch.eye(self._noise_width + 1)[:, 1:]
        logits = self(torch.zeros(len(noise), *self._shape[1:]), noise)
        return (logits[1:] - logits[0]).T[None]
