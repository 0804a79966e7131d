import math

from veridical.core import plugins
from veridical.stats.mean_statistics import Statistic


def test_ratio_metrics_use_log_scale():
    probes = [entry.load()() for entry in plugins.list_entry_points("probes").values()]
    metrics = [
        metric
        for probe in probes
        for metric in probe.analysis.metrics
        if metric.style in ("ratio", "change")
    ]
    assert len(metrics) > 20
    for metric in metrics:
        minimum, maximum = metric.statistic.bounds
        assert (minimum > -math.inf, maximum) == (True, math.inf), metric.name
        assert not isinstance(metric.statistic, Statistic) or metric.statistic.log_scale
