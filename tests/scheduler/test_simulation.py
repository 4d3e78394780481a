"""Seeded clusters, run plan after plan until they rest, and judged with sums that share no code with the scheduler."""

import random
from collections import Counter

import pytest

from tests import builders as b
from tests.scheduler.builders import Planned, books_of, dra_node, gpu_node, pod, pod_group, queue


class Simulation:
    def __init__(self, seed):
        self.random = rng = random.Random(seed)
        self.through_dra = seed % 2
        self.cards = {f"n{n}": rng.choice([2, 4, 8]) for n in range(rng.randint(1, 4))}
        self.limits = {name: rng.choice([-1, -1, 4, 9]) for name in "abc"}
        self.fixed = [b.nvidia_class(), queue("top", 8), *(b.template(f"x{n}", b.ask(n)) for n in (1, 2, 4))]
        for name, limit in self.limits.items():
            self.fixed.append(
                queue(name, rng.choice([0, 2, 4]), limit, rng.randint(1, 2), parent=name != "c" and "top")
            )
        for name, cards in self.cards.items():
            self.fixed += dra_node(name, cards) if self.through_dra else [gpu_node(name, cards)]
        self.pods, self.minimum, self.running, self.nominated, self.leaving = {}, {}, {}, {}, {}

    def arrive(self):
        rng, group = self.random, f"g{len(self.minimum)}"
        size, terms = rng.randint(1, 4), {"queue": rng.choice("abc"), "priority": rng.choice([50, 50, 75, 100])}
        self.minimum[group], gpus = rng.randint(1, size), rng.choice([1, 1, 2, 4])
        self.pods |= {f"{group}-{n}": {"group": group, "gpus": gpus, **terms} for n in range(size)}

    def objects(self):
        yield from self.fixed
        yield from (pod_group(name, least) for name, least in self.minimum.items())
        for name, options in self.pods.items():
            on, devices = self.running.get(name, (None, ()))
            options = options | {"status": {"nominatedNodeName": self.nominated.get(name, "")}}
            options |= {"metadata": {"deletionTimestamp": "2026-09-01T12:00:30Z"}} if name in self.leaving else {}
            if self.through_dra:
                gpus = options.pop("gpus")
                options |= {"claims": [name]} if on else {"templates": [f"x{gpus}"]}
                yield from [b.claim(name, *devices, on=on)] if on else []
            yield pod(name, on=on, **options)

    def step(self):
        """An evicted pod takes a step or two to go, and then comes back as a pending one."""
        books = books_of(*self.objects())
        before = sorted(map(repr, books.snapshot.objects()))
        result = Planned(books)
        assert sorted(map(repr, books.snapshot.objects())) == before
        assert sorted([*result.bound, *result.waiting]) == sorted(self.pods.keys() - self.running.keys())
        assert all(result.waiting.values())
        assert all(self.pods[name]["priority"] < 100 and name not in self.leaving for name in result.evicted)
        assert result.nominated or not result.evicted
        self.running |= {name: (node, result.devices[name]) for name, node in result.bound.items()}
        self.nominated = result.nominated
        self.leaving |= {name: self.random.randint(1, 2) for name in result.evicted}
        self.check()
        is_busy = bool(result.bound or self.leaving or self.nominated)
        for name in [name for name, steps in self.leaving.items() if not steps]:
            del self.running[name], self.leaving[name]
        self.leaving = {name: steps - 1 for name, steps in self.leaving.items()}
        return is_busy

    def check(self):
        by_node, by_queue, by_group = Counter(), Counter(), Counter()
        for name, (node, _) in self.running.items():
            options = self.pods[name]
            by_node[node] += options["gpus"]
            by_queue[options["queue"]] += options["gpus"]
            by_group[options["group"]] += name not in self.leaving
        devices = [(node, device) for node, held in self.running.values() for device in held]
        assert len(devices) == len(set(devices))
        assert all(used <= self.cards[node] for node, used in by_node.items())
        assert all(used <= self.limits[name] or self.limits[name] < 0 for name, used in by_queue.items())
        assert all(count == 0 or count >= self.minimum[group] for group, count in by_group.items())


def simulate(seed):
    simulation = Simulation(seed)
    for _ in range(6):
        for _ in range(2):
            simulation.arrive()
        simulation.step()
    assert not all(simulation.step() for _ in range(40)), "queues keep evicting each other"


@pytest.mark.parametrize("seed", range(24))
def test_plans_keep_every_bound_and_come_to_rest(seed):
    simulate(seed)


@pytest.mark.opt_in
@pytest.mark.parametrize("seed", range(24, 400))
def test_many_more(seed):
    simulate(seed)
