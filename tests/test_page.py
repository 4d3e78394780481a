"""The web page, in a real Chromium."""

import json
import re
import signal

import pytest
from playwright.sync_api import expect

from tests import builders as b
from tests.browser import chromium, tab
from tests.builders import GPU, node, pod
from tests.needs import axe_core
from tests.serving import serving
from tests.test_queues import BACKLOG
from tests.test_what_if import replica

HOSTILE = (
    """</script><!--<script>window.ran = 1</script><img src=x onerror="window.ran = 1">{data}{script}\u202e&amp;"""
)
PHONE = {"viewport": {"width": 390, "height": 800}, "has_touch": True}


@pytest.fixture(scope="module")
def browser():
    with chromium() as running:
        yield running


@pytest.fixture
def page(browser):
    with tab(browser) as opened:
        yield opened


@pytest.fixture(scope="module")
def demo():
    with serving("--demo") as server:
        yield server


@pytest.fixture
def show(page, run, save):
    """Open what `report -o html` writes."""

    def open_report(*words, view=""):
        result = run("report", *words, "-o", "html")
        assert result.exit_code == 0, result.stderr
        page.goto("about:blank")
        page.goto(f"{save(result.stdout, 'page.html').as_uri()}#/{view}")

    return open_report


def names(page):
    return page.locator(".node h3 a")


def rows(page, table):
    return page.get_by_role("group", name=table, exact=True).locator("tbody tr")


def go(page, view):
    page.evaluate("view => new Promise(done => { onhashchange = () => done(); location.hash = `#/${view}`; })", view)


def test_it_shows_what_report_says(page, show, run):
    show("--demo")
    report = json.loads(run("report", "--demo", "--by", "node", "-o", "json").stdout)
    shown = [float(text) for text in page.locator(".totals b").all_text_contents()[:-1]]
    assert shown == [round(value, 2) for value in report["totals"].values()]
    assert names(page).all_text_contents() == [row["name"] for row in report["rows"]]
    assert page.locator(".card").count() == report["totals"]["gpus"]


def test_the_address_has_the_view_and_back_returns_to_it(page, demo):
    page.goto(demo.url)
    page.locator("#search").press_sequentially("h100")
    page.select_option("#colour", "workload")
    address, found = page.url, ["h100-1", "h100-2", "h100-3"]
    expect(names(page)).to_have_text(found)
    names(page).first.click()
    expect(page.locator("h1")).to_have_text("h100-1")
    page.go_back()
    for _ in range(2):
        expect(names(page)).to_have_text(found)
        assert (page.input_value("#search"), page.input_value("#colour"), page.url) == ("h100", "workload", address)
        page.goto("about:blank")
        page.goto(address)


def test_signing_in_and_a_token_that_changes(page, save):
    def sign_in(token):
        page.fill("#token", token)
        page.keyboard.press("Enter")

    addresses = []
    page.on("request", lambda request: addresses.append(request.url))
    with serving("--demo", "--token-file", save("first-secret", "token")) as server:
        page.goto(f"{server.url}/#/node/h100-1")
        sign_in("wrong-secret")
        expect(page.get_by_role("alert")).to_contain_text("not accepted")
        sign_in("first-secret")
        expect(page.locator("h1")).to_have_text("h100-1")
        save("second-secret", "token")
        expect(page.get_by_role("alert")).to_contain_text("may have been changed")
        sign_in("second-secret")
        expect(page.locator("h1")).to_have_text("h100-1")
        assert not any("secret" in each for each in (*addresses, page.url, server.log))


@pytest.mark.parametrize("how", ["tap", "click", "keyboard"])
def test_a_shared_card_opens_to_its_holders(browser, run, save, how):
    sharers = pod("first", claims=["c"]), pod("second", claims=["c"]), b.claim("c", "gpu-0"), *b.user("other", "gpu-1")
    html = run("report", "-f", save([node(), b.resource_slice("n1", b.gpus(2)), *sharers]), "-o", "html").stdout
    with tab(browser, **PHONE) as page:
        page.goto(save(html, "page.html").as_uri())
        if how == "keyboard":
            for _ in range(40):
                page.keyboard.press("Enter" if page.locator(".card:focus").count() else "Tab")
                if "card=1" in page.url:
                    break
        else:
            getattr(page.locator(".card").first, how)()
        expect(rows(page, "pieces").locator("td:first-child")).to_have_text(["ml/first", "ml/second"])


