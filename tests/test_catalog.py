"""What each vendor's resources, labels and devices stand for."""

import json
from fractions import Fraction as F

import pytest

from gpuledger import InputError
from tests import builders as b
from tests.builders import GPU, PCI, books, codes, device, held, ledger, node, nvidia_labels, pod, resource_slice, user

GKE = "cloud.google.com/gke-"
KARPENTER = "karpenter.k8s.aws/instance-gpu-"
SHARED = f"{GPU}.shared"
AMD = "amd.com/gpu"
I915 = "gpu.intel.com/i915"
MI300X = {"amd.com/gpu.product-name": "AMD_Instinct_MI300X_OAM"}
MODE = "amd.com/gpu.compute-memory-partition"

# name: (units, labels, cards, share of one unit of the first resource, exact)
PLUGIN_NODES = {
    "no labels": ({GPU: 4}, {}, 4, 1, False),
    "whole": ({GPU: 8}, nvidia_labels(count=8, replicas=1), 8, 1, True),
    "one card lost": ({GPU: 7}, nvidia_labels(count=8, replicas=1), 8, 1, True),
    "time-sliced": ({GPU: 16}, nvidia_labels("Tesla-T4-SHARED", count=4, replicas=4), 4, F(1, 4), True),
    "mps": ({GPU: 10}, nvidia_labels(count=1, replicas=10, sharing_strategy="mps"), 1, F(1, 10), True),
    "renamed": ({SHARED: 8, GPU: 0}, nvidia_labels(count=2, replicas=4), 2, F(1, 4), True),
    "renamed, some cards only": ({SHARED: 8, GPU: 2}, nvidia_labels(count=4, replicas=4), 4, F(1, 4), True),
    "replicas label too low": ({SHARED: 50}, nvidia_labels(count=1, replicas=1), 1, F(1, 50), True),
    "replicas label too low, not renamed": ({GPU: 50}, nvidia_labels(count=1, replicas=1), 1, F(1, 50), False),
    "replicas label not applied yet": ({GPU: 4}, nvidia_labels(count=4, replicas=4), 4, 1, True),
    "labels describe one of two types": ({GPU: 3}, nvidia_labels(count=2, replicas=1), 3, 1, False),
    "garbled labels": ({GPU: 2}, nvidia_labels(count="-1", replicas="many"), 2, 1, False),
    "mig single": ({GPU: 14}, nvidia_labels("A100-SXM4-40GB-MIG-1g.5gb", count=14), 2, F(1, 7), False),
    "mig single 3g": ({GPU: 16}, nvidia_labels("A100-SXM4-40GB-MIG-3g.20gb", count=16), 8, F(3, 7), False),
    "mig single, big 1g": ({GPU: 32}, nvidia_labels("A100-SXM4-40GB-MIG-1g.10gb", count=32), 8, F(1, 7), False),
    "mig single on A30": ({GPU: 8}, nvidia_labels("NVIDIA-A30-MIG-1g.6gb", count=8), 2, F(1, 4), False),
    "mig single, time-sliced": (
        {SHARED: 128},
        nvidia_labels("NVIDIA-A100-SXM4-40GB-MIG-1g.10gb", count=32, replicas=4),
        *(8, F(1, 28), False),
    ),
    "strategy single, no mig": ({GPU: 2}, nvidia_labels(count=2) | {"nvidia.com/mig.strategy": "single"}, 2, 1, True),
    "mig mixed": ({"nvidia.com/mig-3g.40gb": 2, GPU: 3}, nvidia_labels(count=4, replicas=1), 4, F(3, 7), True),
    "mig mixed, all cards": ({"nvidia.com/mig-1g.10gb.me": 2}, nvidia_labels(count=2, replicas=0), 2, F(1, 7), True),
    "mig mixed, time-sliced": (
        {"nvidia.com/mig-1g.10gb.shared": 14},
        nvidia_labels(count=1) | {"nvidia.com/mig-1g.10gb.count": 7},
        *(1, F(1, 14), True),
    ),
    "whole and sliced beside mig": ({GPU: 8, "nvidia.com/mig-7g.80gb": 2}, nvidia_labels(count=4, replicas=4), 4, F(1, 4), True),
    "as many replicas as cards could be, beside mig": ({GPU: 2, "nvidia.com/mig-3g.40gb": 3}, nvidia_labels(count=4, replicas=2), 4, F(1, 2), True),
    "gke mig with the operator's labels": ({GPU: 14}, nvidia_labels(count=2) | {f"{GKE}gpu-partition-size": "1g.10gb"}, 2, F(1, 7), True),
    "two plugins on the same cards": ({"volcano.sh/vgpu-number": 20, GPU: 2}, nvidia_labels(count=2), 2, 1, True),
    "amd mixed naming, one card lost": ({"amd.com/cpx_nps4": 56}, {"beta.amd.com/gpu.device-id.74a1": 8}, 8, F(1, 8), True),
    "mig with no labels": ({"nvidia.com/mig-2g.10gb": 6}, {}, 2, F(2, 7), False),
    "vgpu guest": ({GPU: 1}, nvidia_labels("GRID-A100-4C", count=1), 1, 1, False),
    "gke time-sharing": ({GPU: 6}, {f"{GKE}max-shared-clients-per-gpu": 3}, 2, F(1, 3), True),
    "gke mig and time-sharing": (
        {GPU: 28},
        {f"{GKE}accelerator": "nvidia-tesla-a100", f"{GKE}gpu-partition-size": "1g.5gb", f"{GKE}max-shared-clients-per-gpu": 2},
        *(2, F(1, 14), False),
    ),
    "karpenter": ({GPU: 40}, {f"{KARPENTER}count": 4, f"{KARPENTER}manufacturer": "nvidia"}, 4, F(1, 10), True),
    "aks": ({GPU: 2}, {"karpenter.azure.com/sku-gpu-count": 2}, 2, 1, True),
    "volcano": ({"volcano.sh/vgpu-number": 20, "volcano.sh/vgpu-memory": 9000}, nvidia_labels(count=2), 2, 1, True),
    "amd": ({AMD: 8}, MI300X, 8, 1, False),
    "amd counted": ({AMD: 8}, {"beta.amd.com/gpu.device-id.74a1": 8}, 8, 1, True),
    "amd cpx": ({AMD: 64}, MI300X | {MODE: "cpx_nps4"}, 8, F(1, 8), True),
    "amd cpx, labels count partitions": ({AMD: 64}, {MODE: "cpx_nps4", "beta.amd.com/gpu.device-id.74a1": 64}, 8, F(1, 8), True),
    "amd mixed naming": ({"amd.com/cpx_nps4": 40, "amd.com/spx_nps1": 3}, MI300X, 8, F(1, 8), True),
    "intel": ({"gpu.intel.com/xe": 2, "gpu.intel.com/xe_monitoring": 1, "npu.intel.com/accel": 1}, {}, 2, 1, False),
    "intel shared": ({I915: 20}, {"gpu.intel.com/device-id.0380-56c0.count": 2}, 2, F(1, 10), True),
    "gaudi": ({"habana.ai/gaudi": 8}, {}, 8, 1, False),
    "neuron cores": ({"aws.amazon.com/neuroncore": 32, "aws.amazon.com/neuron": 16, "vpc.amazonaws.com/efa": 8}, {}, 16, F(1, 2), True),
    "tpu": ({"google.com/tpu": 4}, {f"{GKE}tpu-accelerator": "tpu-v5p-slice", f"{GKE}accelerator-count": 4}, 4, 1, True),
}  # fmt: skip


