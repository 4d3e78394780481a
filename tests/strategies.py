"""Random clusters that mix every mechanism, including states that should never arise."""

from hypothesis import strategies as st

from tests import builders as b
from tests.builders import GPU

RESOURCES = (
    GPU,
    f"{GPU}.shared",
    "nvidia.com/mig-3g.20gb",
    "amd.com/gpu",
    "aws.amazon.com/neuron",
    "aws.amazon.com/neuroncore",
)
NODES = ("n1", "n2", "n3")
CLAIMS = ("c1", "c2", "c3", "c4", "c5")
HAMI = {"hami.io/node-nvidia-register": "GPU-a,4,100,100,T4,0,true:GPU-b,4,100,100,T4,0,false:"}
rarely = st.sampled_from([False, False, False, False, True])


@st.composite
def nodes(draw, name):
    units = draw(st.dictionaries(st.sampled_from(RESOURCES), st.integers(0, 9), max_size=3))
    healthy = {resource: max(0, count - draw(rarely)) for resource, count in units.items()}
    product = draw(st.sampled_from(["Tesla-T4-SHARED", "NVIDIA-H100-80GB-HBM3", "A100-SXM4-40GB-MIG-2g.10gb"]))
    labels = draw(st.dictionaries(st.sampled_from(["count", "replicas"]), st.integers(0, 4)))
    ready, annotations = str(not draw(rarely)), HAMI if draw(rarely) else {}
    options = {"healthy": healthy, "ready": ready, "annotations": annotations, "unschedulable": draw(rarely)}
    return b.node(name, units, b.nvidia_labels(product, **labels), **options)


@st.composite
def slices(draw, pool):
    devices, counters = [], {}
    for card in range(draw(st.integers(1, 3))):
        taints = [b.taint()] if draw(rarely) else []
        match draw(st.sampled_from(["whole", "shared", "static", "dynamic", "twin"])):
            case "static":
                devices += [b.mig(card, "3g.20gb", taints=taints), b.mig(card, "2g.10gb")]
            case "dynamic":
                entries, budget = b.dynamic_mig(card)
                devices, counters = devices + entries, counters | budget
            case "twin":
                devices += [b.gpu(card), b.device(f"vfio-{card}", {"type": "vfio", b.PCI: f"0000:1{card}:00.0"})]
            case kind:
                devices.append(b.gpu(card, capacity={"memory": 8, "cores": 4}, shared=kind == "shared", taints=taints))
    where = {"on": pool} if pool in NODES else {"on": None, "pool": pool, "allNodes": True}
    options = {"counters": counters, "generation": draw(st.integers(0, 1)), "of": 1 + draw(rarely)}
    return b.resource_slice(devices=devices, **where, **options)


@st.composite
def claims(draw, name, pools):
    if not pools or draw(rarely):
        return b.unallocated(name, b.ask(draw(st.integers(1, 3))))
    spec = draw(st.sampled_from(pools))["spec"]
    results = []
    for each in draw(st.lists(st.sampled_from([*spec["devices"], {"name": "gone"}]), min_size=1, max_size=3)):
        taken = {"memory": draw(st.integers(0, 6)), "cores": draw(st.integers(0, 2))}
        result = (
            b.share(each["name"], name, **taken) if each.get("allowMultipleAllocations") else {"device": each["name"]}
        )
        results.append(result | {"adminAccess": draw(rarely)})
    return b.claim(name, *results, on=spec.get("nodeName"), pool=spec["pool"]["name"])


@st.composite
def pods(draw, name):
    given = {"hami.io/vgpu-devices-allocated": f"GPU-a,NVIDIA,{draw(st.integers(0, 70))},0:;"} if draw(rarely) else {}
    return b.pod(
        name,
        draw(st.sampled_from([*NODES, None])),
        draw(st.dictionaries(st.sampled_from(RESOURCES), st.integers(0, 4), max_size=2)),
        claims=draw(st.lists(st.sampled_from(CLAIMS), max_size=2)),
        phase="Succeeded" if draw(rarely) else None,
        metadata={"labels": {"team": draw(st.sampled_from("xy"))}, "annotations": given},
    )


@st.composite
def clusters(draw):
    pools = [draw(slices(pool)) for pool in draw(st.lists(st.sampled_from([*NODES, "rack"]), max_size=4))]
    pools = list({each["metadata"]["name"]: each for each in pools}.values())
    return [
        b.nvidia_class(),
        *pools,
        *(draw(nodes(name)) for name in NODES if not draw(rarely)),
        *(draw(claims(name, pools)) for name in CLAIMS if not draw(rarely)),
        *(draw(pods(f"p{at}")) for at in range(draw(st.integers(0, 6)))),
    ]
