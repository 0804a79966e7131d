"""The options that an accuracy metric depends on, and the named protocols that fix them."""

import math
import re
from collections.abc import Mapping
from functools import cache
from pathlib import Path
from typing import Any, Literal

from pydantic import Field, field_validator

from veridical.core.errors import InputError
from veridical.core.options import ImageSize, Options, suggest_name
from veridical.data.io.tables import read_toml

PROTOCOL_DIRECTORY = Path(__file__).with_name("protocols")
MIN_POSITIVE_DEPTH = 1e-6

Alignment = Literal["none", "median", "scale", "depth", "disparity"]


class ProtocolOptions(Options):
    """Every scoring choice. Lengths are in metres. The defaults are the `plain` protocol."""

    depth: Literal["raw", "filled"] = "raw"
    """Score against the sensor's depth, or against depth whose holes were interpolated."""
    shrink: int = Field(1, ge=1, le=16)
    """Downscale the image and its ground truth by this factor, before anything else."""
    warp: ImageSize | None = None
    """Re-render both for a centred camera of this size, as MoGe does: WIDTHxHEIGHT."""
    input_crop: Literal["none", "kitti"] = "none"
    """The model's input: the whole image, or KITTI's bottom-centred 1216x352."""
    crop: Literal["none", "nyu", "eigen", "garg"] = "none"
    """The rectangle that is scored. The model still sees what lies outside it."""
    crop_of: Literal["input", "photo"] = "input"
    """Whether that rectangle is relative to the model's input, or to the whole image."""
    stride: int = Field(1, ge=1)
    """Score every nth row and column."""
    min_depth: float = Field(0.001, gt=0)
    """The near end of the depth range."""
    max_depth: float | None = Field(None, gt=0)
    """The far end of the depth range, or none."""
    range_applies: Literal["both", "prediction", "neither"] = "both"
    """Mask the ground truth to the range and clip the prediction to it; only clip; or neither.

    Unless this is set too, a range that the user sets only masks the ground truth.
    """
    clip_range: tuple[float, float | None] | None = None
    """The near and far depth to clip the prediction to, if they differ from the range."""
    far_ratio: float | None = Field(None, gt=1)
    """Mask ground truth beyond this multiple of the image's first percentile."""
    alignment: Literal["auto"] | Alignment = "auto"
    """none, median, scale, or a scale and shift in depth or disparity. auto: by output kind."""
    scaling: Literal["median", "scale"] = "median"
    """The alignment that auto selects if only the scale is unknown."""
    solver: Literal["least-squares", "weighted-l1"] = "least-squares"
    """The solver for a scale, or a scale and shift, in depth."""
    disparity_solver: Literal["least-squares", "weighted-l1"] = "least-squares"
    """The solver for a scale and shift in disparity."""
    fit_columns: int | None = Field(None, ge=1)
    """Subsample a wider image to about this many columns for the fit."""
    fit_positive: bool = False
    """Exclude disparities of 0 or less from the fit. They are still scored."""
    floor: Literal["twice-farthest", "farthest", "cap", "fixed"] = "twice-farthest"
    """The minimum aligned disparity: from the farthest ground truth, max_depth, or 0.001."""

    @field_validator("max_depth", "far_ratio", "warp", "fit_columns", mode="before")
    @classmethod
    def _parse_none(cls, value: object) -> object:
        return None if isinstance(value, str) and value.lower() in {"none", "inf", ""} else value

    def get_protocol_options(self) -> "ProtocolOptions":
        """Return only the fields of `ProtocolOptions`, from a subclass that has more."""
        return ProtocolOptions(**self.model_dump(include=set(ProtocolOptions.model_fields)))

    def get_clip_range(self) -> tuple[float, float | None]:
        """Return the near and far depth that an aligned prediction is clipped to."""
        if self.range_applies == "neither":
            return MIN_POSITIVE_DEPTH, None
        return self.clip_range or (self.min_depth, self.max_depth)

    def apply_overrides(self, overrides: Mapping[str, Any]) -> dict[str, Any]:
        """Return these options with a user's validated `overrides`, whose range only masks.

        The clipping range is kept. It only widens to include the selected ground truth, since a
        perfect prediction would otherwise have an error.
        """
        values = self.model_dump() | dict(overrides)
        bounds = {name: overrides[name] for name in ("min_depth", "max_depth") if name in overrides}
        if not bounds or overrides.keys() & {"range_applies", "clip_range"}:
            return values
        if self.range_applies != "both":
            values |= ProtocolOptions().model_dump(include={"min_depth", "max_depth"}) | bounds
        near, far = self.get_clip_range()
        if far is None and self.floor == "cap" and "floor" not in overrides:
            values["floor"] = "fixed"  # What `cap` means without a far end.
        near = min(near, bounds.get("min_depth", near))
        far = max(far or math.inf, bounds.get("max_depth", far) or math.inf)
        clip_range = near, None if far == math.inf else far
        is_same = clip_range == (values["min_depth"], values["max_depth"])
        return values | {"range_applies": "both", "clip_range": None if is_same else clip_range}

    def diff_options(self, other: "ProtocolOptions") -> dict[str, Any]:
        """Return the protocol options whose values differ from those of `other`."""
        return {
            name: getattr(self, name)
            for name in ProtocolOptions.model_fields
            if getattr(self, name) != getattr(other, name)
        }


