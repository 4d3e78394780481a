"""From an exporter's page to the columns and findings. The pages are made up; none came from a GPU."""

import gzip
import json

import pytest

from tests import builders as b
from tests.builders import GPU, NVIDIA, PCI, device, gpu, gpus, mig, node, pod, resource_slice, user

NOW, NOW_MS = "2026-03-02T08:00:00Z", 1_772_438_400_000
MIB = 2**20
FIELDS = ("utilization", "memoryUsedBytes", "memoryTotalBytes", "powerWatts", "temperatureCelsius", "healthy")
UTIL, ENGINE = "DCGM_FI_DEV_GPU_UTIL", "DCGM_FI_PROF_GR_ENGINE_ACTIVE"
ONE = (node(), resource_slice("n1", gpus(1)), *user("a", "gpu-0"))
TWO = (node(), resource_slice("n1", gpus(2)))
PLUGIN = node("n1", {GPU: 4}, b.nvidia_labels())


def page(values, at="", **labels):
    text = ",".join(f'{name}="{value}"' for name, value in labels.items())
    return "".join(f"{name}{{{text}}} {value} {at}\n" for name, value in values.items())


def card(index, values, **labels):
    return page(values, UUID=f"GPU-{index}", Hostname="n1", **labels)


@pytest.fixture
def answer(run, save):
    def run_with(text, objects, *words):
        result = run(*words, "-f", save(objects), "--metrics", save(text, "gpu.prom"), "--now", NOW, "-o", "json")
        assert result.exit_code == 0, result.stderr
        return json.loads(result.stdout)

    return run_with


@pytest.fixture
def column(answer):
    """By the last part of each row's name."""

    def read(text, objects, by, field="utilization"):
        return {
            row["name"].rpartition("/")[2]: row[field] for row in answer(text, objects, "report", "--by", by)["rows"]
        }

    return read


@pytest.fixture
def reading(answer):
    def read(text, objects=ONE, by="node"):
        (row,) = answer(text, objects, "report", "--by", by)["rows"]
        return tuple(row[field] for field in FIELDS)

    return read


@pytest.fixture
def idle(answer):
    def read(text, objects, *words):
        findings = answer(text, objects, "check", *words)["findings"]
        return {each["object"]: each["message"] for each in findings if each["code"] == "idle-gpu"}

    return read


def dcgm(**values):
    return {f"DCGM_FI_DEV_{name}": value for name, value in values.items()}


OLD = dcgm(GPU_UTIL=40, FB_USED=100, FB_FREE=880, FB_RESERVED=20, POWER_USAGE=250.5, GPU_TEMP=61, XID_ERRORS=0)
NEW = dcgm(GPU_UTIL_RATIO=0.4, FB_USED_BYTES=100 * MIB, FB_CAPACITY_BYTES=1000 * MIB, BOARD_POWER_WATTS=250.5)
NEW |= dcgm(GPU_TEMP_CELSIUS=61, XID_ERROR=0)
READING = (0.4, 100 * MIB, 1000 * MIB, 250.5, 61, True)


@pytest.mark.parametrize("by", ["node", "device", "pod"])
@pytest.mark.parametrize(
    "values",
    [OLD, NEW, dict.fromkeys(OLD, 1) | NEW, {name.lower(): value for name, value in OLD.items()}],
    ids=["old", "new", "new over old", "lower case"],
)
def test_both_generations_of_nvidia_names(reading, values, by):
    assert reading(card(0, values), by=by) == READING


@pytest.mark.parametrize(
    "blank", ["NaN", "+Inf", 2147483632, 2147483635, 140737488355329, 9223372036854775794, "9.223372036854776e+18"]
)
def test_a_blank_is_unknown(reading, idle, blank):
    text = card(0, dict.fromkeys(OLD, blank))
    assert (reading(text), idle(text, ONE)) == ((None,) * 6, {})
    assert reading(card(0, OLD | dict.fromkeys(NEW, blank))) == READING


@pytest.mark.parametrize(("age", "expected"), [(0, 0), (300, 0), (301, None), (-20, 0), (-301, None)])
def test_a_stale_sample_is_unknown(answer, idle, age, expected):
    text = card(0, {UTIL: 0}, at=NOW_MS - 1000 * age)
    result = answer(text, ONE, "report", "--by", "pod")
    (row,) = result["rows"]
    assert (row["utilization"], row["ageSeconds"]) == (expected, None if expected is None else max(0, age))
    assert (bool(idle(text, ONE)), bool(result["warnings"])) == (expected == 0, expected is None)


