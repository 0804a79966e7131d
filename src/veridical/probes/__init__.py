"""The built-in probes, and the stable interface for writing one."""

from veridical.core.errors import NotApplicable
from veridical.core.model_types import (
    DepthRequest,
    Frame,
    PredictDepth,
    Prediction,
    PredictSegments,
    PredictText,
    SegmentationRequest,
    TextOutput,
    VlmRequest,
)
from veridical.data.sample import Sample
from veridical.probes.analysis import Analysis, MetricSpec
from veridical.probes.base import ImageGrid, Measurement, Probe, Row
from veridical.probes.common.colormaps import colorize_depth, colorize_error, colorize_prediction
from veridical.probes.section import ReportSection
from veridical.probes.selection import Selection
from veridical.results.findings import Finding, Verdict
from veridical.results.visualizations import (
    CaptionedImage,
    CurveChart,
    Example,
    IntervalChart,
    ScatterChart,
)
from veridical.stats.mean_statistics import mean, mean_difference, proportion, ratio_of_means
from veridical.stats.pooled_statistics import quantile

__all__ = [
    "Analysis", "CaptionedImage", "CurveChart", "DepthRequest", "Example", "Finding", "Frame",
    "ImageGrid", "IntervalChart", "Measurement", "MetricSpec", "NotApplicable", "PredictDepth",
    "PredictSegments", "PredictText", "Prediction", "Probe", "ReportSection", "Row", "Sample",
    "ScatterChart", "SegmentationRequest", "Selection", "TextOutput", "Verdict", "VlmRequest",
    "colorize_depth", "colorize_error", "colorize_prediction", "mean", "mean_difference",
    "proportion", "quantile", "ratio_of_means",
]  # fmt: skip
