"""Accuracy audits without a report, for tests that only read findings and rows."""

from unittest import mock

import veridical


def skip_report():
    """Return a context in which `audit` writes no report, which takes most of a small run."""
    return mock.patch("veridical.workflows.audit.write_report")


def audit_accuracy(model, data, out=None, limit=None, **options):
    options = {f"accuracy.{name}": value for name, value in options.items()}
    with skip_report():
        return veridical.audit(
            model, data, probes="accuracy", options=options, out=out, limit=limit
        )
