"""The schema of `predict.json`, which identifies the prediction in an output directory."""

from typing import Any, ClassVar, Literal

from veridical.results.schema import DirectoryRecord

FILE_NAME = "predict.json"


class PredictionRecord(DirectoryRecord):
    """The content of `predict.json`. `data.outputs` recognises it by its first two fields.

    Attributes:
        inputs_fingerprint: Hash of the selected images, their names and their cameras.
        masks_fingerprint: Hash of their masks.
        model_fingerprint: Hash of everything that affects the model's output.
        options: The `predict.` options.
        version: The Veridical version.
    """

    noun: ClassVar = "prediction"
    command: ClassVar = "predict"

    format: Literal[1] = 1
    inputs_fingerprint: str
    masks_fingerprint: str
    model_fingerprint: str
    options: dict[str, Any]
    version: str

    def get_identity(self) -> dict[str, Any]:
        return {
            "model code, weights or settings": self.model_fingerprint,
            "data": self.inputs_fingerprint,
            "masks": self.masks_fingerprint,
            "options": self.options,
            "version": self.version,
        }
