// The forms that run `fit` and `what-if`. They are made once, so that a refresh never takes away what is being typed.

const field = (label, input) => h("label", label, input);
const textInput = (id, attributes) => h("input", { id, type: "text", autocomplete: "off", spellcheck: "false", ...attributes });
const nodeNames = h("datalist", { id: "node-names" });
const askInputs = {
  namespace: textInput("ask-namespace", { placeholder: "default" }),
  drain: textInput("ask-drain", { list: "node-names" }),
  like: textInput("ask-like", { list: "node-names" }),
  count: h("input", { id: "ask-count", type: "number", min: 1, max: 5000 }),
};
const asNew = h("input", { id: "ask-as-new", type: "checkbox" });
// A manifest may hold secrets, so it alone stays out of the address, and is kept only in this tab.
const manifest = h("textarea", { id: "manifest", spellcheck: "false", required: true, placeholder: "apiVersion: apps/v1\nkind: Deployment" });
const askResults = { fit: h("div", { id: "fit-result" }), whatIf: h("div", { id: "what-if-result" }) };

function submitted(options) {
  return (event) => {
    event.preventDefault();
    answers.clear();
    go(here(options()));
  };
}

const askForms = h("div.columns",
  section("Would it fit?",
    h("form.panel", {
      onsubmit: submitted(() => {
        sessionStorage.setItem("manifest", manifest.value);
        return { fit: 1, namespace: askInputs.namespace.value.trim(), asNew: asNew.checked && "true" };
      }),
    },
    field("A manifest, as you would give it to kubectl apply", manifest),
    h("div.row", field("Namespace", askInputs.namespace), h("label", asNew, "As a second copy"), h("button", { type: "submit" }, "Run fit"))),
    askResults.fit),
  section("What if?",
    h("form.panel", { onsubmit: submitted(() => ({ drain: askInputs.drain.value.trim(), like: askInputs.like.value.trim(), count: askInputs.like.value && askInputs.count.value })) },
      h("div.row", field("Drain the node", askInputs.drain)),
      h("div.row", field("Add", askInputs.count), field("nodes like", askInputs.like)),
      h("div.row", h("button", { type: "submit" }, "Run what-if"), h("small", "Nothing is changed in the cluster.")), nodeNames),
    askResults.whatIf));
const askPage = [h("h1", "Ask"), askForms];

/** Bring the forms into line with the address. */
function fillForms() {
  for (const [name, input] of Object.entries(askInputs)) input.value = address.options[name] ?? (name === "count" ? 1 : "");
  asNew.checked = Boolean(address.options.asNew);
  manifest.value ||= sessionStorage.getItem("manifest") ?? "";
}

function fitResult(result) {
  const about = (row) => h("p", `${row.kind} ${row.name} `, row.replicas === null ? "cannot be sized."
    : `asks for ${plural(row.replicas, "replica")}${row.replacedPods ? `, in place of ${plural(row.replacedPods, "pod")}` : ""}.`,
  row.maxReplicas !== null && ` There is room for ${row.maxReplicasExact ? "" : "at least "}${number(row.maxReplicas)}.`,
  row.rollout && (row.rollout.stalls ? h("b.error", " A rollout would never begin, for want of room beside the old pods.")
    : row.rollout.surgeFits === false && " A rollout has no room for its whole surge."));
  const answer = (each) => (each.error ? `not read: ${each.error}` : each.fits ? "yes" : `${each.fits === null ? "cannot tell" : "no"}: ${each.reason}`);
  return [
    result.clusters && table("fits", [
      { title: "Cluster", cell: (each) => link(each.name, ["fleet"], { cluster: each.name }) }, figure("Most replicas", "maxReplicas"), { title: "Fits", cell: answer },
    ], result.clusters),
    verdict(result.fits, result.cluster ? `It fits in ${result.cluster}.` : "It fits.", result.victims.length ? "It fits only by preemption." : "It does not fit."),
    result.workloads.map(about),
    (!result.cluster || result.cluster === currentName()) && [placementTable("placements", result.placements), reasonList(result.reasons)],
  ];
}

function whatIfResult(result) {
  const stuck = (name, rows) => rows.length > 0 && table(name, [
    { title: name === "blocked" ? "Blocked" : "Stranded", cell: (row) => linked(row.pod) }, { title: "Why", cell: (row) => linked(row.reason) },
  ], rows);
  const counts = [`${plural(result.moves.length, "pod")} would move`, `${number(result.starts.length)} would start`].join(" and ");
  return [
    verdict(result.safe, `${counts}.`, `${plural(result.stranded.length, "pod")} would be stranded, and ${number(result.blocked.length)} blocked.`),
    table("figures", [{ title: "When", cell: (row) => row.when }, ...[...COUNTS.slice(0, 4), ["Pending", "pending"]].map(([title, name]) => ({ title, isNumber: true, cell: (row) => number(row[name]) }))],
      [{ when: "before", ...result.before }, { when: "after", ...result.after }]),
    stuck("stranded", result.stranded), stuck("blocked", result.blocked), moveTable(result.moves), placementTable("starts", result.starts),
  ];
}

function askView({ fleet }) {
  if (saved) return [h("h1", "Ask"), h("p", "A saved report cannot answer questions. Run gpuledger serve, or gpuledger fit and gpuledger what-if.")];
  if (nodeNames.fleet !== fleet) Object.assign(nodeNames, { fleet }).replaceChildren(...fleet.nodes.map((node) => h("option", { value: node.name })));
  const { fit, namespace, asNew: isNew, drain, like, count } = address.options;
  const text = sessionStorage.getItem("manifest");
  redraw(askResults.fit, fit && text && answered(answerTo("fit", { cluster: "", namespace, asNew: isNew }, text), fitResult));
  redraw(askResults.whatIf, (drain || like) && answered(answerTo("what-if", { drain, addNodes: like && `${like}=${count || 1}` }), whatIfResult));
  return askPage;
}
