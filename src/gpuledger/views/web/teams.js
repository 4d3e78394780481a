// The views of holders: teams and queues, and one team, queue or workload.

const askColumns = [figure("Allocated", "allocated"), figure("Pending", "pending"), figure("Queued", "queued")];

function teamsView({ fleet }) {
  const use = (row) => row.quota > 0 && [h("meter", { max: row.quota, value: row.allocated, "aria-hidden": "true" }), ` ${percent(row.allocated / row.quota)}`];
  return [
    h("h1", "Teams"),
    table("teams", [named("Namespace", (row) => teamLink(row.name)), ...askColumns, ...idleColumns(fleet)],
      matching(fleet.teams), { sort: "Allocated", empty: "Nobody holds or asks for a GPU." }),
    idlenessNote(fleet),
    fleet.queues.length > 0 && section("Queues", table("queues", [
      named("Queue", (row) => [queueLink(row.name), row.kind && h("small", ` ${row.kind}${row.parent ? `, in ${row.parent}` : ""}`)]),
      ...askColumns, ...idleColumns(fleet), figure("Quota", "quota"), figure("Limit", "limit"), { title: "Use of quota", cell: use },
    ], matching(fleet.queues), { sort: "Allocated" })),
  ];
}

function workloadsOf(holders) {
  return [...Map.groupBy(holders, (holder) => `${holder.workloadKind} ${holder.workload}`).values()].map((own) => ({
    name: own[0].workload, kind: own[0].workloadKind, holders: own.length, allocated: sum(own, (holder) => holder.allocated), ...idleness(own),
  }));
}

/** What a team or a queue holds. */
function holdingsOf(fleet, row, isOwn) {
  const holders = matching(fleet.holders.filter(isOwn));
  const nodes = new Set(holders.flatMap((holder) => holder.nodes));
  const bounds = "quota" in row ? { quota: row.quota ?? "none", limit: row.limit ?? "none" } : {};
  return [
    totals({ allocated: row.allocated, pending: row.pending, queued: row.queued, idle: row.measured ? row.idle : "not measured", ...bounds }),
    section("Workloads", table("workloads", [
      named("Workload", (each) => [workloadLink(each.kind, each.name), h("small", ` ${each.kind}`)]),
      figure("Pods", "holders"), figure("Allocated", "allocated"), ...idleColumns(fleet),
    ], workloadsOf(holders), { sort: "Allocated", empty: "It holds no GPU." })),
    nodes.size > 0 && section("Nodes", h("div.row", colourChoice(fleet)), drawMap(fleet, fleet.nodes.filter((node) => nodes.has(node.name)), isOwn)),
  ];
}

const NO_HOLDINGS = { allocated: 0, pending: 0, queued: 0 };

function teamView({ fleet, backlog }, name) {
  const waiting = matching(backlog?.workloads ?? []).filter((row) => splitRef(row.name)[0] === name);
  const [figures, workloads, nodes] = holdingsOf(fleet, fleet.teams.find((row) => row.name === name) ?? NO_HOLDINGS, (holder) => holder.namespace === name);
  return [h("h1", name, h("small", " namespace")), figures, workloads, waiting.length > 0 && section("Waiting", backlogList(waiting)), nodes];
}

const queueView = ({ fleet }, name) => [
  h("h1", name, h("small", " queue")),
  holdingsOf(fleet, fleet.queues.find((row) => row.name === name) ?? NO_HOLDINGS, (holder) => holder.queue === name),
];

function workloadView({ fleet, backlog }, kind = "", namespace = "", name = "") {
  const ref = `${namespace}/${name}`;
  const isOwn = (holder) => holder.workloadKind === kind && holder.workload === ref;
  const holders = fleet.holders.filter(isOwn);
  const waiting = backlog?.workloads.find((row) => row.kind === kind && row.name === ref);
  const nodes = new Set(holders.flatMap((holder) => holder.nodes));
  const queue = fleet.queues.length > 0 && holders[0]?.queue;
  return [
    h("h1", name, h("small", ` ${kind}`)),
    h("p", "In the namespace ", teamLink(namespace), queue && [" and the queue ", queueLink(queue)], "."),
    !backlog && h("p.faint", "Looking for what of it waits..."),
    waiting && section("Waiting", backlogList([waiting]), !saved && explanation([kind, namespace, name].map(encodeURIComponent).join("/"))),
    (holders.length > 0 || !waiting) && section("Holders", holderTable(fleet, matching(holders))),
    nodes.size > 0 && section("Nodes", h("div.row", colourChoice(fleet)), drawMap(fleet, fleet.nodes.filter((node) => nodes.has(node.name)), isOwn)),
  ];
}