def test_each_of_a_pods_plugin_cards_has_its_own_reading(page, show, save):
    labels = 'Hostname="n1",namespace="ml",pod="p",container="main"'
    text = "".join(
        f'DCGM_FI_DEV_GPU_UTIL{{gpu="{at}",UUID="GPU-{at}",{labels}}} {0 if at else 95}\n' for at in range(8)
    )
    dump = save([node("n1", {GPU: 8}), pod("p", "n1", {GPU: 8})])
    show("-f", dump, "--metrics", save(text, "gpu.prom"), view="fleet?colour=utilization")
    assert page.locator(".card i").all_text_contents() == ["95", *"0" * 7]
    go(page, "teams")
    expect(rows(page, "teams").locator("td")).to_have_text(["ml", "8", "0", "0", "7"])


def test_of_eight_pending_pods_with_room_for_one_seven_wait_and_every_shape_has_its_reason(page, show, save):
    alike = [pod(f"alike-{at}", None, {GPU: 4}) for at in range(8)]
    too_large = [pod(f"large-{at}", None, {GPU: 5 + at}) for at in range(15)]
    others = node("cpu", taints=[b.taint()]), node("cpu-2", taints=[b.taint()])
    show("-f", save([node("n1", {GPU: 4}), *others, *alike, *too_large]), view="backlog")
    assert page.locator(".waiting .good").count() == 1
    assert page.locator(".waiting", has_text="Others are ahead of it").filter(has_text=GPU).count() == 7
    assert page.locator(".waiting", has_text="ml/large-").filter(has_text=GPU).count() == 15


def test_the_map_agrees_with_the_figures(page, show, run, save):
    show("--demo", view="fleet?q=mi300x")
    model = next(
        row for row in json.loads(run("report", "--demo", "-o", "json").stdout)["rows"] if "MI300X" in row["name"]
    )
    assert page.locator(".card .free").count() == model["largestFreeBlock"]

    replicas = b.nvidia_labels("Tesla-T4-SHARED", count=1, replicas=48, sharing_strategy="time-slicing")
    sliced = node("mig", {"nvidia.com/mig-3g.20gb": 4}, b.nvidia_labels("NVIDIA-A100-SXM4-40GB", count=2))
    pods = [pod(f"t{at}", "t4", {GPU: 1}) for at in range(24)]
    pods += [pod(f"m{at}", "mig", {"nvidia.com/mig-3g.20gb": 1}) for at in range(3)]
    show("-f", save([node("t4", {GPU: 48}, replicas), sliced, *pods]))
    for name in ("m0", "m1", "m2"):
        assert page.locator(f'.card[title*="ml/{name}"]').count() == 1
    card = page.locator('.card[title*="of t4"]')
    whole, held = (each.bounding_box()["height"] for each in (card, card.locator(".c0")))
    assert held / whole == pytest.approx(0.5, abs=0.06)


def test_search_takes_codes_and_several_words_and_reaches_every_finding(page, show, save):
    nodes = [
        node(f"n{at:03}", {GPU: 2}, b.nvidia_labels("Tesla-T4" if at else "T400"), healthy={GPU: 1})
        for at in range(520)
    ]
    show("-f", save([*nodes, pod("chat", "n007", {GPU: 1})]))
    for text, count in {"t4": "519 of 520", "chat t4": "1 of 520", "hat": "0 of 520"}.items():
        page.fill("#search", text)
        expect(page.locator("#node-count")).to_have_text(count)
    go(page, "findings")
    code = page.locator(".finding b").first.text_content().split()[1]
    page.fill("#search", f"{code} n519")
    expect(page.locator(".finding")).to_have_count(1)


