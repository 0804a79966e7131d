"""Selects the fastest backend whose outputs match fp32 and are independent of their batch."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack, closing

from veridical.core.arrays import Map
from veridical.core.errors import InputError, ModelFailure, describe_error
from veridical.core.model_types import Backend, DepthOutput, DepthRequest
from veridical.data.builtin import get_builtin_image
from veridical.engine import batch_independence
from veridical.engine.batcher import Batcher
from veridical.engine.validation import find_output_error
from veridical.metrics.stability import compute_deviation, compute_rms
from veridical.models.base import Model
from veridical.results.schema import BackendSelection, BackendTrial

TOLERANCE = 0.005
"""The maximum RMSE against fp32 on any one image, with outputs scaled to [0, 1]."""
CHECK_IMAGES = ("motorcycle", "astronaut", "coffee", "cat")


def select_backend(
    model: Model, backends: Sequence[Backend], log: Callable[[str], None]
) -> tuple[BackendSelection, Batcher]:
    """Try `backends` in order, and return the first that passes, with the loaded model.

    If the last is fp32, the others must match its outputs on `CHECK_IMAGES`. Otherwise the user
    has set a precision, and they only have to load. Any backend that batches is also checked for
    batch independence.
    """
    *candidates, fallback = backends
    trials: list[BackendTrial] = []
    reference = None
    if candidates and fallback.precision == "fp32":
        log(f"Checking {model.name} in {candidates[0].precision} against fp32")
        with closing(Batcher.from_model(model, fallback)) as fp32_batcher:
            fp32_batcher.runner.batch_size = 1  # Batch independence has not been checked yet.
            try:
                reference = _predict_check_images(fp32_batcher)
            except ModelFailure as failure:
                trials, candidates = [BackendTrial(backend=fallback, problem=str(failure))], []

    for backend in candidates:
        trial, batcher = _try_backend(model, backend, reference)
        trials.append(trial)
        if batcher:
            return BackendSelection(backend=backend, trials=trials), batcher
        if trial.rmse is not None:
            break  # The precision is too low, so another library would fail too.
    return load_selected_backend(model, BackendSelection(backend=fallback, trials=trials))


def load_selected_backend(
    model: Model, selection: BackendSelection
) -> tuple[BackendSelection, Batcher]:
    """Load the selected backend, at batch size 1 if its outputs depend on their batch.

    Return `selection`, with the result of that check if it had none, and the loaded model.
    """
    backend, trials = selection.backend, selection.trials
    batcher = Batcher.from_model(model, backend)
    trial = next((t for t in trials if t.backend == backend), BackendTrial(backend=backend))
    try:
        checked_trial = _check_batching(batcher, trial)
    except BaseException:
        batcher.close()
        raise
    if checked_trial != trial:
        trials = [*(t for t in trials if t.backend != backend), checked_trial]
    return selection.model_copy(update={"trials": trials}), batcher


def _check_batching(batcher: Batcher, trial: BackendTrial) -> BackendTrial:
    """Measure batch dependence unless `trial` has it, and on a failure set the batch size to 1."""
    if batcher.runner.batch_size > 1 and trial.batch_rmse is None and not trial.batch_problem:
        tolerance = batch_independence.get_tolerance(trial.backend.precision)
        rmse, problem = None, None
        try:
            if (rmse := batch_independence.measure_batch_dependence(batcher)) > tolerance:
                problem = f"differs from batch size 1 by an RMSE over {tolerance}"
        except ModelFailure as failure:
            problem = str(failure)
        trial = _update_trial(trial, batch_rmse=rmse, batch_problem=problem)
    if trial.batch_problem:
        batcher.runner.batch_size = 1
    return trial


def _try_backend(
    model: Model, backend: Backend, reference: list[Map] | None
) -> tuple[BackendTrial, Batcher | None]:
    """Return the trial of `backend`, and the loaded model if it passed."""
    trial = BackendTrial(backend=backend)
    try:
        batcher = Batcher.from_model(model, backend)
    except (InputError, MemoryError):
        raise
    except Exception as error:  # The next backend may support what this converter or device lacks.
        return _update_trial(trial, problem=describe_error(error)), None
    with ExitStack() as cleanup:
        cleanup.callback(batcher.close)
        try:
            trial = _check_batching(batcher, trial)
            if reference is not None:
                pairs = zip(_predict_check_images(batcher), reference, strict=True)
                rmse = max(compute_rms(compute_deviation(*pair)) for pair in pairs)
                trial = _update_trial(trial, rmse=rmse)
                if not rmse <= TOLERANCE:
                    raise ModelFailure(f"differs from fp32 by an RMSE over {TOLERANCE}")
        except ModelFailure as failure:
            return _update_trial(trial, problem=str(failure)), None
        cleanup.pop_all()
    return trial, batcher


def _update_trial(trial: BackendTrial, **fields: object) -> BackendTrial:
    """Unlike `model_copy`, this validates the fields, which redacts their messages."""
    return BackendTrial.model_validate(dict(trial) | fields)


def _predict_check_images(batcher: Batcher) -> list[Map]:
    samples = (get_builtin_image(name).load().resize_to_area(640 * 480) for name in CHECK_IMAGES)
    requests = [DepthRequest.from_image(sample.image, seed=0) for sample in samples]
    maps = []
    for output in batcher.run_requests(requests):
        if isinstance(output, ModelFailure):
            raise output
        assert isinstance(output, DepthOutput)  # A VLM has one backend, and is never checked.
        if error := find_output_error(output.values):
            raise ModelFailure(error)
        maps.append(output.values)
    return maps
