"""The mutating webhook that prepares a pod to be given a part of a GPU. Its variables cannot be changed later."""

import base64
import secrets
from collections.abc import AsyncIterator
from typing import Any

import msgspec
from aiohttp import web
from msgspec.structs import replace

from gpuledger.catalog import kai
from gpuledger.cluster.decode import convert
from gpuledger.cluster.pods import Pod
from gpuledger.errors import InputError
from gpuledger.runtime.listener import Listener
from gpuledger.runtime.logs import log

PATH = "/mutate"
_MAX_BODY_BYTES = 4 * 2**20
# A volume's name, which ends with the prefix and a suffix, may have 63 characters.
_MAX_STEM_CHARACTERS = 32


class _PodRequest(msgspec.Struct):
    uid: str
    operation: str = ""
    object: dict[str, Any] | None = None


class _PodReview(msgspec.Struct):
    request: _PodRequest


class FractionWebhook:
    def __init__(self, scheduler_name: str, runtime_class: str) -> None:
        self._scheduler_name = scheduler_name
        self._runtime_class = runtime_class

    async def serve(self, listener: Listener) -> AsyncIterator[None]:
        """For an application's `cleanup_ctx`."""
        app = web.Application(client_max_size=_MAX_BODY_BYTES)
        app.router.add_post(PATH, self._handle)
        runner = web.AppRunner(app, access_log=None)
        await runner.setup()
        try:
            await web.TCPSite(runner, listener.host, listener.port, ssl_context=listener.tls).start()
        except OSError as error:
            raise InputError(f"the webhook cannot listen on port {listener.port}: {error.strerror}") from error
        log.info(f"the webhook answers at {PATH} on port {runner.addresses[0][1]}")
        yield
        await runner.cleanup()

    async def _handle(self, http: web.Request) -> web.Response:
        try:
            request = msgspec.json.decode(await http.read(), type=_PodReview).request
            answer = self.answer(request.object) if request.operation == "CREATE" and request.object else {}
        except (ValueError, LookupError, TypeError, AttributeError, RecursionError) as error:
            raise web.HTTPBadRequest(text="This is not an AdmissionReview of a pod.\n") from error
        review = {"apiVersion": "admission.k8s.io/v1", "kind": "AdmissionReview"}
        body = msgspec.json.encode(review | {"response": {"uid": request.uid, "allowed": True} | answer})
        return web.Response(body=body, content_type="application/json")

    def answer(self, data: dict[str, Any]) -> dict[str, Any]:
        """The fields of the response, beside its UID."""
        pod = convert(data, kind="Pod", api_version="v1", place="")
        if not isinstance(pod, Pod) or pod.spec.scheduler_name != self._scheduler_name:
            return {}
        if fault := kai.fault(pod):
            return {"allowed": False, "status": {"code": 422, "reason": "Invalid", "message": fault}}
        if not pod.asks_for_fraction:
            return {}
        return {
            "patchType": "JSONPatch",
            "patch": base64.b64encode(msgspec.json.encode(self._patch(pod, data))).decode(),
        }

    def _patch(self, pod: Pod, data: dict[str, Any]) -> list[dict[str, Any]]:
        """A pod that is a copy of another gets ConfigMaps of its own in place of that one's."""
        metadata, spec, (field, at) = pod.metadata, data["spec"], kai.container_of(pod) or ("containers", 0)
        stem = (metadata.owner_references[0].name if metadata.owner_references else metadata.name).replace(".", "-")
        notes = {**metadata.annotations}
        notes[kai.CONFIG_ANNOTATION] = f"{stem[:_MAX_STEM_CHARACTERS]}-{secrets.token_hex(4)[:7]}-shared-gpu"
        first, second = kai.config_maps(replace(pod, metadata=replace(metadata, annotations=notes)))
        old = kai.config_maps(pod) if kai.CONFIG_ANNOTATION in metadata.annotations else ()
        container, path = spec[field][at], f"/spec/{field}/{at}"
        env = [each for each in container.get("env") or () if each.get("name") not in kai.VARIABLES]
        env = [each for each in env if each.get("valueFrom", {}).get("configMapKeyRef", {}).get("name") not in old]
        env += [_variable(first, key) for key in kai.VARIABLES]
        if all(each.get("name") != kai.MEMORY_LIMIT_VARIABLE for each in env):
            env.append(_variable(first, kai.MEMORY_LIMIT_VARIABLE, optional=True))
        sources = [
            each for each in container.get("envFrom") or () if each.get("configMapRef", {}).get("name") not in old
        ]
        volumes = [each for each in spec.get("volumes") or () if each.get("configMap", {}).get("name") not in old]
        values: dict[str, object] = {
            "/metadata/annotations": notes,
            f"{path}/env": env,
            f"{path}/envFrom": [*sources, {"configMapRef": {"name": second, "optional": False}}],
            "/spec/volumes": [*volumes, {"name": f"{first}-vol", "configMap": {"name": first}}],
        }
        if self._runtime_class and not spec.get("runtimeClassName"):
            values["/spec/runtimeClassName"] = self._runtime_class
        return [{"op": "add", "path": path, "value": value} for path, value in values.items()]


def _variable(config_map: str, key: str, **fields: bool) -> dict[str, Any]:
    return {"name": key, "valueFrom": {"configMapKeyRef": {"name": config_map, "key": key, **fields}}}
