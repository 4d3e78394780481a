"""The web page of a running `serve` at 5,000 nodes, in Chromium."""

import statistics

from bench.fleet import fleet
from bench.measure import target
from tests.browser import chromium, tab
from tests.serving import serving

ROUNDS = 5
TYPED = "node-0042 team-7"
# Each gives the milliseconds until the frame that shows the result has been drawn.
_PAINTED = "new Promise(done => requestAnimationFrame(() => setTimeout(() => done(performance.now()))))"
_WATCH_LOAD = f"""new MutationObserver((_, watch) => {{
  if (document.querySelector(".card")) {{ watch.disconnect(); {_PAINTED}.then(at => window.paintedAt = at); }}
}}).observe(document, {{ childList: true, subtree: true }});"""
_WATCH_KEYS = f"""() => {{
  window.delays = [];
  addEventListener("keydown", key => addEventListener("input", async () => {{
    while ((address.options.q ?? "").trim() !== $("search").value.trim()) await new Promise(setTimeout);
    delays.push(await {_PAINTED} - key.timeStamp);
  }}, {{ once: true }}));
}}"""


def main() -> bool:
    loads, keys = [], []
    with serving("-f", fleet(5000)) as server, chromium() as browser:
        server.api("fleet")
        for _ in range(ROUNDS):
            with tab(browser) as page:
                page.add_init_script(_WATCH_LOAD)
                page.goto(server.url)
                page.locator(".card").first.wait_for()
                page.wait_for_timeout(200)
                loads.append(page.evaluate("paintedAt"))
                page.evaluate(_WATCH_KEYS)
                page.locator("#search").press_sequentially(TYPED, delay=150)
                page.wait_for_timeout(200)
                keys.append(page.evaluate("delays"))
                assert len(keys[-1]) == len(TYPED)
    by_key = [statistics.median(each) for each in zip(*keys, strict=True)]
    print(f"milliseconds for each key of {TYPED!r}:", *(f"{each:.0f}" for each in by_key))
    return all(
        [
            target("seconds to the first paint of the map", statistics.median(loads) / 1000, at_most=2),
            target("milliseconds from the slowest key to its result", max(by_key), at_most=100),
        ]
    )
