// The picture of the memory: a bar of its tokens from first to last, and a sheet for each doubling of the archive.

import { byId, counted, element, readableBytes } from "./dom.js";

const MEANINGS = {
  exact: "Tokens that the model sees as in a plain context",
  folded: "Older tokens, kept at lower precision or merged, to fit a memory of fixed size",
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
  const tokens = element("div", { class: "tokens" });
  for (const [kind, count] of [["exact", pinned], ["folded", folded], ["exact", exact]]) {
    if (count) tokens.appendChild(element("i", { class: kind })).style.flexGrow = count;
  }
  const sheets = Array.from({ length: Math.ceil(Math.log2(archived + 1)) }, () => element("i", { class: "archived" }));
  const picture = element("div", { "aria-hidden": true }, [tokens, element("div", { class: "sheets" }, sheets)]);
  byId("memory").replaceChildren(picture, caption);
}
