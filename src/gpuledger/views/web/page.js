"use strict";
// Text from the cluster reaches the page only as text nodes and attributes, never as markup.

const PAGE_NODES = 240;
const MOST_NOTES = 50;
const MOST_KEYS = 12;
const MOST_TEAMS = 12;
const REFRESH_MS = 5000;
const PATIENCE_MS = 30000;
const $ = (id) => document.getElementById(id);
const number = (value) => value.toLocaleString("en", { maximumFractionDigits: 2 });
const saved = JSON.parse($("data").textContent);
let fleet = saved;
let shownNodes = PAGE_NODES;
let lostContact = false;
let query = "";
// Colours are handed out in turn and kept, so that neighbours differ and a refresh changes none.
const hues = new Map();

function element(tag, className, ...children) {
  const made = document.createElement(tag);
  made.className = className;
  made.append(...children);
  return made;
}

function colourOf(name) {
  if (!hues.has(name)) hues.set(name, hues.size);
  const turn = hues.get(name);
  return `oklch(${turn % 2 ? 72 : 60}% 0.14 ${(255 + turn * 137.5) % 360})`;
}

const heat = (value) => `oklch(${86 - 42 * value}% ${0.15 - 0.03 * value} ${90 + 170 * value})`;
const matches = (...texts) => texts.join(" ").toLowerCase().includes(query);

function swatch(label, className, colour = "") {
  const mark = element("span", `swatch ${className}`);
  mark.style.background = colour;
  return element("span", "", mark, label);
}

function holderMatches(holder) {
  if (typeof holder === "string") return false;
  const [namespace, name, workload] = fleet.holders[holder];
  return matches(`${namespace}/${name}`, workload);
}

function drawPiece([share, holder, utilization, device], nodeMatches) {
  const piece = element("i", typeof holder === "string" ? holder : "held");
  const lines = [`${number(share)} of ${device || "a card"}`];
  piece.style.flexGrow = share * 100;
  if (typeof holder === "string") {
    lines.push(holder);
  } else {
    const [namespace, name, workload] = fleet.holders[holder];
    const by = $("colour").value;
    lines.push(`${namespace}/${name}`, workload, ...(utilization === null ? [] : [`${Math.round(100 * utilization)}% busy`]));
    if (by !== "utilization") piece.style.background = colourOf(by === "namespace" ? namespace : `${namespace}/${workload}`);
    else if (utilization === null) piece.classList.add("unmeasured");
    else piece.style.background = heat(utilization);
  }
  piece.title = lines.join("\n");
  piece.classList.toggle("dim", !nodeMatches && !holderMatches(holder));
  return piece;
}

function workloadKey(nodes) {
  const held = new Map();
  for (const [share, holder] of nodes.slice(0, shownNodes).flatMap((node) => node[4].flat())) {
    if (typeof holder === "string") continue;
    const [namespace, , workload] = fleet.holders[holder];
    const name = `${namespace}/${workload}`;
    held.set(name, (held.get(name) ?? 0) + share);
  }
  return [...held].sort((a, b) => b[1] - a[1]).slice(0, MOST_KEYS).map(([name]) => swatch(name, "", colourOf(name)));
}

function drawNodes() {
  const found = fleet.nodes.filter(
    ([name, state, models, , cards]) => matches(name, state, models) || cards.some((card) => card.some((p) => holderMatches(p[1]))),
  );
  const drawn = found.slice(0, shownNodes).map(([name, state, models, exact, cards]) => {
    const isMatch = matches(name, state, models);
    const boxes = cards.map((card) => element("div", "card", ...card.map((piece) => drawPiece(piece, isMatch))));
    const about = `${exact ? "" : "about "}${cards.length} \u00d7 ${models}`;
    return element(
      "div", "node", element("em", "", state === "Ready" ? "" : state), element("b", "", name),
      element("div", "faint", about), element("div", "cards", ...boxes),
    );
  });
  $("nodes").replaceChildren(...drawn);
  if (!drawn.length) $("nodes").append(element("p", "faint", query ? "No node matches." : "No GPUs found."));
  $("node-count").textContent = [
    query ? `${number(found.length)} of ${number(fleet.nodes.length)} match` : number(found.length),
    ...(drawn.length < found.length ? [`the first ${number(drawn.length)} shown`] : []),
  ].join(", ");
  $("more").hidden = drawn.length === found.length;
  const scale = $("colour").value === "utilization"
    ? [...[0, 0.25, 0.5, 0.75, 1].map((value) => swatch(`${100 * value}%`, "", heat(value))), swatch("not measured", "unmeasured")]
    : [swatch(`held, by ${$("colour").value}`, "allocated"), ...($("colour").value === "workload" ? workloadKey(found) : [])];
  $("legend").replaceChildren(...scale, ...["free", "unavailable", "unknown"].map((state) => swatch(state, state)));
}

