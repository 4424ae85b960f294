"""Mistakes that a user can put right. The command line prints them without a traceback."""

from collections.abc import Iterable
from difflib import get_close_matches


class VggzooError(Exception):
    """Its message names the cause and the fix."""


class SettingError(VggzooError, ValueError):
    """An option, a name or a recipe is wrong."""


class DataError(VggzooError, ValueError):
    """A folder, a list or a picture cannot be used."""


class WeightsError(VggzooError, RuntimeError):
    """Weights cannot be fetched, or do not fit the net."""


class RunError(VggzooError, RuntimeError):
    """A run cannot go on, or its folder cannot be read or written."""


def did_you_mean(given: str, allowed: Iterable[str]) -> str:
    """A sentence to append to an error, offering the nearest name, or nothing when none is near."""
    nearest = get_close_matches(given, list(allowed), n=1)
    return f" Did you mean {nearest[0]}?" if nearest else ""
