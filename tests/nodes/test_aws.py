"""The AWS provider against moto's server."""

import json
import os
from datetime import UTC, datetime

import pytest

from gpuledger.catalog.catalog import Catalog
from gpuledger.cluster.snapshot import Snapshot
from gpuledger.errors import ClusterError
from gpuledger.nodes.provider import RefusedError, TryAgainError
from gpuledger.nodes.providers.choice import ProviderChoice
from gpuledger.policy.node_groups import GroupOptions, node_groups
from tests import builders as b
from tests.control_plane.aws import ENABLED, REGION, SOLD_OUT, TEMPLATE, aws
from tests.control_plane.processes import free_port
from tests.nodes import builders as n
from tests.nodes.test_scale_up import targets

INSTANCE_TYPE = "node.kubernetes.io/instance-type"


@pytest.fixture
def cloud():
    with aws() as running:
        yield running


def provider(*discovery, nodes=(), config=None):
    discovery = [f"asg:tag={each}" for each in discovery or ([] if nodes else [ENABLED])]
    return ProviderChoice("aws", config, discovery, nodes).cloud(GroupOptions(), lambda: 60)


def read(*objects, using=None):
    snapshot = n.books_of(objects).snapshot
    return node_groups(snapshot, Catalog(), n.NOW, of_cloud=(using or provider()).groups(snapshot.nodes))


def amounts(group):
    return {name: each.text for name, each in group.template.node.allocatable.items() if name != "pods"}


def mixed(template, *overrides):
    return {"LaunchTemplate": {"LaunchTemplateSpecification": template, "Overrides": list(overrides)}}


def test_a_template_comes_from_the_instance_type(cloud):
    for name in ("g5g.xlarge", "g6f.large", "inf2.24xlarge", "m5.large"):
        cloud.create(name, LaunchTemplate=cloud.launch_template(InstanceType=name))
    cloud.client("autoscaling").create_launch_configuration(
        LaunchConfigurationName="old", ImageId="ami-1", InstanceType="p5.48xlarge"
    )
    cloud.create("p5", LaunchConfigurationName="old")
    arm, part, neuron, plain, large = read().groups
    assert (amounts(arm), arm.template.node.metadata.labels["kubernetes.io/arch"]) == (
        {"cpu": "4", "memory": "8192Mi", b.GPU: "1"},
        "arm64",
    )
    assert (amounts(part)[b.GPU], amounts(plain)) == ("1", {"cpu": "2", "memory": "8192Mi"})
    assert (amounts(neuron)["aws.amazon.com/neuroncore"], neuron.template.gpus, b.GPU in amounts(neuron)) == (
        "12",
        6,
        False,
    )
    assert large.template.cards == (("nvidia", "NVIDIA H100", 8),)
    labels = large.template.node.metadata.labels
    assert (labels[INSTANCE_TYPE], labels["topology.kubernetes.io/zone"]) == ("p5.48xlarge", f"{REGION}a")


def test_tags_and_the_eks_node_group_add_to_it(cloud):
    eks, role = cloud.client("eks"), "arn:aws:iam::123456789012:role/any"
    eks.create_cluster(name="prod", roleArn=role, resourcesVpcConfig={})
    taints = [{"key": "theirs", "value": "", "effect": "NO_EXECUTE"}]
    eks.create_nodegroup(
        clusterName="prod", nodegroupName="gpus", subnets=[], nodeRole=role, labels={"team": "eks"}, taints=taints
    )
    told = {"label/team": "tag", "label/pool": "a", "taint/gpu": "true:NoSchedule", "taint/bad": "true"}
    told |= {f"resources/{b.GPU}": "32", "resources/bad": "lots", "autoscaling-options/scaledownunneededtime": "1m"}
    tags = {TEMPLATE + key: value for key, value in told.items()} | {
        "eks:cluster-name": "prod",
        "eks:nodegroup-name": "gpus",
    }
    cloud.create("a b/c", LaunchTemplate=cloud.launch_template(InstanceType="p5.48xlarge"), tags=tags)
    found = read()
    (group,) = found.groups
    node = group.template.node
    assert node.metadata.labels.items() >= {"team": "eks", "pool": "a", "eks.amazonaws.com/nodegroup": "gpus"}.items()
    assert list(map(str, node.spec.taints)) == ["gpu=true:NoSchedule", "theirs:NoExecute"]
    assert (amounts(group)[b.GPU], group.template.gpus, group.options.scale_down_unneeded_time) == ("32", 8, 60)
    assert ["bad" in each for each in found.warnings] == [True, True]


def test_with_no_route_to_eks_the_groups_are_still_managed(cloud, monkeypatch):
    monkeypatch.setenv("AWS_ENDPOINT_URL_EKS", f"http://127.0.0.1:{free_port()}")
    monkeypatch.setenv("AWS_MAX_ATTEMPTS", "1")
    for name in "ab":
        tags = {"eks:cluster-name": "prod", "eks:nodegroup-name": name}
        cloud.create(name, LaunchTemplate=cloud.launch_template(InstanceType="p5.48xlarge"), tags=tags)
    found = read()
    assert [each.template.gpus for each in found.groups] == [8, 8]
    assert ["EKS node group are not known: AWS did not answer" in each for each in found.warnings] == [True, True]


