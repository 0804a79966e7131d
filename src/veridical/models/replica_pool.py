"""A pool of model replicas that survives a timed-out call."""

import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from queue import SimpleQueue


class ReplicaPool[ReplicaT]:
    """Leases each of `replicas` to one thread at a time.

    Args:
        replicas: One for each stream.
        make_replacement: Returns the replica to use instead of one that an abandoned call holds.
    """

    def __init__(
        self, replicas: Iterable[ReplicaT], make_replacement: Callable[[ReplicaT], ReplicaT]
    ) -> None:
        self._idle, self._make_replacement = SimpleQueue[ReplicaT](), make_replacement
        self._leased: dict[threading.Thread, ReplicaT] = {}
        for replica in replicas:
            self._idle.put(replica)

    @contextmanager
    def lease(self) -> Iterator[ReplicaT]:
        """Wait for an idle replica, and hold it for the duration of the context."""
        thread = threading.current_thread()
        replica = self._leased[thread] = self._idle.get()
        try:
            yield replica
        finally:
            if self._leased.pop(thread, None) is not None:
                self._idle.put(replica)

    def reclaim(self, thread: threading.Thread) -> None:
        """Replace the replica that `thread` holds, if any. Call this from `Runner.abandon_call`."""
        if (replica := self._leased.pop(thread, None)) is not None:
            self._idle.put(self._make_replacement(replica))
