// Small helpers for building the page. A string always becomes a text node.

export const byId = (id) => document.getElementById(id);

export function element(tag, attributes = {}, children = []) {
  const node = document.createElement(tag);
  for (const [name, value] of Object.entries(attributes)) node.setAttribute(name, value);
  for (const child of children) node.append(child);
  return node;
}

export function button(text, label, action) {
  const node = element("button", { type: "button", "aria-label": label }, [text]);
  node.addEventListener("click", action);
  return node;
}

/** Gives `parent` these children. Those before the first difference stay, with their focus and selection. */
export function setChildren(parent, nodes, isSame = (old, node) => old === node) {
  const old = [...parent.childNodes];
  let same = 0;
  while (same < Math.min(old.length, nodes.length) && isSame(old[same], nodes[same])) same++;
  for (const node of old.slice(same)) node.remove();
  for (const node of nodes.slice(same)) parent.append(node);
}

export const counted = (count, noun) => `${count.toLocaleString("en")} ${noun}${count === 1 ? "" : "s"}`;

export function readableBytes(bytes) {
  const power = Math.min(3, Math.floor(Math.log2(bytes || 1) / 10));
  return `${Number((bytes / 1024 ** power).toFixed(1))} ${["B", "KiB", "MiB", "GiB"][power]}`;
}

/** Shows what went wrong, above the message box. An empty text clears it. */
export function notify(text) {
  byId("notice").textContent = text;
}
