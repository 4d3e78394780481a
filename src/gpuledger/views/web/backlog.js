// What waits, and why.

const STAGES = { pending: "Pending", queued: "queued", "not-created": "not created" };

const backlogList = (rows) => paged(rows, "waiting", PAGE_ROWS, (shown) => h("ul", shown.map((row) => h("li.panel.waiting",
  h("p", h("b", workloadLink(row.kind, row.name)), h("small", ` ${row.kind}, ${plural(row.pods, "pod")} ${STAGES[row.state]}, ${plural(row.gpus, "GPU")}`)),
  row.code
    ? h("p", h(row.schedulable === false ? "b.error" : "b.warning", row.code), " ", linked(row.message))
    : h("p", h("b.good", "fits now"), row.state === "pending" ? " It is waiting for its scheduler." : " It is waiting to be admitted."),
  row.advice && h("p.faint", "To help: ", linked(row.advice))))));

function backlogView({ fleet, backlog }) {
  if (!backlog) return [h("h1", "Backlog"), h("p.faint", { role: "status" }, "Working out why each workload waits...")];
  const rows = matching(backlog.workloads).toSorted((a, b) => b.gpus - a.gpus);
  const causes = [...Map.groupBy(rows, (row) => row.code ?? "fits now")].map(([name, own]) => ({ name, workloads: own.length, gpus: sum(own, (row) => row.gpus) }));
  const { cause } = address.options;
  return [
    h("h1", "Backlog"),
    totals({ workloads: backlog.workloads.length, "GPUs pending": fleet.totals.pending, "GPUs queued": fleet.totals.queued, "GPUs free": fleet.totals.free }),
    causes.length > 1 && table("causes", [
      named("Stopped by", (row) => h("a", { href: here({ cause: row.name }) }, row.name)), figure("Workloads", "workloads"), figure("GPUs", "gpus"),
    ], causes, { sort: "GPUs" }),
    cause && h("p", `Only ${cause}. `, h("a", { href: here({ cause: "" }) }, "Show all")),
    rows.length ? backlogList(rows.filter((row) => !cause || cause === (row.code ?? "fits now"))) : nothing("Nothing is waiting for GPUs."),
  ];
}

/** `why` in full for one workload, and on request `defrag`. */
function explanation(path) {
  const plan = (result) => [
    verdict(result.possible, result.moves.length ? `It fits after ${plural(result.moves.length, "move")}.` : "It fits with no moves.", "No moves make room for it."),
    moveTable(result.moves), placementTable("placements", result.placements),
  ];
  return answered(answerTo(`why/${path}`), (why) => why.schedulable !== true && [
    address.options.defrag ? answered(answerTo(`defrag/${path}`), plan) : h("p", h("a", { href: here({ defrag: 1 }) }, "Which pods would have to move?")),
    h("h2", "All reasons, if it alone were waiting"), reasonList(why.reasons),
  ]);
}