function drawTable(id, headers, rows, most = Infinity) {
  const row = (tag, cells) => element("tr", "", ...cells.map((cell) => element(tag, "", typeof cell === "number" ? number(cell) : cell)));
  $(id).replaceChildren(row("th", headers), ...rows.slice(0, most).map((cells) => row("td", cells)));
  if (rows.length > most) $(id).append(row("th", [`and ${rows.length - most} more; search to find them`]));
}

function drawNotes(id, notes, nothing) {
  const drawn = notes.slice(0, MOST_NOTES).map(([className, code, name, message, advice]) =>
    element("div", `note ${className}`, element("b", "", code), ` ${name}`, element("p", "", message), element("p", "faint", advice)));
  const rest = notes.length > MOST_NOTES ? `and ${notes.length - MOST_NOTES} more; search to find them` : notes.length ? "" : query ? "Nothing matches." : nothing;
  $(id).replaceChildren(...drawn, element("p", "faint", rest));
}

function draw() {
  query = $("search").value.trim().toLowerCase();
  const trouble = [
    lostContact && "gpuledger does not answer, so these figures are old.",
    fleet?.stale && "The view of the cluster is stale.",
    fleet && !fleet.complete && "Not everything could be read.",
    ...(fleet?.warnings.slice(0, 2).map((warning) => `${warning}.`) ?? []),
  ].filter(Boolean);
  $("banner").textContent = trouble.join(" ");
  $("banner").hidden = !trouble.length;
  if (!fleet) return;

  const labels = { gpus: "GPUs", allocated: "allocated", free: "free", unavailable: "unavailable", unknown: "unknown", pending: "pending" };
  $("totals").replaceChildren(
    ...Object.entries(labels).map(([key, label]) => element("div", "", element("b", "", number(fleet.totals[key])), element("span", "faint", label))),
  );
  $("colour").options[2].disabled = !fleet.hasTelemetry;
  const teams = fleet.teams.toSorted((a, b) => b.allocated - a.allocated);
  const label = (name) => ($("colour").value === "namespace" ? swatch(name, "", colourOf(name)) : name);
  drawTable("teams", ["", "allocated", "pending"], teams.filter((t) => matches(t.name)).map((t) => [label(t.name), t.allocated, t.pending]), MOST_TEAMS);
  drawTable("models", ["", "GPUs", "allocated", "free", "block"], fleet.models.map((m) => [m.name, m.gpus, m.allocated, m.free, m.largestFreeBlock]));
  drawNodes();

  const workloads = Map.groupBy(fleet.pending.filter((pod) => matches(pod.name, pod.workload, pod.code)), (pod) =>
    `${pod.name.split("/")[0]} ${pod.workload} ${pod.message}`);
  drawNotes("pending", [...workloads.values()].map(([pod, ...others]) => [
    pod.schedulable ? "" : "warning", pod.code ?? "fits now", `${pod.name}${others.length ? ` and ${others.length} more` : ""}`,
    pod.message ?? "It is waiting for its scheduler.", pod.advice ?? "",
  ]), "No pod is waiting for GPUs.");
  drawNotes("findings", fleet.findings.filter((f) => matches(f.code, f.object, f.node))
    .map((f) => [f.severity, f.code, f.object, f.message, f.advice]), "Nothing was found.");
  $("pending-count").textContent = number(fleet.pending.length);
  $("finding-count").textContent = number(fleet.allFindings);
}

let lastText = "";
async function refresh() {
  const hadContact = !lostContact;
  try {
    const response = await fetch(new URL("api/v1/fleet", location.origin + location.pathname), { signal: AbortSignal.timeout(PATIENCE_MS) });
    if (!response.ok) throw new Error(response.statusText);
    const text = await response.text();
    lostContact = false;
    $("updated").textContent = `Updated ${new Date().toLocaleTimeString()}`;
    if (text !== lastText || !hadContact) {
      fleet = JSON.parse((lastText = text));
      draw();
    }
  } catch {
    lostContact = true;
    draw();
  }
  setTimeout(refresh, REFRESH_MS);
}

$("search").addEventListener("input", () => { shownNodes = PAGE_NODES; draw(); });
$("colour").addEventListener("change", draw);
$("more").addEventListener("click", () => { shownNodes += PAGE_NODES; drawNodes(); });
if (saved) draw(); else refresh();
