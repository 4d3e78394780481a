"""`gpuledger reserve-gpu`."""

import signal
import threading

import click

from gpuledger.api import connect
from gpuledger.catalog import kai
from gpuledger.cli.flags import FILE
from gpuledger.cluster.meta import Ref
from gpuledger.connect.api_objects import Address, Writer
from gpuledger.errors import InputError


@click.command("reserve-gpu", hidden=True)
@click.option("--pod", envvar="POD_NAME", required=True, metavar="NAME", help="The pod that this runs in.")
@click.option("--namespace", envvar="POD_NAMESPACE", required=True, metavar="NAME", help="Its namespace.")
@click.option("--kubeconfig", type=FILE, help="By default, the pod's ServiceAccount is used.")
def command(pod: str, namespace: str, kubeconfig: str | None) -> None:
    """Hold the one GPU that a device plugin gave this pod, and name it in the pod's annotations.

    `gpuledger schedule` starts such a pod for each card that it shares out.
    """
    stopped = threading.Event()
    # The first process of a container is not ended by a signal that it does not handle.
    signal.signal(signal.SIGTERM, lambda *_: stopped.set())
    changes = {"metadata": {"annotations": {kai.CARD_ANNOTATION: (card := _only_card())}}}
    Writer(connect(kubeconfig, None).client).patch(Address("v1", "Pod", Ref(namespace, pod)), changes)
    click.echo(f"holding {card}", err=True)
    stopped.wait()


def _only_card() -> str:
    import pynvml

    try:
        pynvml.nvmlInit()
        cards = [pynvml.nvmlDeviceGetHandleByIndex(at) for at in range(pynvml.nvmlDeviceGetCount())]
        names: list[str] = [pynvml.nvmlDeviceGetUUID(each) for each in cards]
        pynvml.nvmlShutdown()
    except pynvml.NVMLError as error:
        raise InputError(f"NVML cannot be asked for this pod's GPU: {error}; see schedule --runtime-class") from error
    if len(names) != 1:
        raise InputError(f"this pod sees {len(names)} GPUs, so it cannot tell which one it holds")
    return names[0]
