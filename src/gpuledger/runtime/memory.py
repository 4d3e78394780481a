"""The garbage collector in a process that lasts."""

import gc


def collect_from_now_on() -> None:
    """Call it after the first count. One look through a large cluster would stop every answer for a second.

    What exists now is left out of later collections, and is still freed when nothing refers to it.
    """
    gc.collect()
    gc.freeze()
    gc.set_threshold(10_000, 10, 10)