@pytest.mark.parametrize("units, labels, cards, share, exact", PLUGIN_NODES.values(), ids=PLUGIN_NODES)
def test_plugin_units(units, labels, cards, share, exact):
    result = ledger(node(units=units, labels=labels), pod("p", limits={next(iter(units)): 1})).report(by="node")
    (row,) = result.rows
    assert (row.gpus, row.allocated, row.exact) == (cards, share, exact)
    assert result.findings == []


@pytest.mark.parametrize("units", [{SHARED: 4}, {"nvidia.com/mig-7g.80gb": 1}])
def test_a_name_that_the_plugin_has_given_up_adds_no_cards(units):
    assert books(node(units={GPU: 1, **units}, healthy={GPU: 0}, labels=nvidia_labels(count=1))) == (1, 0, 1, 0, 0)


def test_neuron_chips_and_cores_are_the_same_hardware():
    chips, cores = "aws.amazon.com/neuron", "aws.amazon.com/neuroncore"
    cluster = (node(units={chips: 4, cores: 8}), pod("a", limits={chips: 1}), pod("b", limits={cores: 3}))
    assert books(*cluster) == (4, 2.5, 1.5, 0, 0)


@pytest.mark.parametrize(
    "resource, labels, driver, attributes, model",
    [
        (GPU, nvidia_labels("NVIDIA-A100-SXM4-80GB-MIG-7g.80gb-SHARED"), b.NVIDIA, {"productName": "NVIDIA A100-SXM4-80GB"}, "NVIDIA A100 SXM4 80GB"),
        (GPU, nvidia_labels("Tesla-T4-SHARED"), b.NVIDIA, {"productName": "Tesla T4"}, "NVIDIA Tesla T4"),
        (GPU, {f"{GKE}accelerator": "nvidia-tesla-t4"}, b.NVIDIA, {"productName": "Tesla T4"}, "NVIDIA Tesla T4"),
        (GPU, {f"{GKE}accelerator": "nvidia-h100-80gb"}, b.NVIDIA, {"productName": b.H100}, b.H100),
        (GPU, {f"{KARPENTER}name": "l40s"}, b.NVIDIA, {"productName": "NVIDIA L40S"}, "NVIDIA L40S"),
        (GPU, {f"{KARPENTER}name": "a100", f"{KARPENTER}memory": 40960}, b.NVIDIA, {"productName": b.A100}, "NVIDIA A100 SXM4 40GB"),
        (GPU, {"k8s.amazonaws.com/accelerator": "nvidia-a10g"}, b.NVIDIA, {"productName": "NVIDIA A10G"}, "NVIDIA A10G"),
        (AMD, MI300X, "gpu.amd.com", {"productName": "AMD_Instinct_MI300X_OAM"}, "AMD Instinct MI300X OAM"),
        (I915, {"gpu.intel.com/product": "Max_1550"}, "gpu.intel.com", {"model": "Max 1550"}, "Intel Max 1550"),
        (I915, {"gpu.intel.com/device-id.0300-e211.count": 1}, "gpu.intel.com", {"model": "Unknown", "pciId": "0xe211"}, "Intel GPU 0xe211"),
        ("aws.amazon.com/neuron", {"node.kubernetes.io/instance-type": "trn2.48xlarge"}, "neuron.aws.com", {"instanceType": "trn2.48xlarge"}, "AWS Trainium2"),
        ("google.com/tpu", {f"{GKE}tpu-accelerator": "tpu-v6e-slice"}, "tpu.google.com", {"tpuGen": "v6e"}, "Google TPU v6e"),
    ],
)  # fmt: skip
def test_a_card_has_one_name_from_a_label_or_a_slice(resource, labels, driver, attributes, model):
    cluster = (node("a", {resource: 1}, labels), resource_slice("b", [device("d", attributes)], driver=driver))
    assert [(row.name, row.gpus) for row in ledger(*cluster).report().rows] == [(model, 2)]


