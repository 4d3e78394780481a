// Nodes drawn as cards. Each colour also has a letter or a figure, and each state a pattern, so none rests on colour.

const PAGE_NODES = 48;
const LETTERS = "ABCDEFGH";
const STATES = { free: "free, a whole card", part: "free, a part of a card", unavailable: "unavailable", unknown: "unknown" };
// A label is drawn only on a piece with room for it.
const LEAST_LABELLED = 0.24;

/** How pieces are coloured: `keyOf` gives a piece's class and label, and `legend` explains every one of them. */
function colouring(fleet, nodes) {
  const by = address.options.colour ?? "namespace";
  const pieces = nodes.flatMap((node) => node.cards.flat());
  const key = (className, label) => h(`i.key.${className}`, { "aria-hidden": "true" }, label);
  const states = Object.entries(STATES).filter(([state]) => pieces.some((piece) => piece[1] === state))
    .map(([state, text]) => h("li", key(state, ""), text));
  if (by === "utilization" && fleet.idleBelow !== null) {
    const bands = [`idle, below ${percent(fleet.idleBelow)}`, "up to 33%", "up to 66%", "above 66%"];
    const keyOf = ([, , used]) => (used === null ? ["u-none", "?"] : [`u${used < fleet.idleBelow ? 0 : Math.max(1, Math.ceil(3 * used))}`, Math.round(100 * used)]);
    return { keyOf, legend: [bands.map((text, at) => h("li", key(`u${at}`, ""), text)), h("li", key("u-none", "?"), "not measured"), states] };
  }
  const nameOf = (holder) => (by === "workload" ? `${holder.workloadKind} ${holder.workload}` : by === "queue" ? holder.queue : holder.namespace);
  const held = new Map();
  for (const [share, position] of pieces.filter((piece) => typeof piece[1] === "number")) {
    const holder = fleet.holders[position];
    held.set(nameOf(holder), { holder, share: share + (held.get(nameOf(holder))?.share ?? 0) });
  }
  // Where there are few, each has its colour in every view. Otherwise the largest that are in sight get one.
  if (!fleet.namesBy.has(by)) fleet.namesBy.set(by, [...new Set(fleet.holders.map(nameOf))]);
  const everyone = fleet.namesBy.get(by);
  const largest = [...held.keys()].sort((a, b) => held.get(b).share - held.get(a).share).slice(0, LETTERS.length);
  const names = (everyone.length <= LETTERS.length ? everyone : largest).toSorted();
  const keyOf = ([, position]) => {
    const at = names.indexOf(nameOf(fleet.holders[position]));
    return at < 0 ? ["c-other", "+"] : [`c${at}`, LETTERS[at]];
  };
  const linkTo = ({ holder }) => (by === "workload" ? workloadLink(holder.workloadKind, holder.workload) : (by === "queue" ? queueLink : teamLink)(nameOf(holder)));
  const others = held.size > names.length && h("li", key("c-other", "+"), `${number(held.size - names.length)} others`);
  return { keyOf, legend: [names.map((name, at) => held.has(name) && h("li", key(`c${at}`, LETTERS[at]), linkTo(held.get(name)))), others, states] };
}

function describePiece(fleet, [share, position, used]) {
  const holder = fleet.holders[position];
  return `${number(share)} ${holder ? holder.ref : STATES[position].split(",")[0]}${used === null ? "" : ` at ${percent(used)}`}`;
}

/** Neighbours that look alike are drawn as one, or 48 replicas would be all lines. */
function drawCard(fleet, node, at, keyOf, isLit) {
  const parts = [];
  for (const piece of node.cards[at]) {
    const holder = fleet.holders[piece[1]];
    const [className, label] = !holder ? [piece[1], ""] : isLit(holder) ? keyOf(piece) : ["dim", ""];
    const alike = node.cards[at].length > 7 && parts.find((part) => part.className === className && part.label === label);
    if (alike) alike.share += piece[0];
    else parts.push({ className, label, share: piece[0] });
  }
  const pieces = node.cards[at].map((piece) => describePiece(fleet, piece));
  const about = `Card ${at + 1} of ${node.name}: ${pieces.slice(0, 4).join(", ")}${pieces.length > 4 ? " and more" : ""}`;
  const isChosen = address.view === "node" && address.options.card === String(at + 1);
  const target = href(["node", node.name], { card: !isChosen && at + 1, colour: address.options.colour });
  // Someone who steers by voice says what they see, so the name has that too.
  const marks = parts.filter((part) => part.share >= LEAST_LABELLED && part.label !== "").map((part) => part.label).join(" ");
  return h("a.card", { href: target, title: about, "aria-label": marks ? `${about}. Marked ${marks}` : about, "aria-current": isChosen && "true" }, parts.map(({ className, label, share }) => {
    const part = h(`i.${className}`, { "aria-hidden": "true" }, share >= LEAST_LABELLED && label);
    part.style.height = `${100 * share}%`;
    return [part, " "];
  }));
}

const hardwareOf = (node) => (node.gpus ? [`${node.exact ? "" : "about "}${number(node.gpus)} \u00d7 `, joined(node.models.map(modelLink))] : "Its labels promise GPUs, and it offers none.");

function drawNode(fleet, node, keyOf, chosen) {
  const isLit = (holder) => chosen(holder) && matches({ text: node.own + holder.text });
  return h("li.node",
    h("h3", nodeLink(node.name), node.state !== "Ready" && h("span.warning", node.state)),
    h("div.faint", hardwareOf(node)),
    h("div.cards", node.cards.map((_, at) => drawCard(fleet, node, at, keyOf, isLit))));
}

function choice(label, option, values) {
  const options = Object.entries(values).filter(([, text]) => text)
    .map(([value, text]) => h("option", { value, selected: value === (address.options[option] ?? "") }, text));
  return h("label", label, h("select", { id: option, onchange: (event) => go(here({ [option]: event.target.value })) }, options));
}

const colourChoice = (fleet) => choice("Colour by", "colour", {
  "": "namespace", workload: "workload", queue: fleet.queues.length && "queue", utilization: fleet.idleBelow !== null && "utilisation",
});

/** Holders that are not `chosen` are drawn grey. */
function drawMap(fleet, nodes, chosen = () => true) {
  if (!nodes.length) return nothing(fleet.nodes.length ? "No node is of this kind." : "No GPUs found.");
  return paged(nodes, "nodes", PAGE_NODES, (shown) => {
    const { keyOf, legend } = colouring(fleet, shown);
    const tiles = h("ul.nodes", shown.map((node) => drawNode(fleet, node, keyOf, chosen)));
    const dimmed = tiles.querySelector(".dim") && h("li", h("i.key.dim"), "held by something else");
    return [h("ul.legend", { "aria-label": "Key" }, legend, dimmed), tiles];
  });
}
