// The views of hardware: all clusters, one fleet, and one node.

const NODE_FILTERS = {
  "": ["all", () => true],
  free: ["with free cards", (node) => node.free > 0],
  idle: ["with idle cards", (node) => node.holders.some((holder) => holder.idle)],
  trouble: ["in trouble", (node) => node.unavailable || node.unknown || node.state !== "Ready" || node.findings.some((each) => each.severity === "error")],
};
const COUNTS = [["GPUs", "gpus"], ["Allocated", "allocated"], ["Free", "free"], ["Unavailable", "unavailable"], ["Unknown", "unknown"]];
const countColumns = COUNTS.map(([title, field]) => figure(title, field));
const countsOf = (row) => Object.fromEntries(COUNTS.map(([title, field]) => [title === "GPUs" ? title : title.toLowerCase(), row[field]]));

function shownNodes(fleet) {
  const { model, show } = address.options;
  const [, isShown] = Object.hasOwn(NODE_FILTERS, show) ? NODE_FILTERS[show] : NODE_FILTERS[""];
  return matching(fleet.nodes).filter((node) => isShown(node) && (!model || node.models.includes(model)));
}

function fleetView({ fleet }) {
  const nodes = shownNodes(fleet);
  const isFiltered = needles.length || address.options.model || address.options.show;
  const { pending, queued } = fleet.totals;
  const filters = Object.fromEntries(Object.entries(NODE_FILTERS).map(([name, [text]]) => [name, (name !== "idle" || fleet.idleBelow !== null) && text]));
  return [
    h("h1", "Fleet"),
    !needles.length && [
      totals({ ...countsOf(fleet.totals), pending, queued, idle: fleet.measured ? fleet.idle : "not measured" }),
      table("models", [named("Model", (row) => modelLink(row.name)), ...countColumns, figure("Most whole free on a node", "largestFreeBlock")],
        fleet.models, { sort: "GPUs", size: 8, empty: "" }),
    ],
    section(["Nodes ", h("small", { id: "node-count" }, isFiltered ? `${number(nodes.length)} of ${number(fleet.nodes.length)}` : number(nodes.length))],
      h("div.row", colourChoice(fleet), choice("Show", "show", filters),
        address.options.model && h("span", `Only ${address.options.model}. `, h("a", { href: here({ model: "" }) }, "Show every model"))),
      drawMap(fleet, nodes)),
  ];
}

function nodeView({ fleet }, name) {
  const node = fleet.nodeByName.get(name);
  const questions = !saved && h("div.row", link("What if it is drained?", ["ask"], { drain: name }), link("What if one more like it is added?", ["ask"], { like: name, count: 1 }));
  if (!node) return [h("h1", name), h("p", "No node of this name has GPUs in this cluster."), questions];
  const chosen = Number(address.options.card);
  const { keyOf, legend } = colouring(fleet, [node]);
  const pieces = node.cards.flatMap((card, at) => (!node.cards[chosen - 1] || chosen === at + 1 ? merged(card).map((piece) => ({ at, piece })) : []));
  const holderOf = ({ piece }) => fleet.holders[piece[1]];
  const isNamed = node.cards.some((card) => card.some((piece) => piece[3]));
  return [
    h("h1", name, node.state !== "Ready" && h("small.warning", ` ${node.state}`)),
    h("p", hardwareOf(node)), totals(countsOf(node)), questions,
    node.cards.length > 0 && section("Cards",
      h("div.row", colourChoice(fleet)), h("ul.legend", { "aria-label": "Key" }, legend),
      h("div.cards.large", node.cards.map((_, at) => drawCard(fleet, node, at, keyOf, () => true))),
      !isNamed && h("p.faint", "A device plugin does not say which card a pod has, so the order of these cards is made up."),
      h("h2", node.cards[chosen - 1] ? [`On card ${chosen} `, h("small", h("a", { href: here({ card: "" }) }, "Show all cards"))] : "On all cards"),
      table("pieces", [
        { title: "Holder", cell: (row) => (holderOf(row) ? holderLink(holderOf(row)) : h("span.faint", STATES[row.piece[1]])) },
        { title: "Card", value: (row) => row.at + 1 },
        { title: "Share", value: (row) => row.piece[0] },
        fleet.idleBelow !== null && { title: "Utilisation", isNumber: true, cell: ({ piece }) => (piece[2] === null ? "-" : `${percent(piece[2])}${piece[2] < fleet.idleBelow ? ", idle" : ""}`) },
        isNamed && { title: "Device", cell: (row) => row.piece[3] },
        { title: "Team", cell: (row) => holderOf(row) && teamLink(holderOf(row).namespace) },
      ], pieces)),
    node.findings.length > 0 && section("Findings", findingList(fleet, node.findings)),
  ];
}

/** A pod's replicas of one card are one row. */
const merged = (card) => [...Map.groupBy(card, (piece) => `${piece[1]} ${piece[3]}`).values()]
  .map((same) => [sum(same, (piece) => piece[0]), ...same[0].slice(1)]);

function clustersView() {
  const rows = [...clusters].map(([name, { fleet, error, stale }]) => ({ name, error, stale, fleet, text: searchable(name), ...fleet?.totals }));
  const read = rows.filter((row) => row.fleet && !row.error);
  const column = (title, field) => ({ title, value: (row) => (row.error ? null : row[field] ?? null) });
  const note = (row) => (row.error ? "Not read" : !row.fleet ? "Loading..." : row.stale ? "Stale" : row.fleet.complete ? "" : "Incomplete");
  const all = Object.fromEntries([...COUNTS.map(([, field]) => field), "pending", "queued"].map((field) => [field, sum(read, (row) => row[field])]));
  return [
    h("h1", "Clusters"), totals({ ...countsOf(all), pending: all.pending, queued: all.queued }),
    read.length < rows.length && h("p.faint", `These totals cover ${read.length} of ${plural(rows.length, "cluster")}.`),
    table("clusters", [
      named("Cluster", (row) => link(row.name, ["fleet"], { cluster: row.name })),
      ...COUNTS.map(([title, field]) => column(title, field)), column("Pending", "pending"), column("Queued", "queued"),
      rows.some(note) && { title: "State", cell: (row) => h("span.warning", note(row)) },
    ], matching(rows)),
    matching(rows).filter((row) => row.error).map((row) => h("p.notice", `${row.name} has not been read: ${row.error}`)),
  ];
}
