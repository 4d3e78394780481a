"""The floor of the benchmark: decode a dump into gpuledger's types, and count nothing."""

import gc
import mmap
import os
import sys
from functools import cache
from pathlib import Path

import msgspec

from gpuledger.cluster.claims import ResourceClaim
from gpuledger.cluster.devices import ResourceSlice
from gpuledger.cluster.nodes import Node
from gpuledger.cluster.pods import Pod


class Dump(msgspec.Struct):
    items: list[Node | Pod | ResourceSlice | ResourceClaim]


if __name__ == "__main__":
    gc.disable()
    with Path(sys.argv[1]).open("rb") as file:
        text = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
    dump = msgspec.json.decode(text, type=Dump, dec_hook=cache(lambda quantity, value: quantity(value)))
    print(len(dump.items), flush=True)
    os._exit(0)
