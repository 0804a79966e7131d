"""The schema of `tuning.json`, which records how a model was tuned."""

from typing import Any, ClassVar, Literal

from veridical.core.model_types import Backend
from veridical.results.schema import DataRecord, DirectoryRecord
from veridical.workflows.tuning.options import Objective

TUNING_FILE = "tuning.json"


class TuningRecord(DirectoryRecord):
    """The contents of `tuning.json`.

    Attributes:
        complete: The tuned weights have been written.
        model: The source of the untuned model, whose `revision` and `licence` follow.
        preprocessing: The value of `model.preprocessing` in training.
        frames: The number of training frames, of which `mirrored` have a mirror.
        left_out: The reason for each skipped frame.
        losses: The mean loss of each step.
    """

    noun: ClassVar = "tuning"
    command: ClassVar = "tuning"

    format: Literal[1] = 1
    complete: bool = False
    started: str
    model: str
    revision: str | None
    licence: str | None
    output: str
    preprocessing: str = "transformers"
    objective: Objective
    options: dict[str, Any]
    seed: int
    backend: Backend
    data: list[DataRecord]
    frames: int
    mirrored: int
    left_out: dict[str, str]
    losses: tuple[float, ...] = ()
    versions: dict[str, str]
    hardware: dict[str, Any]

    def get_identity(self) -> dict[str, Any]:
        return {
            "model": [self.revision, self.output],
            "preprocessing": self.preprocessing,
            "objective": self.objective,
            "training data": [dataset.fingerprint for dataset in self.data],
            "options": self.options,
            "seed": self.seed,
            "precision": self.backend.precision,
        }
