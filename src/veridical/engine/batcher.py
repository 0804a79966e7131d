"""Groups the requests of many threads into batches, and runs them on a model's streams."""

import logging
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any, Self

from veridical.core.errors import ModelFailure
from veridical.core.model_types import Backend, ModelOutput, Request
from veridical.engine.model_kinds import get_handler
from veridical.engine.validation import wrap_model_errors
from veridical.models.base import Model, Runner

FIRST_PASS_TIMEOUT_SECONDS, MIN_TIMEOUT_SECONDS, TIMEOUT_FACTOR = 3600, 300, 50
"""The default timeout is `TIMEOUT_FACTOR` times the duration of the slowest earlier pass."""
MAX_GRACE_SECONDS = 300
TICK_SECONDS = 0.25

logger = logging.getLogger("veridical")

ActivityCallback = Callable[[int], None]
"""Called with 1 when a request enters the model's code, and with -1 when it leaves."""
_activity_callback = ContextVar[ActivityCallback]("activity_callback", default=lambda _: None)


@contextmanager
def report_activity(callback: ActivityCallback) -> Iterator[None]:
    """Report the requests that this thread makes within the context to `callback`."""
    token = _activity_callback.set(callback)
    try:
        yield
    finally:
        _activity_callback.reset(token)


@contextmanager
def _enter_model() -> Iterator[None]:
    (on_activity := _activity_callback.get())(1)
    try:
        with wrap_model_errors():
            yield
    finally:
        on_activity(-1)


@dataclass(eq=False)
class _QueuedInput:
    prepared: Any
    raw_output: Future[Any] = field(default_factory=Future)
    is_isolated: bool = False
    on_activity: ActivityCallback = field(default_factory=_activity_callback.get)


@dataclass(eq=False)
class _Batch:
    """A `forward` call in progress.

    Attributes:
        elapsed_seconds: Counted in watchdog ticks, which excludes time while the process is paused.
    """

    inputs: list[_QueuedInput]
    thread: threading.Thread = field(default_factory=threading.current_thread)
    start_time: float = field(default_factory=time.perf_counter)
    elapsed_seconds: float = 0


