"""The options of `tune`. The defaults are section 7's best variant, with distillation added."""

from typing import ClassVar, Literal

from pydantic import Field

from veridical.core.options import ImageSize, Options

Objective = Literal["mirrors", "edges"]


class TuneOptions(Options):
    """Set as `tune.OPTION`."""

    of_the_machine: ClassVar = {"cache", "checkpoint_seconds"}

    mirrors: Literal["plane", "ignore", "sensor"] = "plane"
    """The target depth on a mirror: its surface, none, or the reflection that a sensor reports."""
    mirror_weight: float = Field(1, gt=0)
    """The loss weight of a mirror pixel. Other pixels have weight 1."""
    oversample: int = Field(4, ge=1, le=100)
    """How many times a frame with a mirror is sampled in an epoch."""
    distillation: float = Field(1, ge=0)
    """The weight of the loss against the untuned model outside mirrors. Ground truth has 1."""
    clean_share: float = Field(0.25, ge=0, lt=1)
    """For the edges objective, the fraction of examples without false edges."""

    method: Literal["lora", "full"] = "lora"
    """Train low-rank adapters in the backbone, or the backbone's weights."""
    blocks: int | None = Field(None, ge=0)
    """The number of final backbone blocks to train. By default, the whole backbone."""
    decoder: Literal["frozen", "head", "whole"] | None = None
    """The part of the decoder to train. By default, head for lora and whole for full."""
    rank: int = Field(8, ge=1, le=1024)
    """The LoRA rank. Alpha is twice the rank."""
    adapted: Literal["query-value", "linear"] = "query-value"
    """The layers that get an adapter: query and value projections, or every linear layer."""

    epochs: float = Field(5, gt=0, le=10_000)
    """The number of epochs."""
    batch_size: int = Field(4, ge=1, le=1024)
    """The number of examples per step."""
    learning_rate: float | None = Field(None, gt=0)
    """The backbone's learning rate. By default, 1e-4 for lora and 5e-6 for full."""
    decoder_learning_rate: float | None = Field(None, gt=0)
    """The decoder's learning rate. By default, 1e-4 for lora and 5e-5 for full."""

    size: ImageSize | None = None
    """The training input size, as 256 or WIDTHxHEIGHT. The inference size is unchanged."""
    views: int = Field(2, ge=1)
    """The number of augmented views of each frame. Every second view is flipped."""
    crop: float = Field(1, ge=0.25, le=1)
    """The minimum size of a random crop, as a fraction of the frame's width and height."""
    jitter: float = Field(0, ge=0, le=2)
    """The strength of colour, blur and noise jitter. 1 is typical of differences in cameras."""

    cache: bool | None = None
    """Cache the outputs of the frozen blocks and the untuned model. By default, only on a CPU."""
    checkpoint_seconds: float = Field(60, ge=0)
    """The minimum interval between checkpoints."""

    @property
    def learning_rates(self) -> tuple[float, float]:
        """The learning rates of the backbone and of the decoder."""
        backbone, decoder = (1e-4, 1e-4) if self.method == "lora" else (5e-6, 5e-5)
        return self.learning_rate or backbone, self.decoder_learning_rate or decoder
