"""The error that users see without a traceback."""

import difflib
from collections.abc import Iterable


class UserError(ValueError):
    """Bad input. The message is one paragraph that names the cause and the remedy."""

    exit_status = 2


def nearest(word: str, choices: Iterable[str], otherwise: str = "") -> str:
    """A sentence that offers the choice closest to `word`, or else `otherwise` or all choices."""
    by_lower = {choice.lower(): choice for choice in choices}
    close = difflib.get_close_matches(word.lower(), by_lower, n=1)
    if close:
        return f"Did you mean '{by_lower[close[0]]}'?"
    return otherwise or f"Choose from: {', '.join(sorted(by_lower.values()))}."
