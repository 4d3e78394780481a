// Where the data comes from: the file itself, or the server, which is asked every few seconds whether it has more.

const POLL_MS = 2000;
const PATIENCE_MS = 3000;
const saved = JSON.parse($("data").textContent);
// By name: { fleet, backlog, error, stale, serials }.
const clusters = new Map();
const contact = { isLost: false, needsToken: false, wasRefused: false };

const currentName = () => address.options.cluster ?? clusters.keys().next().value;
const current = () => clusters.get(currentName());

function prepareFleet(fleet) {
  fleet.holders = fleet.holders.map(([namespace, name, kind, workloadKind, workload, queue, allocated, measured, idle, idleCost]) => ({
    namespace, kind, workloadKind, queue, allocated, measured, idle, idleCost, nodes: [],
    ref: `${namespace}/${name}`, workload: `${namespace}/${workload}`,
    text: searchable(namespace, name, workloadKind, workload, fleet.queues.length && queue, idle && "idle"),
  }));
  fleet.findings = fleet.findings.map(([code, severity, kind, object, message, node, namespace]) => (
    { code, severity, kind, object, message, node, namespace, text: searchable(code, severity, kind, object, node, message) }
  ));
  const findingsOn = Map.groupBy(fleet.findings, (finding) => finding.node);
  fleet.nodes = fleet.nodes.map(([name, state, models, exact, counts, cards]) => {
    const [gpus, allocated, free, unavailable, unknown] = counts;
    const holders = [...new Set(cards.flat().map((piece) => fleet.holders[piece[1]]).filter(Boolean))];
    const findings = findingsOn.get(name) ?? [];
    const own = searchable(name, state, models, findings.map((finding) => finding.code));
    holders.forEach((holder) => holder.nodes.push(name));
    const text = own + holders.map((holder) => holder.text).join("");
    return { name, state, models, exact, gpus, allocated, free, unavailable, unknown, cards, holders, findings, own, text };
  });
  fleet.namesBy = new Map();
  fleet.nodeByName = new Map(fleet.nodes.map((node) => [node.name, node]));
  for (const [rows, field] of [[fleet.teams, "namespace"], [fleet.queues, "queue"]]) {
    const groups = Map.groupBy(fleet.holders, (holder) => holder[field]);
    for (const row of rows) Object.assign(row, idleness(groups.get(row.name) ?? []), { text: searchable(row.name, row.parent) });
  }
  return Object.assign(fleet, idleness(fleet.holders));
}

/** The cost is null unless every idle card has a price. */
function idleness(holders) {
  const isPriced = holders.every((holder) => holder.idleCost !== null);
  const [measured, idle, cost] = ["measured", "idle", "idleCost"].map((field) => sum(holders, (holder) => holder[field]));
  return { measured, idle, idleCost: isPriced ? cost : null };
}

function prepareBacklog(backlog) {
  for (const row of backlog.workloads) row.text = searchable(row.name, row.kind, row.state, row.code);
  return backlog;
}

/** The token stays in this tab's storage and in a header. It is never part of an address. */
async function request(path, query = {}, options = {}) {
  const url = new URL(`api/v1/${path}`, location.origin + location.pathname);
  url.search = new URLSearchParams(Object.entries(query).filter(([, value]) => value));
  const token = sessionStorage.getItem("token");
  const headers = { "X-Gpuledger-Page": "1", ...(token && { Authorization: `Bearer ${token}` }) };
  const response = await fetch(url, { headers, ...options });
  if (response.status === 401 && token === sessionStorage.getItem("token")) {
    Object.assign(contact, { needsToken: true, wasRefused: Boolean(token) });
    sessionStorage.removeItem("token");
    draw();
  }
  if (response.ok) return response.json();
  const text = await response.text();
  throw new Error(text.startsWith("{") ? JSON.parse(text).error : text);
}

const PARTS = { fleet: prepareFleet, backlog: prepareBacklog };

function isWanted(name, part) {
  if (part === "fleet") return name === currentName() || address.view === "clusters";
  return name === currentName() && ["backlog", "team", "workload"].includes(address.view);
}

let isBehind = false;

/** New figures wait while text is selected or a menu is open, since drawing would take those away. */
function catchUp() {
  const isMenuOpen = CSS.supports("selector(:open)") && $("view").querySelector("select:open");
  if (isBehind && !isMenuOpen && (getSelection().isCollapsed || !$("view").contains(getSelection().anchorNode))) {
    isBehind = false;
    draw();
  }
}

/** Fetch what this view needs and has not got, or has in an older version. */
function load() {
  for (const [name, cluster] of saved ? [] : clusters) {
    for (const [part, prepare] of Object.entries(PARTS)) {
      const serial = cluster.status[part];
      if (cluster.error || cluster.loading[part] || cluster.serials[part] === serial || !isWanted(name, part)) continue;
      cluster.loading[part] = true;
      request(part, { cluster: name })
        .then((data) => {
          Object.assign(cluster, { [part]: prepare(data), failure: "" });
          cluster.serials[part] = serial;
        })
        .catch((error) => (cluster.failure = error.message))
        .finally(() => {
          cluster.loading[part] = false;
          isBehind = true;
          catchUp();
        });
    }
  }
}

let nextPoll;
async function poll() {
  clearTimeout(nextPoll);
  const before = JSON.stringify([contact, [...clusters.values()].map((each) => [each.stale, each.error])]);
  try {
    const backlog = isWanted(currentName(), "backlog") && currentName();
    for (const status of (await request("page", { backlog }, { signal: AbortSignal.timeout(PATIENCE_MS) })).clusters) {
      if (!clusters.has(status.name)) clusters.set(status.name, { serials: {}, loading: {} });
      Object.assign(clusters.get(status.name), { status, stale: status.stale, error: status.error });
    }
    Object.assign(contact, { isLost: false, needsToken: false });
    load();
    catchUp();
  } catch {
    contact.isLost = !contact.needsToken;
  }
  if (before !== JSON.stringify([contact, [...clusters.values()].map((each) => [each.stale, each.error])])) draw();
  clearTimeout(nextPoll);
  // A hidden tab asks for nothing, so that it costs the server nothing.
  if (!contact.needsToken && !document.hidden) nextPoll = setTimeout(poll, POLL_MS);
}

// The answers to questions that the address asks, by their request. Each is asked once while its view is open.
const answers = new Map();

/** { result } or { error } once it is there, and until then {}. */
function answerTo(path, query, body) {
  const key = JSON.stringify([path, query, body]);
  if (!answers.has(key)) {
    const answer = {};
    answers.set(key, answer);
    request(path, { cluster: currentName(), ...query }, body ? { method: "POST", body } : {})
      .then((result) => (answer.result = result), (error) => (answer.error = error.message))
      .finally(draw);
  }
  return answers.get(key);
}
