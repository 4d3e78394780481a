"""What the catalog needs to know about a scheduler that shares out a device plugin's cards, such as HAMi.

Kubernetes knows nothing of these shares. A scheme lists a node's cards, reads what a pod asks for, and finds what it
was given in the pod's annotations.
"""

from collections.abc import Callable, Mapping
from typing import NamedTuple, TypeAlias

from msgspec import Struct

from gpuledger.cluster.meta import EMPTY
from gpuledger.cluster.nodes import Node
from gpuledger.cluster.pods import Pod
from gpuledger.cluster.quantity import Exact, ratio

# Takes a text and a function from a card's id to its new one.
Renamer: TypeAlias = Callable[[str, Callable[[str], str]], str]
# Of each of a card's capacities, the fraction that is taken.
Parts: TypeAlias = Mapping[str, Exact]

MEMORY, CORES, TASKS = "memory", "cores", "tasks"
NVIDIA_GPU = "nvidia.com/gpu"
# More than any machine has. A larger figure is not a count of cards.
MAX_CARDS = 256


class Share(NamedTuple):
    """What one container takes of one card."""

    # In the scheme's own unit, or else as a fraction of the card's.
    memory: Exact = 0
    memory_part: Exact = 0
    # In hundredths of a card.
    cores: Exact = 0


WHOLE = Share(memory_part=1, cores=100)


class SharedCard(Struct, frozen=True, gc=False):
    # "" where the node does not name its cards.
    id: str = ""
    model: str = ""
    # 0 where the node does not say.
    memory: Exact = 0
    cores: Exact = 100
    # How many containers it takes; 0 for any number.
    tasks: int = 0
    healthy: bool = True
    # How the scheme divides it, in the scheme's own word.
    mode: str = ""

    def can_size(self, share: Share) -> bool:
        return bool(self.memory or not share.memory)

    def parts(self, share: Share) -> dict[str, Exact]:
        """An amount of memory on a card of unknown size may be all of it."""
        memory = share.memory_part
        if share.memory:
            memory = ratio(share.memory, self.memory) if self.memory else 1
        return {
            MEMORY: memory,
            CORES: ratio(share.cores, self.cores or 100),
            TASKS: ratio(1, self.tasks) if self.tasks else 0,
        }


class ShareRequest(NamedTuple):
    """The same share of each of several different cards."""

    cards: int
    share: Share
    # An init container's: it has ended before the others start.
    transient: bool = False


class ShareGrant(NamedTuple):
    card: str
    share: Share
    transient: bool = False


class Scheme:
    name = ""
    # The extended resources that only this scheme understands.
    resources: tuple[str, ...] = ()
    # Where a pod's grants are recorded.
    grants_annotation = ""
    # All the annotations that it reads, each with a way to rename the cards in it.
    annotations: Mapping[str, Renamer] = EMPTY
    # Whether a container that takes all of a card's cores has the card to itself.
    cores_exclude = False

    def may_run_on(self, node: Node) -> bool:
        """A quick test that lets most nodes be passed over."""
        offered, notes = node.status.capacity or node.allocatable, node.metadata.annotations
        return not (offered.keys().isdisjoint(self.resources) and notes.keys().isdisjoint(self.annotations))

    def pool(self, node: Node, labelled_cards: int) -> "SharedPool | None":
        """The node's cards, if this scheme shares them out."""
        return None

    def vendor(self, node: Node) -> str:
        return "nvidia"

    def requests(self, pod: Pod, resource: str) -> list[ShareRequest]:
        """`resource` is the pool's, or "" where no node tells."""
        return []

    def grants(self, pod: Pod) -> list[ShareGrant]:
        return []

    def names_a_card(self, pod: Pod) -> bool:
        """Whether the pod's record, which may be of other devices too, has any card in it."""
        return bool(self.grants(pod))

    def accepts(self, pod: Pod, card: SharedCard) -> bool:
        """Whether the pod's annotations let it have this card."""
        return True

    def unsupported(self, pod: Pod, card: SharedCard) -> str:
        """Words for a rule of the scheme that applies here and that we do not implement."""
        return ""


class SharedPool(Struct, frozen=True, gc=False):
    """The cards that one scheme shares out on one node."""

    scheme: Scheme
    cards: tuple[SharedCard, ...]
    # The extended resource whose units divide evenly over the cards. Its health is theirs.
    resource: str


def unnamed_cards(node: Node, resource: str, count: int, card: SharedCard) -> tuple[SharedCard, ...]:
    """Equal cards, of which the last are the unhealthy ones."""
    units = node.units(resource)
    healthy = count * units.healthy // units.installed
    return (card,) * healthy + (SharedCard(memory=card.memory, healthy=False),) * (count - healthy)


def whole_cards(pod: Pod, *resources: str) -> list[ShareRequest]:
    requests = pod.spec.effective_requests()
    return [ShareRequest(int(requests[name]), WHOLE) for name in resources if requests.get(name)]


def unchanged(text: str, _: Callable[[str], str]) -> str:
    """The renamer of an annotation that names no card."""
    return text
