"""Reads a run directory."""

import json
from dataclasses import dataclass
from functools import cached_property
from html import escape
from os import PathLike
from pathlib import Path

import pandas as pd
from pydantic import ValidationError

from veridical.core.errors import InputError, describe_error
from veridical.core.options import suggest_name
from veridical.results.alignments import restore_alignments
from veridical.results.findings import Finding, Findings
from veridical.results.schema import ProbeRecord, RunRecord, StoredModel
from veridical.results.visualizations import Visualizations

RECORD_FILE, FINDINGS_FILE, REPORT_FILE = "run.json", "findings.json", "report.html"
ROWS_DIRECTORY, VISUALIZATIONS_DIRECTORY = "rows", "exhibits"


@dataclass(frozen=True)
class Run:
    """A finished audit. Reading it requires no model, data or cache.

    Attributes:
        path: The run directory.
        record: The content of `run.json`.
    """

    path: Path
    record: RunRecord

    def __repr__(self) -> str:
        return f"Run({str(self.path)!r})"

    def _repr_html_(self) -> str | None:
        """Display the report in a notebook, in an iframe that isolates its styles."""
        if not self.report.is_file():
            return None
        # Without a base URL, a link to a section would load the notebook into the iframe.
        page = self.report.read_text("utf-8").replace(
            "<head>", '<head><base href="about:srcdoc">', 1
        )
        attributes = 'sandbox="allow-downloads" style="width: 100%; height: 44rem; border: 0"'
        caption = f"<code>{escape(str(self.report))}</code>"
        return f'<div>{caption}<iframe {attributes} srcdoc="{escape(page)}"></iframe></div>'

    @cached_property
    def finding_list(self) -> list[Finding]:
        """The findings as objects."""
        findings = read_stored(Findings, self.path / FINDINGS_FILE).findings
        if any(f.probe == "accuracy" and "alignment" not in f.model_fields_set for f in findings):
            return restore_alignments(findings, self.rows("accuracy"))
        return findings

    @property
    def findings(self) -> pd.DataFrame:
        """The findings as a data frame, with a column for each field of `findings.json`."""
        table = pd.DataFrame([finding.model_dump() for finding in self.finding_list])
        columns = ["value", "low", "high", "t_statistic", "p_value", "p_bonferroni"]
        return table.astype(dict.fromkeys(columns, float))

    @property
    def report(self) -> Path:
        """The path of the HTML report."""
        return self.path / REPORT_FILE

    @cached_property
    def origin_directory(self) -> Path:
        """The audit's working directory, or the current one if that no longer exists."""
        origin = (self.path / self.record.origin).resolve()
        return origin if origin.is_dir() else Path.cwd()

    def get_probe(self, name: str) -> ProbeRecord:
        """Return the record of the probe `name`."""
        probes = {probe.name: probe for probe in self.record.probes}
        if name not in probes:
            raise InputError(f"{self.path} has no probe {name}; {suggest_name(name, probes)}")
        return probes[name]

    def rows(self, probe: str) -> pd.DataFrame:
        """Read a probe's rows. The first columns are `model`, `unit`, `cluster` and `failure`."""
        path = self.path / ROWS_DIRECTORY / f"{self.get_probe(probe).name}.parquet"
        try:
            return pd.read_parquet(path)
        except (OSError, ValueError) as error:
            raise InputError(f"{path} cannot be read ({describe_error(error)})") from error

    def read_visualizations(self, probe: str) -> Visualizations:
        """Read a probe's charts and example images."""
        return read_stored(Visualizations, self.path / VISUALIZATIONS_DIRECTORY / f"{probe}.json")


def load_run(path: str | PathLike[str]) -> Run:
    """Load a finished audit from its run directory."""
    directory = Path(path).expanduser()
    if not (directory / RECORD_FILE).is_file():
        raise InputError(f"{directory} is not a run: it has no {RECORD_FILE}")
    record = read_stored(RunRecord, directory / RECORD_FILE)
    if not record.complete:
        raise InputError(f"{directory} is unfinished: run the same audit again to resume it")
    return Run(directory, record)


def ensure_run(run: Run | str | PathLike[str]) -> Run:
    """Return `run`, loading it first if it is a path."""
    return run if isinstance(run, Run) else load_run(run)


def read_stored[ModelT: StoredModel](model_class: type[ModelT], path: Path) -> ModelT:
    """Read a JSON file and validate it as `model_class`."""
    try:
        return model_class.model_validate(json.loads(path.read_bytes()))
    except ValidationError as error:
        detail = error.errors()[0]
        if detail["loc"] == ("format",):
            raise InputError(f"{path} has format {detail['input']}: upgrade Veridical") from None
        location = ".".join(map(str, detail["loc"]))
        raise InputError(f"{path} is not a valid run file ({location}: {detail['msg']})") from None
    except (OSError, ValueError) as error:
        raise InputError(f"{path} cannot be read ({describe_error(error)})") from None
