"""`study analyze`: compare participants' responses with a run's models, and write a new run."""

import time
from collections.abc import Iterator
from contextlib import suppress
from os import PathLike
from pathlib import Path
from typing import Any

import pandas as pd

from veridical.core.errors import InputError, Skip
from veridical.core.hashing import hash_json
from veridical.core.options import group_options
from veridical.data.registry import open_dataset_with_settings
from veridical.data.sample import Unit
from veridical.engine import plan
from veridical.engine.aggregation import aggregate_findings
from veridical.engine.examples import encode_panel
from veridical.engine.plan import describe_probe
from veridical.probes.perception.pairs import Pairs
from veridical.report.html import write_report
from veridical.results.columns import FAILURE_RATE
from veridical.results.findings import ALL_MODELS, Findings
from veridical.results.run import (
    FINDINGS_FILE,
    RECORD_FILE,
    ROWS_DIRECTORY,
    VISUALIZATIONS_DIRECTORY,
    Run,
    ensure_run,
)
from veridical.results.run_directory import RunDirectory, get_default_directory, lock_run_directory
from veridical.results.schema import DataRecord, RunRecord, SkippedInput
from veridical.results.visualizations import CaptionedImage, ExampleGrid, Visualizations
from veridical.stimuli.visual_prompts import draw_points
from veridical.workflows.stored_runs import resolve_data_source, resolve_options
from veridical.workflows.study.metric_specs import (
    COMPARISON_ROWS,
    OUTCOMES,
    PAIR_ROWS,
    TRIAL_ROWS,
    HumanStudyProbe,
)
from veridical.workflows.study.responses import SessionCollection, read_sessions

LABELS_BY_MODE = {"study": "people", "game": "people in the game"}
MAX_EXAMPLES_PER_OUTCOME, MAX_LISTED_FILES = 6, 10


def analyze_study(
    answers: str | PathLike[str],
    run: Run | str | PathLike[str],
    out: str | PathLike[str] | None = None,
) -> Run:
    """Score participants' responses, and compare them with those of the models in `run`.

    Args:
        answers: A response file that the study page saved, or a directory of them.
        run: A run of the `pairs` probe on the study's pairs. It supplies the ground truth.
        out: The output run directory. By default, under `runs/`.
    """
    start_time, run, responses_path = (
        time.perf_counter(),
        ensure_run(run),
        Path(answers).expanduser(),
    )
    model_rows = run.rows(Pairs.name)
    model_rows = model_rows[model_rows["failure"].isna() & (model_rows["model"] != ALL_MODELS)]
    if model_rows.empty:
        raise InputError(f"no model in {run.path} has a response to any pair")
    model_rows = model_rows.drop_duplicates(["model", "pair", "transform"])
    collection = read_sessions(responses_path, set(model_rows["pair"]))
    if not collection.sessions:
        detail = "".join(f"; {name}: {reason}" for name, reason in collection.exclusions[:1])
        raise InputError(f"{responses_path} contains no valid response{detail}")

    trials = _make_trial_rows(collection, model_rows)
    outcomes = _compute_outcomes(trials, model_rows)
    parts = [trials, _make_comparison_rows(trials, model_rows), _make_pair_rows(outcomes)]
    rows = pd.concat(parts, ignore_index=True)
    rows.insert(3, "failure", pd.Series(dtype="string"))
    record = _make_record(collection, rows, run, responses_path)
    findings = aggregate_findings(HumanStudyProbe(), rows, record.models, record.data)
    findings = [finding for finding in findings if finding.name != FAILURE_RATE]

    output_path = Path(out).expanduser() if out else get_default_directory(record, resume=False)
    with lock_run_directory(output_path, record, resume=False) as (directory, _):
        examples = [*_write_examples(outcomes, run, directory)]
        visualizations = Visualizations(charts=[*HumanStudyProbe().section.charts], strips=examples)
        directory.write(
            f"{ROWS_DIRECTORY}/{HumanStudyProbe.name}.parquet", rows.to_parquet(index=False)
        )
        directory.write(f"{VISUALIZATIONS_DIRECTORY}/{HumanStudyProbe.name}.json", visualizations)
        directory.write(FINDINGS_FILE, Findings(findings=findings))
        seconds = time.perf_counter() - start_time
        record = record.model_copy(update={"complete": True, "seconds": seconds})
        directory.write(RECORD_FILE, record)
        directory.keep_work_directory = False
    write_report(result := Run(output_path, record))
    return result


def _make_trial_rows(collection: SessionCollection, model_rows: pd.DataFrame) -> pd.DataFrame:
    """Return one row per response, scored against the ground truth in `model_rows`."""
    trials = pd.DataFrame(
        {"model": LABELS_BY_MODE[session.mode], "unit": response.pair, "cluster": session.session}
        | dict(response)
        for session in sorted(collection.sessions, key=lambda s: (s.mode == "game", s.session))
        for response in session.answers
    )
    labels = model_rows.drop_duplicates("pair")[["pair", "category", "closer_side"]]
    trials = trials.merge(labels, on="pair").sort_values(["exposure", "transform"], kind="stable")
    return trials.assign(correct=trials["choice"] == trials["closer_side"], **TRIAL_ROWS)


