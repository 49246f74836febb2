"""Running ordinary functions in lockstep, so that what they ask for can be computed together.

An optimizer calls its closure from the middle of `step`. To stack the passes of many seeds, each
seed's `step` must wait there until the others have come as far. So each runs in a greenlet, which
is a call stack that can be suspended. They all take turns in the calling thread, in a fixed order.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from greenlet import getcurrent, greenlet

# Enough to share the cost of a pass, and few enough that their tensors stay in the cache.
MOST_TASKS = 32


def in_lockstep(
    task: Callable[[int], None], items: list[int], serve: Callable[[list[int]], Sequence[Any]]
) -> None:
    """Do `task`, which may call `ask` and must not raise, for each item.

    `serve` takes the items whose tasks have asked, and answers each.
    """
    tasks = {item: greenlet(task) for item in items}
    answers: Sequence[Any] = items  # a task's first message is its argument
    while tasks:
        for each, answer in zip(tasks.values(), answers, strict=True):
            _switch(each, answer)
        tasks = {item: each for item, each in tasks.items() if not each.dead}
        try:
            answers = serve(list(tasks)) if tasks else []
        except BaseException as error:  # the tasks must still come to their ends
            answers = [error] * len(tasks)


def ask() -> Any:
    """Wait until every task has asked or ended. It raises what `serve` raised."""
    if isinstance(answer := _switch(getcurrent().parent, None), BaseException):
        raise answer
    return answer


def _switch(to: Any, message: Any) -> Any:
    """Torch keeps one gradient mode for the thread, so whoever gets a turn restores its own."""
    mode = torch.is_grad_enabled()
    received = to.switch(message)
    torch.set_grad_enabled(mode)
    return received