@pytest.mark.parametrize("stop", [signal.SIGKILL, signal.SIGSTOP])
def test_a_server_that_stops_or_hangs_is_noticed_in_sight(browser, stop):
    with serving("--demo") as server, tab(browser, **PHONE) as page:
        page.goto(server.url)
        names(page).last.scroll_into_view_if_needed()
        server.process.send_signal(stop)
        expect(page.locator("#banner")).to_contain_text("does not answer. These figures are from")
        expect(page.locator("#banner")).to_be_in_viewport()
        assert page.evaluate("scrollY") > 0


def test_it_shows_that_it_is_loading_and_then_follows_the_readings(page, save):
    def busy(percent):
        text = f'DCGM_FI_DEV_GPU_UTIL{{gpu="0",UUID="GPU-0",Hostname="n1"}} {percent}\n'
        return save(text, "next.prom").replace(cluster.with_name("gpu.prom"))

    cluster, held = save([node(), b.resource_slice("n1", b.gpus(2)), *b.user("p", "gpu-0")]), []
    page.route("**/api/v1/fleet*", lambda route: held.append(route), times=1)
    with serving("-f", cluster, "--metrics", busy(80), "--scrape-interval", "50ms") as server:
        with page.expect_request("**/api/v1/fleet*"):
            page.goto(server.url)
        expect(page.locator("main")).to_contain_text("Loading")
        held[0].continue_()
        expect(page.locator('.card[title*="at 80%"]')).to_be_visible()
        busy(20)
        expect(page.locator('.card[title*="at 20%"]')).to_be_visible()


def test_the_file_says_which_cluster_and_when_and_loads_nothing(page, show, save):
    requests = []
    page.on("request", lambda request: requests.append(request.url))
    dead = node("dead", labels=b.nvidia_labels(count=8))
    show("--cluster", f"east={save([node('n1', {GPU: 1}), dead])}", "--now", "2026-03-05T12:00:00Z")
    expect(page.locator("#banner")).to_contain_text(re.compile("saved report of east as of [56] Mar 2026"))
    expect(page.locator(".node", has_text="dead")).to_contain_text("Driver not ready")
    go(page, "teams")
    expect(page.locator("main")).to_contain_text("Idleness is not measured")
    assert len(requests) == 1


def test_cluster_text_stays_text(page, show, save):
    objects = [
        node(HOSTILE),
        b.resource_slice(HOSTILE, [b.gpu(0, HOSTILE), b.gpu(1, HOSTILE, taints=[b.taint(HOSTILE)])], pool="pool"),
        pod(HOSTILE, HOSTILE, namespace=HOSTILE, claims=["c"], metadata=b.owned_by("Job", HOSTILE)),
        b.claim("c", "gpu-0", on=HOSTILE, pool="pool", namespace=HOSTILE),
        pod("lost", HOSTILE, namespace=HOSTILE, claims=[HOSTILE]),
        pod("waiting", None, {GPU: 1}, namespace=HOSTILE),
    ]
    show("-f", save(objects), view="fleet?colour=workload")
    assert names(page).all_text_contents() == [HOSTILE]
    for link in (".card", "td a", "#tab-teams", "td a", "#tab-backlog", "#tab-findings"):
        page.locator(link).first.click()
        expect(page.locator("main")).to_contain_text("<img src=x")
        assert (page.evaluate("window.ran"), page.locator("img").count(), page.locator("script").count()) == (
            None,
            0,
            2,
        )


