"""CEL as Kubernetes means it."""

from fractions import Fraction

import pytest

from gpuledger.cluster.decode import convert
from gpuledger.cluster.quantity import parse_quantity
from gpuledger.cluster.snapshot import Snapshot
from gpuledger.selection.matching import Failure, selects
from gpuledger.selection.syntax import drivers_named
from tests import builders as b


def offers(*devices):
    slice_ = convert(b.resource_slice("n1", devices, driver="d.io"), kind="ResourceSlice", api_version=b.DRA, place="")
    return list(Snapshot([slice_]).pools()[0].offers.values())


ATTRIBUTES = {"name": "H100 x[1]", "cores": 4, "ok": True, "cc": {"version": "10.0.0"}, "other.io/root": "r1"}
(OFFER,) = offers(b.device("d", ATTRIBUTES | {"zones": {"ints": [1, 2]}}, {"memory": "81559Mi"}))


def answer(text):
    full = text.replace("A.", "device.attributes['d.io'].").replace("MEMORY", "device.capacity['d.io'].memory")
    return selects([full], OFFER)


@pytest.mark.parametrize(
    "text",
    [
        "device.driver == 'd.io' && A.ok && !device.allowMultipleAllocations",
        "A.name == 'H100 x[1]' && A.name.lowerAscii().startsWith('h100') && A.name.matches('^H[0-9]+')",
        "A.cores < 4.5 && A.cores in [2, 4]",
        "device.attributes['other.io'].root == 'r1' && device.attributes[device.driver].cores == 4",
        "!has(device.attributes['unknown.io'].x) && !('unknown.io' in device.attributes) && 'd.io' in device.capacity",
        "size(device.capacity['unknown.io']) == 0 && A.?absent.orValue(3) == 3",
        "device.attributes[?'unknown.io'].hasValue() == false",
        "A.absent == 1 || true",
        "cel.bind(a, device.attributes['d.io'], a.cc.major() == 10 && a.name.startsWith('H') && a.cores + 1 == 5)",
        "cel.bind(a, device.attributes['d.io'], a.cores == 4) // device.attributes[",
        "MEMORY.isLessThan(quantity('80Gi')) && MEMORY.compareTo(quantity('40960Mi')) > 0",
        "quantity('1Gi') == quantity('1024Mi') && quantity('500m').add(quantity('1.5')).sub(1).asInteger() == 1",
        "sign(quantity('-1')) == -1 && !quantity('1.5').isInteger() && quantity('1k').asApproximateFloat() == 1000.0",
        "isQuantity('1e3') && !isQuantity('1 GB')",
        "A.cc.isGreaterThan(semver('9.0.0')) && A.cc.major() == 10 && A.cc == semver('10.0.0+build')",
        "semver('1.0.0-a.2').isLessThan(semver('1.0.0-a.10')) && semver('1.0.0-rc').isLessThan(semver('1.0.0'))",
        "!isSemver('v1.02') && semver('v1.02', true) == semver('1.2.0')",
        "A.zones.includes(2) && A.cores.includes(4) && !A.ok.includes(1) && A.zones.all(i, zone, zone > i)",
        "sets.contains([1, 2], A.zones) && A.zones.sum() == 3 && A.zones.max() == 2 && A.zones.isSorted()",
        "A.name.find('([A-Z])([0-9]+)') == 'H100' && A.name.findAll('[0-9]+') == ['100', '1'] && 'a'.find('z') == ''",
        "'ab 12'.findAll('[0-9]*') == ['', '', '', '12'] && 'a1b2'.findAll('[a-z]', 1) == ['a']",
        "[3, A.cores, 3].indexOf(4) == 1 && [3, 4, 3].lastIndexOf(3) == 2 && [[1]].indexOf([2]) == -1",
        "A.name.indexOf('0') == 2 && A.name.indexOf('0', 3) == 3 && A.name.lastIndexOf('1', 5) == 1",
        "1 < 1.5 && 2u >= 2.0 && size(A.name) > 8.5",
        "ip('::1').isLoopback() && ip('192.0.2.1').isGlobalUnicast() && ip('fe80::1').isLinkLocalUnicast()",
        "!isIP('192.0.2.01') && !isIP('::ffff:192.0.2.1') && !isIP('fe80::1%a') && !ip.isCanonical('2001:DB8::1')",
        "string(cidr('192.0.2.7/24').masked()) == '192.0.2.0/24' && string(A.cores) == '4' && !isCIDR('192.0.2.0')",
        "cidr('192.0.2.0/24').containsIP(ip('192.0.2.9')) && !cidr('::/0').containsCIDR('192.0.2.0/25')",
        "cel.bind(u, url('https://me@[::1]:8/a b?k=1&k=2'), u.getHostname() + u.getEscapedPath() == '::1/a%20b')",
        "url('/x?k=1&k=2').getQuery()['k'] == ['1', '2'] && !isURL('x/y') && !isURL('https://a.test:port/')",
        "!format.dns1123Label().validate('h100').hasValue() && format.dns1035Label().validate('1a').hasValue()",
        "!format.named('nothing').hasValue() && format.named('date').value().validate('2026-02-30').hasValue()",
    ],
)
def test_true(text):
    assert answer(text) is True


