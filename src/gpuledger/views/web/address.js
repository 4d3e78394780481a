// All state is in the address, after the #, so that it works in a saved file too: #/node/gpu-1?card=4&cluster=east

function readAddress() {
  const [path, ...query] = location.hash.replace(/^#\/?/, "").split("?");
  const decoded = (part) => {
    try {
      return decodeURIComponent(part);
    } catch {
      return part;
    }
  };
  const [view, ...names] = path.split("/").map(decoded);
  return { view: view || "fleet", names, options: Object.fromEntries(new URLSearchParams(query.join("?"))) };
}

let address = readAddress();

/** The address of a view in the same cluster. */
function href(path, options = {}) {
  const all = Object.entries({ cluster: address.options.cluster, ...options }).filter(([, value]) => value || value === 0);
  const query = new URLSearchParams(all).toString();
  return `#/${path.map(encodeURIComponent).join("/")}${query && `?${query}`}`;
}

/** The address of this view with some options changed. */
const here = (changes) => href([address.view, ...address.names], { ...address.options, ...changes });
const link = (text, path, options) => h("a", { href: href(path, options) }, text);
const nodeLink = (name) => link(name, ["node", name]);
const teamLink = (name) => link(name, ["team", name]);
const workloadLink = (kind, ref, text = ref) => link(text, ["workload", kind, ...splitRef(ref)]);
const modelLink = (name) => link(name, ["fleet"], { model: name });
const queueLink = (name) => link(name, ["queue", name]);

function splitRef(ref) {
  const at = ref.indexOf("/");
  return [ref.slice(0, Math.max(0, at)), ref.slice(at + 1)];
}

/** Without `remember`, Back skips it, as it should each letter of a search. */
function go(target, remember = true) {
  history[remember ? "pushState" : "replaceState"](null, "", target);
  navigated();
}
