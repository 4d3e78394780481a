"""Readings as they really come: federated pages, data-parallel servers, restarted routers and a clock that steps."""

import pytest

from gpuledger.cluster.meta import Ref
from gpuledger.replicas.forecast import LoadHistory, LoadReading
from gpuledger.replicas.pages import Pages
from gpuledger.replicas.queries import Windows
from gpuledger.telemetry.servers import SENT, backlogs_of
from tests.control_plane.model_server import ModelServer
from tests.control_plane.stand_in import series
from tests.replicas import builders as r
from tests.replicas.cluster import NODE, Cluster
from tests.replicas.test_offered import knowing, offer, serving

NOW = 1767225600
POD, MODEL = {"namespace": "ml", "pod": "a-0"}, Ref("ml", r.MODEL)


@pytest.fixture
def read(save):
    path = save("", "page.prom")
    pages = Pages([str(path)], Windows(), is_only_look=False)

    def read_page(text, now, scraped_at=None):
        path.write_text(text if scraped_at is None else text.replace("\n", f" {(NOW + scraped_at) * 1000}\n"))
        return pages.read([], lambda: NOW + now)

    return read_page


def sent(count, router="r0"):
    return series(SENT, {"namespace": "ml", "pod": router, "target_model_name": r.MODEL}, count)


def offered(readings):
    return readings.backlogs[MODEL].offered if MODEL in readings.backlogs else None


def finished(requests, **figures):
    server = ModelServer(labels=POD, **figures)
    server.finish(requests)
    return "".join(line for line in server.page().splitlines(keepends=True) if not line.startswith("#"))


@pytest.mark.parametrize("interval", [20, 30, 60])
def test_a_federated_page_gives_rates_by_its_own_times(read, interval):
    times = [(now, now // interval * interval) for now in range(600, 900, 15)]
    found = [read(sent(10 * at) + finished(10 * at), now, at) for now, at in times][4:]
    assert {offered(each) for each in found} == {10}
    assert {each.servers["ml", "a-0"].tokens_per_second for each in found} == {12_000}


@pytest.mark.parametrize("is_timed", [True, False])
def test_a_count_that_is_missing_from_one_reading_is_not_taken_to_be_new(read, is_timed):
    pages = {now: sent(10**6 + now) + (sent(10**6 + now, "r1") if now != 30 else "") for now in range(0, 75, 15)}
    found = [offered(read(text, now, now if is_timed else None)) for now, text in pages.items()]
    assert found == [None, 2, 1, 2, 2]


def test_a_router_that_prometheus_has_just_found_may_be_old(read):
    read(sent(0), 0, 0)
    assert offered(read(sent(15) + sent(10**6, "r1"), 15, 15)) == 1


def test_on_a_routers_own_page_a_new_count_began_at_0(read):
    read(sent(0), 0)
    assert offered(read(sent(15) + sent(30, "r1"), 15)) == 3


def test_a_clock_that_steps_back_makes_no_rate_wrong(read):
    found = [read(sent(10 * at) + finished(10 * at), at - (100 if at > 300 else 0)) for at in range(120, 600, 15)]
    assert {each.servers["ml", "a-0"].tokens_per_second for each in found} == {None, 12_000}
    assert {offered(each) for each in found} == {None, 10}


def test_a_clock_that_steps_back_makes_no_burst():
    history, loads = LoadHistory(60), []
    for number, now in enumerate([*range(1000, 1090, 15), *(at + 0.1 for at in range(850, 1200, 15))]):
        history.add(LoadReading(1200, 12_000, 50 + 5 * (number > 5), 0, False), now, 150)
        loads.append(history.forecast(now, 150, 3600).offered)
    assert max(loads) < 13_000


def test_a_router_that_gives_no_rate_for_a_while_is_neither_a_lull_nor_a_burst():
    cluster, targets = knowing(*r.serving("a", 4)), []
    for _ in range(2):
        offer(cluster, *[32] * 30)
        targets += [cluster.decide(serving(8), after=15, backlog=backlogs_of([], [])).targets["a"] for _ in range(4)]
    assert targets == [4] * 8
    assert offer(cluster, *[32] * 20, *[5] * 8) == 1


def test_each_engine_of_a_data_parallel_server_has_a_batch_of_its_own(read):
    def limit(engines):
        cluster = Cluster(NODE, *r.serving("a", 4))
        reading = read(finished(5, engines=engines, blocks=6250), 0).servers["ml", "a-0"]
        for rate in (2, 3, 4, 3):
            figures = {"tokens_per_second": 1200 * rate * engines, "token_seconds": 0.01 / (1 - rate / 10)}
            cluster.passes(120, reading._replace(least_waiting=0, **figures))
        ((_, (found,)),) = cluster.memory.estimates.values()
        return found

    assert limit(8) == pytest.approx(8 * limit(1), rel=0.01)
