"""The webhook on loopback, before an API server whose watches have shown nothing yet."""

import asyncio
import json
import ssl
import threading
from contextlib import contextmanager

import pytest
import trustme
import urllib3
from prometheus_client import CollectorRegistry

from gpuledger.catalog.catalog import Catalog
from gpuledger.cluster.snapshot import Snapshot
from gpuledger.connect.files import read_bytes
from gpuledger.errors import ClusterError, InputError
from gpuledger.ledger.books import Books
from gpuledger.runtime.listener import Listener
from gpuledger.training.admission import Admission
from gpuledger.training.feasibility import Feasibility
from gpuledger.training.webhook import Webhook
from tests.builders import as_list, nvidia_class, owned_by
from tests.control_plane.processes import free_port
from tests.training.builders import CLAIMS, container, patch, rendered, replicated, runtime, train_job

CA = trustme.CA()
STEER = patch(nodeSelector={"a": "b"})


def decoded(objects):
    return read_bytes(json.dumps(as_list(*objects)).encode(), "test").objects


class Stored:
    def __init__(self, objects):
        self._objects = objects and decoded(objects)

    def read(self, kind, ref):
        if self._objects is None:
            raise ClusterError("it is down")
        return next((each for each in self._objects if isinstance(each, kind) and each.ref == ref), None)


def post(port, body, ca=CA):
    ca.configure_trust(context := ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT))
    with urllib3.PoolManager(ssl_context=context, retries=False) as pool:
        return pool.request("POST", f"https://127.0.0.1:{port}/validate", body=body)


@pytest.fixture
def pem(tmp_path):
    CA.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(path := tmp_path / "tls.pem")
    return path


@contextmanager
def listening(pem, watched=(), stored=()):
    books, port = Books(Snapshot(decoded([nvidia_class(), *watched])), Catalog()), free_port()
    admission = Admission(books.snapshot, Stored(stored), allows_dra=True)
    webhook = Webhook(admission, lambda: Feasibility(books, 0), "ours", CollectorRegistry())
    life = webhook.serve(Listener.parse(f"127.0.0.1:{port}", None, str(pem), None))
    loop = asyncio.new_event_loop()
    loop.run_until_complete(anext(life))
    (thread := threading.Thread(target=loop.run_forever)).start()
    try:
        yield port
    finally:
        loop.call_soon_threadsafe(loop.stop)
        thread.join()
        loop.run_until_complete(anext(life, None))
        loop.close()


@pytest.fixture
def review(pem):
    def ask(new, old=None, *, watched=(), stored=(), **request):
        request = {"uid": "1", "operation": "UPDATE" if old else "CREATE", "object": new, "oldObject": old} | request
        with listening(pem, watched, stored) as port:
            response = post(port, json.dumps({"request": request})).json()["response"]
        assert response.pop("uid") == "1"
        return response

    return ask


def test_what_the_watches_have_not_shown_yet_is_asked_for(review):
    job = train_job(claims={"gpu": "two"}, patches=[patch(containers=[{"name": "side"}])])
    newer = runtime(replicated(containers=[container(), container("side")]))
    assert review(job, stored=[newer, *CLAIMS]) == {"allowed": True}
    assert review(job, watched=[runtime()], stored=[newer, *CLAIMS]) == {"allowed": True}
    status = review(job, stored=[runtime()])["status"]
    assert (status["code"], status["details"]["causes"][0]["field"].endswith("containers[0].name")) == (422, True)


def test_doubt_never_refuses(review):
    for response in (review(train_job(), stored=None), review(train_job() | {"apiVersion": "trainer.kubeflow.org/v2"})):
        assert (response["allowed"], "could not check" in response["warnings"][0]) == (True, True)


def test_a_bad_job_can_be_labelled_suspended_finalized_and_deleted(review):
    bad = train_job(numNode=2)
    assert not review(bad)["allowed"]
    for new, request in [
        (train_job(numNode=2, metadata={"labels": {"a": "b"}}), {}),
        (train_job(numNode=2, spec={"suspend": True}), {}),
        (train_job(numNode=3, metadata={"deletionTimestamp": "2026-03-02T12:00:00Z"}), {}),
        (train_job(numNode=3), {"subResource": "status"}),
        (train_job(numNode=3), {"namespace": "ours"}),
        (None, {"operation": "DELETE"}),
    ]:
        assert review(new, bad, stored=None, **request) == {"allowed": True}


def test_it_holds_a_job_to_torchtunes_rules(review):
    of = runtime(name="torchtune-llama3.2-1b")
    assert review(of) == review(train_job(of="torchtune-llama3.2-1b", command=["tune", "run"]), stored=[of])
    status = review(train_job(nodes=2, of="torchtune-llama3.2-1b", command=["tune", "run"]), stored=[of])["status"]
    assert status["details"]["causes"][0]["field"] == "spec.trainer.numNodes"


@pytest.mark.parametrize(
    "before, after, suspended, active, field",
    [
        ([], [STEER], (True, False), 0, None),
        ([], [STEER], (False, True), 0, None),
        ([], [STEER], (False, False), 0, "spec.runtimePatches"),
        ([], [STEER], (True, True), 1, "spec.runtimePatches"),
        ([STEER], [STEER | {"time": "2026-03-02T12:00:00Z"}], (False, False), 1, None),
        ([patch(serviceAccountName="a")], [patch(serviceAccountName="b")], (True, True), 0, "serviceAccountName"),
    ],
)
def test_when_patches_may_change(review, before, after, suspended, active, field):
    job_set = rendered(runtime(), train_job()) | {
        "status": {"replicatedJobsStatus": [{"name": "node", "active": active}]}
    }
    job_set["metadata"] |= owned_by("TrainJob", "job")
    old, new = (
        train_job(patches=each, spec={"suspend": s}) for each, s in zip((before, after), suspended, strict=True)
    )
    response = review(new, old, stored=[runtime(), job_set])
    assert response["allowed"] == (field is None)
    assert field is None or response["status"]["details"]["causes"][0]["field"].endswith(field)


@pytest.mark.parametrize("body", ["", "{}", '{"request": {"uid": 1}}', b'{"request": {"uid": "\xff"}}', "[" * 5000])
def test_what_is_no_review_is_a_bad_request(pem, body):
    with listening(pem) as port:
        assert post(port, body).status == 400


def test_the_certificate_is_reloaded_and_a_broken_one_is_passed_over(pem):
    with listening(pem) as port:
        pem.write_text("half written")
        assert post(port, "").status == 400
        (renewed := trustme.CA()).issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(pem)
        assert post(port, "", renewed).status == 400
        with pytest.raises(urllib3.exceptions.SSLError):
            post(port, "")
    pem.write_text("no certificate")
    with pytest.raises(InputError, match="--webhook-cert"):
        Listener.parse(":0", None, str(pem), None, "--webhook-cert")
