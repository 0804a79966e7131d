"""Converts a torch network to OpenVINO, the fastest runtime on a CPU with bf16."""

import threading
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from veridical.models.runtime.openvino_import import import_openvino


def compile_with_openvino(
    network: torch.nn.Module, example: Tensor, stream_count: int, core_count: int
) -> Callable[[Sequence[Tensor], int], list[Tensor]]:
    """Compile `network` in bf16 for inputs with the shape of `example`.

    `torch.export` runs no kernels, so this takes seconds and is not worth caching. It also rejects
    data-dependent control flow, which tracing would silently freeze.
    """
    openvino = import_openvino()
    from openvino.frontend import FrontEndManager
    from openvino.frontend.pytorch.fx_decoder import TorchFXPythonDecoder

    program = torch.export.export(network, (example,))
    decoder = TorchFXPythonDecoder.from_exported_program(program, dynamic_shapes=False)
    frontend = FrontEndManager().load_by_framework("pytorch")
    compiled = openvino.Core().compile_model(
        frontend.convert(frontend.load(decoder)),
        "CPU",
        {
            "INFERENCE_PRECISION_HINT": "bf16",
            "NUM_STREAMS": stream_count,
            "INFERENCE_NUM_THREADS": core_count,
            # Stimulus generation, scoring and possibly other runs share these cores.
            "ENABLE_CPU_PINNING": False,
        },
    )
    thread_local = threading.local()

    def forward(inputs: Sequence[Tensor], _: int) -> list[Tensor]:
        if not hasattr(thread_local, "request"):
            thread_local.request = compiled.create_infer_request()
        outputs = thread_local.request.infer([torch.stack(list(inputs)).numpy()]).to_tuple()
        return [torch.from_numpy(output) for output in outputs]

    return forward
