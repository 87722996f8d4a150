// Markdown within a line: code, emphasis and links, in one pass. An image becomes a link, so nothing is fetched.

import { element } from "./dom.js";

const MOST_OPEN = 16; // marks that wait for their partners, which bounds the search for one and the nesting
const TOKEN = new RegExp(
  [
    /\\(?<escaped>[!-/:-@[-`{-~])/,
    /(?<ticks>`+)/,
    /(?<mark>\*+|_+|~~+)/,
    /(?<bracket>!?\[)/,
    /\](?:\((?<target>(?:[^\s()]|\([^\s()]*\)){0,2000})(?: "[^"\n]*")?\))?/,
    /<(?<enclosed>https?:\/\/[^\s<>]+)>/,
    /(?<bare>https?:\/\/(?:[^\s<>[\]()`"]|\(\w*\)){0,2000}(?:[\p{L}\p{N}/=]|\(\w*\)))/u,
  ].map((pattern) => pattern.source).join("|"),
  "gu",
);

export function inline(text) {
  const lastTicks = new Map([...text.matchAll(/`+/g)].map((run) => [run[0].length, run.index]));
  const nodes = [];
  const open = []; // each is { mark, at }, where nodes[at] is the mark as text
  let at = 0;
  while (true) {
    TOKEN.lastIndex = at;
    const token = TOKEN.exec(text);
    nodes.push(text.slice(at, token?.index));
    if (!token) return nodes.filter(Boolean);
    at = TOKEN.lastIndex;
    const { escaped, ticks, mark, bracket, target, enclosed, bare } = token.groups;
    if (ticks && lastTicks.get(ticks.length) >= at) {
      const end = closingTicks(text, at, ticks.length);
      nodes.push(element("code", {}, [text.slice(at, end).replace(/^ (.+) $/s, "$1")]));
      at = end + ticks.length;
    } else if (mark?.length <= 3) {
      emphasise(nodes, open, mark, text[token.index - 1] ?? " ", text[at] ?? " ");
    } else if (bracket) {
      wait(nodes, open, bracket);
    } else if (token[0].startsWith("]")) {
      closeBracket(nodes, open, token[0], target);
    } else if ((enclosed || bare) && !open.some(isBracket)) {
      nodes.push(link(enclosed ?? bare, []));
    } else {
      nodes.push(escaped ?? token[0]);
    }
  }
}

const isBracket = (opener) => opener.mark.endsWith("[");
const isWeb = (target) => /^(?:https?:\/\/|mailto:)/i.test(target ?? "");

function closingTicks(text, at, length) {
  const runs = /`+/g;
  runs.lastIndex = at;
  let run = runs.exec(text);
  while (run[0].length !== length) run = runs.exec(text);
  return run.index;
}

function wait(nodes, open, mark) {
  open.push({ mark, at: nodes.push(mark) - 1 });
  if (open.length > MOST_OPEN) open.shift();
}

function emphasise(nodes, open, mark, before, after) {
  const isInWord = (outside) => mark[0] === "_" && /[\p{L}\p{N}]/u.test(outside);
  const canOpen = /\S/.test(after) && !isInWord(before);
  const canClose = /\S/.test(before) && !isInWord(after);
  // A mark that could also open must not pair * with **, as in **a*b*c**.
  const pairs = (other) => other.mark[0] === mark[0] && !(canOpen && other.mark.length + mark.length === 3);
  while (canClose && mark && open.some(pairs)) {
    const [opener] = open.splice(open.findLastIndex(pairs));
    const used = Math.min(2, opener.mark.length, mark.length);
    const tag = mark[0] === "~" ? "del" : used === 2 ? "strong" : "em";
    const [, ...inner] = nodes.splice(opener.at);
    if (opener.mark.length > used) wait(nodes, open, opener.mark.slice(used));
    nodes.push(element(tag, {}, inner.filter(Boolean)));
    mark = mark.slice(used);
  }
  if (canOpen && mark) wait(nodes, open, mark);
  else nodes.push(mark);
}

/** A link to anything but the web or mail stays as it was written. */
function closeBracket(nodes, open, written, target) {
  const index = open.findLastIndex(isBracket);
  if (index >= 0 && isWeb(target)) {
    const [opener] = open.splice(index);
    const [, ...inner] = nodes.splice(opener.at);
    nodes.push(link(target, inner.filter(Boolean)));
  } else {
    if (index >= 0) open.splice(index, 1);
    nodes.push(written);
  }
}

function link(href, label) {
  return element("a", { href, title: href, target: "_blank", rel: "noopener noreferrer" }, label.length ? label : [href]);
}
