"""The annotations of schedulers that share cards. Whatever they say, the books balance and survive a snapshot.

The first byte chooses an annotation on a node, a running pod or a waiting one, and the rest is its text.
"""

import json

from gpuledger.catalog import kai
from gpuledger.catalog.hami import Hami
from gpuledger.catalog.volcano import Volcano
from gpuledger.cluster.decode import convert
from tests import builders as b
from tests.sharing import SCHEMES
from tests.test_snapshot import saved_again

NODE, RUNNING, WAITING = 0, 1, -1


def cluster_of(scheme):
    limits, notes = scheme.asks(3)
    waiting = b.pod("waiting", None, limits, metadata={"annotations": notes})
    return json.loads(json.dumps([scheme.node(2), *scheme.running([(0, 3), (1, 4)]), waiting]))


def places():
    more = {"Hami": Hami().annotations, "Volcano": Volcano().annotations, "Kai": kai.ANNOTATIONS}
    for name, scheme in SCHEMES.items():
        cluster = cluster_of(scheme)
        for at in (NODE, RUNNING, WAITING):
            notes = cluster[at]["metadata"].get("annotations") or {}
            others = more.get(name, ()) if at == WAITING or (name, at) in (("Hami", NODE), ("Kai", RUNNING)) else ()
            yield from ((scheme, at, key, notes.get(key, "1")) for key in sorted({*notes, *others}))


PLACES = list(places())
SEEDS = [bytes([number]) + text.encode() for number, (*_, text) in enumerate(PLACES)]
WORDS = [b"GPU-0", b"GPU-1,10,16000,100,T4,0,true:", b",NVIDIA,", b":;", b"999999999", b"9" * 30, b"e99", b"-1", b"mig"]
WORDS += [b'"devcore":0,', b'"count":0,', b'"minor":', b'"koordinator.sh/gpu-core":"1",', b"[0]", "²".encode()]


def check(data):
    if not data:
        return
    scheme, at, key, _ = PLACES[data[0] % len(PLACES)]
    cluster = cluster_of(scheme)
    cluster[at]["metadata"].setdefault("annotations", {})[key] = data[1:].decode(errors="replace")
    ledger = b.ledger(*cluster)
    totals = ledger.report().totals
    gpus, *parts = b.figures(totals)
    assert gpus == sum(parts) == int(gpus) and min(parts) >= 0 and totals.pending >= 0
    if at != NODE:
        assert gpus == 2
        # The other pod holds 0.4 of a card.
        assert 5 * totals.free <= 8
    ledger.why("ml/waiting")
    kai.fault(convert(cluster[at or WAITING], kind="Pod", api_version="v1", place=""))
    # If pods name more cards than a node has, and it lists none, the order of the names decides which are believed.
    for anonymize in (False, scheme is not SCHEMES["VolcanoUnlisted"]):
        assert saved_again(ledger, anonymize=anonymize).report().totals == totals
