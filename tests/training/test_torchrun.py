"""Real torchrun on the CPU, started with nothing but the variables that were rendered."""

import os
import subprocess

import pytest

from tests.control_plane.processes import free_port
from tests.training.builders import env_in, rendered, runtime, train_job
from tests.training.sdk import python_with

_SCRIPT = """
import os, torch, torch.distributed as peers
peers.init_process_group("gloo")
total = torch.tensor([peers.get_rank() + 1])
peers.all_reduce(total)
os.write(1, f"{peers.get_rank()}/{peers.get_world_size()}:{total.item()} ".encode())
peers.destroy_process_group()
"""


@pytest.mark.opt_in
def test_two_nodes_of_two_processes_complete_an_all_reduce(save):
    torchrun = python_with("torch", "torch==2.13.0").with_name("torchrun")
    env = env_in(rendered(runtime(), train_job("job", 2, resourcesPerNode={"requests": {"cpu": 2}})))
    # What the cluster would supply: an address for the first pod's name, and each pod's index.
    env |= {"PET_MASTER_ADDR": "127.0.0.1", "PET_MASTER_PORT": str(free_port()), "PET_LOCAL_ADDR": "127.0.0.1"}
    env |= {"GLOO_SOCKET_IFNAME": "lo", "PATH": os.environ["PATH"]}
    command = [torchrun, save(_SCRIPT, "reduce.py")]
    nodes = [subprocess.Popen(command, env=env | {"PET_NODE_RANK": rank}, stdout=subprocess.PIPE) for rank in "01"]
    try:
        printed = [sorted(each.communicate(timeout=180)[0].decode().split()) for each in nodes]
    finally:
        for each in nodes:
            each.terminate()
    assert printed == [["0/4:10", "1/4:10"], ["2/4:10", "3/4:10"]]
    assert [each.returncode for each in nodes] == [0, 0]