@pytest.mark.parametrize(
    "text, cause, unsupported",
    [
        ("A.absent == 1", 'no such key: "absent"', False),
        ("!(device.attributes['unknown.io'].x == 1)", 'no such key: "x"', False),
        ("MEMORY > A.cores", "overload", False),
        ("MEMORY.compareTo(A.cc) == 0", "not a quantity", False),
        ("quantity('lots') == MEMORY", "not a quantity", False),
        ("A.cores", "not a bool", False),
        ("authorizer.path('/').check('get').allowed()", "undeclared reference", True),
        ("[duration('1s')].sum() == duration('1s')", "", True),
        ("1 +", "Syntax error", True),
        ("lists.range(9999).all(x, lists.range(9999).all(y, true))", "budget", True),
        ("true" + " " * 11_000, "longer than", True),
    ],
    ids=lambda value: str(value)[:40],
)
def test_failure(text, cause, unsupported):
    failure = answer(text)
    assert isinstance(failure, Failure)
    assert cause in failure.cause
    assert failure.unsupported == unsupported


def test_a_false_selector_shields_the_next():
    assert selects(["device.driver == 'other'", "device.attributes['other'].x"], OFFER) is False


@pytest.mark.parametrize(
    "text",
    [
        "device.attributes['d.io'].uuid == 'a'",
        "device.attributes['d.io']['uu' + 'id'] == 'a'",
        "device.attributes['d.io'].exists(key, value, value == 'a')",
        "cel.bind(x, device.attributes['d.io'], x.?uuid.orValue('') == 'a')",
    ],
)
def test_cached_answers_are_not_given_for_a_device_that_differs(text):
    assert [selects([text], offer) for offer in offers(*(b.device(n, {"uuid": n}) for n in "ab"))] == [True, False]


@pytest.mark.parametrize(
    "text, drivers",
    [
        ('device.driver=="a" && device.attributes["b"].x', {"a"}),
        ("'a' == device.driver || device.driver in ['b', 'c']", {"a", "b", "c"}),
        ("device.attributes['a'].type == 'gpu'", {"a"}),
        ("device.driver != 'a' && !(device.driver == 'b')", set()),
    ],
)
def test_the_drivers_that_a_selector_names(text, drivers):
    assert drivers_named([text]) == drivers


@pytest.mark.parametrize(
    "text, value",
    [
        ("1", 1),
        ("100m", Fraction(1, 10)),
        ("1.5Gi", 3 * 2**29),
        ("1e3", 1000),
        ("1E", 10**18),
        (".5k", 500),
        ("0.1n", Fraction(1, 10**9)),
    ],
)
def test_quantities(text, value):
    assert parse_quantity(text) == value


@pytest.mark.parametrize("text", ["", "1GB", "1K", "1e999999", "0x10", "1_000", "\u0661"])
def test_what_is_not_a_quantity(text):
    with pytest.raises(ValueError, match="not a quantity"):
        parse_quantity(text)
