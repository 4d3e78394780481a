// Which view the address names, and the frame around it.

const VIEWS = new Map(Object.entries({
  fleet: [fleetView, "fleet"], node: [nodeView, "fleet"], teams: [teamsView, "teams"], team: [teamView, "teams"],
  queue: [queueView, "teams"], workload: [workloadView, "teams"], backlog: [backlogView, "backlog"],
  findings: [findingsView, "findings"], ask: [askView, "ask"], clusters: [clustersView, "clusters"],
}));
// These are about one thing, or have no list, so a search that starts in them goes to the fleet.
const NOT_SEARCHED = ["node", "ask"];

const tokenInput = h("input", { id: "token", type: "password", required: true, autocomplete: "current-password", pattern: "\\s*[!-~]+\\s*" });
const refusal = h("p.error", { role: "alert" });
const signInPage = [h("form.panel", {
  id: "sign-in",
  onsubmit(event) {
    event.preventDefault();
    sessionStorage.setItem("token", tokenInput.value.trim());
    tokenInput.value = refusal.textContent = "";
    answers.clear();
    poll();
  },
}, h("h1", "Sign in"), h("label", "The token in gpuledger's --token-file", tokenInput), refusal, h("button", { type: "submit" }, "Sign in"))];

/** While there is a search, each tab says how much of its own matches. */
function drawTabs({ fleet, backlog } = {}) {
  const count = (things) => things && (needles.length ? matching(things) : things).length;
  const tabs = {
    clusters: clusters.size > 1 && ["Clusters"],
    fleet: ["Fleet", needles.length && count(fleet?.nodes)],
    teams: ["Teams", needles.length && fleet && count([...fleet.teams, ...fleet.queues])],
    backlog: ["Backlog", count(backlog?.workloads)],
    findings: ["Findings", count(fleet?.findings)],
    ask: !saved && ["Ask"],
  };
  redraw($("tabs"), Object.entries(tabs).filter(([, tab]) => tab).map(([name, [title, figure]]) => h("a",
    { id: `tab-${name}`, href: href([name], { q: name !== "ask" && address.options.q }), "aria-current": VIEWS.get(address.view)?.[1] === name && "page" },
    title, figure > 0 && h("small", number(figure)))));
}

function drawClusterChoice() {
  const names = [...clusters.keys()];
  const signature = JSON.stringify([names, currentName()]);
  if ($("cluster").dataset.shows === signature) return;
  $("cluster").dataset.shows = signature;
  // A node or workload of one cluster means nothing in the next.
  const onchange = (event) => go(href([address.view === "clusters" ? "fleet" : VIEWS.get(address.view)?.[1] ?? "fleet"], { cluster: event.target.value, q: address.options.q }));
  redraw($("cluster"), names.length < 2 ? names[0] : h("select", { "aria-label": "Cluster", onchange },
    names.map((name) => h("option", { value: name, selected: name === currentName() }, name))));
}

function drawNotices(cluster) {
  const when = cluster?.fleet && new Date(cluster.fleet.time).toLocaleString("en-GB", { dateStyle: "medium", timeStyle: "long" });
  const trouble = [
    contact.isLost && `gpuledger does not answer${when ? `. These figures are from ${when}` : ""}.`,
    cluster?.stale && !cluster.error && "The view of the cluster is stale.",
    cluster?.fleet?.complete === false && "Not everything could be read, so some figures may be too low.",
    saved && when && `This is a saved report of ${currentName()} as of ${when}.`,
  ].filter(Boolean).join(" ");
  if ($("banner").textContent !== trouble) $("banner").textContent = trouble;
  $("banner").hidden = !trouble || contact.needsToken;
  $("updated").textContent = when && !contact.needsToken ? `Counted ${when}.` : "";
}

function content(cluster) {
  const [view] = VIEWS.get(address.view) ?? [];
  if (contact.needsToken) {
    refusal.textContent = contact.wasRefused ? "That token is not accepted. It may have been changed." : "";
    return signInPage;
  }
  if (!view) return [h("h1", "There is no such view"), h("p", link("Go to the fleet", ["fleet"]))];
  if (view === clustersView) return view();
  if (!cluster && clusters.size) return [h("h1", "There is no such cluster"), h("p", link("See the clusters", ["clusters"], { cluster: "" }))];
  if (!cluster?.fleet) return [h("h1", "gpuledger"), h("p", { role: "status" }, cluster?.error ? `${currentName()} has not been read: ${cluster.error}` : cluster?.failure || "Loading...")];
  const warnings = view === fleetView ? cluster.fleet.warnings.slice(0, 3).map((warning) => h("p.notice", `${warning}.`)) : [];
  return warnings.length ? [warnings, view(cluster, ...address.names)] : view(cluster, ...address.names);
}

function draw() {
  const cluster = current();
  const shown = content(cluster);
  // The forms are the same elements each time, and are left alone.
  if (shown[0] !== $("view").firstChild) {
    redraw($("view"), shown);
    if (shown === signInPage) tokenInput.focus();
  }
  drawTabs(contact.needsToken ? {} : cluster);
  drawClusterChoice();
  drawNotices(cluster);
  $("tabs").hidden = $("search").hidden = $("cluster").hidden = contact.needsToken;
  $("home").href = href(["fleet"]);
  document.title = [address.names.at(-1) ?? address.view, currentName(), "gpuledger"].filter(Boolean).join(" - ");
}

function navigated() {
  const place = () => JSON.stringify([address.view, address.names, address.options.cluster]);
  const before = place();
  address = readAddress();
  setSearch(address.options.q ?? "");
  if ($("search").value.trim() !== (address.options.q ?? "").trim()) $("search").value = address.options.q ?? "";
  if (!saved && address.view === "ask") fillForms();
  if (place() !== before) answers.clear();
  draw();
  load();
  return place() !== before;
}

// Back and Forward restore the scroll by themselves, so only a click on a link goes to the top.
let wasClicked = false;
addEventListener("click", (event) => (wasClicked = Boolean(event.target.closest?.("a"))));
addEventListener("hashchange", () => {
  if (navigated() && wasClicked) {
    scrollTo(0, 0);
    $("view").focus({ preventScroll: true });
  }
  wasClicked = false;
});
addEventListener("keydown", (event) => {
  if (event.key === "/" && !event.target.closest?.("input, textarea, select")) {
    event.preventDefault();
    $("search").focus();
  }
});
$("search").addEventListener("input", (event) => {
  const q = event.target.value;
  // Only the first letter is a step for Back.
  const isFirst = !address.options.q;
  go(NOT_SEARCHED.includes(address.view) ? href(["fleet"], { q }) : here({ q, nodes: "" }), isFirst);
  scrollTo(0, 0);
});

for (const [name, { fleet, backlog, error }] of saved ?? []) {
  clusters.set(name, error ? { error } : { fleet: prepareFleet(fleet), backlog: prepareBacklog(backlog) });
}
navigated();
if (!saved) {
  document.addEventListener("visibilitychange", () => document.hidden || contact.needsToken || poll());
  poll();
}
