// The parts that several views are made of.

const PAGE_ROWS = 50;

const totals = (figures) => h("ul.totals", Object.entries(figures).map(([label, value]) =>
  h("li", h("b", typeof value === "number" ? number(value) : value), label)));
const section = (title, ...children) => h("section", h("h2", title), children);
const nothing = (text) => h("p.faint", needles.length ? "Nothing here matches the search." : text);
const money = (fleet, cost) => (cost === null ? "no price" : `${cost.toFixed(2)} ${fleet.currency}`.trim());

/** The first of many things, and a link that shows more. How many are shown is an option of the address. */
function paged(things, option, size, draw) {
  const most = Number(address.options[option]) || size;
  const more = things.length > most &&
    h("p", `${number(most)} of ${number(things.length)} are shown. `, h("a", { href: here({ [option]: most + size }), id: `more-${option}` }, "Show more"));
  return [draw(things.slice(0, most)), more];
}

/**
 * A column is { title, cell, value }. One with a `value` and no `cell` is a number, and any with a `value` can be
 * sorted by. `name` makes the table's options in the address its own.
 */
function table(name, columns, rows, { sort, size = PAGE_ROWS, empty = "There are none." } = {}) {
  if (!rows.length) return nothing(empty);
  columns = columns.filter(Boolean);
  const order = columns.find((column) => column.value && column.title === (address.options[`${name}-by`] ?? sort));
  const isText = order && typeof order.value(rows[0]) === "string";
  if (order) rows = rows.toSorted((a, b) => (isText ? (order.value(a) < order.value(b) ? -1 : 1) : (order.value(b) ?? -1) - (order.value(a) ?? -1)));
  const kind = (column) => (column.cell && !column.isNumber ? "" : ".number");
  const head = columns.map((column) => h(`th${kind(column)}`,
    { scope: "col", "aria-sort": column === order && (isText ? "ascending" : "descending") },
    column.value ? h("a", { href: here({ [`${name}-by`]: column.title }) }, column.title) : column.title));
  const cell = (column, row) => (column.cell ? column.cell(row) : column.value(row) === null ? "-" : number(column.value(row)));
  return paged(rows, `${name}-rows`, size, (shown) => h("div.panel.scroll", { tabindex: 0, role: "group", "aria-label": name },
    h("table", h("thead", h("tr", head)), h("tbody", shown.map((row) => h("tr", columns.map((column) => h(`td${kind(column)}`, cell(column, row)))))))));
}

const figure = (title, field) => ({ title, value: (row) => row[field] });
const named = (title, cell, field = "name") => ({ title, cell, value: (row) => row[field] });

/** A dash where nothing of a row was measured, since that is not the same as nothing being idle. */
const idleColumns = (fleet) => (fleet.idleBelow === null ? [] : [
  { title: "Idle", value: (row) => (row.measured ? row.idle : null) },
  fleet.idleCost > 0 || fleet.holders.some((holder) => holder.idleCost > 0)
    ? { title: "Idle, an hour", isNumber: true, value: (row) => row.idleCost, cell: (row) => (row.measured ? money(fleet, row.idleCost) : "-") }
    : null,
]);

function idlenessNote(fleet, held = fleet.totals.allocated, measured = fleet.measured) {
  if (fleet.idleBelow === null) return h("p.faint", "Idleness is not measured. Start gpuledger with --exporters or --prometheus to see it.");
  const unseen = held - measured;
  return h("p.faint", `A held card is idle while it reads below ${percent(fleet.idleBelow)}.`,
    unseen > 0.005 && ` ${plural(unseen, "held GPU")} ${unseen === 1 ? "has" : "have"} no reading.`);
}

const holderLink = (holder) => workloadLink(holder.workloadKind, holder.workload, holder.ref);
const someNodes = (names) => [joined(names.slice(0, 3).map(nodeLink)), names.length > 3 && ` and ${number(names.length - 3)} more`];

const holderTable = (fleet, holders, options) => table("holders", [
  named("Holder", (holder) => [holderLink(holder), holder.kind !== "Pod" && h("small", " (a claim with no pod)")], "ref"),
  figure("Allocated", "allocated"), ...idleColumns(fleet),
  { title: "Nodes", cell: (holder) => someNodes(holder.nodes) },
], holders, { sort: "Allocated", empty: "It holds no GPU.", ...options });

/** A sentence of the server's, with each node and holder that it names as a link. */
function linked(text) {
  const fleet = current().fleet;
  fleet.holderByRef ??= new Map(fleet.holders.map((holder) => [holder.ref, holder]));
  return text.split(/([\w./-]*\w)/).map((word) =>
    (fleet.nodeByName.has(word) ? nodeLink(word) : fleet.holderByRef.has(word) ? holderLink(fleet.holderByRef.get(word)) : word));
}

const reasonList = (reasons) => reasons.map((reason) => h("div.panel.reason",
  h("p", h("b", reason.code), reason.nodes.length > 0 && [" on ", someNodes(reason.nodes)]),
  h("p", linked(reason.message)), reason.advice && h("p.faint", "To help: ", linked(reason.advice))));

const verdict = (answer, yes, no) => h(`p.verdict.${answer ? "good" : answer === false ? "error" : "warning"}`,
  answer ? yes : answer === false ? no : "Cannot tell.");

/** What `answerTo` gave, drawn once it is there. */
function answered({ result, error }, draw) {
  if (!result) return h(error ? "p.error" : "p.faint", { role: "status" }, error ?? "Working it out...");
  return h("div", { role: "status" }, draw(result), result.warnings.slice(0, 5).map((warning) => h("p.notice", `${warning}.`)));
}

const moveTable = (moves) => moves.length > 0 && table("moves", [
  { title: "Pod", cell: (move) => linked(move.pod) },
  { title: "From", cell: (move) => nodeLink(move.from) },
  { title: "To", cell: (move) => linked(move.to) },
], moves);

const placementTable = (name, rows) => rows.length > 0 && table(name, [
  { title: "Pod", cell: (row) => row.pod },
  { title: "Node", cell: (row) => linked(row.node) },
  rows.some((row) => row.devices?.length) && { title: "Devices", cell: (row) => row.devices.map((each) => each.split("/").at(-1)).join(", ") },
], rows);