class Batcher:
    """Owns a runner, with one daemon thread for each of its streams.

    A call that times out is abandoned on its thread, and its input fails. A new thread replaces the
    stream once the call returns or, failing that, after a grace period of one more timeout. So a
    model that is merely slow never receives more concurrent calls than `Runner.stream_count`.

    Attributes:
        pass_count: The number of inputs passed to `forward`.
        busy_seconds: The time during which at least one stream was in `forward`.
    """

    def __init__(self, runner: Runner[Any, Any], timeout_seconds: float | None = None) -> None:
        self.runner, self._timeout_seconds = runner, timeout_seconds
        self.pass_count = 0
        self.busy_seconds = self._last_end_time = self._max_pass_seconds = 0.0
        self._queue: list[_QueuedInput] = []
        self._active_batches: set[_Batch] = set()
        self._is_closed = False
        self._condition, self._stopped = threading.Condition(), threading.Event()
        for _ in range(runner.stream_count):
            threading.Thread(target=self._run_stream, daemon=True).start()
        if not runner.enforces_timeout:
            threading.Thread(target=self._run_watchdog, daemon=True).start()

    @classmethod
    def from_model(cls, model: Model, backend: Backend) -> Self:
        """Load `model` on `backend`."""
        return cls(model.load(backend), model.options.timeout_seconds)

    def run_requests(self, requests: Sequence[Request]) -> Iterator[ModelOutput | ModelFailure]:
        """Queue all `requests`, and yield the output or failure of each, in order."""
        inputs: list[_QueuedInput | ModelFailure] = []
        for request in requests:
            try:
                with _enter_model():
                    inputs.append(_QueuedInput(self.runner.preprocess(request)))
            except ModelFailure as failure:
                inputs.append(failure)
        with self._condition:
            if self._is_closed:
                raise InterruptedError
            self._queue += [item for item in inputs if isinstance(item, _QueuedInput)]
            self._condition.notify_all()
        for item, request in zip(inputs, requests, strict=True):
            try:
                if isinstance(item, ModelFailure):
                    raise item
                raw_output, handler = item.raw_output.result(), get_handler(request)
                with _enter_model():
                    output = handler.validate(self.runner.postprocess(raw_output, request), request)
                yield output
            except ModelFailure as failure:
                yield failure

    def stop(self) -> None:
        """Cancel queued inputs, and wait for active batches unless interrupted again."""
        with self._condition:
            self._is_closed = True
            for item in self._queue:
                item.raw_output.set_exception(InterruptedError())
            self._queue.clear()
            self._condition.notify_all()
            try:
                self._condition.wait_for(lambda: not self._active_batches)
            finally:
                for batch in [*self._active_batches]:
                    self._abandon_batch(batch, InterruptedError())
                self._stopped.set()

    def close(self) -> None:
        """Stop, and release the model."""
        self.stop()
        self.runner.close()

    def _run_stream(self) -> None:
        while batch := self._take_batch():
            result: Sequence[Any] | BaseException
            try:
                with wrap_model_errors():
                    raw_outputs = self.runner.forward([item.prepared for item in batch.inputs])
                    result = [raw for _, raw in zip(batch.inputs, raw_outputs, strict=True)]
            except BaseException as error:  # Otherwise the futures would never be resolved.
                result = error
            with self._condition:
                if batch not in self._active_batches:
                    return  # It was abandoned, and another thread replaces this one.
                self._finish_batch(batch, result)

    def _take_batch(self) -> _Batch | None:
        with self._condition:
            self._condition.wait_for(lambda: self._queue or self._is_closed)
            if self._is_closed:
                return None
            keys = [
                (self.runner.get_batch_key(item.prepared), item if item.is_isolated else None)
                for item in self._queue
            ]
            matches = [item for item, key in zip(self._queue, keys, strict=True) if key == keys[0]]
            batch = _Batch(matches[: self.runner.batch_size])
            self._queue = [item for item in self._queue if item not in batch.inputs]
            self._active_batches.add(batch)
            for item in batch.inputs:
                item.on_activity(1)
            return batch

    def _finish_batch(self, batch: _Batch, result: Sequence[Any] | BaseException) -> None:
        now = time.perf_counter()
        self.pass_count += len(batch.inputs)
        self.busy_seconds += now - max(batch.start_time, self._last_end_time)
        self._last_end_time = now
        self._active_batches.remove(batch)
        for item in batch.inputs:
            item.on_activity(-1)
        self._condition.notify_all()
        if not isinstance(result, BaseException):
            self._max_pass_seconds = max(self._max_pass_seconds, now - batch.start_time)
            for item, raw_output in zip(batch.inputs, result, strict=True):
                item.raw_output.set_result(raw_output)
            return
        # Retry each input in a batch of one, so that only the input at fault fails.
        needs_retry = isinstance(result, ModelFailure) and len(batch.inputs) > 1
        for item in batch.inputs:
            if needs_retry and not self._is_closed:
                item.is_isolated = True
                self._queue.insert(0, item)
            else:
                item.raw_output.set_exception(InterruptedError() if needs_retry else result)

    def _get_timeout_seconds(self) -> float:
        adaptive = max(MIN_TIMEOUT_SECONDS, TIMEOUT_FACTOR * self._max_pass_seconds)
        default = adaptive if self._max_pass_seconds else FIRST_PASS_TIMEOUT_SECONDS
        return self._timeout_seconds or default

    def _run_watchdog(self) -> None:
        while not self._stopped.wait(TICK_SECONDS):
            with self._condition:
                timeout_seconds = self._get_timeout_seconds()
                for batch in [*self._active_batches]:
                    if batch.elapsed_seconds >= timeout_seconds:
                        message = f"timed out after {timeout_seconds:g} s (model.timeout_seconds)"
                        self._abandon_batch(batch, ModelFailure(message))
                        arguments = batch.thread, min(timeout_seconds, MAX_GRACE_SECONDS)
                        threading.Thread(
                            target=self._replace_stream, args=arguments, daemon=True
                        ).start()
                    batch.elapsed_seconds += TICK_SECONDS

    def _abandon_batch(self, batch: _Batch, reason: Exception) -> None:
        self.runner.abandon_call(batch.thread)
        self._finish_batch(batch, reason)

    def _replace_stream(self, abandoned_thread: threading.Thread, grace_seconds: float) -> None:
        abandoned_thread.join(grace_seconds)
        if abandoned_thread.is_alive() and not self._is_closed:
            logger.warning(
                "A timed-out model call is still running, and later calls will overlap it. With "
                "model.python, the model runs in a separate process, which a timeout restarts"
            )
        self._run_stream()