def test_the_forms_run_fit_and_what_if_and_a_waiting_pod_gets_a_plan(page, save):
    nodes = node("n1", {GPU: 4}), node("n2", {GPU: 4})
    with serving(
        "-f", save([*nodes, replica("a", "n1", 2), pod("z", "n2", {GPU: 2}), pod("big", None, {GPU: 4})])
    ) as server:
        page.goto(f"{server.url}/#/ask")
        for text, answer in (("kind: [", "line"), (json.dumps(b.deployment(4, {GPU: 1})), "It fits.")):
            page.fill("#manifest", text)
            page.get_by_role("button", name="Run fit").click()
            expect(page.locator("#fit-result")).to_contain_text(answer)
        go(page, "node/n2")
        page.get_by_text("What if it is drained?").click()
        expect(rows(page, "stranded")).to_contain_text(["ml/z"])
        page.click("#tab-backlog")
        page.get_by_text("ml/big").click()
        page.get_by_text("Which pods would have to move?").click()
        expect(rows(page, "moves").locator("td")).to_have_text(["ml/a", "n1", "n2"])


def test_several_clusters(page, save):
    east, west = (save([node(name, {GPU: count})], f"{name}.json") for name, count in (("e1", 8), ("w1", 2)))
    with serving("--cluster", f"east={east}", "--cluster", f"west={west}") as server:
        page.goto(f"{server.url}/#/clusters")
        expect(page.locator(".totals b").first).to_have_text("10")
        rows(page, "clusters").get_by_text("west").click()
        expect(names(page)).to_have_text(["w1"])
        page.get_by_label("Cluster", exact=True).select_option("east")
        expect(names(page)).to_have_text(["e1"])
        assert server.api("report?by=cluster")["totals"]["gpus"] == 10
        assert {each.labels["cluster"] for each in server.metrics()["gpuledger_gpus"]} == {"east", "west"}


@pytest.mark.parametrize("options", [{"color_scheme": "light"}, {"color_scheme": "dark", **PHONE}], ids=str)
def test_axe_finds_nothing_serious_and_no_view_is_wider_than_the_screen(browser, demo, run, save, options):
    queues = save(run("report", "-f", save(BACKLOG), "-o", "html").stdout, "page.html").as_uri()
    dump = save([node("n1", {GPU: 2}), pod("p", "n1", {GPU: 1})], "2026-03-05T1000.json")
    bill = save(run("usage", "-f", dump, "--for", "2026-03-05", "-o", "html").stdout, "usage.html").as_uri()
    views = (
        "fleet",
        "fleet?colour=utilization",
        "node/h100-1",
        "team/research",
        "backlog",
        "findings",
        "ask?drain=h100-1",
    )
    with tab(browser, **options) as page:
        for address in (*(f"{demo.url}/#/{view}" for view in views), f"{queues}#/teams", bill):
            page.goto("about:blank")
            page.goto(address)
            expect(page.locator("body")).not_to_contain_text(re.compile(r"Loading\.\.\.|Working"))
            found = page.evaluate(f"() => {{ {axe_core()}\nreturn axe.run(); }}")["violations"]
            assert [(e["id"], e["nodes"][0]["html"]) for e in found if e["impact"] in ("serious", "critical")] == []
            assert page.evaluate("document.documentElement.scrollWidth <= innerWidth"), address


def test_5000_nodes_make_a_small_document(page, show, save):
    nodes = [node(f"node-{at:04}", {GPU: 8}) for at in range(5000)]
    pods = [pod(f"pod-{at:04}", f"node-{at:04}", {GPU: 3}, namespace=f"team-{at % 500}") for at in range(5000)]
    show("-f", save(json.dumps(b.as_list(*nodes, *pods))))
    first = names(page).count()
    expect(page.locator(".totals b").first).to_have_text("40,000")
    expect(page.locator("#tab-teams")).to_be_in_viewport()
    assert page.locator("*").count() < 3000
    page.click("#more-nodes")
    expect(names(page)).to_have_count(2 * first)
    page.fill("#search", "pod-4999")
    expect(names(page)).to_have_text(["node-4999"])


def test_a_phone_shows_why_a_cluster_was_not_read(browser, save, tmp_path):
    clusters = "--cluster", f"east={save([node('e1', {GPU: 8})])}", "--cluster", f"gone={tmp_path / 'none.json'}"
    with serving(*clusters) as server, tab(browser, **PHONE) as page:
        page.goto(f"{server.url}/#/clusters")
        expect(page.get_by_text("No such file")).to_be_in_viewport(timeout=5000)
