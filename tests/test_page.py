"""The web page, in a real Chromium."""

import json

import pytest
from playwright.sync_api import expect, sync_playwright

from tests import builders as b
from tests.builders import GPU, node, pod
from tests.control_plane.admin import wait_for
from tests.needs import on_path
from tests.serving import serving

# No name resolves, so neither a page nor the browser itself can reach anything but our own server.
OFFLINE = ["--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1", "--no-proxy-server", "--disable-quic"]
HOSTILE = (
    """</script><!--<script>window.ran = 1</script><img src=x onerror="window.ran = 1">{data}{script}\u202e&amp;"""
)
REFRESH_MS = 5000

expect.set_options(timeout=30_000)


@pytest.fixture(scope="module")
def browser():
    program = on_path("chromium", "chromium-browser")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=program, args=OFFLINE)


@pytest.fixture
def page(browser):
    with browser.new_context() as context:
        page, errors = context.new_page(), []
        page.on("pageerror", lambda error: errors.append(error))
        page.on("console", lambda message: "Content Security Policy" in message.text and errors.append(message.text))
        yield page
    assert errors == []


@pytest.fixture
def show(page, run, save):
    """Open what `report -o html` writes."""

    def open_report(*words):
        result = run("report", *words, "-o", "html")
        assert result.exit_code == 0, result.stderr
        page.goto(save(result.stdout, "page.html").as_uri())

    return open_report


def names(page):
    return page.locator(".node > b").all_text_contents()


def colours(page, holder):
    """Of the pieces whose tooltip has some text in it."""
    pieces = page.locator(f'.card i[title*="{holder}"]')
    return set(pieces.evaluate_all("pieces => pieces.map(piece => getComputedStyle(piece).backgroundColor)"))


def test_it_shows_what_report_says(page, show, run):
    show("--demo")
    report = json.loads(run("report", "--demo", "--by", "node", "-o", "json").stdout)
    shown = [float(text) for text in page.locator("#totals b").all_text_contents()]
    assert shown == [round(value, 2) for value in report["totals"].values()]
    assert names(page) == [row["name"] for row in report["rows"]]
    assert page.locator(".card").count() == report["totals"]["gpus"]
    expect(page.locator("#pending")).to_contain_text("device-taint research/pretrain")
    expect(page.locator("#findings")).to_contain_text("idle-gpu research/old-notebook")
    expect(page.locator("#banner")).to_be_hidden()


def test_a_partition_is_drawn_to_scale(page, show, save):
    parts = [b.mig(0, "4g.20gb"), b.mig(0, "2g.10gb", 4), b.mig(0, "1g.5gb", 6)]
    show("-f", save([node(), b.resource_slice("n1", parts), *b.user("p", parts[0]["name"])]))
    card, held = (page.locator(each).bounding_box()["height"] for each in (".card", ".held"))
    assert held / card == pytest.approx(4 / 7, abs=0.06)
    assert page.locator(".card .free").count() == 2


def test_cluster_text_stays_text(page, show, save):
    objects = [
        node(HOSTILE),
        b.resource_slice(HOSTILE, [b.gpu(0, HOSTILE), b.gpu(1, HOSTILE, taints=[b.taint(HOSTILE)])], pool="pool"),
        pod(HOSTILE, HOSTILE, namespace=HOSTILE, claims=["c"], metadata=b.owned_by("Job", HOSTILE)),
        b.claim("c", "gpu-0", on=HOSTILE, pool="pool", namespace=HOSTILE),
        pod("lost", HOSTILE, namespace=HOSTILE, claims=[HOSTILE]),
        pod("waiting", None, {GPU: 1}, namespace=HOSTILE),
    ]
    show("-f", save(objects))
    page.select_option("#colour", "workload")
    for part in ("#nodes", "#legend", "#models", "#teams", "#pending", "#findings"):
        assert "<img src=x" in page.locator(part).text_content(), part
    assert names(page) == [HOSTILE]
    assert HOSTILE in page.locator(".held").get_attribute("title")
    assert (page.evaluate("window.ran"), page.locator("img").count(), page.locator("script").count()) == (None, 0, 2)