def _make_comparison_rows(trials: pd.DataFrame, model_rows: pd.DataFrame) -> pd.DataFrame:
    """Return one row per trial and model that responded to the same pair and transform."""
    columns = {"model": "against", "correct": "model_correct"}
    models = model_rows[["pair", "transform", *columns]].dropna().rename(columns=columns)
    return trials.merge(models, on=["pair", "transform"]).assign(**COMPARISON_ROWS)


def _compute_outcomes(trials: pd.DataFrame, model_rows: pd.DataFrame) -> pd.DataFrame:
    """Return human accuracy, model accuracy and the outcome per participant group and pair."""
    original = model_rows[model_rows["transform"] == "original"].astype({"correct": float})
    models = original.groupby("pair").agg(
        models=("correct", "mean"), cluster=("cluster", "first"), unit=("unit", "first")
    )
    people = trials.groupby(["model", "pair"])["correct"].agg(people="mean", trial_count="size")
    merged = people.reset_index().merge(models.dropna(), on="pair")
    majorities = zip(merged["people"] > 0.5, merged["models"] > 0.5, strict=True)
    return merged.assign(result=[OUTCOMES[majority] for majority in majorities])


def _make_pair_rows(outcomes: pd.DataFrame) -> pd.DataFrame:
    """One-hot encode `outcomes`, with a row per participant group, pair and possible outcome."""
    product = outcomes.merge(pd.DataFrame({"outcome": OUTCOMES.values()}), how="cross")
    rows = product[["model", "unit", "cluster", "pair", "outcome"]]
    return rows.assign(happened=product["result"] == product["outcome"], **PAIR_ROWS)


def _make_record(
    collection: SessionCollection, rows: pd.DataFrame, run: Run, responses_path: Path
) -> RunRecord:
    fingerprint = hash_json([rows.to_json(), collection.exclusions])
    modes = [session.mode for session in collection.sessions]
    setting = f"Participants: {modes.count('study'):,} (study), {modes.count('game'):,} (game)."
    if names := collection.incomplete_files:
        suffix = " and others" if len(names) > MAX_LISTED_FILES else ""
        setting += f" Incomplete sessions included: {', '.join(names[:MAX_LISTED_FILES])}{suffix}."
    data = DataRecord(
        source=responses_path.resolve().name,
        options={},
        fingerprint=fingerprint,
        family=None,
        expected=None,
        found=collection.file_count,
        chosen=collection.file_count,
        ignored=[],
        ignored_count=0,
    )
    model_fields = {"source": "", "output": "answers", "revision": "1", "licence": None}
    return RunRecord.model_validate(
        {
            **run.record.model_dump(include={"seed", "precision", "device"}),
            **plan.describe_environment(),
            "limit": None,
            "data": data,
            "models": [
                {"label": label, "fingerprint": fingerprint, "options": {}, **model_fields}
                for mode, label in LABELS_BY_MODE.items()
                if mode in modes
            ],
            "probes": [
                describe_probe(HumanStudyProbe(), fingerprint).model_copy(
                    update={"setting": setting}
                )
            ],
            "not_run": {},
            "skipped": [
                SkippedInput(unit=name, probe=HumanStudyProbe.name, reason=reason)
                for name, reason in collection.exclusions
            ],
        }
    )


def _write_examples(
    outcomes: pd.DataFrame, run: Run, directory: RunDirectory
) -> Iterator[ExampleGrid]:
    """Write the clearest pairs of each failure outcome, if the images of `run` are readable."""
    people, models = outcomes["people"], outcomes["models"]
    contrast = (people - models).abs() - outcomes[["people", "models"]].min(axis=1)
    ranked = outcomes.loc[contrast.sort_values(ascending=False, kind="stable").index]
    selected = ranked.groupby(["model", "result"]).head(MAX_EXAMPLES_PER_OUTCOME)
    examples: list[tuple[Any, CaptionedImage]] = []
    with suppress(InputError, Skip, KeyError):
        settings = group_options(resolve_options(run, "data", run.record.data.options))
        dataset, _ = open_dataset_with_settings(resolve_data_source(run), settings)
        units = {unit.name: unit for unit in dataset.units}
        for outcome in list(OUTCOMES.values())[1:]:
            examples += _draw_pairs(selected[selected["result"] == outcome], units)
    for row, image in examples:
        panel, files = encode_panel(image)
        for name, content in files.items():
            directory.write(name, content)
        score = "correct: {people:.0%} of {trial_count} people, {models:.0%} of models".format(
            **row
        )
        yield ExampleGrid(
            model=row["model"], unit=row["unit"], role=row["result"], score=score, panels=[[panel]]
        )


def _draw_pairs(rows: pd.DataFrame, units: dict[str, Unit]) -> Iterator[tuple[Any, CaptionedImage]]:
    """Yield each row with an image of its pair, stopping at the first unreadable image."""
    with suppress(InputError, Skip, KeyError):
        for _, row in rows.iterrows():
            sample = units[row["unit"]].load({"pairs"}).resize_to_area(640 * 480)
            for pair in sample.pairs:
                if pair.id == row["pair"]:
                    caption = f"{pair.category}: {pair.closer.upper()} is closer. {pair.why}"
                    yield row, CaptionedImage(caption, draw_points(sample.image, [pair.a, pair.b]))
