"""Calls to AWS through boto3, with errors that say what became of a write."""

import configparser
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import boto3
from botocore.config import Config
from botocore.exceptions import BotoCoreError, ClientError

from gpuledger.connect.files import display_name, read_text
from gpuledger.errors import ClusterError, InputError
from gpuledger.nodes.provider import RefusedError, TryAgainError

_PASSING_CODES = (
    *("Throttling", "ThrottlingException", "RequestLimitExceeded", "TooManyRequestsException"),
    *("ScalingActivityInProgress", "ResourceContention"),
)
_CONNECT_SECONDS, _READ_SECONDS, _WRITE_SECONDS = 5, 30, 10


class UnreachableError(ClusterError):
    """No answer came."""


class AwsClient:
    def __init__(self, cloud_config: str | None, permit: Callable[[], float]) -> None:
        """Region, credentials and endpoints are found as boto3 finds them. `permit` is asked before every write."""
        try:
            self._session = boto3.Session(region_name=os.environ.get("AWS_REGION") or None)
            self.region: str = self._session.region_name or ""
        except BotoCoreError as error:
            raise InputError(f"AWS: {error}") from error
        if not self.region:
            raise InputError("--cloud-provider=aws needs a region; set AWS_REGION")
        self._endpoints = _endpoints(cloud_config, self.region) if cloud_config else {}
        self._permit = permit
        self._clients: dict[tuple[str, bool], Any] = {}

    def get(self, service: str, action: str, **parameters: object) -> dict[str, Any]:
        """boto3 repeats a read that is throttled, with growing pauses."""
        with _translated(action):
            answer: dict[str, Any] = getattr(self._client(service), action)(**parameters)
        return answer

    def list(self, service: str, action: str, key: str, **parameters: object) -> list[dict[str, Any]]:
        with _translated(action):
            return [
                each
                for page in self._client(service).get_paginator(action).paginate(**parameters)
                for each in page[key]
            ]

    def write(self, action: str, **parameters: object) -> None:
        with _translated(action):
            client = self._client("autoscaling", writes=True)
            self._permit()
            getattr(client, action)(**parameters)

    def _client(self, service: str, *, writes: bool = False) -> Any:
        if (service, writes) not in self._clients:
            config = Config(
                connect_timeout=_CONNECT_SECONDS,
                read_timeout=_WRITE_SECONDS if writes else _READ_SECONDS,
                # To terminate an instance twice could lower the size twice.
                retries={"mode": "standard"} | ({"total_max_attempts": 1} if writes else {}),
                user_agent_extra="gpuledger",
            )
            try:
                made = self._session.client(service, endpoint_url=self._endpoints.get(service), config=config)
            except ValueError as error:
                raise InputError(f"AWS: {error}") from error
            self._clients[service, writes] = made
        return self._clients[service, writes]


@contextmanager
def _translated(action: str) -> Iterator[None]:
    name = action.title().replace("_", "")
    try:
        yield
    except ClientError as error:
        told, status = error.response.get("Error", {}), error.response.get("ResponseMetadata", {}).get("HTTPStatusCode")
        message = f"AWS answered {name} with {told.get('Code')}: {' '.join(str(told.get('Message')).split())[:300]}"
        if told.get("Code") in _PASSING_CODES or status == 429:
            raise TryAgainError(message) from error
        raise (RefusedError if status and status < 500 else ClusterError)(message) from error
    except BotoCoreError as error:
        raise UnreachableError(f"AWS did not answer {name}: {error}") from error


def _endpoints(path: str, region: str) -> dict[str, str]:
    """By service, from the `ServiceOverride` sections of Cluster Autoscaler's file."""
    parser = configparser.ConfigParser(interpolation=None, inline_comment_prefixes=(";", "#"))
    try:
        parser.read_string("\n".join(line.strip() for line in read_text(path).splitlines()))
    except configparser.Error as error:
        cause = str(error).splitlines()[0]
        raise InputError(f"{display_name(path)}: it is not AWS's cloud configuration: {cause}") from error
    found = {}
    for name in (name for name in parser.sections() if name.lower().startswith("serviceoverride")):
        service, its_region, url = (parser[name].get(key, "").strip('" ') for key in ("service", "region", "url"))
        if not (service and its_region and url):
            raise InputError(f"{display_name(path)}: [{name}] needs Service, Region and URL")
        if its_region == region:
            found[service] = url
    return found