def partition(at, profile, **parent):
    return device(f"d{at}", {"type": "amdgpu-partition", "partitionProfile": profile, "deviceID": "0x74a1", **parent})


def mode(name, count):
    partitions = {"value": str(count), "requestPolicy": {"default": "1"}}
    return device(name, {"gpuIndex": 0}, {"partitions": partitions}, shared=True, counters={"mutex": {"mode": 1}})


# name: (driver, devices, counter sets, what is held, cards, allocated, free)
SLICES = {
    "amd, early": ("gpu.amd.com", [partition(n, "dpx_nps1", parentPciAddr=f"0003:00:0{n // 2}.0") for n in range(4)], None, "d0", 2, F(1, 2), F(3, 2)),
    "amd, later": ("gpu.amd.com", [partition(n, "cpx_nps4", **{PCI: f"0000:0{n // 8}:00.0"}) for n in range(16)], None, "d0", 2, F(1, 8), F(15, 8)),
    "amd, no profile": ("gpu.amd.com", [partition(n, "", **{PCI: "0000:01:00.0"}) for n in range(4)], None, "d0", 1, F(1, 4), F(3, 4)),
    "amd, no parent": ("gpu.amd.com", [partition(n, "dpx_nps1") for n in range(4)], None, "d0", 2, F(1, 2), F(3, 2)),
    "amd, one entry per mode": ("gpu.amd.com", [mode("spx", 1), mode("cpx", 8)], {"mutex": {"mode": 1}}, b.share("cpx", partitions=2), 1, F(1, 4), F(3, 4)),
    "gaudi, one ill": ("gaudi.intel.com", [device(f"d{n}", {"model": "Gaudi2", "healthy": n < 2}) for n in range(3)], None, "d0", 3, 1, 1),
    "intel, one ill": ("gpu.intel.com", [device("d0", {"health": "Healthy"}), device("d1", {"health": "Unhealthy"})], None, "d0", 2, 1, 0),
    "neuron": ("neuron.aws.com", [device("d0", {"resourceType": "neuron_device"}), device("u", {"resourceType": "neuron_node"})], None, "d0", 1, 1, 0),
    "tpu chips share a uuid": ("tpu.google.com", [device(f"d{n}", {"uuid": "same"}) for n in range(4)], None, "d0", 4, 1, 3),
    "example": ("gpu.example.com", [device(f"d{n}", {"uuid": f"u{n}"}) for n in range(8)], None, "d0", 8, 1, 7),
    "example partitions": (
        "gpu.example.com",
        [device("full", counters={"s": {"memory": 80}}), *(device(f"d{n}", counters={"s": {"memory": 20}}) for n in range(4))],
        *({"s": {"memory": 80}}, "d0", 1, F(1, 4), F(3, 4)),
    ),
    "qualified attribute names": (b.NVIDIA, [device("d0", {f"{b.NVIDIA}/type": "mig", f"{b.NVIDIA}/profile": "2g.10gb"})], None, "d0", 1, F(2, 7), 0),
}  # fmt: skip


