// Makes elements, and changes the page in place. A string only ever becomes a text node.

export const byId = id => document.getElementById(id);

export const html = (tag, attributes, ...children) =>
  fill(document.createElement(tag), attributes, children);

export const svg = (tag, attributes, ...children) =>
  fill(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);

const isShown = value => value !== null && value !== undefined && value !== false;

function nodes(children) {
  const shown = children.flat(Infinity).filter(isShown);
  return shown.map(child => (child instanceof Node ? child : document.createTextNode(child)));
}

function fill(element, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) {
    if (isShown(value)) element.setAttribute(name, value === true ? "" : value);
  }
  for (const node of nodes(children)) element.append(node);
  return element;
}

/**
 * Gives `parent` these children, but keeps the nodes that are there already. So a redraw takes
 * neither the selection nor the focus. In a list that changes, give each item a `data-key`.
 */
export function patch(parent, ...children) {
  const kind = node => `${node.nodeName} ${node.dataset?.key ?? ""}`;
  const spare = Map.groupBy([...parent.childNodes], kind);
  const wanted = nodes(children).map(node => {
    const old = spare.get(kind(node))?.shift();
    return old ? update(old, node) : node;
  });
  for (const node of [...spare.values()].flat()) node.remove();
  let next = parent.firstChild;
  for (const node of wanted) {
    if (node === next) next = next.nextSibling;
    else parent.insertBefore(node, next);
  }
}

function update(old, fresh) {
  if (old.isEqualNode(fresh)) return old;
  if (old instanceof Text) return Object.assign(old, {data: fresh.data});
  for (const name of old.getAttributeNames()) {
    if (!fresh.hasAttribute(name)) old.removeAttribute(name);
  }
  for (const {name, value} of fresh.attributes) {
    if (old.getAttribute(name) !== value) old.setAttribute(name, value);
  }
  patch(old, [...fresh.childNodes]);
  return old;
}

/** `options` are pairs of a value and a label. The chosen value stays, even if it is not among them. */
export function patchSelect(select, options, chosen) {
  const all = options.some(([value]) => value === chosen) ? options : [...options, [chosen, chosen]];
  patch(select, all.map(([value, label]) => html("option", {value, "data-key": value}, label)));
  if (select.value !== chosen) select.value = chosen;
}

/** Pairs of a name and a value, as a row of small figures. */
export const facts = pairs =>
  html("dl", {class: "facts"}, pairs.map(([name, value]) =>
    html("div", {}, html("dt", {}, name), html("dd", {}, value))));

/** The index to which an arrow key, Home or End moves from `index`. For other keys it is null. */
export function stepped(event, index, count) {
  const target = {ArrowLeft: index - 1, ArrowRight: index + 1, Home: 0, End: count - 1}[event.key];
  if (target === undefined || !count || event.altKey || event.metaKey) return null;
  event.preventDefault();
  return Math.max(0, Math.min(count - 1, target));
}
