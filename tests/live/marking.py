"""The least of controllers, for testing the loop: it notes on each node which process has seen it."""

import os
import time

import click

from gpuledger.cli.control import control_options
from gpuledger.cli.options import shared_options
from gpuledger.cluster.nodes import Node
from gpuledger.runtime.control import Controller
from gpuledger.views.result import View


class Unmarked(View, frozen=True):
    nodes: list[str]


class Marker(Controller):
    follows_changes = True

    def __init__(self, loop):
        self.loop = loop
        self.nodes = loop.books.snapshot.nodes

    def decide(self):
        return Unmarked([name for name, node in self.nodes.items() if "by" not in node.metadata.annotations])

    def apply(self, plan):
        for name in plan.nodes:
            node = self.nodes[name]
            time.sleep(float(node.metadata.annotations.get("pause", 0)))
            reply = self.loop.writer.patch(node, {"metadata": {"annotations": {"by": str(os.getpid())}}})
            self.loop.informer.take(reply.typed(Node))
            self.loop.events.record(node, "Marked", "It has been seen.")


@click.group()
def main():
    pass


@main.command("mark")
@shared_options
@control_options(lease="marking", port=0, interval="1s")
def mark(options, control):
    control.reads_files(options)
    control.run(options, (), Marker, lambda plan: print("would mark", plan.nodes, flush=True))


if __name__ == "__main__":
    main()
