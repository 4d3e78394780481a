"""The errors that gpuledger raises on purpose. A dependency's errors are translated into these at the boundary."""

import difflib
from collections.abc import Iterable


class GpuledgerError(Exception):
    """The base of every error below. Its text is one line, written for the user."""


class InputError(GpuledgerError):
    """A file, option or name is wrong. Trying again does not help."""


class ClusterError(GpuledgerError):
    """The cluster could not be read. Trying again may help."""


class NoClusterError(ClusterError):
    """There is no kubeconfig, and this is not a pod."""


def suggestion(typed: str, known: Iterable[str]) -> str:
    """The end of a message about a name that was not found, or "" if no known one is like it."""
    by_lower = {each.lower(): each for each in sorted(known)}
    close = [each for each in by_lower if typed.lower() in each][:1] if len(typed) > 1 else []
    # Comparing is slow, and a slip seldom changes a name's length by much.
    alike = [each for each in by_lower if abs(len(each) - len(typed)) <= 3][:5000]
    close = difflib.get_close_matches(typed.lower(), alike, 1, 0.75) or close
    return f"; did you mean {by_lower[close[0]]}?" if close else ""
