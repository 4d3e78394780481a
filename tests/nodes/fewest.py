"""The fewest nodes of one kind that some pods fit on, by trying every arrangement. It shares no code with packing."""

from gpuledger.nodes.decide import decide_from_files
from gpuledger.nodes.settings import NodeSettings
from tests import builders as b
from tests.nodes import builders as n

# Cards, CPUs and GiB of memory.
NODE = (8, 64, 512)


def random_case(rng):
    """Two to ten pods of up to five shapes, and whether the cards come through DRA."""
    shapes = [(rng.choice([1, 1, 2, 2, 3, 4, 5, 8]), rng.randint(2, 40), rng.randint(16, 320)) for _ in range(5)]
    return [rng.choice(shapes) for _ in range(rng.randint(2, 10))], rng.random() < 0.5


def fewest(pods, nodes=(), best=99):
    if not pods or len(nodes) >= best:
        return len(nodes)
    for at, used in enumerate((*nodes, (0, 0, 0))):
        filled = tuple(map(sum, zip(used, pods[0], strict=True)))
        if used not in nodes[:at] and all(have <= most for have, most in zip(filled, NODE, strict=True)):
            best = min(best, fewest(pods[1:], (*nodes[:at], filled, *nodes[at + 1 :]), best))
    return best


def bought_and_fewest(pods, through_dra):
    asking = [n.pending(f"p{at}", {b.GPU: g, "cpu": c, "memory": f"{m}Gi"}) for at, (g, c, m) in enumerate(pods)]
    group = n.fleet("a", n.dra(count=NODE[0]) if through_dra else n.plugin(units=NODE[0]))
    books = n.books_of([*group, b.nvidia_class(extendedResourceName=b.GPU), *asking])
    (purchase,) = decide_from_files(books, NodeSettings(), n.NOW).purchases
    assert len(purchase.pods) == len(pods)
    return purchase.nodes, fewest(pods)
