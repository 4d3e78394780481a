"""The page in Chromium, over TLS, on a real API server and a real Prometheus. Only the exporter is a stand-in."""

from http.server import BaseHTTPRequestHandler

import trustme
from playwright.sync_api import expect

from tests import builders as b
from tests.browser import chromium, tab
from tests.control_plane import relay
from tests.control_plane.prometheus import prometheus, scraping
from tests.needs import fetched
from tests.serving import serving


class Exporter(BaseHTTPRequestHandler):
    def do_GET(self):
        self.send_response(200)
        self.end_headers()
        self.wfile.write(b"".join(b'DCGM_FI_DEV_GPU_UTIL{UUID="GPU-%d"} 70\n' % at for at in range(2)))


def test_the_page_follows_a_pod_from_the_backlog_to_its_card(plane, admin, tmp_path, save):
    admin.create(b.node(unschedulable=True), b.nvidia_class(), b.resource_slice("n1", b.gpus(2)), b.template("t"))
    pem = tmp_path / "server.pem"
    (authority := trustme.CA()).issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(pem)
    flags = ["--kubeconfig", plane.admin_kubeconfig, "--token-file", save("secret", "token")]
    flags += ["--tls-cert", pem, "--tls-key", pem, "--scrape-interval", "200ms"]
    flags += ["--prometheus-ca-file", tmp_path / "store" / "ca.pem"]
    with (
        relay.serving(Exporter) as exporter,
        prometheus(
            fetched("prometheus"), tmp_path / "store", ca=authority, **scraping(dcgm=[exporter.removeprefix("http://")])
        ) as store,
        serving(*flags, "--prometheus", store.url) as server,
        chromium() as browser,
        tab(browser, ignore_https_errors=True) as page,
    ):
        assert server.url.startswith("https://")
        page.goto(f"{server.url}/#/backlog")
        page.fill("#token", "secret")
        page.keyboard.press("Enter")
        admin.create(b.pod("train", None, templates=["t"]))
        expect(page.locator(".waiting")).to_contain_text("cordoned")

        admin.patch(b.node(), {"spec": {"unschedulable": False}})
        expect(page.locator(".waiting")).to_have_count(0)
        page.click("#tab-fleet")
        expect(page.locator('.card[title*="ml/train at 70%"]')).to_have_count(1)
        admin.delete(b.pod("train"))
        expect(page.locator(".card .free")).to_have_count(2)
