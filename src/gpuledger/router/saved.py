"""For a plan from `--metrics` or `--prometheus`: the series of GPUs and of model servers, in place of scrapes."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

from gpuledger.connect.files import display_name, read_text
from gpuledger.errors import ClusterError, InputError
from gpuledger.router import gpu_load
from gpuledger.router.config import Config
from gpuledger.telemetry.scanner import Sample, scan

if TYPE_CHECKING:
    from gpuledger.connect.prometheus import Prometheus


def read_samples(
    config: Config, pages: Sequence[str], prometheus: "Prometheus | None", now: float
) -> tuple[list[Sample], list[str]]:
    """The samples, and what could not be read."""
    names = config.load_reader.names if config.load_reader else frozenset()
    samples: list[Sample] = []
    troubles = []

    def is_wanted(name: str) -> bool:
        return name in names or gpu_load.is_wanted(name)

    for page in pages:
        name, text = _read(page)
        try:
            if text.lstrip()[:1] in ("", "{", "<", "["):
                raise ValueError("it is not a page of Prometheus text")
            found = list(scan(text, is_wanted))
        except ValueError as error:
            raise InputError(f"{name}: {error}") from error
        try:
            gpu_load.check_types(text)
        except ValueError as error:
            troubles.append(f"{name} gave no GPU readings: {error}")
            found = [each for each in found if each.name in names]
        samples += found
    if prometheus:
        from gpuledger.sources import current_samples

        samples += current_samples(prometheus, now, is_wanted)
        troubles += prometheus.warnings
    return samples, troubles


def _read(page: str) -> tuple[str, str]:
    if not page.startswith(("http://", "https://")):
        return display_name(page), read_text(page)
    from gpuledger.connect.scraping import page_at
    from gpuledger.connect.transport import without_password

    try:
        return without_password(page), page_at(page).decode(errors="replace")
    except ClusterError as error:
        raise ClusterError(f"{without_password(page)}: {error}") from error