@pytest.mark.parametrize("driver, devices, counters, taken, cards, allocated, free", SLICES.values(), ids=SLICES)
def test_dra_devices(driver, devices, counters, taken, cards, allocated, free):
    cluster = (resource_slice("n1", devices, driver=driver, counters=counters), *user("p", taken, driver=driver))
    assert books(*cluster)[:3] == (cards, allocated, free)


def test_virtual_cards_are_not_exact():
    slices = [resource_slice("a", [b.gpu(0, attributes={"brand": "NvidiaVCS"})])]
    slices += [resource_slice("b", [device("vf", {"type": "vf"})], driver="gpu.intel.com")]
    assert [(row.gpus, row.exact) for row in ledger(*slices).report(by="node").rows] == [(1, False), (1, False)]


class TestHami:
    CARDS = (
        json.dumps(
            [{"id": f"GPU-{n}", "count": 10, "devmem": 24000, "type": "NVIDIA-NVIDIA L4", "health": True} for n in "ab"]
        ),
        "GPU-a,10,24000,100,NVIDIA-NVIDIA L4,0,true:GPU-b,10,24000,100,NVIDIA-NVIDIA L4,0,true:",
    )

    def node(self, cards=CARDS[0]):
        return node(units={GPU: 20}, annotations={"hami.io/node-nvidia-register": cards})

    def pod(self, name, given):
        return pod(name, limits={GPU: 1}, metadata={"annotations": {"hami.io/vgpu-devices-allocated": given}})

    @pytest.mark.parametrize("cards", CARDS)
    def test_shares_are_fractions_of_named_cards(self, cards):
        cluster = (self.node(cards), self.pod("a", "GPU-a,NVIDIA,6000,0:;"), self.pod("b", "GPU-a,NVIDIA,12000,30:;"))
        (row,) = ledger(*cluster).report().rows
        assert (row.name, row.gpus, row.largest_free_block) == ("NVIDIA L4", 2, 1)
        assert held(*cluster) == {"ml/a": F(1, 4), "ml/b": F(1, 2)}
        assert ledger(*cluster).who("n1", "GPU-b").holders == []

    def test_a_pod_with_no_record_holds_what_it_asks_for(self):
        assert books(self.node(), pod("p", limits={GPU: 1})) == (2, 1, 1, 0, 0)

    @pytest.mark.parametrize(
        "asked, pending", [({}, 1), ({f"{GPU}mem": 6000}, F(1, 4)), ({f"{GPU}mem-percentage": 50}, F(1, 2))]
    )
    def test_pending(self, asked, pending):
        assert ledger(self.node(), pod("p", None, {GPU: 1, **asked})).report().totals.pending == pending

    def test_the_kubelet_may_know_better_than_the_annotation(self):
        ill = self.node()
        ill["status"]["allocatable"][GPU] = "10"
        assert books(ill) == (2, 0, 1, 1, 0)

    def test_a_garbled_annotation_leaves_the_count_inexact(self):
        assert not ledger(self.node("[{")).report().rows[0].exact


