// Builds and updates elements. A string given to any of these stays text.

export const byId = (id) => document.getElementById(id);

function fill(node, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) {
    if (typeof value === "function") node.addEventListener(name, value);
    else if (value !== false && value != null) node.setAttribute(name, value === true ? "" : value);
  }
  node.append(...children.flat().filter(Boolean));
  return node;
}

/** An attribute whose value is a function listens for that event. Empty children are left out. */
export const element = (tag, attributes = {}, ...children) =>
  fill(document.createElement(tag), attributes, children);

export const shape = (tag, attributes = {}, ...children) =>
  fill(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);

export const icon = (name) =>
  shape("svg", { class: "icon", "aria-hidden": "true" }, shape("use", { href: `#icon-${name}` }));

export const tool = (name, label, click) =>
  element(
    "button",
    { type: "button", class: "tool", "aria-label": label, title: label, click },
    icon(name),
  );

/** A sentence of the server's, with its `commands` and --flags set as code. */
export const sentence = (text) =>
  text
    .split(/`([^`]+)`|(--[a-z][\w-]*)/)
    .map((part, index) => (part && index % 3 ? element("code", { class: "command" }, part) : part));

/** Gives `parent` these children with few changes, so that a selection and the focus stay. */
export function patch(parent, ...children) {
  patchChildren(parent, element("div", {}, ...children));
}

function patchChildren(parent, model) {
  const [present, wanted] = [[...parent.childNodes], [...model.childNodes]];
  wanted.forEach((node, index) => {
    const old = present[index];
    if (!old) parent.append(node);
    else if (old.nodeName !== node.nodeName) old.replaceWith(node);
    else if (!old.isEqualNode(node)) (old instanceof Element ? patchElement : patchText)(old, node);
  });
  for (const old of present.slice(wanted.length)) old.remove();
}

function patchElement(old, node) {
  for (const name of old.getAttributeNames())
    if (!node.hasAttribute(name)) old.removeAttribute(name);
  for (const { name, value } of node.attributes) {
    if (old.getAttribute(name) !== value) old.setAttribute(name, value);
  }
  patchChildren(old, node);
}

function patchText(old, node) {
  const [before, after] = [old.data, node.data];
  let same = 0;
  while (same < before.length && before[same] === after[same]) same++;
  old.replaceData(same, before.length - same, after.slice(same));
}

/** Puts `nodes` into `parent` in this order, moving only those that are out of place. */
export function arrange(parent, nodes) {
  const wanted = new Set(nodes);
  for (const child of [...parent.children]) if (!wanted.has(child)) child.remove();
  let next = parent.firstElementChild;
  for (const node of nodes) {
    if (node === next) next = next.nextElementSibling;
    else parent.insertBefore(node, next);
  }
}

/** For screen readers only. */
export function announce(text) {
  byId("announcer").replaceChildren(element("p", {}, text));
}

export function setTitle(text) {
  patch(byId("title"), text);
  document.title = `${text} · Deltafin`;
}
