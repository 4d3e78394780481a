"""Model servers and sidecar exporters that cost little, with pages of real size. Run as a process of its own."""

import asyncio
import itertools
import sys
from functools import partial

import uvloop

from tests.control_plane.model_server import ModelServer
from tests.control_plane.stand_in import series

_MODEL = "meta-llama/Llama-3.1-8B-Instruct"
_MARK = 123456789


def host_of(number: int) -> str:
    return f"127.0.8.{number + 1}"


def _filler(prefix: str, families: int, rows: list[dict[str, object]]) -> str:
    return "".join(
        f"# HELP {prefix}{n} One of the many that no router reads.\n# TYPE {prefix}{n} gauge\n"
        + "".join(series(f"{prefix}{n}", labels, 1234.5) for labels in rows)
        for n in range(families)
    )


def _server_page() -> list[bytes]:
    """About 53 KB, split where the three figures go."""
    buckets: list[dict[str, object]] = [{"engine": 0, "le": 2.5**n, "model_name": _MODEL} for n in range(20)]
    wanted = ModelServer(model=_MODEL, waiting=_MARK, running=_MARK, kv_usage=_MARK).page()
    page = _filler("vllm:time_to_first_token_bucket_", 4, buckets) + wanted
    return (page + _filler("vllm:request_latency_seconds_bucket_", 17, buckets)).encode().split(b"%d" % _MARK)


def _exporter_page() -> list[bytes]:
    """About 63 KB: 8 GPUs."""
    about = {"modelName": "NVIDIA H100 80GB HBM3", "Hostname": "gpu-node-0001", "DCGM_FI_DRIVER_VERSION": "570.124.06"}
    cards: list[dict[str, object]] = [
        {"gpu": n, "UUID": f"GPU-{n:036}", "pci_bus_id": f"00000000:{n:02}:00.0", "device": f"nvidia{n}", **about}
        for n in range(8)
    ]
    wanted = "".join(series("DCGM_FI_DEV_GPU_UTIL", card, _MARK if not card["gpu"] else 0) for card in cards)
    return (wanted + _filler("DCGM_FI_DEV_SOMETHING_ELSE_", 30, cards)).encode().split(b"%d" % _MARK)


class _Connection(asyncio.Protocol):
    """Just enough HTTP. Every page differs from the last."""

    _turns = itertools.count()

    def __init__(self, parts: list[bytes]) -> None:
        self._parts, self._seen = parts, bytearray()

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._write = transport.write

    def data_received(self, data: bytes) -> None:
        self._seen += data
        if self._seen.startswith(b"GET") and self._seen.endswith(b"\r\n\r\n"):
            body = (b"0.%06d" % (next(self._turns) * 7919 % 10**6)).join(self._parts)
        elif self._seen.endswith((b'"}', b"\r\n0\r\n\r\n")):
            body = b'{"choices": [{"text": "ok"}]}'
        else:
            return
        self._seen.clear()
        self._write(b"HTTP/1.1 200 OK\r\nContent-Length: %d\r\n\r\n%s" % (len(body), body))


async def _serve(count: int) -> None:
    ports = []
    for parts in (_server_page(), _exporter_page()):
        port = 0
        for number in range(count):
            server = await asyncio.get_running_loop().create_server(partial(_Connection, parts), host_of(number), port)
            port = server.sockets[0].getsockname()[1]
        ports += [port, sum(map(len, parts)) // 1000]
    print(*ports, flush=True)
    await asyncio.Event().wait()


if __name__ == "__main__":
    uvloop.run(_serve(int(sys.argv[1])))