class NamedProtocol(Options):
    """A protocol with its name, its description, and the dataset `family` that it is for."""

    name: str
    about: str
    family: str | None = None
    options: ProtocolOptions


@cache
def load_builtin_protocols() -> dict[str, NamedProtocol]:
    """Return the protocols that ship with Veridical, by name."""
    files = sorted(PROTOCOL_DIRECTORY.glob("*.toml"))
    return {name: p for file in files for name, p in _read_protocols(file, file.stem).items()}


def find_protocol(name: str, family: str | None) -> NamedProtocol:
    """Look up a protocol by its name, its group's name, a dataset's name, or a file name.

    Args:
        name: Such as "marigold-nyu", "marigold", "nyu" or "custom.toml".
        family: The dataset to score, which selects one protocol of a group.
    """
    protocols = load_builtin_protocols()
    if match := re.fullmatch(r"(.+\.toml)(-\w+)?", name, re.IGNORECASE):
        protocols = _read_protocols(Path(match[1]).expanduser(), match[1])
    for candidate in (f"{name}-{family}", name, f"paper-{name}"):
        if candidate in protocols:
            return protocols[candidate]
    if members := [member for member in protocols if member.startswith(f"{name}-")]:
        raise InputError(f"choose the {name} protocol that fits this data: {', '.join(members)}")
    hint = suggest_name(name, protocols, fallback="see veridical list protocols")
    raise InputError(f"{name} is not a protocol; {hint}")


def _read_protocols(file: Path, group_name: str) -> dict[str, NamedProtocol]:
    """Read a TOML file in which each table is a protocol that inherits the top-level keys."""
    document = read_toml(file)
    tables = {key: value for key, value in document.items() if isinstance(value, dict)}
    defaults = {key: value for key, value in document.items() if key not in tables}
    protocols = {}
    for key, table in (tables or {"": {}}).items():
        values = defaults | table
        about, family = values.pop("about", ""), values.pop("family", key or None)
        options = ProtocolOptions.parse(values, prefix=f"{file}: ")
        if file.parent != PROTOCOL_DIRECTORY:
            overrides = options.model_dump(exclude_unset=True)
            options = ProtocolOptions(**ProtocolOptions().apply_overrides(overrides))
        name = f"{group_name}-{key}" if key else group_name
        protocols[name] = NamedProtocol(name=name, about=about, family=family, options=options)
    return protocols