def test_a_mixed_group_promises_only_what_all_its_types_have(cloud):
    template = cloud.launch_template(InstanceType="m5.large")
    types = ({"InstanceType": name} for name in ("g5.12xlarge", "g5.2xlarge", "g4dn.4xlarge"))
    cloud.create("a", size=1, MixedInstancesPolicy=mixed(template, *types))
    (provider_id,) = cloud.instances()
    larger = b.node("larger", {"cpu": 48, b.GPU: 4}, providerID=provider_id)
    (group,) = read(larger).groups
    assert (amounts(group), [each.state for each in group.members]) == (
        {"cpu": "8", "memory": "32768Mi", b.GPU: "1"},
        ["ready"],
    )

    needs = {
        "VCpuCount": {"Min": 16},
        "MemoryMiB": {"Min": 4096},
        "AcceleratorCount": {"Min": 2},
        "AcceleratorManufacturers": ["amd"],
    }
    cloud.create("b", MixedInstancesPolicy=mixed(template, {"InstanceRequirements": needs}))
    cloud.create("c", MixedInstancesPolicy=mixed(template, {"InstanceType": "g5.2xlarge", "WeightedCapacity": "4"}))
    found = read()
    assert amounts(found.groups[1]) == {"cpu": "16", "memory": "4096Mi", "amd.com/gpu": "2"}
    assert found.warnings == ["c is left alone: its desired capacity is weighted, and so is no number of nodes"]


def test_groups_are_found_by_all_their_tags_or_by_name_over_several_pages(cloud):
    template = cloud.launch_template(InstanceType="m5.large")
    cloud.create("ours", LaunchTemplate=template, tags={"cluster": "prod"} | dict.fromkeys("abcdef", "1"))
    cloud.create("theirs", LaunchTemplate=template, tags={"cluster": "test"} | dict.fromkeys("abcde", "1"))

    def bounds(using):
        return {group.name: (group.min_size, group.max_size) for group in read(using=using).groups}

    assert bounds(provider(ENABLED, "cluster=prod")) == bounds(provider("a,b,c,d,e,f")) == {"ours": (0, 10)}
    assert bounds(provider("cluster=prod", nodes=["1:3:theirs", "0:99:ours"])) == {"ours": (0, 10), "theirs": (1, 3)}
    assert "no Auto Scaling group of that name" in read(using=provider(nodes=["0:1:absent"])).warnings[0]
    for number in range(100):
        cloud.backend.autoscaling_groups[f"g{number}"] = copy = object.__new__(
            type(first := cloud.backend.autoscaling_groups["ours"])
        )
        vars(copy).update(vars(first), name=f"g{number}")
    cloud.calls.clear()
    assert len(provider().groups({})) == 102
    assert cloud.calls == ["DescribeAutoScalingGroups"] * 2 + [
        "DescribeLaunchTemplateVersions",
        "DescribeInstanceTypes",
    ]


def test_a_failed_launch_is_seen_and_cancelled_but_not_while_another_is_under_way(cloud):
    cloud.add_group("a", n.plugin())
    cloud.stock["a"], using = 1, provider()
    using.increase(read(using=using).groups[0], 3)
    (group,) = read(using=using).groups
    assert (group.unfilled, group.object.status.launch_failure.message) == (2, SOLD_OUT)
    cloud.activities["a"].append(("InProgress", datetime.now(UTC)))
    assert read(using=using).groups[0].object.status.launch_failure is None
    for replicas, activities in ((2, cloud.activities), (3, {})):
        cloud.activities = activities
        with pytest.raises(TryAgainError, match="launching"):
            using.cancel(group, replicas)
    using.cancel(group, 2)
    assert (cloud.size("a"), len(cloud.instances())) == (1, 1)
    with pytest.raises(TryAgainError, match="has changed"):
        using.increase(group, 1)


@pytest.mark.parametrize(
    ("status", "code", "error"),
    [(400, "Throttling", TryAgainError), (403, "AccessDenied", RefusedError), (500, "InternalFailure", ClusterError)],
)
def test_a_write_is_sent_once(cloud, status, code, error):
    cloud.add_group("a", n.plugin(), size=1)
    (group,), action = read().groups, "TerminateInstanceInAutoScalingGroup"
    cloud.errors[action] = [(status, code)]
    with pytest.raises(ClusterError, match=code) as caught:
        provider().delete(group, [group.members[0].instance], {})
    assert (caught.type, cloud.calls.count(action), cloud.size("a")) == (error, 1, 1)


def test_a_throttled_read_is_repeated_and_one_that_fails_leaves_a_gap(cloud, monkeypatch):
    monkeypatch.setattr("botocore.endpoint.time.sleep", lambda _: None)
    cloud.add_group("a", n.plugin())
    using, action = provider(), "DescribeAutoScalingGroups"
    cloud.errors[action] = [(400, "Throttling")] * 2
    assert using.read({}).cloud.gaps == []
    cloud.errors[action] = [(403, "AccessDenied")]
    stale = using.read({}).cloud
    assert isinstance(stale, Snapshot) and (len(list(stale.objects())), "AccessDenied" in stale.gaps[0].message) == (
        1,
        True,
    )


def test_files_are_planned_with_the_clouds_groups(cloud, plan, save, monkeypatch):
    cloud.add_group("a", n.dra(count=2))
    url = os.environ["AWS_ENDPOINT_URL"]
    sections = (
        f'[ServiceOverride "{each}"]\n  Service={each}\n  Region={REGION}\n  URL={url}\n'
        for each in ("ec2", "autoscaling")
    )
    config = save("[Global]\n  Zone=any\n" + "".join(sections), "cloud.conf")
    monkeypatch.setenv("AWS_ENDPOINT_URL", "http://127.0.0.1:1")
    asking = b.nvidia_class(), b.template("t", b.ask(1)), *n.many(3, templates=["t"]), *n.fleet("other", n.dra())
    found = plan(*asking, flags=[*cloud.flags, f"--cloud-config={config}", "--v=4", "--stderrthreshold=info"])
    assert (targets(found), found["groups"][0]["kind"]) == ({"a": 2}, "CloudGroup"), json.dumps(found)
