"""Real torchrun and JAX on the CPU, started with nothing but the variables that were rendered."""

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
# JAX reads only the coordinator's address by itself, so a job passes it the other two variables.
_JAX_SCRIPT = """
import os, jax
from jax.experimental.multihost_utils import process_allgather
jax.distributed.initialize(
    num_processes=int(os.environ["JAX_NUM_PROCESSES"]),
    process_id=int(os.environ["JAX_PROCESS_ID"]),
    coordinator_bind_address=os.environ["JAX_COORDINATOR_ADDRESS"],
)
total = process_allgather(jax.numpy.array(jax.process_index() + 1)).sum()
print(f"{jax.process_index()}/{jax.process_count()}:{total}")
"""


def outputs_of(command, env, rank_name, count):
    nodes = [subprocess.Popen(command, env=env | {rank_name: str(at)}, stdout=subprocess.PIPE) for at in range(count)]
    try:
        printed = [each.communicate(timeout=300)[0].decode().split() for each in nodes]
    finally:
        for each in nodes:
            each.terminate()
    assert [each.returncode for each in nodes] == [0] * count
    return printed


@pytest.mark.opt_in
def test_three_jax_nodes_complete_an_all_gather(save):
    env = env_in(rendered(runtime(policy={"jax": {}}), train_job("job", 3)))
    assert env["JAX_COORDINATOR_ADDRESS"] == "job-node-0-0.job:29500"
    env |= {"JAX_COORDINATOR_ADDRESS": f"127.0.0.1:{free_port()}", "JAX_PLATFORMS": "cpu"}
    command = [python_with("jax", "jax==0.10.2"), save(_JAX_SCRIPT, "gather.py")]
    assert [each[-1] for each in outputs_of(command, env, "JAX_PROCESS_ID", 3)] == ["0/3:6", "1/3:6", "2/3:6"]


@pytest.mark.opt_in
def test_two_nodes_of_two_processes_complete_an_all_reduce(save):
    torchrun = python_with("torch", "torch==2.13.0").with_name("torchrun")
    env = env_in(rendered(runtime(), train_job("job", 2, resourcesPerNode={"requests": {"cpu": 2}})))
    # What the cluster would supply: an address for the first pod's name, and each pod's index.
    env |= {"PET_MASTER_ADDR": "127.0.0.1", "PET_MASTER_PORT": str(free_port()), "PET_LOCAL_ADDR": "127.0.0.1"}
    env |= {"GLOO_SOCKET_IFNAME": "lo", "PATH": os.environ["PATH"]}
    printed = outputs_of([torchrun, save(_SCRIPT, "reduce.py")], env, "PET_NODE_RANK", 2)
    assert list(map(sorted, printed)) == [["0/4:10", "1/4:10"], ["2/4:10", "3/4:10"]]
