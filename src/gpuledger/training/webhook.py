"""The validating webhook's listener. Whatever goes wrong here, the object is let in for the controller to check."""

import asyncio
import time
from collections.abc import AsyncIterator, Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import Any

import msgspec
from aiohttp import web
from prometheus_client import CollectorRegistry, Counter, Histogram

from gpuledger.cluster.decode import convert
from gpuledger.cluster.trainjobs import GROUP, Runtime, TrainJob
from gpuledger.errors import GpuledgerError, InputError
from gpuledger.runtime.listener import Listener
from gpuledger.runtime.logs import log
from gpuledger.training.admission import Admission
from gpuledger.training.feasibility import Feasibility
from gpuledger.workloads.json_types import Json
from gpuledger.workloads.train_specs import InvalidError

PATH = "/validate"
# Together within the five seconds that the API server is told to wait.
_REVIEW_SECONDS, _FEASIBILITY_SECONDS = 3, 1
# An update holds two objects, each of up to 3 MiB.
_MAX_BODY_BYTES = 7 * 2**20
_MAX_WARNINGS, _MAX_WARNING_CHARACTERS, _MAX_CAUSES = 8, 500, 20
_BUCKETS = (0.0025, 0.005, 0.01, 0.02, 0.05, 0.25, 1, 4)


class _AdmissionRequest(msgspec.Struct, rename="camel"):
    uid: str
    operation: str = ""
    namespace: str = ""
    sub_resource: str = ""
    object: Json | None = None
    old_object: Json | None = None


class _Review(msgspec.Struct):
    request: _AdmissionRequest


class Webhook:
    def __init__(
        self,
        admission: Admission,
        feasibility: Callable[[], Feasibility],
        own_namespace: str,
        metrics: CollectorRegistry,
    ) -> None:
        self._admission = admission
        self._feasibility = feasibility
        self._own_namespace = own_namespace
        self._reviewers = ThreadPoolExecutor(8, "review")
        # Apart, so that a long search delays only warnings.
        self._checker = ThreadPoolExecutor(1, "feasibility")
        self._answers = Counter("gpuledger_train_admissions", "The webhook's answers.", ["answer"], registry=metrics)
        self._seconds = Histogram(
            "gpuledger_train_admission_seconds", "How long they take.", buckets=_BUCKETS, registry=metrics
        )

    async def serve(self, listener: Listener) -> AsyncIterator[None]:
        """For an application's `cleanup_ctx`."""
        app = web.Application(client_max_size=_MAX_BODY_BYTES)
        app.router.add_post(PATH, self._handle)
        runner = web.AppRunner(app, access_log=None, shutdown_timeout=_REVIEW_SECONDS + _FEASIBILITY_SECONDS)
        await runner.setup()
        try:
            await web.TCPSite(runner, listener.host, listener.port, ssl_context=listener.tls).start()
        except OSError as error:
            raise InputError(
                f"the webhook cannot listen on {listener.host}:{listener.port}: {error.strerror}"
            ) from error
        log.info(f"the webhook answers at {PATH} on port {runner.addresses[0][1]}")
        yield
        await runner.cleanup()

    async def _handle(self, http: web.Request) -> web.Response:
        start = time.perf_counter()
        try:
            request = msgspec.json.decode(await http.read(), type=_Review).request
        except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
            raise web.HTTPBadRequest(text="This is not an AdmissionReview.\n") from error
        answer, response = await self._answer(request)
        review = {"apiVersion": "admission.k8s.io/v1", "kind": "AdmissionReview"}
        body = msgspec.json.encode(review | {"response": {"uid": request.uid, "allowed": True} | response})
        self._answers.labels(answer).inc()
        self._seconds.observe(time.perf_counter() - start)
        return web.Response(body=body, content_type="application/json")

    async def _answer(self, request: _AdmissionRequest) -> tuple[str, Json]:
        is_ours = bool(self._own_namespace) and request.namespace == self._own_namespace
        if is_ours or request.sub_resource or request.operation not in ("CREATE", "UPDATE"):
            return "allowed", {}
        run = asyncio.get_running_loop().run_in_executor
        try:
            if (new := _decoded(request.object)) is None:
                raise InputError("it is not a TrainJob or a runtime that can be read")
            review = run(self._reviewers, self._admission.review, new, _decoded(request.old_object))
            accepted = await asyncio.wait_for(review, _REVIEW_SECONDS)
            warnings = list(accepted.warnings)
            with suppress(TimeoutError):
                if accepted.ahead:
                    ahead = run(self._checker, self._feasibility().warnings, *accepted.ahead)
                    warnings += await asyncio.wait_for(ahead, _FEASIBILITY_SECONDS)
        except InvalidError as error:
            return "refused", {"allowed": False, "status": _refusal(request.object or {}, error)}
        except Exception as error:
            is_expected = isinstance(error, GpuledgerError | TimeoutError)
            log.error(f"an object was let in unchecked: {error!r}", exc_info=not is_expected)
            return "unchecked", {"warnings": ["gpuledger could not check this now; its controller will"]}
        lines = [_one_line(each) for each in dict.fromkeys(warnings)][:_MAX_WARNINGS]
        return ("warned", {"warnings": lines}) if lines else ("allowed", {})


def _decoded(data: Json | None) -> TrainJob | Runtime | None:
    found = data and convert(data, kind=data.get("kind", ""), api_version=data.get("apiVersion", ""), place="")
    return found if isinstance(found, TrainJob | Runtime) else None


def _refusal(obj: Json, error: InvalidError) -> dict[str, Any]:
    problems = error.problems[:_MAX_CAUSES]
    causes = [
        {"reason": "FieldValueInvalid", "field": each.field, "message": _one_line(each.message)} for each in problems
    ]
    details = {"group": GROUP, "kind": obj["kind"], "name": obj["metadata"].get("name", ""), "causes": causes}
    message = "; ".join(f"{each['field']}: {each['message']}" for each in causes)
    return {"code": 422, "reason": "Invalid", "message": message, "details": details}


def _one_line(text: str) -> str:
    """A warning travels in a header, and the API server drops one that has a control character."""
    return "".join(char if char.isprintable() else " " for char in text[:_MAX_WARNING_CHARACTERS])
