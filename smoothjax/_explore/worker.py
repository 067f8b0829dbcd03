"""The thread that answers the controls, and the line that says what it is doing.

The work runs on one thread of its own, so that the notebook stays free to hear the controls. Each
move of a control starts a new turn. The work of an older turn sees that at its next tick, and ends.
Only that thread tells how a turn has ended, so the status is never ahead of the truth.
"""

import concurrent.futures
import threading
from collections.abc import Callable

import ipywidgets as widgets

from smoothjax._explore.markup import paragraph
from smoothjax._explore.subject import Tick
from smoothjax._explore.wording import message_of

Begin = Callable[[str], Tick]  # It gets the name of the next part of the work, and may raise.
Work = Callable[[Begin], None]


class _Stopped(Exception):
    """A newer choice has come, or the button was pressed."""


class Worker(widgets.HBox):
    """A status line, with a progress bar and a button to stop and to go on.

    Args:
        after_turn: Is called on the thread once the newest turn has ended, in whatever way.
    """

    def __init__(self, after_turn: Callable[[], None]) -> None:
        self._after_turn = after_turn
        self._thread = concurrent.futures.ThreadPoolExecutor(1)
        self._newest: concurrent.futures.Future | None = None
        self._work: Work | None = None
        self._is_cancelled = threading.Event()
        self._ending = ""
        self.error: Exception | None = None  # Why the last turn did not finish.

        fixed = {"flex": "none"}
        self.status = widgets.HTML()
        self.status.add_class("smoothjax-status")
        self.progress = widgets.FloatProgress(0, max=1, layout={"width": "160px", **fixed})
        self.button = widgets.Button(description="Stop", layout={"width": "80px", **fixed})
        self.button.on_click(lambda button: self._press())
        layout = {"min_height": "34px", "align_items": "center"}
        super().__init__([self.status, self.progress, self.button], layout=layout)
        self._show("")

    def start(self, work: Work) -> None:
        older = self._is_cancelled
        self._is_cancelled = threading.Event()
        older.set()
        self._work = work
        self._newest = self._thread.submit(self._run, work, self._is_cancelled)

    def wait(self) -> None:
        if self._newest is not None:
            self._newest.result()

    def _press(self) -> None:
        if self.button.description == "Go on" and self._work is not None:
            self.start(self._work)
            return
        self._is_cancelled.set()
        self._show("Stopping…")
        # This comes after the turn, even if that has ended a moment ago.
        self._newest = self._thread.submit(self._show_ending)

    def _run(self, work: Work, is_cancelled: threading.Event) -> None:
        def tick(share: float) -> None:
            if is_cancelled.is_set():
                raise _Stopped
            self.progress.value = share

        def begin(doing: str) -> Tick:
            tick(0)
            self._show(f"{doing}…", button="Stop")
            return tick

        try:
            work(begin)
            self.error = None
            self._ending = ""
        except _Stopped:
            self.error = RuntimeError("The explorer was stopped. Press Go on, or move a control.")
            self._ending = "Stopped."
        except Exception as error:  # On this thread, no one would see a traceback.
            self.error = error
            self._ending = f"Failed: {message_of(error)}"
        if is_cancelled is self._is_cancelled:  # Otherwise the next turn is waiting.
            try:
                self._after_turn()
            finally:
                self._show_ending()

    def _show_ending(self) -> None:
        self._show(self._ending, button="Go on" if self._ending == "Stopped." else None)

    def _show(self, status: str, button: str | None = None) -> None:
        self.status.value = paragraph([status], first_is_bold=status.startswith("Failed"))
        self.progress.layout.display = None if button == "Stop" else "none"
        self.button.layout.display = None if button else "none"
        self.button.description = button or "Stop"
