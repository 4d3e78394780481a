"""The queues of flow control, with a clock that the tests set."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from gpuledger.router.decide import Denial
from gpuledger.router.endpoints import Load, PoolMembers
from gpuledger.router.flow_control import FlowController
from gpuledger.router.plugins import InferenceRequest
from tests.router.builders import plugin, queueing, router_of


class Pool:
    """One endpoint that takes so many requests at once. A request is known by its name, whose letter is its tenant."""

    def __init__(self, *plugins, slots=1, labels=({},), **section):
        detector = plugin("concurrency-detector", "slots", maxConcurrency=slots)
        named = {"saturationDetector": {"pluginRef": "slots"}} if slots else {}
        text = queueing(*([detector] if slots else []), *plugins, **named, **section)
        self.router = router_of(text, *labels, priorities={"high": 9, "low": -1})
        self.flow = FlowController(self.router, self.router.config.flow_control)
        self.running, self.sent, self.refused = [], [], {}

    def ask(self, *names, now=0, size=10, prompt=b"", **fields):
        for name in names:

            def settle(routing, name=name):
                assert name not in self.sent and name not in self.refused
                if routing.picks:
                    self.running.append(routing)
                    self.sent.append(name)
                    self.flow.note_running(fields.get("priority", 0), lambda: self._evict(name, routing))
                else:
                    self.refused[name] = routing.refusal

            ticket = self.flow.submit(InferenceRequest("llama", prompt, flow=name[0], **fields), size, now, settle)
        return ticket

    def _evict(self, name, routing):
        self.running = [each for each in self.running if each is not routing]
        self.router.finish(routing)
        self.refused[name] = Denial.EVICTED

    def finish(self, count=99, now=0):
        for _ in range(count):
            if self.running:
                self.router.finish(self.running.pop(0))
                self.flow.dispatch(now)
        return self.sent


def band(**fields):
    return {"defaultPriorityBand": fields}


def test_higher_priorities_go_first_and_tenants_take_turns():
    pool = Pool()
    pool.ask("a0", "a1", "a2", "a3", "b1", "b2", "c1")
    pool.ask("z1", priority=-1)
    pool.ask("h1", priority=9)
    assert pool.finish() == ["a0", "h1", "a1", "b1", "c1", "a2", "b2", "a3", "z1"]


def test_one_queue_for_all_tenants():
    pool = Pool(**band(fairnessPolicyRef="global-strict-fairness-policy"))
    pool.ask("a0", "a1", "a2", "b1")
    assert pool.finish() == ["a0", "a1", "a2", "b1"]


def test_the_earliest_deadline_goes_first():
    pool = Pool("slo-deadline-ordering-policy", **band(orderingPolicyRef="slo-deadline-ordering-policy"))
    for name, now, wanted in (("a0", 0, ""), ("b1", 0, "NaN"), ("c1", 0, "5000"), ("d1", 1, "1000"), ("d2", 2, "4000")):
        pool.ask(name, now=now, headers={"x-llm-d-slo-ttft-ms": wanted})
    assert pool.finish(now=2) == ["a0", "d1", "c1", "d2", "b1"]


@pytest.mark.parametrize("later, expected", [(0, ["b1", "b2", "a1"]), (3000, ["a1", "b1", "b2"])])
def test_the_tenant_that_was_lately_served_least_goes_first(later, expected):
    pool = Pool("program-aware-fairness", **band(fairnessPolicyRef="program-aware-fairness"))
    pool.ask("a0", prompt=b"x" * 4000)
    pool.finish()
    pool.ask("b0", "a1", "b1", "b2", now=later, prompt=b"x" * 40)
    assert pool.finish(now=later + 1)[2:] == expected


def test_a_full_band_refuses_its_greediest_tenant():
    pool = Pool(**band(maxRequests=3))
    pool.ask("a0", "a1", "a2", "a3", "a4", "b1", "b2")
    assert pool.refused == dict.fromkeys(["a4", "a3", "b2"], Denial.FULL)


@pytest.mark.parametrize("limit", [{"maxRequests": "2"}, {"maxBytes": 25}])
def test_a_full_queue_refuses_its_lowest_priority(limit):
    pool = Pool(**limit)
    pool.ask("a0", "a1", "a2", "a3", priority=-1)
    pool.ask("h1", "h2", "h3", priority=9)
    assert (list(pool.refused), pool.finish()) == (["a3", "a2", "a1", "h3"], ["a0", "h1", "h2"])


def test_a_body_that_could_never_wait_displaces_nothing_and_passes_where_there_is_room():
    pool = Pool(maxBytes=100)
    pool.ask("a0", size=101)
    pool.ask("a1")
    pool.ask("h1", priority=9, size=101)
    assert (list(pool.refused), pool.finish()) == (["h1"], ["a0", "a1"])


@pytest.mark.parametrize("limit", [{"maxRequestsPerFlow": 1}, {"maxBytesPerFlow": 15}])
def test_a_tenants_own_limit(limit):
    pool = Pool(**band(**limit))
    pool.ask("a0", "a1", "a2", "b1")
    assert list(pool.refused) == ["a2"]


def test_a_wait_ends_at_its_bands_deadline():
    pool = Pool(defaultRequestTTL="10s", priorityBands=[{"priority": 9, "defaultRequestTTL": "0s"}])
    pool.ask("a0", "a1")
    pool.ask("h1", priority=9)
    pool.flow.dispatch(9.9)
    assert not pool.refused
    pool.flow.dispatch(10)
    pool.flow.dispatch(10**6)
    assert (pool.refused, pool.finish()) == ({"a1": Denial.EXPIRED}, ["a0", "h1"])


def test_an_empty_pool_has_a_deadline_of_its_own_and_the_wait_starts_afresh_when_it_fills():
    pool = Pool(defaultRequestTTL="10s", noEndpointRequestTTL="100s")
    roster = pool.router.roster
    pool.router.follow(PoolMembers([]))
    pool.ask("a0")
    pool.ask("a1", "a2", now=50)
    pool.flow.dispatch(100)
    assert (pool.refused, pool.router.unserved.counts["llama"]) == ({"a0": Denial.NO_ENDPOINT}, 3)
    pool.router.follow(roster)
    for now in (110, 119):
        pool.flow.dispatch(now)
    assert (pool.sent, pool.flow.requests) == (["a1"], 1)
    pool.flow.dispatch(120)
    assert pool.refused["a2"] is Denial.EXPIRED


def test_a_backlog_leaves_no_faster_than_readings_can_show_it():
    pool = Pool(slots=0)
    (endpoint,) = pool.router.endpoints
    pool.ask(*(f"a{n}" for n in range(50)))
    assert not pool.sent
    for waiting, sent in ((0, 5), (3, 7), (5, 7)):
        endpoint.load, endpoint.given = Load(waiting, read_at=0, good_until=2), 0
        pool.flow.dispatch(0)
        assert len(pool.sent) == sent


def test_the_fullest_stage_holds_requests_back():
    pool = Pool(slots=2, labels=[{}, {}, {"llm-d.ai/role": "prefill"}])
    pool.router.endpoints[2].in_flight = 2
    pool.ask("a0")
    assert (pool.sent, pool.router.saturation(0)) == ([], {"decode": 0, "prefill": 1})


@pytest.mark.parametrize(
    "policy, room",
    [
        (plugin("static-usage-limit-policy", "p", threshold=0.5), [5, 5, 5]),
        (plugin("priority-holdback-policy", "p", minCeiling=0.2), [2, 6, 10]),
        (plugin("priority-holdback-policy", "p", minCeiling=0.05, domain="value"), [1, 2, 10]),
    ],
)
def test_room_is_kept_for_higher_priorities(policy, room):
    pool, sent = Pool(policy, slots=10, usageLimitPolicyPluginRef="p"), []
    for priority in (-1, 0, 9):
        pool.ask(*(f"a{priority}.{n}" for n in range(12)), priority=priority)
        sent.append(len(pool.sent))
    assert sent == room


def test_a_reflective_ceiling_slows_the_lowest_priority_and_never_stops_it():
    pool = Pool(plugin("soft-reflective-ceiling-policy", "p"), slots=10, usageLimitPolicyPluginRef="p")
    pool.ask(*(f"a{n}" for n in range(10)), priority=-1)
    assert 5 < len(pool.sent) < 10
    for _ in range(30):
        pool.flow.dispatch(0)
    assert len(pool.sent) == 10


@pytest.mark.parametrize("evicts, evicted", [(True, ["z1", "a2", "a1"]), (False, [])])
def test_eviction_ends_the_newest_of_the_lowest_priority_and_never_one_of_0(evicts, evicted):
    pool = Pool(slots=4, enableEviction=evicts)
    for name, priority in (("b1", 0), ("z1", -2), ("a1", -1), ("a2", -1)):
        pool.ask(name, priority=priority)
    pool.ask("z2", priority=-2)
    pool.ask("h1", "h2", "h3", "h4", priority=9)
    assert (list(pool.refused), len(pool.running)) == (evicted, 4)


def test_eviction_waits_for_its_effect_and_needs_a_fresh_reading():
    def read(now, waiting):
        endpoint.load, endpoint.given = Load(waiting, read_at=now, good_until=now + 2), 0
        pool.flow.dispatch(now)
        return len(pool.refused)

    pool = Pool(slots=0, enableEviction=True)
    (endpoint,) = pool.router.endpoints
    read(0, 0)
    pool.ask("a1", "a2", "a3", priority=-1)
    pool.ask("h1", now=1)
    assert [len(pool.refused), read(1, 9), read(1.1, 9), read(1.3, 9)] == [0, 1, 1, 2]


@given(st.lists(st.tuples(st.sampled_from("abcxf"), st.sampled_from([-1, 0, 9]), st.integers(0, 60)), max_size=40))
def test_every_request_is_settled_once_and_the_limits_hold(steps):
    pool, withdrawn, asked = Pool(slots=2, maxBytes=100, defaultRequestTTL="9s", **band(maxRequests=3)), 0, 0
    for now, (letter, priority, size) in enumerate(steps):
        if letter == "f":
            pool.finish(1, now)
            continue
        ticket, asked = pool.ask(f"{letter}{now}", now=now, priority=priority, size=size), asked + 1
        if letter == "x":
            withdrawn += ticket.is_waiting
            pool.flow.withdraw(ticket)
        waiting = list(pool.flow.tickets())
        assert (pool.flow.requests, pool.flow.bytes) == (len(waiting), sum(each.size for each in waiting))
        assert pool.flow.bytes <= 100 and len(pool.running) <= 2
    pool.flow.refuse_all()
    assert len(pool.sent) + len(pool.refused) + withdrawn == asked
