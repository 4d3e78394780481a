"""Fractions by the reservation protocol, on the real control plane, with the chart's roles and webhook."""

import base64
import copy
import os
import random
import re
import subprocess
from contextlib import ExitStack, contextmanager, suppress

import pytest

from tests import builders as b
from tests.control_plane.admin import ApiError, wait_for
from tests.control_plane.chart import as_installed, render, values_for
from tests.control_plane.device_plugin import CARD, RESERVATIONS, PluginKubelet
from tests.control_plane.meddler import LOSE_REPLY, meddling
from tests.live.test_schedule import runs_on, state, why
from tests.scheduler.builders import crds, gang, gpu_node, pod, pods, priority_class
from tests.serving import BIN, serving

SHARING = {"gpuSharing": {"enabled": True}}
RUNTIME = b.resource("node.k8s.io/v1", "RuntimeClass", "nvidia", handler="nvidia")
NVML = """
class NVMLError(Exception): ...
def nvmlInit(): ...
def nvmlShutdown(): ...
def nvmlDeviceGetCount(): return {count}
def nvmlDeviceGetHandleByIndex(at): return at
def nvmlDeviceGetUUID(card): return f"GPU-{{card}}"
"""


def part(fraction, **notes):
    return {"notes": {"gpu-fraction": str(fraction)} | {key.replace("_", "-"): text for key, text in notes.items()}}


@pytest.fixture(scope="module", autouse=True)
def _installed(plane):
    plane.admin.install(*crds())
    plane.admin.create(RUNTIME)
    yield
    plane.admin.delete(RUNTIME)
    plane.admin.uninstall(*crds())


@pytest.fixture
def kubelet(plane):
    plane.admin.wipe()
    with PluginKubelet(plane.admin) as running:
        yield running
    assert running.overfilled == []


@contextmanager
def sharing(plane, kubeconfig=None):
    words = "--kubeconfig", kubeconfig or as_installed(plane, "schedule", **SHARING), "--apply", "--allow-shared-nodes"
    words += "--reservation-image=example.invalid/gpuledger", "--no-leader-elect", "--webhook-listen=127.0.0.1:0"
    with serving(*words, "--webhook-cert", plane.folder / "server.pem", command="schedule") as server:
        (hooks,) = (copy.deepcopy(o) for o in render(values_for("schedule", **SHARING)) if "webhooks" in o)
        port = re.search(r"the webhook answers at \S+ on port (\d+)", server.log)[1]
        url = f"https://127.0.0.1:{port}{hooks['webhooks'][0]['clientConfig']['service']['path']}"
        authority = base64.b64encode(plane.ca_file.read_bytes()).decode()
        hooks["webhooks"][0]["clientConfig"] = {"url": url, "caBundle": authority}
        plane.admin.delete(hooks)
        plane.admin.create(hooks)
        try:
            wait_for(lambda: "between 0 and 1" in refusal(plane.admin, pod("probe", **part(2))), "the webhook")
            yield server
        finally:
            plane.admin.delete(hooks)
            print(server.log)


def refusal(admin, obj):
    admin.namespace("ml")
    try:
        admin.call("POST", "/api/v1/namespaces/ml/pods?dryRun=All", obj)
    except ApiError as error:
        return str(error)
    return ""


def reservations(admin):
    return admin.list("Pod", RESERVATIONS)


def test_fractions_share_cards_and_their_reservations_go_with_them(plane, kubelet, live):
    admin = plane.admin
    admin.create(gpu_node("n1", 3, labels={"nvidia.com/gpu.memory": "40000"}), priority_class("urgent", 75))
    with sharing(plane):
        init = {"initContainers": [b.container(name="first")], **part(0.5, gpu_fraction_container_name="first")}
        admin.create(pod("half", **part(0.5)), pod("early", **init))
        assert runs_on(admin, "half") == runs_on(admin, "early") == "n1"
        admin.create(
            pod("small", notes={"gpu-memory": "10000"}), pod("wide", **part(0.75, gpu_fraction_num_devices="2"))
        )
        assert runs_on(admin, "small") == runs_on(admin, "wide") == "n1"
        seen = {name: kubelet.variables(state(admin, name)) for name in ("half", "small", "wide")}
        assert [each["GPU_PORTION"] for each in seen.values()] == ["0.5", "0.25", "0.75"]
        assert [each["CUDA_DEVICE_MEMORY_LIMIT"] for each in seen.values()] == ["20000m", "10000m", "30000m"]
        assert len(set(seen["wide"]["NVIDIA_VISIBLE_DEVICES"].split(","))) == 2
        assert state(admin, "half")["spec"]["runtimeClassName"] == "nvidia"
        assert (len(reservations(admin)), live("report")["totals"]["allocated"]) == (3, 2.75)
        admin.create(pod("more", **part(0.5)))
        assert "no node there has a card with that much left" in why(admin, "more", "Unschedulable")
        admin.delete(pod("more"))

        admin.create(pod("whole", 3, priority="urgent"))
        assert runs_on(admin, "whole") == "n1"
        assert reservations(admin) == kubelet.turned_away == []


