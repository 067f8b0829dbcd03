"""Running another library's model on the caller's own thread, while XLA runs on another.

XLA makes a callback from whichever of its threads is free. OpenMP gives each thread that calls it a
team of its own, and once there are more workers than cores, all of them sleep between operations
where they would spin. That halves the speed of a small network, in the user's own code too, for as
long as the process lives. So the caller's thread *hosts* the call: it starts the compiled code on a
helper thread, and does the work that the callbacks hand to it.
"""

import collections
import concurrent.futures
import dataclasses
import queue
import threading
from collections.abc import Callable
from typing import Any

import jax
from jax.experimental.buffer_callback import buffer_callback

from smoothjax._program.foreign import Foreign, keeping_errors

_LOCK = threading.Lock()  # No task is handed to a host that has left.
_HOSTS: list["_Host"] = []


@dataclasses.dataclass
class _Task:
    """Work that a callback waits for. A host that leaves releases it without having done it."""

    work: Callable[[], None]
    released: threading.Event = dataclasses.field(default_factory=threading.Event)
    is_done: bool = False
    error: Exception | None = None


class _Host:
    """The tasks for one thread.

    Attributes:
        tasks: Each stays here until it is released, so that Ctrl-C cannot lose one.
        news: True for each new task, and False when the compiled code has ended.
    """

    def __init__(self) -> None:
        self.thread = threading.current_thread()
        self.tasks = collections.deque[_Task]()
        self.news = queue.SimpleQueue[bool]()

    def serve(self) -> None:
        while self.news.get():
            task = self.tasks[0]
            try:
                task.work()
            except Exception as error:
                task.error = error
            task.is_done = True
            task.released.set()
            self.tasks.popleft()


def buffer_call(network: Foreign, result: jax.Array | jax.ShapeDtypeStruct) -> Callable:
    """Calls the network to fill an array like `result`. Under `vmap` it is called in a loop."""
    assert callable(network)
    return buffer_callback(network, result, vmap_method="sequential")


def with_rows(values: Any, shape: tuple[int, ...], who: str) -> Any:
    """Restores the batch axis that `squeeze()` removes from a batch of one. It never broadcasts."""
    if values.shape != shape and (1, *values.shape) != shape:
        raise ValueError(
            f"{who} returned shape {tuple(values.shape)}, not {tuple(shape)}. It must return a row "
            "for each row of the batch, always of the same shape."
        )
    return values.reshape(shape)


@keeping_errors()
def on_the_host(work: Callable[[], None]) -> None:
    """Does the work on a hosting thread if there is one, and else here. It may be begun twice."""
    task = _Task(work)
    with _LOCK:
        # With several callers, no callback knows whose it is. Any host will do.
        is_host = any(host.thread is threading.current_thread() for host in _HOSTS)
        if _HOSTS and not is_host:
            _HOSTS[-1].tasks.append(task)
            _HOSTS[-1].news.put(True)
        else:
            task.released.set()
    task.released.wait()
    if task.error is not None:
        raise task.error
    if not task.is_done:
        work()


def hosted(jitted: Any, *static: int) -> Callable:
    """The jitted function, hosted by the thread that calls it. It returns when it has finished."""

    def call(*arguments: object) -> Any:
        # JAX's settings belong to a thread, so it is traced and compiled here.
        executable = jitted.lower(*arguments).compile()
        arrays = [value for place, value in enumerate(arguments) if place not in static]
        has_x64 = jax.config.values["jax_enable_x64"]

        def run() -> Any:
            with jax.enable_x64(has_x64):
                return jax.block_until_ready(executable(*arrays))

        return _host(run)

    return call


def _host(run: Callable[[], Any]) -> Any:
    host = _Host()
    # Leaving the block waits for the helper, so after Ctrl-C too the module is given back.
    with concurrent.futures.ThreadPoolExecutor(1) as helper:
        try:
            with _LOCK:
                _HOSTS.append(host)
            outcome = helper.submit(run)
            outcome.add_done_callback(lambda _: host.news.put(False))
            host.serve()
        finally:
            with _LOCK:
                _HOSTS[:] = [other for other in _HOSTS if other is not host]
            for task in host.tasks:
                task.released.set()
    return outcome.result()
