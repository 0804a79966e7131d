"""Progress messages and bars."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial

from rich import progress
from rich.console import Console


class Progress:
    """Progress output on standard error. Bars are drawn only in a terminal or a notebook."""

    def __init__(self, *, enabled: bool) -> None:
        self._console = Console(stderr=True, quiet=not enabled, markup=False, highlight=False)

    def log(self, message: str) -> None:
        """Print a status message."""
        self._console.print(message, style="dim", soft_wrap=True)

    @contextmanager
    def show_bar(self, label: str, *, total: int, completed: int) -> Iterator[Callable[[], None]]:
        """Show a progress bar, and yield a function that advances it by one."""
        bars = progress.Progress(
            progress.TextColumn("{task.description}", markup=False),
            progress.BarColumn(),
            progress.MofNCompleteColumn(),
            progress.TimeRemainingColumn(compact=True),
            progress.TextColumn("left"),
            console=self._console,
            transient=True,
            redirect_stdout=False,
            refresh_per_second=2,
            speed_estimate_period=300,  # On a CPU one unit can take half a minute.
            disable=not (self._console.is_terminal or self._console.is_jupyter),
        )
        with bars:
            yield partial(bars.advance, bars.add_task(label, total=total, completed=completed))
