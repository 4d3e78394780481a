"""Each group of a RayCluster may have a topology of its own, as in KAI Scheduler."""

from tests import builders as b
from tests.scheduler.builders import gpu_node, plan, pod


def test_what_the_head_requires_does_not_bind_the_workers():
    template = {"template": b.pod_template({b.GPU: 1})}
    spec = {"headGroupSpec": template, "workerGroupSpecs": [template | {"groupName": "workers", "replicas": 1}]}
    members = [
        pod(
            name,
            1,
            labels={"ray.io/group": group},
            notes={"kai.scheduler/topology-required-placement": level},
            metadata=b.owned_by("RayCluster", "ray"),
        )
        for name, group, level in (("head", "headgroup", "rack"), ("worker", "workers", "zone"))
    ]
    nodes = gpu_node("racked", 1, labels={"rack": "1"}), gpu_node("zoned", 1, labels={"zone": "1"})
    result = plan(*nodes, b.resource("ray.io/v1", "RayCluster", "ray", "ml", spec=spec), *members)
    assert result.bound == {"head": "racked", "worker": "zoned"}
