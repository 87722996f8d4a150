// The picture of a conversation's memory: its tokens from first to last, and the archive beside them.

import { byId, counted, element, readableBytes } from "./dom.js";

const MEANINGS = {
  exact: "Tokens that the model sees as in a plain context",
  folded: "Older tokens, merged to fit a memory of fixed size",
  archived: "Text that is kept as it was, and searched for each question",
};
let shown;

export function showMemory(memory) {
  if (memory === shown) return;
  shown = memory;
  if (!memory) return byId("memory").replaceChildren();
  const { pinned, folded, exact, archived, bytes } = memory;
  const label = (kind, text) => element("span", { class: kind, title: MEANINGS[kind] }, [text]);
  const caption = element("figcaption", {}, [
    label("exact", `${counted(pinned + exact, "token")} exact`),
    label("folded", `${folded.toLocaleString("en")} folded`),
    label("archived", `${counted(archived, "passage")} archived`),
    element("span", { title: "The size of the memory" }, [readableBytes(bytes)]),
  ]);
  const tokens = bar([["exact", pinned], ["folded", folded], ["exact", exact]]);
  byId("memory").replaceChildren(element("div", { "aria-hidden": true }, [tokens, bar([["archived", archived]])]), caption);
}

function bar(parts) {
  const node = element("div", { class: "bar" });
  for (const [kind, count] of parts) {
    if (count) node.appendChild(element("i", { class: kind })).style.flexGrow = count;
  }
  return node;
}
