"""Measures the time, memory and energy that a model uses while it runs."""

import threading
import time

import psutil

from veridical.core.model_types import Backend
from veridical.engine.batcher import Batcher
from veridical.results.schema import ResourceUsage

MIN_ENERGY_SECONDS = 1.0
"""A GPU's energy counter is updated at intervals of up to 0.1 s."""


class Profiler:
    """Profiles a loaded model from construction until `stop`, which excludes loading and checks."""

    def __init__(self, batcher: Batcher, backend: Backend) -> None:
        self._batcher = batcher
        self._start_pass_count, self._start_busy_seconds = batcher.pass_count, batcher.busy_seconds
        is_torch_gpu = backend.library == "torch" and str(backend.device).startswith("cuda:")
        self._gpu = _GpuCounters(backend.device) if is_torch_gpu else None
        self._peak_bytes = self._read_resident_bytes()
        self._stopped = threading.Event()
        self._polling_thread = threading.Thread(target=self._poll_memory, daemon=True)
        self._polling_thread.start()

    def stop(self) -> ResourceUsage:
        """Stop profiling, and return the resource usage since the start."""
        self._stopped.set()
        self._polling_thread.join()
        pass_count = max(1, self._batcher.pass_count - self._start_pass_count)
        joules = self._gpu.measure_joules() if self._gpu else None
        return ResourceUsage(
            seconds_per_image=(self._batcher.busy_seconds - self._start_busy_seconds) / pass_count,
            peak_memory_bytes=max(self._peak_bytes, self._read_resident_bytes()),
            peak_gpu_memory_bytes=self._gpu.read_peak_bytes() if self._gpu else None,
            joules_per_image=joules / pass_count if joules else None,
        )

    def _read_resident_bytes(self) -> int:
        try:
            return psutil.Process(self._batcher.runner.process_id).memory_info().rss
        except psutil.NoSuchProcess:  # The model's worker process may have crashed.
            return 0

    def _poll_memory(self) -> None:
        while not self._stopped.wait(0.05):
            self._peak_bytes = max(self._peak_bytes, self._read_resident_bytes())


class _GpuCounters:
    """The memory and energy counters of an NVIDIA GPU."""

    def __init__(self, device: str | None) -> None:
        import torch

        self._cuda, self._device = torch.cuda, device
        # Visible to the host program: torch has one peak counter per device, and cannot restore it.
        self._cuda.reset_peak_memory_stats(device)
        self._start_time, self._start_joules = time.perf_counter(), self._read_total_joules()

    def read_peak_bytes(self) -> int:
        return self._cuda.max_memory_allocated(self._device)

    def measure_joules(self) -> float | None:
        end_joules = self._read_total_joules()
        is_too_short = time.perf_counter() - self._start_time < MIN_ENERGY_SECONDS
        if is_too_short or end_joules is None or self._start_joules is None:
            return None
        return end_joules - self._start_joules

    def _read_total_joules(self) -> float | None:
        import pynvml

        # By UUID, because CUDA_VISIBLE_DEVICES renumbers the GPUs for torch but not for NVML.
        uuid = self._cuda.get_device_properties(self._device).uuid
        try:
            pynvml.nvmlInit()
            try:
                handle = pynvml.nvmlDeviceGetHandleByUUID(f"GPU-{uuid}")
                return float(pynvml.nvmlDeviceGetTotalEnergyConsumption(handle)) / 1000
            finally:
                pynvml.nvmlShutdown()  # Reference-counted, so the host's own session stays open.
        except pynvml.NVMLError:
            return None
