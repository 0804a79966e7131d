"""Serves the requests of probes from the cache, or else from the model."""

import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future
from contextlib import ExitStack, closing, contextmanager
from dataclasses import asdict, dataclass, replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any

from veridical.core.errors import InputError, ModelFailure
from veridical.core.hashing import hash_json
from veridical.core.model_types import Backend, ModelInfo, ModelOutput, Request
from veridical.engine.backend_selection import (
    CHECK_IMAGES,
    TOLERANCE,
    load_selected_backend,
    select_backend,
)
from veridical.engine.batcher import Batcher, report_activity
from veridical.engine.cache import MAX_TEMPORARY_BYTES, DiskCache
from veridical.engine.flipping import predict_with_flip
from veridical.engine.model_kinds import get_handler
from veridical.engine.profiler import Profiler
from veridical.engine.serialization import hash_fields
from veridical.engine.verification import (
    OutputCache,
    compute_difference,
    get_tolerance,
    summarize_output,
)
from veridical.models.base import Model
from veridical.results.schema import BackendSelection, OutputSummary, PassCounts, RuntimeInfo

_OutputGetter = Callable[[Sequence[Request]], list[ModelOutput]]


@dataclass(frozen=True)
class ResolvedModel:
    """A configured adapter, with its `ModelInfo` and the backends available to it."""

    adapter: Model
    info: ModelInfo
    backends: Sequence[Backend]

    @cached_property
    def key(self) -> str:
        """A hash of everything that determines a forward pass, except the backend."""
        options = self.adapter.options.dump_for_cache_key()
        return hash_json([dict(self.info.identity), self.info.revision, options])

    @cached_property
    def selection_key(self) -> str:
        """A hash of `key` and of everything that determines the backend selection."""
        return hash_json([self.key, [*map(asdict, self.backends)], CHECK_IMAGES, TOLERANCE])

    @property
    def fingerprint(self) -> str:
        """A hash of everything that determines the results that a probe receives."""
        wrappers = [name for name in ("guard", "flip") if getattr(self.adapter.options, name)]
        return hash_json([self.selection_key, *wrappers]) if wrappers else self.selection_key

    @property
    def requires_verification(self) -> bool:
        """Whether its outputs can change while its `fingerprint` does not."""
        return self.info.revision is None or self.adapter.requires_verification


