"""The short names of published models."""

from dataclasses import dataclass, replace
from typing import Literal

from veridical.core.model_types import OutputKind


@dataclass(frozen=True)
class Alias:
    """A short name for a published model.

    Attributes:
        source: Its hub id or repository.
        output: Its output kind.
        licence: From its authors' repository. The licence in its model card takes precedence.
        focal: Whether it uses the true focal length.
        family: Its key in `research.FAMILIES`, or None for a transformers checkpoint.
    """

    source: str
    output: OutputKind
    licence: str | None = None
    focal: Literal["unused", "optional", "required"] = "unused"
    family: str | None = None


_APACHE, _NON_COMMERCIAL = "Apache-2.0", "CC BY-NC 4.0"
_LICENCE_BY_SIZE = {"Small": _APACHE, "Base": _NON_COMMERCIAL, "Large": _NON_COMMERCIAL}
_V2, _V3 = "depth-anything/Depth-Anything-V2", "depth-anything-3"

ALIASES = {
    "midas-v2.1": Alias("isl-org/MiDaS", "disparity", "MIT (code)", family="midas"),
    "dpt-large": Alias("Intel/dpt-large", "disparity", _APACHE),
    "dpt-hybrid": Alias("Intel/dpt-hybrid-midas", "disparity"),
    **{
        f"depth-anything-{size}": Alias(f"LiheYoung/depth-anything-{size}-hf", "disparity")
        for size in map(str.lower, _LICENCE_BY_SIZE)
    },
    **{
        f"depth-anything-v2-{size.lower()}": Alias(f"{_V2}-{size}-hf", "disparity", licence)
        for size, licence in _LICENCE_BY_SIZE.items()
    },
    **{
        f"depth-anything-v2-metric-{domain}-{size}".lower(): Alias(
            f"{_V2}-Metric-{domain}-{size}-hf", "metres"
        )
        for domain in ("Indoor", "Outdoor")
        for size in _LICENCE_BY_SIZE
    },
    **{
        f"{_V3}-{size}": Alias(
            f"depth-anything/DA3-{checkpoint}", "scaled-depth", licence, family=_V3
        )
        for size, checkpoint, licence in [
            ("small", "SMALL", _APACHE),
            ("base", "BASE", _APACHE),
            ("large", "LARGE-1.1", _NON_COMMERCIAL),
        ]
    },
    f"{_V3}-mono": Alias("depth-anything/DA3MONO-LARGE", "depth", _APACHE, family=_V3),
    f"{_V3}-metric": Alias("depth-anything/DA3METRIC-LARGE", "metres", _APACHE, "required", _V3),
    "zoedepth": Alias("Intel/zoedepth-nyu-kitti", "metres", "MIT (code)"),
    "zoedepth-nyu": Alias("Intel/zoedepth-nyu", "metres", "MIT (code)"),
    "depth-pro": Alias("apple/DepthPro-hf", "metres", "Apple's own", "optional"),
    "moge-2": Alias("Ruicheng/moge-2-vitl", "metres", "MIT (code)", "optional", "moge"),
    "marigold": Alias("prs-eth/marigold-depth-v1-1", "depth", "RAIL++-M", family="marigold"),
    "marigold-v1-0": Alias("prs-eth/marigold-depth-v1-0", "depth", family="marigold"),
    "marigold-lcm": Alias("prs-eth/marigold-depth-lcm-v1-0", "depth", family="marigold"),
    "depthfm": Alias("CompVis/depth-fm", "depth", "MIT (code)", family="depthfm"),
    **{
        f"sam-vit-{size}": Alias(f"facebook/sam-vit-{size}", "segments", _APACHE)
        for size in ("base", "large", "huge")
    },
    "smolvlm-256m": Alias("HuggingFaceTB/SmolVLM-256M-Instruct", "text", _APACHE),
    **{f"qwen2-vl-{n}b": Alias(f"Qwen/Qwen2-VL-{n}B-Instruct", "text") for n in (2, 7)},
    **{f"internvl3-{n}b": Alias(f"OpenGVLab/InternVL3-{n}B-hf", "text") for n in (1, 8)},
    "llava-1.5-7b": Alias("llava-hf/llava-1.5-7b-hf", "text"),
    "llava-1.6-7b": Alias("llava-hf/llava-v1.6-mistral-7b-hf", "text"),
    "depthlm": Alias("facebook/DepthLM", "text", "CC BY-NC", "required"),
    "minicpm-v-2.6": Alias("openbmb/MiniCPM-V-2_6", "text", family="minicpm-v"),
    "minicpm-v-4.5": Alias("openbmb/MiniCPM-V-4_5", "text", family="minicpm-v"),
    "vila-1.5-3b": Alias("Efficient-Large-Model/VILA1.5-3b", "text", family="vila"),
    "spatial-rgpt": Alias("a8cheng/SpatialRGPT-VILA1.5-8B", "text", _APACHE, family="spatial-rgpt"),
}


_SUPERSEDED = {"depth-anything/DA3-LARGE": f"{_V3}-large"}
"""Hub ids that no alias points to, with the alias of the same architecture."""


def find_alias(source: str) -> Alias | None:
    """Return the alias whose hub id or repository is `source`, if any."""
    if source in _SUPERSEDED:
        return replace(ALIASES[_SUPERSEDED[source]], source=source)
    return next((alias for alias in ALIASES.values() if alias.source == source), None)
