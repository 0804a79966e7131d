"""The base class of probes. A probe knows nothing of batches, devices, caches or files."""

import inspect
from abc import abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, Self

from numpy.typing import NDArray
from pydantic import ConfigDict

from veridical.core.options import Options
from veridical.data.sample import Dataset, Sample
from veridical.probes.analysis import Analysis
from veridical.probes.common.published_results import find_published_values
from veridical.probes.section import ReportSection
from veridical.probes.selection import Selection
from veridical.results.findings import PublishedValue
from veridical.results.schema import DataRecord, ModelRecord
from veridical.results.visualizations import CaptionedImage

Row = Mapping[str, float | int | str | bool | Sequence[float] | NDArray[Any] | None]
ImageGrid = Sequence[Sequence[CaptionedImage]]


@dataclass(frozen=True)
class Measurement:
    """The result of a probe on one sample.

    Attributes:
        rows: The rows to store.
        render: Draws the images behind the rows. It is called only for the report's examples.
    """

    rows: Sequence[Row]
    render: Callable[[], ImageGrid] | None = None


class Probe(Options):
    """A controlled experiment on a model. Its fields are its options.

    The first paragraph of a subclass's docstring is the question that the report shows. A subclass
    sets `selection`, `analysis` and `section` as class attributes, or as properties if they depend
    on its options or on `configure`.

    Attributes:
        name: The name that `--probe` and `--set` use.
        version: Increment it when the rows change, so that no old run is resumed with new code.
        seeded: The stimuli depend on the run's seed.
    """

    model_config = ConfigDict(ignored_types=(Selection, Analysis, ReportSection))

    name: ClassVar[str]
    version: ClassVar[int] = 1
    seeded: ClassVar[bool] = True

    @property
    def selection(self) -> Selection:
        """Which data and models the probe runs on. By default, any image and any depth model."""
        return Selection()

    @property
    @abstractmethod
    def analysis(self) -> Analysis:
        """How the rows become findings."""

    @property
    def section(self) -> ReportSection:
        """How the findings appear in the report."""
        return ReportSection(self.name.capitalize())

    @abstractmethod
    def measure(self, sample: Sample, predict: Any) -> Measurement:
        """Measure one sample. This is called from many threads at once.

        Args:
            sample: The sample, with the layers and size that `selection` asks for.
            predict: A `PredictDepth`, `PredictText` or `PredictSegments`, by the model's kind.

        Raises:
            NotApplicable: The sample is valid, but lacks what the probe measures.
            Skip: The sample is unreadable or invalid.
            ModelFailure: The model's outputs cannot be scored.
        """

    def configure(self, dataset: Dataset) -> Self:
        """Return a copy with the defaults that depend on `dataset` resolved. Called once."""
        return self

    def describe_setting(self) -> str:
        """Return a line that states what a reader must know about the options."""
        return ""

    def find_published(self, model: ModelRecord, data: DataRecord) -> Mapping[str, PublishedValue]:
        """Return the published values that apply to `model` and these options, by `Finding.key`."""
        return find_published_values(self.name, model, data)

    @classmethod
    def get_question(cls) -> str:
        """Return the first paragraph of the class docstring."""
        return " ".join(inspect.cleandoc(cls.__doc__ or "").split("\n\n")[0].split())
