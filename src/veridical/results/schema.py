"""The schema of `run.json`. Field names are part of the stored format."""

from abc import abstractmethod
from typing import Annotated, Any, ClassVar, Literal

from pydantic import AfterValidator, BaseModel, ConfigDict

from veridical.core.model_types import Backend, OutputKind
from veridical.core.redaction import sanitize_message

SanitizedMessage = Annotated[str, AfterValidator(sanitize_message)]


class StoredModel(BaseModel):
    """The base class of everything that is serialised to a run directory."""

    model_config = ConfigDict(frozen=True)


class DirectoryRecord(StoredModel):
    """Identifies the job that an output directory belongs to.

    Attributes:
        noun: The job's name in error messages.
        command: The command's name in error messages.
    """

    noun: ClassVar = "run"
    command: ClassVar = "audit"

    @abstractmethod
    def get_identity(self) -> dict[str, Any]:
        """Return the values that identify the job, keyed by their names in error messages."""


class BackendTrial(StoredModel):
    """The result of validating one backend.

    Attributes:
        rmse: The maximum difference from fp32, if the backend ran.
        problem: The reason that it was rejected.
        batch_rmse: The maximum difference between batched and unbatched outputs, if it batches.
        batch_problem: The reason that it was limited to batch size 1.
    """

    backend: Backend
    rmse: float | None = None
    problem: SanitizedMessage | None = None
    batch_rmse: float | None = None
    batch_problem: SanitizedMessage | None = None


class BackendSelection(StoredModel):
    """The backend that a model ran on, and the trials that led to it."""

    backend: Backend
    trials: list[BackendTrial] = []


class ResourceUsage(StoredModel):
    """The time, memory and energy that a model used.

    Attributes:
        seconds_per_image: The model's busy time divided by the number of images.
        peak_memory_bytes: The resident memory of the whole process.
        peak_gpu_memory_bytes: The peak allocation by torch on the GPU.
        joules_per_image: The energy of the whole GPU, including idle time.
    """

    seconds_per_image: float
    peak_memory_bytes: int
    peak_gpu_memory_bytes: int | None = None
    joules_per_image: float | None = None


class RuntimeInfo(StoredModel):
    """The properties of a model that are known only after loading it.

    Attributes:
        measured_now: False if every output was cached, and the values are from an earlier run.
    """

    choice: BackendSelection
    parameters: int | None = None
    preprocessing: dict[str, Any] | None = None
    batch_size: int | None = None
    cost: ResourceUsage | None = None
    measured_now: bool = True


class PassCounts(StoredModel):
    """The numbers of forward passes, and of requests served without one."""

    made: int = 0
    reused: int = 0


class EarlyStoppingRecord(StoredModel):
    """Where `--until` stopped one probe for one model.

    Attributes:
        units: The number of units measured.
        of: The number of units available.
        reached: The headline metric's interval has the requested width.
    """

    units: int
    of: int
    reached: bool


class OutputSummary(StoredModel):
    """A compact sample of one output, for detecting a changed model.

    Attributes:
        digest: The hash of a response's text, or of a map's shape.
        values: Samples of the map or the hidden state, as float32 in base64.
        focal_pixels: The focal length that the model estimated, or 0.
    """

    digest: str
    values: str
    focal_pixels: float = 0


class ReferenceOutput(StoredModel):
    """One output of a run. Running `probes` on `unit` repeats its request."""

    unit: str
    probes: list[str]
    request_digest: str
    summary: OutputSummary


class ModelRecord(StoredModel):
    """One model of a run.

    Attributes:
        output: "answers" for a group of people in a study.
        fingerprint: Changes with anything that could change its outputs.
        passes: Counted since the run was last started.
        resumed: The number of units that were complete at that start.
        facts: None until the model has run.
        drawn: The early stopping result of each probe, in a run with `until`.
        reference: Recomputed before the run is reused, if the model's weights cannot be hashed.
    """

    label: str
    source: str
    output: OutputKind | Literal["answers"]
    revision: str | None
    licence: str | None
    options: dict[str, Any]
    fingerprint: str
    passes: PassCounts = PassCounts()
    resumed: int = 0
    facts: RuntimeInfo | None = None
    drawn: dict[str, EarlyStoppingRecord] = {}
    reference: ReferenceOutput | None = None


class ProbeRecord(StoredModel):
    """One probe of a run, with its report text, so that a report does not need the plug-in."""

    name: str
    version: int
    title: str
    question: str
    seeded: bool
    setting: str
    data_fingerprint: str
    notes: list[str]
    picture_key: str = ""
    options: dict[str, Any]


class DataRecord(StoredModel):
    """The data of a run.

    Attributes:
        metadata_fingerprint: The part of `fingerprint` that is independent of file contents.
        family: The name of the public dataset, if it is one.
        expected: The published number of units in that dataset's split.
        found: The number of units in the data.
        chosen: The number of units selected by the options and the limit.
        rendered: The number of selected units that are synthetic.
        tracks: The number of selected units that are multi-frame tracks.
        ignored: The first few files that are not images.
    """

    source: str
    options: dict[str, Any]
    fingerprint: str
    metadata_fingerprint: str | None = None
    family: str | None
    expected: int | None
    found: int
    chosen: int
    rendered: int = 0
    tracks: int = 0
    ignored: list[str]
    ignored_count: int


class SkippedInput(StoredModel):
    """An input that could not be tested.

    Attributes:
        probe: The probe that skipped it, or None if it is incomplete and no probe received it.
        not_applicable: The input is valid, and the probe does not apply to it. Otherwise, and in a
            run that predates this field, the input counts as unreadable.
        models: The labels of the models that skipped it, or None if all of the probe's did.
    """

    unit: str
    probe: str | None
    reason: SanitizedMessage
    not_applicable: bool = False
    models: list[str] | None = None


class RunRecord(DirectoryRecord):
    """The content of `run.json`.

    Attributes:
        complete: The findings are written.
        seconds: The time since the run was last started.
        origin: The base directory of relative paths, itself relative to the run directory.
        not_run: The reason that each omitted probe does not apply.
    """

    format: Literal[1] = 1
    complete: bool = False
    started: str
    seconds: float | None = None
    origin: str = "."
    seed: int
    limit: int | None
    until: dict[str, Any] | None = None
    precision: str
    device: str
    data: DataRecord
    models: list[ModelRecord]
    probes: list[ProbeRecord]
    not_run: dict[str, str]
    skipped: list[SkippedInput] = []
    versions: dict[str, str]
    hardware: dict[str, Any]

    def get_identity(self) -> dict[str, Any]:
        return {
            "models": [model.label for model in self.models],
            "model code, weights or settings": [model.fingerprint for model in self.models],
            "data": self.data.fingerprint,
            "seed": self.seed,
            **({"--until": self.until} if self.until else {}),
            "probes": [probe.name for probe in self.probes],
            "probe options": [probe.options for probe in self.probes],
            "probes' inputs": [probe.data_fingerprint for probe in self.probes],
            "version": [self.versions["veridical"], [probe.version for probe in self.probes]],
        }