def test_what_kai_left_running_carries_over_and_a_lost_reservation_evicts_its_sharers(plane, kubelet):
    admin, group = plane.admin, {"runai-gpu-group": "g"}
    theirs = {"labels": group | {"app": "kai-resource-reservation"}}
    reservation = b.pod(
        "gpu-reservation-n1-x", "n1", {b.GPU: 1}, namespace=RESERVATIONS, phase="Pending", metadata=theirs
    )
    admin.create(gpu_node("n1", 1), reservation, pod("old", on="n1", labels=group, **part(0.5)))
    admin.create(pod("unprepared", **part(0.1)))
    with sharing(plane):
        assert "webhook" in why(admin, "unprepared", "Unsupported")
        admin.create(pod("new", **part(0.5)))
        assert runs_on(admin, "new") == "n1" and state(admin, "new")["metadata"]["labels"] == group
        admin.delete(reservation)
        wait_for(lambda: state(admin, "old") is state(admin, "new") is None, "the sharers to be evicted")


@pytest.mark.opt_in
def test_a_reservation_that_the_kubelet_turns_away_is_removed_and_made_again(plane, kubelet):
    admin, kubelet.rejects = plane.admin, lambda _: not kubelet.turned_away
    admin.create(gpu_node("n1", 1))
    with sharing(plane):
        admin.create(pod("p", **part(0.5)))
        assert runs_on(admin, "p") == "n1" and len(kubelet.turned_away) == 1
        wait_for(lambda: len(reservations(admin)) == 1, "the failed reservation to be deleted")


def test_reservations_that_a_nodes_shutdown_has_ended_are_removed(plane):
    """One that ends in good time on the kubelet's signal has succeeded, whatever its restart policy."""
    admin = plane.admin
    admin.wipe()
    for phase in ("Running", "Succeeded", "Failed"):
        labels = {"app": "kai-resource-reservation", "runai-gpu-group": phase}
        admin.create(own := b.pod(phase.lower(), "n1", {b.GPU: 1}, namespace=RESERVATIONS, metadata={"labels": labels}))
        admin.patch(own, {"status": {"phase": phase}}, "/status")
    admin.create(gpu_node("n1", 3), pod("sharer", on="n1", labels={"runai-gpu-group": "Running"}, **part(0.5)))
    with sharing(plane):
        wait_for(lambda: [each["metadata"]["name"] for each in reservations(admin)] == ["running"], "the sweep", 15)


@pytest.mark.parametrize("count", [1, 8])
def test_a_reservation_pod_names_its_only_card(plane, tmp_path, count):
    admin, own = plane.admin, b.pod(f"r{count}", None, namespace=RESERVATIONS, schedulerName="none")
    as_installed(plane, "schedule", **SHARING)
    admin.create(own)
    path = f"/api/v1/namespaces/{RESERVATIONS}/serviceaccounts/gpuledger-reservation/token"
    kubeconfig = plane.kubeconfig({"token": admin.call("POST", path, {"spec": {}})["status"]["token"]})
    (tmp_path / "pynvml.py").write_text(NVML.format(count=count))
    env = os.environ | {"PYTHONPATH": str(tmp_path), "POD_NAME": f"r{count}", "POD_NAMESPACE": RESERVATIONS}
    command = [BIN / "gpuledger", "reserve-gpu", "--kubeconfig", kubeconfig]
    with subprocess.Popen(command, env=env, stderr=subprocess.PIPE, text=True) as process:
        said = process.stderr.readline()
        if count == 1:
            process.terminate()
    notes = admin.get(own)["metadata"].get("annotations")
    assert (process.returncode, notes) == ((0, {CARD: "GPU-0"}) if count == 1 else (2, None)), said


@pytest.mark.parametrize("seed", [1, *(pytest.param(seed, marks=pytest.mark.opt_in) for seed in range(2, 8))])
def test_faults_overfill_no_card_and_leave_no_reservation_behind(plane, kubelet, seed):
    """Replies are lost and writes refused throughout, and once the scheduler is killed in the middle of its writes."""
    admin, rng, writes, is_stormy = plane.admin, random.Random(seed), [], [True]
    admin.create(*(gpu_node(f"n{at}", 4) for at in range(3)))
    kill_at = rng.randint(8, 30)

    def meddle(path):
        writes.extend([path] if "/events" not in path else [])
        if len(writes) == kill_at:
            first.process.kill()
        return rng.choice([LOSE_REPLY, 409, *[None] * 14]) if is_stormy else None

    def all_run():
        return all(each["status"]["phase"] == "Running" for each in admin.list("Pod", "ml"))

    with ExitStack() as stack:
        kubeconfig = stack.enter_context(meddling(plane, as_installed(plane, "schedule", **SHARING), meddle))
        with sharing(plane, kubeconfig) as first:
            work = [
                *gang("team", 3, **part(0.3)),
                *pods("whole", 2, 1),
                pod("wide", **part(0.4, gpu_fraction_num_devices="2")),
            ]
            work += [pod(f"p{at}", **part(rng.choice([0.2, 0.5, 0.7]))) for at in range(5)]
            for each in work:
                with suppress(ApiError):
                    admin.create(each)
            first.process.wait(60)
        stack.enter_context(sharing(plane, kubeconfig))
        admin.create(*(each for each in work if not admin.get(each)))
        wait_for(all_run, "every pod to run", 120)
        is_stormy.clear()

        def groups(namespace):
            labels = (each["metadata"].get("labels", {}) for each in admin.list("Pod", namespace))
            return {value for each in labels for key, value in each.items() if key.startswith("runai-gpu-group")}

        wait_for(lambda: groups("ml") == groups(RESERVATIONS), "one reservation for each group")
        assert len(admin.list("Pod", "ml")) == 11
        for each in work:
            admin.delete(each)
        wait_for(lambda: not reservations(admin), "the reservations to be deleted")
