"""An ONNX graph, run by onnxruntime, as a torch module without gradients."""

import onnxruntime
import torch
from torch import Tensor, nn

from ompcli.errors import InputError

_CPU, _CUDA = "CPUExecutionProvider", "CUDAExecutionProvider"


class OnnxModule(nn.Module):
    def __init__(self, graph: bytes, device: torch.device, *, insist: bool = False) -> None:
        """Load the graph for `device`. With `insist`, falling back to the CPU is an error."""
        super().__init__()
        providers: list[object] = [_CPU]
        if device.type == "cuda" and _CUDA in onnxruntime.get_available_providers():
            onnxruntime.preload_dlls()  # Finds the CUDA libraries that came with torch.
            providers.insert(0, (_CUDA, {"device_id": device.index or 0, "use_tf32": 0}))
        settings = onnxruntime.SessionOptions()
        settings.log_severity_level = 3
        settings.intra_op_num_threads = torch.get_num_threads()
        # Threads that spin between calls would starve torch's.
        settings.add_session_config_entry("session.intra_op.allow_spinning", "0")
        self.session = onnxruntime.InferenceSession(graph, settings, providers=providers)
        self.provider: str = self.session.get_providers()[0]
        if insist and device.type == "cuda" and self.provider != _CUDA:
            raise InputError(
                "onnxruntime cannot use the GPU: install the onnxruntime-gpu that matches torch's "
                "CUDA version, or use --device cpu"
            )

    def forward(self, images: Tensor) -> Tensor:
        feed = {self.session.get_inputs()[0].name: images.cpu().contiguous().numpy()}
        return torch.from_numpy(self.session.run(None, feed)[0]).to(images.device)
