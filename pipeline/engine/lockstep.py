"""Running ordinary functions in lockstep, so that what they ask for can be computed together.

An optimizer calls its closure from the middle of `step`. To stack the passes of many seeds, each
seed's `step` must wait there until the others have come as far. Python can suspend a plain function
only with its thread, so a task that waits keeps one. The threads take turns and never run at once:
the order of all work is fixed, and no lock guards the tasks' data.
"""

from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from queue import SimpleQueue
from typing import Any

import torch

from .threads import prepare_thread

MOST_TASKS = 64
# Up to this many threads keep the caller's team of torch's threads. More tasks have small tensors.
_MOST_TEAMS = 8


class Lockstep:
    """`task(item)` may call `ask(item)`. `serve` takes the items that asked, and answers each."""

    def __init__(self, size: int) -> None:
        """`size` is the most items that `run` will be given. Its threads end with it."""
        cores = torch.get_num_threads() if size <= _MOST_TEAMS else 1
        self._threads = ThreadPoolExecutor(
            MOST_TASKS, initializer=prepare_thread, initargs=(cores,)
        )
        # A thread that gives up its turn puts here what it asks for, or None once it is done.
        self._turns: SimpleQueue[tuple[int, SimpleQueue[Any]] | None] = SimpleQueue()
        self._alone: Callable[[list[int]], Sequence[Any]] | None = None

    def run(
        self,
        task: Callable[[int], None],
        items: list[int],
        serve: Callable[[list[int]], Sequence[Any]],
    ) -> None:
        """Do `task`, which must not raise, for each item. `serve` runs in the calling thread."""
        if len(items) == 1:
            self._alone = serve
            task(items[0])
            self._alone = None
            return
        unstarted, asking = deque(items), []

        def start_tasks() -> None:
            try:
                while unstarted:
                    task(unstarted.popleft())
            finally:
                self._turns.put(None)

        while unstarted:
            self._threads.submit(start_tasks)
            asking.append(self._turns.get())
        while waiting := [each for each in asking if each is not None]:
            try:
                answers = serve([item for item, _ in waiting])
            except Exception as error:  # the tasks must still come to their ends
                answers = [error] * len(waiting)
            asking = []
            for (_, reply), answer in zip(waiting, answers, strict=True):
                reply.put(answer)
                asking.append(self._turns.get())

    def ask(self, item: int) -> Any:
        """Wait until every task has asked or ended. It raises what `serve` raised."""
        if self._alone is not None:
            return self._alone([item])[0]
        reply: SimpleQueue[Any] = SimpleQueue()
        self._turns.put((item, reply))
        if isinstance(answer := reply.get(), Exception):
            raise answer
        return answer
