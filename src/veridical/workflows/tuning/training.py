"""The training loop. After an interruption it resumes, and produces the same final weights."""

import json
import math
import time
from collections.abc import Sequence

import torch
from safetensors import safe_open
from safetensors.torch import save_file

from veridical.core.errors import InputError
from veridical.core.model_types import Backend, OutputKind
from veridical.core.paths import WORK_DIRECTORY
from veridical.core.progress import Progress
from veridical.results.run_directory import RunDirectory
from veridical.workflows.tuning.losses import compute_loss
from veridical.workflows.tuning.sampler import ExampleSampler, TrainingExample
from veridical.workflows.tuning.trainable_model import TrainableModel

CHECKPOINT_FILE = f"{WORK_DIRECTORY}/checkpoint.safetensors"
WARMUP_FRACTION, MAX_GRADIENT_NORM, LOG_LINE_COUNT = 0.05, 1.0, 10
MIN_INTERVAL_TO_SAVE_RATIO = 20
"""The interval between checkpoints is at least this multiple of the time to save one."""


class Trainer:
    """AdamW with linear warm-up and cosine decay. `losses` has the mean loss of each step."""

    def __init__(
        self, model: TrainableModel, sampler: ExampleSampler, output: OutputKind, backend: Backend
    ) -> None:
        self._model, self._sampler, self._output = model, sampler, output
        self._optimizer = torch.optim.AdamW(
            [{"params": group} for group in model.get_parameter_groups()], fused=True
        )
        device_type = torch.device(str(backend.device)).type
        self._scaler = torch.GradScaler(device_type, enabled=backend.precision == "fp16")
        self.losses: list[float] = []

    def run_steps(self, directory: RunDirectory, progress: Progress) -> None:
        """Run the remaining steps, resuming from the checkpoint in `directory` if there is one."""
        step_count, min_seconds = self._sampler.step_count, self._sampler.options.checkpoint_seconds
        if (directory.path / CHECKPOINT_FILE).exists():
            self._load_checkpoint(directory)
            progress.log(f"Resuming after {len(self.losses):,} of {step_count:,} steps")
        save_time = time.monotonic() + min_seconds
        log_interval = math.ceil(step_count / LOG_LINE_COUNT)
        with progress.show_bar("Tuning", total=step_count, completed=len(self.losses)) as advance:
            for batch in self._sampler.iterate_batches(len(self.losses)):
                self.losses.append(self._run_step(batch))
                advance()
                if (step := len(self.losses)) % log_interval == 0:
                    loss = sum(self.losses[-log_interval:]) / log_interval
                    progress.log(f"Step {step:,} of {step_count:,}: loss {loss:.4f}")
                if (now := time.monotonic()) >= save_time or step == step_count:
                    self._save_checkpoint(directory)
                    save_seconds = time.monotonic() - now
                    save_time = now + max(min_seconds, MIN_INTERVAL_TO_SAVE_RATIO * save_seconds)

    def _run_step(self, batch: Sequence[TrainingExample]) -> float:
        options, total_loss = self._sampler.options, 0.0
        factor = compute_learning_rate_factor(len(self.losses), self._sampler.step_count)
        for group, rate in zip(self._optimizer.param_groups, options.learning_rates, strict=True):
            group["lr"] = factor * rate
        with_teacher = options.distillation > 0
        try:
            for results in self._model.predict_examples(batch, with_teacher=with_teacher):
                terms = [compute_loss(*result, self._output, options) for result in results]
                loss = torch.stack(terms).sum() / len(batch)
                self._scaler.scale(loss).backward()  # type: ignore[no-untyped-call]
                total_loss += loss.item()
        except torch.OutOfMemoryError:
            raise InputError("the device ran out of memory: lower tune.batch_size") from None
        self._scaler.unscale_(self._optimizer)
        norm = torch.nn.utils.clip_grad_norm_(self._model.weights.values(), MAX_GRADIENT_NORM)
        # In fp16, gradient overflow is expected, and the scaler skips that step.
        if not (math.isfinite(total_loss) and (self._scaler.is_enabled() or norm.isfinite())):
            raise InputError(
                f"training diverged at step {len(self.losses) + 1:,}: lower tune.learning_rate"
            )
        self._scaler.step(self._optimizer)
        self._scaler.update()
        self._optimizer.zero_grad()
        return total_loss

    def _save_checkpoint(self, directory: RunDirectory) -> None:
        tensors = {
            f"{name}/{key}": tensor.detach().contiguous()
            for name, weight in self._model.weights.items()
            for key, tensor in {"weight": weight, **self._optimizer.state.get(weight, {})}.items()
        }
        metadata = {"losses": self.losses, "scaler": self._scaler.state_dict()}
        with directory.write_atomically(CHECKPOINT_FILE) as path:
            save_file(tensors, path, {key: json.dumps(value) for key, value in metadata.items()})

    @torch.no_grad()
    def _load_checkpoint(self, directory: RunDirectory) -> None:
        with safe_open(directory.path / CHECKPOINT_FILE, "pt") as file:
            for label in file.keys():  # noqa: SIM118 (not a mapping)
                name, _, key = label.partition("/")
                weight, saved = self._model.weights[name], file.get_tensor(label)
                if key == "weight":
                    weight.copy_(saved)
                else:  # The fused kernel needs each moment in its weight's memory layout.
                    state = torch.empty_like(weight) if key != "step" else weight.new_empty(())
                    self._optimizer.state[weight][key] = state.copy_(saved)
            metadata = {key: json.loads(value) for key, value in file.metadata().items()}
        self.losses = metadata["losses"]
        self._scaler.load_state_dict(metadata["scaler"])


def compute_learning_rate_factor(step: int, step_count: int) -> float:
    """Return the fraction of the peak learning rate at the zero-based `step`.

    >>> [round(compute_learning_rate_factor(step, 100), 2) for step in (0, 4, 50, 99)]
    [0.2, 1.0, 0.5, 0.0]
    """
    warmup = min(1, (step + 1) / (WARMUP_FRACTION * step_count))
    return warmup * (1 + math.cos(math.pi * step / step_count)) / 2