class TestCatalogFile:
    ACME = """
        version: 1
        vendors:
          - name: Acme
            model: X1
            countLabel: acme.example/cards
            resources: [acme.example/npu]
            drivers:
              - {name: npu.acme.example, match: {kind: npu}, cardAttribute: board}
    """

    def test_it_adds_a_vendor(self):
        halves = [device(f"d{n}", {"kind": "npu", "board": n // 2}) for n in range(4)]
        cluster = (
            node("a", {"acme.example/npu": 8}, {"acme.example/cards": 2}),
            resource_slice("n1", [*halves, device("link", {"kind": "fabric"})], driver="npu.acme.example"),
            *user("p", "d0", driver="npu.acme.example"),
        )
        (row,) = ledger(*cluster, catalog=self.ACME).report().rows
        assert (row.name, row.vendor, row.gpus, row.allocated) == ("Acme X1", "acme", 4, 0.5)

    def test_it_says_what_the_cluster_does_not(self):
        catalog = f"version: 1\nnodes: [{{selector: pool=media, resource: {I915}, unitsPerCard: 10, model: Arc A770}}]"
        rows = ledger(node("a", {I915: 20}, {"pool": "media"}), node("b", {I915: 3}), catalog=catalog).report().rows
        assert [(row.name, row.gpus, row.exact) for row in rows] == [
            ("Intel (unknown model)", 3, False),
            ("Intel Arc A770", 2, True),
        ]

    def test_it_ignores_drivers_and_resources(self):
        catalog = f"version: 1\nignore: {{drivers: [fpga.example], resources: [{I915}]}}"
        cluster = (
            node(units={I915: 1}, labels={"gpu.intel.com/product": "X"}),
            resource_slice("n1", [device("d")], driver="fpga.example"),
        )
        assert books(*cluster, catalog=catalog)[0] == 0
        assert codes(*cluster, catalog=catalog) == []

    @pytest.mark.parametrize(
        "text, cause",
        [
            ("vendors: []", "version: 1"),
            ("version: 2", "version 2 is not"),
            ("version: 1\nnodes: [{resource: amd.com/gpu, unitPerCard: 2}]", r"unknown field nodes\[0\].unitPerCard"),
            ("version: 1\nnodes: [{resource: amd.com/gpu, unitsPerCard: 0}]", r"nodes\[0\].unitsPerCard"),
            ("version: 1\nnodes: [{resource: amd.com/gpus}]", "no vendor has amd.com/gpus"),
            ("version: 1\nnodes: [{resource: amd.com/gpu, selector: 'a b'}]", "not a label selector"),
            ("version: 1\nvendors: [{name: a}]", "needs resources or drivers"),
            ("version: [", "line 2"),
        ],
    )
    def test_a_mistake_is_named(self, text, cause):
        with pytest.raises(InputError, match=f"catalog.yaml: .*{cause}"):
            ledger(node(), catalog=text)


MIG_GEOMETRY = [
    # product, profile, instances on one card
    *[("A100-SXM4-40GB", "1g.5gb", 7), ("A100-SXM4-40GB", "1g.10gb", 4), ("A100-SXM4-80GB", "1g.10gb", 7)],
    *[("H100-80GB-HBM3", "1g.20gb", 4), ("H100-PCIe", "1g.10gb", 7), ("H100-PCIe", "1g.20gb", 4), ("H100-PCIe", "3g.40gb", 2)],
    *[("H100-NVL", "1g.12gb", 7), ("H100-NVL", "1g.24gb", 4), ("H100-NVL", "2g.24gb", 3), ("H20", "1g.24gb", 4)],
    *[("H200", "1g.18gb", 7), ("H200-NVL", "1g.35gb", 4), ("GH200-480GB", "1g.12gb", 7), ("GH200-480GB", "1g.24gb", 4)],
    *[("GH200-144G-HBM3e", "1g.36gb", 4), ("B200", "1g.23gb", 7), ("B200", "1g.45gb", 4), ("GB200", "1g.47gb", 4)],
    *[("B300-SXM6-AC", "1g.34gb", 7), ("B300-SXM6-AC", "1g.67gb", 4), ("GB300", "1g.35gb", 7), ("GB300", "1g.70gb", 4)],
    *[("GB300", "1g.35gb.me", 1), ("A30", "1g.6gb", 4), ("RTX-PRO-6000-Blackwell-Server-Edition", "1g.24gb-me", 4)],
    *[("RTX-PRO-5000-Blackwell", "1g.24gb", 2), ("RTX-PRO-4500-Blackwell", "1g.16gb", 2), ("A100-SXM4-40GB", "1c.3g.20gb", 6)],
]  # fmt: skip


@pytest.mark.parametrize("product, profile, per_card", MIG_GEOMETRY)
def test_mig_instances_make_as_many_cards_as_their_geometry_needs(product, profile, per_card):
    labels = nvidia_labels(f"NVIDIA-{product}-MIG-{profile}", count=8 * per_card)
    assert books(node(units={GPU: 8 * per_card}, labels=labels))[0] == 8


OLD, NEW = "nvidia.com/mig-1g.10gb", "nvidia.com/mig-3g.40gb"
MIXED = nvidia_labels(count=8, replicas=0) | {f"{NEW}.count": 16}
SINGLE = nvidia_labels("NVIDIA-H100-80GB-HBM3-MIG-3g.40gb", count=16)


@pytest.mark.parametrize(
    "units, healthy, labels",
    [
        ({OLD: 56, NEW: 16, GPU: 8}, {OLD: 0, GPU: 0}, MIXED),
        ({OLD: 56, NEW: 16, GPU: 8}, {}, MIXED),
        ({OLD: 56, NEW: 16}, {OLD: 0}, {}),
        ({OLD: 56, GPU: 16}, {}, SINGLE),
        ({GPU: 56}, {GPU: 16}, SINGLE),
        ({OLD: 56, NEW: 16, GPU: 8}, {}, nvidia_labels(count=8)),
    ],
)
def test_what_an_earlier_mig_layout_left_behind_adds_no_cards(units, healthy, labels):
    assert books(node(units=units, healthy=healthy, labels=labels))[0] == 8
