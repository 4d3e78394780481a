// What is wrong, and what idle cards cost.

const NOT_WORKLOADS = /^(ResourceClaim|Device|Pool|ResourceSlice|Driver|Object)/;

/** A holder or a node is known to the page. Anything else in a namespace is a workload that holds nothing yet. */
function objectOf({ kind, object, namespace, node }) {
  const parts = linked(object);
  if (kind === "Node") return nodeLink(object);
  if (node && !namespace) return link(object, ["node", node]);
  return namespace && !NOT_WORKLOADS.test(kind) && parts.every((part) => typeof part === "string") ? workloadLink(kind, object) : parts;
}

/** Findings of one code share their advice. */
const findingList = (fleet, findings) => paged(findings, "findings", PAGE_ROWS, (shown) =>
  [...Map.groupBy(shown, (finding) => finding.code)].map(([code, own]) => h("div.panel",
    h("ul", own.map((finding) => h("li.finding",
      h("p", h(`b.${finding.severity}`, `${finding.severity} ${code}`), ` ${finding.kind} `, objectOf(finding)),
      h("p", linked(finding.message))))),
    h("p.faint", `What to do: ${fleet.advice[code]}`))));

function findingsView({ fleet }) {
  const { code } = address.options;
  const findings = matching(fleet.findings);
  const codes = [...Map.groupBy(findings, (finding) => finding.code)];
  const idle = matching(fleet.holders).filter((holder) => holder.idle);
  const hasPrices = fleet.holders.some((holder) => holder.idleCost > 0);
  return [
    h("h1", "Findings"),
    codes.length > 1 && h("p", joined([["", findings], ...codes].map(([name, own]) =>
      h("a", { href: here({ code: name }), "aria-current": name === (code ?? "") && "true" }, `${name || "all"} (${number(own.length)})`)))),
    findings.length ? findingList(fleet, findings.filter((finding) => !code || finding.code === code)) : nothing("Nothing was found."),
    section("Idle GPUs",
      fleet.measured > 0 && [
        totals({ "idle now": fleet.idle, measured: fleet.measured, ...(hasPrices && { "an hour": money(fleet, fleet.idleCost) }) }),
        holderTable(fleet, idle, { sort: "Idle", empty: "No measured card is idle." }),
        !hasPrices && fleet.idle > 0 && h("p.faint", "Start gpuledger with --prices to see what they cost."),
      ],
      idlenessNote(fleet)),
  ];
}
