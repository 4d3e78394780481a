"""Text for a terminal: made harmless, measured, and coloured where that is wanted."""

import os
import shutil
import sys
import textwrap
import unicodedata
from typing import TextIO

import click

COLOURS = {"error": "red", "warning": "yellow", "info": "blue", "note": "blue"}
_PIPE_WIDTH = 80


def printable(text: str) -> str:
    """Text from a cluster may hold escape sequences, line breaks or direction marks. They are shown, not obeyed."""
    if text.isprintable():
        return text
    return "".join(char if char.isprintable() else char.encode("unicode_escape").decode() for char in text)


def cells(text: str) -> int:
    """How many columns of a terminal the text takes."""
    if text.isascii():
        return len(text)
    return sum(0 if unicodedata.combining(c) else 1 + (unicodedata.east_asian_width(c) in "WF") for c in text)


def screen_width() -> int | None:
    """None in a pipe, where nothing is cut short."""
    return shutil.get_terminal_size().columns if sys.stdout.isatty() else None


def paint(text: str, colour: str | None = None, *, bold: bool = False, stream: TextIO | None = None) -> str:
    wanted = (stream or sys.stdout).isatty() and not os.environ.get("NO_COLOR") and os.environ.get("TERM") != "dumb"
    return click.style(text, fg=colour, bold=bold or None) if wanted and text and (colour or bold) else text


def paragraph(text: str, indent: str = "") -> str:
    width = min(screen_width() or _PIPE_WIDTH, 100)
    return textwrap.fill(
        printable(text),
        width,
        initial_indent=indent,
        subsequent_indent=indent,
        break_long_words=False,
        break_on_hyphens=False,
    )


def say(level: str, message: str) -> None:
    """One line on standard error."""
    print(f"{paint(level + ':', COLOURS[level], bold=True, stream=sys.stderr)} {printable(message)}", file=sys.stderr)
