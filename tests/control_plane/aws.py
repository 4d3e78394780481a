"""moto's server on loopback, with what it lacks: throttling, sold-out groups, and the activities that say so."""

import io
import itertools
import logging
import os
import threading
from contextlib import contextmanager
from datetime import UTC, datetime
from unittest import mock
from urllib.parse import parse_qs

from tests import builders as b
from tests.control_plane.clouds import ZONE, Cloud

REGION, ACCOUNT = "us-east-1", "123456789012"
ENABLED = "k8s.io/cluster-autoscaler/enabled"
TEMPLATE = "k8s.io/cluster-autoscaler/node-template/"
SOLD_OUT = "We currently do not have sufficient capacity in the Availability Zone you requested."
_MAKERS = {b.GPU: "NVIDIA", b.NVIDIA: "NVIDIA", "amd.com/gpu": "AMD", "gpu.amd.com": "AMD"}
_numbers = itertools.count()


def environment(url):
    """With these, boto3 finds nothing but the server: no file, no role, and no instance metadata."""
    own = {"ACCESS_KEY_ID": "testing", "SECRET_ACCESS_KEY": "testing", "EC2_METADATA_DISABLED": "true"}
    own |= {"ENDPOINT_URL": url, "REGION": REGION, "CONFIG_FILE": os.devnull, "SHARED_CREDENTIALS_FILE": os.devnull}
    others = {key: value for key, value in os.environ.items() if not key.startswith(("AWS_", "BOTO"))}
    others = {key: value for key, value in others.items() if not key.lower().endswith("_proxy")}
    return others | {f"AWS_{key}": value for key, value in own.items()} | {"MOTO_EC2_LOAD_DEFAULT_AMIS": "false"}


@contextmanager
def aws(admin=None):
    from werkzeug.serving import make_server

    logging.getLogger("werkzeug").setLevel(logging.ERROR)
    server = make_server("127.0.0.1", 0, lambda *request: cloud.answer(*request), threaded=True)
    with mock.patch.dict(os.environ, environment(f"http://127.0.0.1:{server.port}"), clear=True):
        cloud = AwsCloud(admin)
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            with cloud:
                yield cloud
        finally:
            server.shutdown()


class AwsCloud(Cloud):
    flags = ("--cloud-provider=aws", f"--node-group-auto-discovery=asg:tag={ENABLED}")
    _app = None

    def __init__(self, admin):
        from moto.autoscaling.models import autoscaling_backends
        from moto.server import DomainDispatcherApplication, create_backend_app

        super().__init__(admin)
        AwsCloud._app = AwsCloud._app or DomainDispatcherApplication(create_backend_app)
        self.backend = autoscaling_backends[ACCOUNT][REGION]
        self.backend.autoscaling_groups.clear()
        # The action of every call; by action, the status and code of its next answers; and by group, activities.
        self.calls, self.errors, self.activities = [], {}, {}
        self._clients = {}

    def client(self, service):
        import boto3

        if service not in self._clients:
            self._clients[service] = boto3.client(service, REGION, endpoint_url=os.environ["AWS_ENDPOINT_URL"])
        return self._clients[service]

    def launch_template(self, **data):
        name = f"template-{next(_numbers)}"
        self.client("ec2").create_launch_template(
            LaunchTemplateName=name, LaunchTemplateData={"ImageId": "ami-1", **data}
        )
        return {"LaunchTemplateName": name, "Version": "$Latest"}

    def create(self, name, *, size=0, least=0, most=10, zones="a", tags=None, **source):
        """`source` says where its instances come from."""
        self.client("autoscaling").create_auto_scaling_group(
            **{"AutoScalingGroupName": name, "MinSize": least, "MaxSize": most, "DesiredCapacity": size, **source},
            AvailabilityZones=[REGION + zone for zone in zones],
            Tags=[{"Key": key, "Value": value} for key, value in ({ENABLED: "true"} | (tags or {})).items()],
        )
        group = self.backend.autoscaling_groups[name]
        resize = group.set_desired_capacity

        def within_stock(size):
            resize(min(size, self.stock.get(name, size)))
            group.desired_capacity = size
            if size > len(group.instance_states):
                self.activities[name] = [("Failed", datetime.now(UTC))]

        group.set_desired_capacity = within_stock

    def add_group(self, name, hardware, *, zone="a", **options):
        ((resource, count),) = hardware.units.items() or [(hardware.driver, len(hardware.devices))]
        self.hardware[name] = hardware._replace(labels=hardware.labels | {ZONE: REGION + zone})
        template = self.launch_template(InstanceType=self._instance_type(hardware.cpu, _MAKERS[resource], count))
        tags = {"gpuledger/dra-driver": hardware.driver} if hardware.driver else {}
        self.create(name, LaunchTemplate=template, tags=tags, zones=zone, **options)

    def _instance_type(self, cpu, maker, count):
        """One that is made up, since moto has none with AMD's cards."""
        from moto.ec2.models.instance_types import INSTANCE_TYPES, InstanceType

        name = f"test{cpu}{maker.lower()}.{count}xlarge"
        if name not in INSTANCE_TYPES:
            gpus = {"Gpus": [{"Name": "X1", "Manufacturer": maker, "Count": count}]}
            own = {"InstanceType": name, "VCpuInfo": {"DefaultVCpus": cpu}, "MemoryInfo": {"SizeInMiB": 512 * 1024}}
            INSTANCE_TYPES[name] = INSTANCE_TYPES["p5.48xlarge"] | own | {"GpuInfo": gpus}
            self.backend.ec2_backend.instance_types.append(InstanceType(name))
        return name

    def size(self, name):
        return self.backend.autoscaling_groups[name].desired_capacity

    def instances(self):
        return {
            f"aws:///{each.instance.placement}/{each.instance.id}": name
            for name, group in self.backend.autoscaling_groups.items()
            for each in group.instance_states
        }

    def answer(self, request, start):
        body = request["wsgi.input"].read(int(request.get("CONTENT_LENGTH") or 0))
        request["wsgi.input"] = io.BytesIO(body)
        asked = {key: value for key, (value,) in parse_qs(body.decode()).items()}
        action = asked.get("Action", "")

        def xml(status, text):
            start(f"{status} Answer", [("Content-Type", "text/xml")])
            return [text.encode()]

        with self._lock:
            self.calls.append(action)
            if self.errors.get(action) or self._is_throttled():
                status, code = self.errors[action].pop(0) if self.errors.get(action) else (400, "Throttling")
                error = f"<Error><Code>{code}</Code><Message>As the test wanted</Message></Error>"
                is_ec2 = asked.get("Version") == "2016-11-15"
                return xml(
                    status,
                    f"<Response><Errors>{error}</Errors></Response>"
                    if is_ec2
                    else f"<ErrorResponse>{error}</ErrorResponse>",
                )
            if action == "DescribeScalingActivities":
                members = "".join(
                    f"<member><StatusCode>{status}</StatusCode><StartTime>{at.isoformat()}</StartTime>"
                    f"<Description>Launching a new EC2 instance</Description>"
                    f"<StatusMessage>{SOLD_OUT}</StatusMessage></member>"
                    for status, at in self.activities.get(asked["AutoScalingGroupName"], ())
                )
                result = f"<{action}Result><Activities>{members}</Activities></{action}Result>"
                return xml(200, f"<{action}Response>{result}</{action}Response>")
            return list(AwsCloud._app(request, start))