def test_the_file_loads_nothing(page, show):
    requests = []
    page.on("request", lambda request: requests.append(request.url))
    show("--demo")
    page.wait_for_load_state("networkidle")
    assert requests == [page.url]


def test_search(page, show):
    show("--demo")
    everything = names(page)
    for text, found in {"MI300X": ["mi300x-1"], "cordoned": ["flex-1"], " Job/finetune ": ["h100-1"]}.items():
        page.fill("#search", text)
        assert names(page) == found
    assert page.locator(".card i:not(.dim)").count() == 4
    page.fill("#search", "(no such thing")
    assert names(page) == []
    expect(page.locator("#findings")).to_have_text("Nothing matches.")
    page.fill("#search", "")
    assert names(page) == everything


def test_colours(page, show):
    show("--demo")
    serving_team, research = colours(page, "serving/"), colours(page, "research/")
    assert len(serving_team) == len(research) == 1
    assert serving_team != research
    page.select_option("#colour", "workload")
    assert (len(colours(page, "research/")), len(colours(page, "Job/finetune"))) == (2, 1)
    expect(page.locator("#legend")).to_contain_text("research/Job/finetune")
    page.select_option("#colour", "utilization")
    idle, unmeasured, busy = (colours(page, name) for name in ("old-notebook", "rerank", "finetune"))
    assert len(idle) == len(unmeasured) == 1
    assert len(idle | unmeasured | busy) == 2 + len(busy)


def test_a_cluster_with_no_gpus(page, show, save):
    show("-f", save([node()]))
    expect(page.locator("#nodes")).to_have_text("No GPUs found.")
    expect(page.locator('option[value="utilization"]')).to_be_disabled()


def test_the_served_page_refreshes_itself_and_says_when_it_cannot(page, save):
    def busy(percent):
        text = f'DCGM_FI_DEV_GPU_UTIL{{gpu="0",UUID="GPU-0",Hostname="n1"}} {percent}\n'
        return save(text, "next.prom").replace(cluster.with_name("gpu.prom"))

    def comes_to_show(locator):
        return wait_for(lambda: page.clock.run_for(REFRESH_MS) or locator.is_visible(), "the page to change")

    cluster = save([node(), b.resource_slice("n1", b.gpus(2)), *b.user("p", "gpu-0")])
    requests = set()
    page.on("request", lambda request: requests.add(request.url))
    page.clock.install()
    with serving("-f", cluster, "--metrics", busy(80), "--scrape-interval", "50ms") as server:
        page.goto(server.url)
        expect(page.locator('.held[title*="80% busy"]')).to_be_visible()
        page.fill("#search", "ml/p")
        busy(20)
        assert comes_to_show(page.locator('.held[title*="20% busy"]'))
        assert page.locator(".dim").count() == 1
    assert comes_to_show(page.locator("#banner", has_text="does not answer"))
    assert names(page) == ["n1"]
    assert requests == {f"{server.url}/", f"{server.url}/api/v1/fleet"}


def test_a_browser_gets_in_with_the_token_as_its_password(browser, save):
    credentials = {"username": "anyone", "password": "secret"}
    with (
        serving("--demo", "--token-file", save("secret", "token")) as server,
        browser.new_context(http_credentials=credentials) as context,
    ):
        page = context.new_page()
        page.goto(server.url)
        expect(page.locator("#nodes")).to_contain_text("h100-1")


def test_5000_nodes_make_a_small_document(page, show, save):
    nodes = [node(f"node-{at:04}", {GPU: 8}) for at in range(5000)]
    pods = [pod(f"pod-{at:04}", f"node-{at:04}", {GPU: 3}, namespace=f"team-{at % 500}") for at in range(5000)]
    show("-f", save(json.dumps(b.as_list(*nodes, *pods))))
    first = len(names(page))
    expect(page.locator("#totals b").first).to_have_text("40,000")
    assert page.locator("*").count() < 10_000
    page.click("#more")
    assert len(names(page)) == 2 * first > 0
    page.fill("#search", "pod-4999")
    assert names(page) == ["node-4999"]
    expect(page.locator("#more")).to_be_hidden()
