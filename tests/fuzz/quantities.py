"""Quantities, against the parser of Kubernetes' Python client."""

import decimal
import math
import re
from fractions import Fraction

from kubernetes.utils import parse_quantity as reference

from gpuledger.cluster.quantity import Quantity, parse_quantity

SEEDS = [b"1", b"500m", b"40Gi", b"1e3", b"-1.5E-2", b"+.5Ki", b"0.0000000001", b"8Ei", b"12345678901234567890n"]
WORDS = [b"Ki", b"Mi", b"Gi", b"Ti", b"Pi", b"Ei", b"e+", b"E-", b"e99", b"0000000000", b"9999999999"]
# The grammar in Kubernetes' API reference. The client also takes what only Python does, such as `1_0` and `nan`.
GRAMMAR = re.compile(r"[+-]?(\d+\.?\d*|\.\d+)([eE][+-]?\d+|[KMGTPE]i|[numkMGTPE])?", re.A)
PAST_OUR_LIMITS = re.compile(r"\d{81}|[eE][+-]?\d{3}")


def check(data):
    text = data.decode(errors="replace")
    try:
        value = parse_quantity(text)
    except ValueError:
        assert not GRAMMAR.fullmatch(text) or PAST_OUR_LIMITS.search(text) or abs(reference(text)) >= 1e49
        return
    assert GRAMMAR.fullmatch(text.strip())
    with decimal.localcontext(prec=300):
        exact = Fraction(reference(text.strip()))
    # The client does not round as the API server does, and has thousandths as floats.
    if text.strip()[-1] in "num":
        exact = Fraction(text.strip()[:-1]) / 1000 ** ("mun".index(text.strip()[-1]) + 1)
    assert abs(value) == Fraction(math.ceil(abs(exact) * 10**9), 10**9) and (value < 0) == (exact < 0)
    assert type(value) is int or value.denominator > 1
    if value >= 0:
        assert Quantity(text).milli == math.ceil(value * 1000)
        assert Quantity.of(value).value == value