def test_a_card_with_no_series_is_unknown_and_not_in_the_mean(column, idle):
    objects = (node(), resource_slice("n1", gpus(3)), *user("a", "gpu-0", "gpu-1"), *user("b", "gpu-2"))
    text = card(0, {UTIL: 20}) + card(1, {UTIL: 80})
    assert column(text, objects, "device") == {"gpu-0": 0.2, "gpu-1": 0.8, "gpu-2": None}
    assert column(text, objects, "node") == {"n1": 0.5}
    assert column(text, objects, "pod") == {"a": 0.8, "b": None}
    assert idle(text, objects) == {}


def test_without_telemetry_there_are_no_such_fields(run, save):
    (row,) = json.loads(run("report", "--by", "node", "-f", save(ONE), "-o", "json").stdout)["rows"]
    assert not set(FIELDS) & set(row)


@pytest.mark.parametrize(
    ("labels", "expected"),
    [
        ({"UUID": "GPU-1", "Hostname": "dcgm-exporter-x7k"}, 0.7),
        ({"uuid": "GPU-1"}, 0.7),
        ({"UUID": "<<<NULL>>>", "hostname": "n1", "pci_bus_id": "00000000:11:00.0"}, 0.7),
        ({"gpu": 0, "dra_driver_name": NVIDIA, "dra_pool_name": "n1", "dra_device_name": "gpu-1"}, 0.7),
        ({"gpu": 1, "Hostname": "n1"}, None),
        ({"Hostname": "n2", "pci_bus_id": "00000000:11:00.0"}, None),
    ],
    ids=["uuid", "old namespace", "pci", "dra", "an index is no name", "pci of another node"],
)
def test_a_series_finds_its_card_by_identity(column, labels, expected):
    assert column(page({UTIL: 70}, gpu=labels.pop("gpu", 0), **labels), TWO, "device") == {
        "gpu-0": None,
        "gpu-1": expected,
    }


def test_readings_of_another_cluster_are_said_to_match_nothing(answer):
    result = answer(page({UTIL: 5}, UUID="GPU-far", Hostname="elsewhere"), ONE, "report")
    assert result["warnings"] == ["the readings of 1 GPU match no node"]


def test_the_ledger_outranks_a_pod_label_that_lags(column):
    objects = (*TWO, *user("a", "gpu-0"), *user("b", "gpu-1"))
    text = card(0, {UTIL: 10}, namespace="ml", pod="b") + card(1, {UTIL: 90}, namespace="ml", pod="a")
    assert column(text, objects, "pod") == {"a": 0.1, "b": 0.9}


@pytest.mark.parametrize(
    "labels",
    [
        {"namespace": "ml", "pod": "a"},
        {"pod_namespace": "ml", "pod_name": "a"},
        {"exported_namespace": "ml", "exported_pod": "a", "namespace": "monitoring", "pod": "dcgm"},
    ],
)
def test_a_plugin_pod_is_found_by_namespace_and_name(answer, labels):
    objects = (PLUGIN, pod("a", limits={GPU: 1}), pod("a", limits={GPU: 1}, namespace="web"))
    text = card(0, {UTIL: 60}, **labels) + card(1, {UTIL: 0}, namespace="monitoring", pod="dcgm")
    result = answer(text, (*objects, pod("dcgm", namespace="monitoring")), "report", "--by", "pod")
    assert {row["name"]: row["utilization"] for row in result["rows"]} == {"ml/a": 0.6, "web/a": None}
    assert result["findings"] == []


def test_a_shared_card_is_counted_once(reading, column):
    objects = (*ONE, pod("b", claims=["a"]))
    text = card(0, OLD, namespace="ml", pod="a") + card(0, OLD, namespace="ml", pod="b")
    assert reading(text, objects) == READING
    assert column(text, objects, "pod") == {"a": 0.4, "b": 0.4}


def test_pods_that_are_measured_apart_show_their_own_share(column, idle):
    sliced = node("n1", {GPU: 4}, b.nvidia_labels(count=1, replicas=4, sharing_strategy="time-slicing"))
    objects = (sliced, pod("a", limits={GPU: 1}), pod("b", limits={GPU: 1}))
    assert column(card(0, {UTIL: 70}, namespace="ml", pod="b"), objects, "pod") == {"a": 0.7, "b": 0.7}
    text = card(0, {UTIL: 70}) + "".join(
        card(0, {UTIL: value}, namespace="ml", pod=name, pod_uid=name, vgpu=value)
        for name, value in [("a", 68), ("b", 2)]
    )
    assert (column(text, objects, "pod"), column(text, objects, "node")) == ({"a": 0.68, "b": 0.02}, {"n1": 0.7})
    assert list(idle(text, objects)) == ["ml/b"]