class Predictor:
    """Serves requests from any number of threads, with one forward pass for each distinct request.

    The model is loaded only on the first cache miss, or to verify the cache.

    Attributes:
        tolerance: The largest relative difference between two outputs for one request.
    """

    def __init__(
        self,
        model: ResolvedModel,
        output_store: DiskCache,
        metadata_store: DiskCache,
        seed: int,
        log: Callable[[str], None],
    ) -> None:
        self._model, self.model_info = model, model.info
        self._metadata_store, self._seed, self._log = metadata_store, seed, log
        self._lock, self._load_lock = threading.Lock(), threading.Lock()
        self._in_flight: dict[str, Future[ModelOutput]] = {}
        self._recomputed: dict[str, ModelOutput] = {}
        self._computed_count = self._reused_count = 0
        self._is_stopped = False
        self._profiler: Profiler | None = None
        self._batcher: Batcher | None = None
        self.backend_selection = self._select_backend()
        self._key = hash_json([model.key, asdict(self.backend_selection.backend)])
        self.tolerance = get_tolerance(self.backend_selection.backend)
        is_unchanged = self._verify_cached_output if model.requires_verification else None
        self.cache = OutputCache(output_store, metadata_store, self._key, is_unchanged)

    def run(self, requests: Sequence[Request]) -> list[Any]:
        """Return the results that `Predict.__call__` documents, or raise `ModelFailure`."""
        return self._run_wrapped(self._get_outputs, requests)

    def recompute_request(self, request: Request) -> Any:
        """Return the first result for `request`, bypassing the cache and all statistics."""
        return self._run_wrapped(self._recompute_outputs, [request])[0]

    def hash_request(self, request: Request) -> str:
        """Hash the fields of `request` that the model reads."""
        return hash_fields(self._normalize_request(request))

    @property
    def pass_counts(self) -> PassCounts:
        """The numbers of requests so far that did and did not need a forward pass."""
        return PassCounts(made=self._computed_count, reused=self._reused_count)

    @property
    def capacity(self) -> int:
        """The number of requests that the model can process at once, or 1 until it is loaded."""
        if self._batcher is None:
            return 1
        return self._batcher.runner.stream_count * self._batcher.runner.batch_size

    def get_runtime_info(self) -> RuntimeInfo:
        """Return the measured runtime information or, if no pass was made, an earlier run's."""
        if not self.model_info.cacheable:  # Saved predictions were not computed here.
            return RuntimeInfo(choice=self.backend_selection)
        if not (self._batcher and self._profiler):
            stored = self._metadata_store.get_json(self._key) or {}
            return RuntimeInfo.model_validate(
                stored | {"choice": self.backend_selection, "measured_now": False}
            )
        runner = self._batcher.runner
        runtime_info = RuntimeInfo(
            choice=self.backend_selection,
            parameters=runner.parameter_count,
            preprocessing=dict(runner.preprocessing or {}) or None,
            batch_size=runner.batch_size,
            cost=self._profiler.stop(),
        )
        self._metadata_store.put_json(self._key, runtime_info.model_dump(mode="json"))
        return runtime_info

    def load(self) -> Batcher:
        """Load the model and start profiling, unless that is already done."""
        batcher = self._load_batcher()
        with self._load_lock:
            self._profiler = self._profiler or Profiler(batcher, self.backend_selection.backend)
        return batcher

    def stop(self) -> None:
        """Make every call that waits for the model, now or later, raise `InterruptedError`."""
        with self._load_lock:
            self._is_stopped = True
            if self._batcher:
                self._batcher.stop()

    def close(self) -> None:
        """Release the model."""
        if self._profiler:
            self._profiler.stop()
        if self._batcher:
            self._batcher.close()

    def _run_wrapped(self, get_outputs: _OutputGetter, requests: Sequence[Request]) -> list[Any]:
        predict = partial(self._get_results, get_outputs)
        if self._model.adapter.options.flip:
            return predict_with_flip(predict, requests)
        return predict(requests)

    def _get_results(self, get_outputs: _OutputGetter, requests: Sequence[Request]) -> list[Any]:
        for request in requests:
            self._check_request(request)
        outputs, results = get_outputs([*map(self._normalize_request, requests)]), []
        for output, request in zip(outputs, requests, strict=True):
            handler = get_handler(request)
            if error := handler.find_error(output, request):
                raise ModelFailure(error)
            results += handler.convert(output, request, self.model_info)
        return results

    def _check_request(self, request: Request) -> None:
        name, info = self._model.adapter.name, self.model_info
        if get_handler(request).kind != info.kind:
            raise InputError(
                f"{name} returns {info.output}, so it takes no {type(request).__name__}"
            )
        if len(request.frames) > 1 and not info.multi_frame:
            raise InputError(
                f"{name} takes one frame at a time, but the request has {len(request.frames)}: "
                "use a model whose adapter sets ModelInfo.multi_frame"
            )
        needs_camera = info.scales_with_focal and info.requires_camera
        if needs_camera and not all(frame.camera for frame in request.frames):
            raise InputError(f"{name} needs the camera: set data.fov_degrees or data.focal_pixels")

    def _normalize_request(self, request: Request) -> Request:
        """Clear the inputs that the model does not read, so that they cannot split the cache."""
        inputs = self.model_info.inputs
        cleared: dict[str, Any] = dict.fromkeys({"camera", "name"} - inputs)
        frames = tuple(replace(frame, **cleared) for frame in request.frames)
        seed = self._seed if request.seed is None else request.seed
        return replace(request, frames=frames, seed=seed if "seed" in inputs else None)

    def _get_cache_key(self, request: Request) -> str:
        return hash_fields([self._key, request])

    def _get_outputs(self, requests: Sequence[Request]) -> list[ModelOutput]:
        keys = [*map(self._get_cache_key, requests)]
        owned_requests: dict[str, Request] = {}
        with self._lock:
            for key, request in zip(keys, requests, strict=True):
                if key not in self._in_flight:
                    self._in_flight[key], owned_requests[key] = Future(), request
            futures = {key: self._in_flight[key] for key in keys}
            self._reused_count += len(keys) - len(owned_requests)
        # Resolve the owned requests before waiting for other threads', which could deadlock.
        try:
            self._resolve_requests(owned_requests, futures)
        except BaseException as error:
            for key in owned_requests:
                if not futures[key].done():
                    futures[key].set_exception(error)
            raise
        finally:
            with self._lock:
                for key in owned_requests:
                    del self._in_flight[key]
        return [futures[key].result() for key in keys]

    def _resolve_requests(
        self, requests: dict[str, Request], futures: dict[str, Future[ModelOutput]]
    ) -> None:
        is_cacheable, misses = self.model_info.cacheable, {}
        for key, request in requests.items():
            if is_cacheable and (cached := self.cache.get_output(key)):
                futures[key].set_result(cached)
            else:
                misses[key] = request
        with self._lock:
            computed_count = len(misses) if is_cacheable else 0
            self._computed_count += computed_count
            self._reused_count += len(requests) - computed_count
        if not misses:
            return
        outputs = self.load().run_requests([*misses.values()])
        for (key, request), output in zip(misses.items(), outputs, strict=True):
            # Neither a failure nor an unusable output is cached, since a retry may succeed.
            if isinstance(output, ModelFailure):
                futures[key].set_exception(output)
                continue
            if is_cacheable and not get_handler(request).find_error(output, request):
                self.cache.put_output(key, request, output)
            futures[key].set_result(output)

    def _recompute_outputs(self, requests: Sequence[Request]) -> list[ModelOutput]:
        return [*map(self._recompute_output, requests)]

    def _recompute_output(self, request: Request) -> ModelOutput:
        with report_activity(lambda _: None):  # The request is not the current unit's.
            (output,) = self._load_batcher().run_requests([request])
        if isinstance(output, ModelFailure):
            raise output
        self._recomputed[self._get_cache_key(request)] = output
        return output

    def _verify_cached_output(self, request: Request, expected: OutputSummary) -> bool:
        key = self._get_cache_key(request)
        output = self._recomputed.get(key) or self._recompute_output(request)
        is_unchanged = compute_difference(summarize_output(output), expected) <= self.tolerance
        if not is_unchanged:
            name = self._model.adapter.name
            self._log(f"{name} no longer reproduces its cached outputs, so they are not used")
        return is_unchanged

    def _select_backend(self) -> BackendSelection:
        model = self._model
        if stored := self._metadata_store.get_json(model.selection_key):
            return BackendSelection.model_validate(stored)
        if len(model.backends) == 1:
            return BackendSelection(backend=model.backends[0])
        selection, self._batcher = select_backend(model.adapter, model.backends, self._log)
        self._store_selection(selection)
        return selection

    def _store_selection(self, selection: BackendSelection) -> None:
        self._metadata_store.put_json(self._model.selection_key, selection.model_dump(mode="json"))

    def _load_batcher(self) -> Batcher:
        with self._load_lock:
            if self._is_stopped:
                raise InterruptedError
            if self._batcher is None:
                self._is_stopped = True  # If loading fails, no other thread retries it.
                selection, self._batcher = load_selected_backend(
                    self._model.adapter, self.backend_selection
                )
                if selection != self.backend_selection:
                    self.backend_selection = selection
                    self._store_selection(selection)
                self._is_stopped = False
            return self._batcher


@contextmanager
def open_predictor(
    model: ResolvedModel, temp_directory: Path, seed: int, log: Callable[[str], None]
) -> Iterator[Predictor]:
    """Open a predictor. A model without a revision is cached only in `temp_directory`."""
    with ExitStack() as stack:
        if model.info.revision is None:
            output_store = metadata_store = DiskCache(temp_directory, MAX_TEMPORARY_BYTES)
        else:
            output_store = DiskCache.open_predictions()
            metadata_store = DiskCache.open_runtime_info()
        stack.callback(output_store.close)
        stack.callback(metadata_store.close)
        predictor = Predictor(model, output_store, metadata_store, seed, log)
        yield stack.enter_context(closing(predictor))
