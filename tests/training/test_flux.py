"""Flux jobs. Their scripts run in real shells, with a stand-in for `flux` that records how it is called."""

import base64
import json
import os
import re
import subprocess
import sys
import tomllib

import pytest
import zmq.auth

from gpuledger.training.keys import curve_certificate
from tests.builders import GPU
from tests.training.builders import CLAIMS, container, container_in, plan, pod_in, replicated, runtime, train_job

FLUX = runtime(policy={"flux": {"numProcPerNode": 2}})
# The first broker of a follower fails, as it does while the leader has no address.
STAND_IN = f"""#!{sys.executable} -S
import json, os, sys
is_first_broker = sys.argv[1] == "broker" and '"broker"' not in open("calls").read()
print(json.dumps(sys.argv[1:]), file=open("calls", "a"), flush=True)
sys.exit(int(os.environ["STATUS"]) if is_first_broker else 0)
"""


def objects_of(job, of=FLUX):
    result = plan(*CLAIMS, of, job)
    assert (result["rejected"], result["warnings"]) == ([], [])
    job_set, config_map = result["objects"]
    return job_set, config_map["data"]


@pytest.fixture
def start(tmp_path, save):
    """Run a pod's two containers, with its volumes under one folder. Returns the exit status and the calls of flux."""

    def rooted(text):
        return re.sub(r"(?<=[ =])/(mnt|opt|etc|curve)/", rf"{tmp_path}/\1/", f" {text}")[1:]

    def run(job, index=0, status=0):
        job_set, files = objects_of(job)
        save(STAND_IN, "opt/views/one/bin/flux").chmod(0o755)
        save("#!/bin/sh\n", "opt/software/bin/sleep").chmod(0o755)
        (tmp_path / "opt/view").symlink_to("views/one")
        save("key", "curve/curve.cert")
        save(rooted(files["entrypoint.sh"]), "etc/flux-config/entrypoint.sh")
        subprocess.run(map(rooted, container_in(job_set, name="flux-installer")["command"]), check=True)
        env = {"PATH": f"{tmp_path}/mnt/software/bin:{os.defpath}", "JOB_COMPLETION_INDEX": str(index)}
        command = map(rooted, container_in(job_set)["command"])
        done = subprocess.run(command, env=env | {"STATUS": str(status)}, cwd=tmp_path, timeout=60)
        assert (tmp_path / "mnt/flux/config/curve.cert").stat().st_mode & 0o777 == 0o600
        return done.returncode, [json.loads(line) for line in (tmp_path / "calls").read_text().splitlines()]

    return run


def test_the_leader_runs_the_command_word_for_word_and_ends_as_it_does(start):
    job = train_job("job", 3, {"gpu": "four"}, command=["python", "-c"], args=["print('a  b', $HOME)", "*"])
    status, (encode, broker) = start(job, status=3)
    assert (status, encode) == (3, ["R", "encode", "--hosts=job-node-0-[0-2]", "--cores=0-1", "--gpu=0-3"])
    assert broker[broker.index("flux") :] == [
        *("flux", "run", "-N", "3", "-n", "6", "-o", "gpu-affinity=off", "python", "-c", "print('a  b', $HOME)", "*")
    ]


def test_a_follower_starts_its_broker_until_that_ends_well(start):
    status, (_, *brokers) = start(train_job("job", 2, command=["work"]), index=1, status=1)
    assert (status, len(brokers), "work" in str(brokers)) == (0, 2, False)


def test_with_no_command_the_brokers_wait_for_a_user(start):
    _, (encode, broker) = start(train_job())
    assert (encode[2:], broker[-2:]) == (["--hosts=job-node-0-[0]", "--cores=0-1"], ["sleep", "infinity"])


@pytest.mark.parametrize("tasks, gpus", [(1, 8), (2, 4), (4, 1), (3, 0)])
def test_tasks_see_their_pods_gpus_without_asking_fluxs_scheduler_for_them(start, tasks, gpus):
    """The view's scheduler refuses `-g`, and a task that was given no GPU is shown none unless affinity is off."""
    job = train_job(numProcPerNode=tasks, resourcesPerNode={"limits": {GPU: gpus}}, command=["work"])
    _, (_, broker) = start(job)
    assert " ".join(broker[broker.index("flux") :]) == f"flux run -N 1 -n {tasks} -o gpu-affinity=off work"


def test_settings_come_from_the_runtime_and_then_the_job_and_stay_text():
    env = [{"name": "FLUX_NETWORK_DEVICE", "value": "ib0"}, {"name": "FLUX_VIEW_IMAGE", "value": "example.com/old"}]
    of = runtime(replicated("pods", containers=[container(env=env)]), policy={"flux": {}}, network={"subdomain": "s"})
    own = [{"name": "FLUX_VIEW_IMAGE", "value": "example.com/new"}, {"name": "FLUX_QUEUE_POLICY", "value": 'a"\n[b]'}]
    job_set, files = objects_of(train_job("job", 2, env=own), of)
    config = tomllib.loads(files["broker.toml"])
    assert container_in(job_set, "pods", "flux-installer")["image"] == "example.com/new"
    assert config["sched-fluxion-qmanager"] == {"queue-policy": 'a"\n[b]'}
    assert [config["bootstrap"][key] for key in ("hosts", "default_bind", "default_connect")] == [
        *([{"host": "job-pods-0-[0-1]"}], "tcp://ib0:%p", "tcp://%h.s:%p")
    ]
    mounted = {mount["name"] for mount in container_in(job_set, "pods")["volumeMounts"]}
    assert mounted == {volume["name"] for volume in pod_in(job_set, "pods")["volumes"]}


def test_what_cannot_be_rendered_is_refused_or_waits():
    taken = runtime(replicated(initContainers=[container("flux-installer")]), policy={"flux": {}})
    hidden = [{"name": "FLUX_VIEW_IMAGE", "valueFrom": {"configMapKeyRef": {"name": "a", "key": "b"}}}]
    assert "reserved" in plan(taken, train_job())["rejected"][0]["message"]
    assert plan(FLUX, train_job(env=hidden))["rejected"][0]["field"] == "spec.trainer.env[0].value"
    assert plan(FLUX, train_job(claims={"gpu": "later"}))["jobs"][0]["state"] == "waiting"


def test_zeromq_reads_the_certificate_and_each_is_new(save):
    texts = [base64.b64decode(curve_certificate()["data"]["curve.cert"]) for _ in range(20)]
    for text in texts:
        public, secret = zmq.auth.load_certificate(save(text, "curve.cert"))
        assert zmq.curve_public(secret) == public
    assert len(set(texts)) == 20