def test_a_slice_is_joined_although_the_exporter_names_its_profile_differently(column):
    slices = [mig(0, "1g.12gb+me"), mig(0, "1g.24gb", 2), mig(0, "3g.47gb", 4)]
    holders = [each for name, held in zip("abc", slices, strict=True) for each in user(name, held["name"])]
    names = ("1g.11gb", "1g.22gb", "3g.46gb")
    text = "".join(card(0, {ENGINE: at / 4}, GPU_I_PROFILE=name, GPU_I_ID=at) for at, name in enumerate(names, 1))
    assert column(text, (node(), resource_slice("n1", slices), *holders), "pod") == {"a": 0.25, "b": 0.5, "c": 0.75}


def test_mig_slices(column, reading):
    slices = [mig(0, "3g.20gb"), mig(0, "1g.5gb", 4), mig(0, "1g.5gb", 5), mig(0, "1g.5gb", 6)]
    holders = [each for name, held in zip("abcd", slices, strict=True) for each in user(name, held["name"])]
    objects = (node(), resource_slice("n1", slices), *holders)
    whole = dcgm(GPU_UTIL=0, POWER_USAGE=200, FB_USED=10)
    text = (
        card(0, whole | {ENGINE: 1.04}, GPU_I_PROFILE="3g.20gb", GPU_I_ID=1)
        + card(0, whole | {ENGINE: 0.6}, GPU_I_PROFILE="1g.5gb", GPU_I_ID=7, namespace="ml", pod="b")
        + card(0, whole | {ENGINE: 0.3}, GPU_I_PROFILE="1g.5gb", GPU_I_ID=8)
        + card(0, whole | {ENGINE: 0.3}, GPU_I_PROFILE="1g.5gb", GPU_I_ID=9)
    )
    # By its profile, by its pod, and twice not to be told apart.
    assert column(text, objects, "pod") == {"a": 1, "b": 0.6, "c": None, "d": None}
    assert reading(text, objects)[:4] == (0.7, 40 * MIB, None, 200)


@pytest.mark.parametrize(
    ("values", "healthy"),
    [
        (dcgm(XID_ERRORS=31), True),
        (dcgm(XID_ERROR=79), False),
        (dcgm(XID_ERRORS=0, ROW_REMAP_FAILURE=1), False),
        ({"DCGM_EXP_GPU_HEALTH_STATUS": 10}, True),
        ({"DCGM_EXP_GPU_HEALTH_STATUS": 20}, False),
        ({UTIL: 50}, None),
    ],
)
def test_nvidia_health(reading, values, healthy):
    assert reading(card(0, values))[-1] is healthy


@pytest.mark.parametrize("prefix", ["", "amd_", "my_site_"])
def test_amd(reading, prefix):
    values = {"gfx_activity": 40, "used_vram": 100, "total_vram": 1000, "package_power": 250.5, "health": 1}
    values = {f"{prefix}gpu_{name}": value for name, value in (values | {"junction_temperature": 61}).items()}
    text = page(values, gpu_id=0, hostname="n1", namespace="ml", pod="a", gpu_compute_partition_type="spx")
    text += page(dict.fromkeys(values, 0), gpu_id=1, hostname="n1", namespace="", pod="")
    objects = (node("n1", {"amd.com/gpu": 2}), pod("a", limits={"amd.com/gpu": 1}))
    assert reading(text, objects, "pod") == READING
    assert reading(text, objects) == (0.2, 100 * MIB, 1000 * MIB, 250.5, 61, False)


def test_amd_partitions_have_their_own_activity_and_one_power(column):
    labels = {"hostname": "n1", "serial_number": "S", "gpu_compute_partition_type": "dpx", "namespace": "ml"}
    text = "".join(
        page({"gpu_gfx_activity": whole, "gpu_package_power": watts}, **part)
        + page({"gpu_gfx_busy_instantaneous": busy}, xcc_index=0, **part)
        + page({"gpu_gfx_busy_instantaneous": busy + 20}, xcc_index=1, **part)
        for at, (name, whole, watts, busy) in enumerate([("a", 55, 400, 10), ("b", 0, 0, 80)])
        for part in [labels | {"gpu_id": at, "gpu_partition_id": at, "pod": name}]
    )
    objects = (node("n1", {"amd.com/gpu": 2}), *(pod(name, limits={"amd.com/gpu": 1}) for name in "ab"))
    assert column(text, objects, "pod") == {"a": 0.2, "b": 0.9}
    assert column(text, objects, "node", "powerWatts") == {"n1": 400}


