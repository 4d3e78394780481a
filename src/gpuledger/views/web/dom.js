// Text from the cluster reaches the page only as text nodes and attributes, never as markup.

const $ = (id) => document.getElementById(id);
const formatter = new Intl.NumberFormat("en", { maximumFractionDigits: 2 });
const number = (value) => formatter.format(value);
const plural = (count, noun) => `${number(count)} ${noun}${count === 1 ? "" : "s"}`;
const sum = (items, figure) => items.reduce((total, item) => total + figure(item), 0);
const percent = (value) => `${Math.round(100 * value)}%`;

/** `selector` is a tag with classes, as in "p.faint". An attribute whose name starts with "on" is a listener. */
function h(selector, ...children) {
  const [tag, ...classes] = selector.split(".");
  const element = document.createElement(tag);
  element.classList.add(...classes.filter(Boolean));
  if (children[0]?.constructor === Object) {
    for (const [name, value] of Object.entries(children.shift())) {
      if (name.startsWith("on")) element.addEventListener(name.slice(2), value);
      else if (value !== false && value != null) element.setAttribute(name, value === true ? "" : value);
    }
  }
  element.append(...children.flat(Infinity).filter((child) => child || child === 0));
  return element;
}

const joined = (items, separator = ", ") => items.flatMap((item, at) => (at ? [separator, item] : [item]));

/** Replace an element's content. Whatever had the focus gets it back, if its like is still there. */
function redraw(element, ...children) {
  const focused = element.contains(document.activeElement) ? document.activeElement : null;
  const mark = (each) => each.id || each.getAttribute("href") || each.getAttribute("aria-label");
  const alike = () => [...element.querySelectorAll(focused.tagName)].filter((each) => mark(each) === mark(focused));
  const position = focused && mark(focused) ? alike().indexOf(focused) : -1;
  const scrolled = [...element.querySelectorAll(".scroll")].map((each) => each.scrollLeft);
  element.replaceChildren(...children.flat(Infinity).filter(Boolean));
  if (scrolled.some(Boolean)) element.querySelectorAll(".scroll").forEach((each, at) => (each.scrollLeft = scrolled[at] ?? 0));
  if (position >= 0) alike()[position]?.focus({ preventScroll: true });
}