INTEL = resource_slice("n1", [device("0000-04-00-0-0x56c0", {PCI: "0000:04:00.0"})], driver="gpu.intel.com")
AT = {"node": "n1", "pci_bdf": "0000:04:00.0"}


def test_intel_1_does_not_add_tiles_to_their_card(reading):
    text = page({"xpum_engine_group_ratio": 0.4}, type="compute", **AT)
    text += page({"xpum_engine_group_ratio": 0.9}, type="media", **AT)
    text += page({"xpum_power_watts": 120, "xpum_temperature_celsius": 50}, **AT)
    for tile in (0, 1):
        text += page({"xpum_power_watts": 55, "xpum_memory_used_bytes": 300}, sub_dev=tile, **AT)
    assert reading(text, (node(), INTEL), "device") == (0.4, 600, None, 120, 50, None)


@pytest.mark.parametrize(("state", "healthy"), [("ok", True), ("failed", False)])
def test_intel_2_averages_its_engines(reading, state, healthy):
    text = page({"hw_gpu_utilization_ratio": 0.6}, hw_gpu_task="compute", **AT)
    text += page({"hw_gpu_utilization_ratio": 0.2}, hw_gpu_task="copy", **AT)
    text += page({"hw_memory_usage_bytes": 3, "hw_memory_size_bytes": 8, "hw_power_watts": 90}, **AT)
    text += page({"hw_status": 1}, hw_state=state, **AT) + page({"hw_status": 0}, hw_state="degraded", **AT)
    assert reading(text, (node(), INTEL), "device") == (0.4, 3, 8, 90, None, healthy)


def test_one_page_says_only_idle_now_and_only_of_held_cards(idle):
    objects = (node(), resource_slice("n1", gpus(4)), *user("a", "gpu-0", "gpu-1"), *user("b", "gpu-2"))
    text = "".join(card(index, {UTIL: value}) for index, value in enumerate([4, 90, 5, 0]))
    assert idle(text, objects) == {"ml/a": "It holds 1 GPU on n1 (gpu-0), idle now. Nothing says for how long."}
    assert list(idle(text, objects, "--idle-below", "0.1")) == ["ml/a", "ml/b"]


def test_a_plugin_pod_is_idle_by_the_card(idle):
    text = "".join(card(at, {UTIL: value}, namespace="ml", pod="a") for at, value in enumerate([0, 0, 99]))
    assert "2 GPUs on n1," in idle(text, (PLUGIN, pod("a", limits={GPU: 4})))["ml/a"]


def test_who_and_the_tables_show_the_readings(run, save, answer):
    assert [each["utilization"] for each in answer(card(0, OLD), ONE, "who", "n1")["holders"]] == [0.4]
    objects = (node(), resource_slice("n1", [gpu(0), gpu(1)]))
    words = ("--by", "device", "-f", save(objects), "--metrics", save(card(0, OLD), "gpu.prom"), "-o", "wide")
    header, measured, unmeasured = run("report", *words).stdout.splitlines()[:3]
    assert "UTIL MEMORY POWER TEMP HEALTHY READ" in " ".join(header.split())
    assert "40% 0.1Gi 250W 61C yes 0s ago" in " ".join(measured.split())
    assert "- - - - - -" in " ".join(unmeasured.split())


SAVED = {
    "bom": lambda text: text.encode("utf-8-sig"),
    "powershell": lambda text: text.replace("\n", "\r\n").encode("utf-16"),
    "cr": lambda text: text.replace("\n", "\r"),
    "gzip": lambda text: gzip.compress(text.encode()),
    "curl -i": lambda text: f"HTTP/1.1 200 OK\r\nContent-Type: text/plain\r\n\r\n{text}".rstrip(),
}


@pytest.mark.parametrize("way", SAVED)
def test_a_page_as_people_save_it(reading, way):
    assert reading(SAVED[way]("# HELP x y\n" + card(0, OLD))) == READING


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "not a page of Prometheus text"),
        ("<html>Sign in</html>", "not a page of Prometheus text"),
        (card(0, OLD)[:-20], "line 7: DCGM_FI_DEV_XID_ERRORS is malformed"),
    ],
    ids=["empty", "html", "cut off"],
)
def test_a_bad_file_is_named(run, save, text, message):
    result = run("report", "-f", save(ONE), "--metrics", save(text, "gpu.prom"))
    assert result.exit_code == 2
    assert "gpu.prom: " in result.stderr and message in result.stderr
