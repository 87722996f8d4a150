// Markdown's blocks, as DOM nodes. HTML in it is text. Each level of nesting reads a line once, and levels are limited.

import { element } from "./dom.js";
import { inline } from "./inline.js";

const MOST_LEVELS = 12;
const FENCE = /^[ \t]*(`{3,}(?=[^`]*$)|~{3,})/;
const HEADING = /^ {0,3}(#{1,6})(?:[ \t]|$)/;
const UNDERLINE = /^ {0,3}(?:={3,}|-{3,}) *$/;
const QUOTE = /^ {0,3}> ?/;
const ITEM = /^[ \t]*([-+*]|\d{1,9}[.)])(?:[ \t]+|$)/;

export const markdown = (text) => blocks(text.split(/\r?\n/), 0);

function blocks(lines, level) {
  const nodes = [];
  let at = 0;
  while (at < lines.length) {
    if (isBlank(lines[at])) {
      at++;
      continue;
    }
    const read = readerAt(lines, at, level) ?? (indentOf(lines[at]) >= 4 ? indentedCode : paragraph);
    const [node, end] = read(lines, at, level);
    nodes.push(node);
    at = end;
  }
  return nodes;
}

/** The reader of the block that starts at this line, if it is one that ends a paragraph. Each gives [node, end]. */
function readerAt(lines, at, level) {
  const line = lines[at];
  if (FENCE.test(line)) return fencedCode;
  if (HEADING.test(line)) return heading;
  if (isRule(line)) return () => [element("hr"), at + 1];
  if (level < MOST_LEVELS && QUOTE.test(line)) return quote;
  if (level < MOST_LEVELS && ITEM.test(line)) return list;
  if (line.includes("|") && alignments(lines[at + 1] ?? "")?.length === cells(line).length) return table;
  return null;
}

const isBlank = (line) => !line.trim();
const isRule = (line) => /^(?:-{3,}|\*{3,}|_{3,})$/.test(line.replaceAll(" ", ""));
const indentOf = (line) => /^[ \t]*/.exec(line)[0].replaceAll("\t", "    ").length;

function dedent(line, columns) {
  let at = 0;
  while (columns > 0 && (line[at] === " " || line[at] === "\t")) columns -= line[at++] === " " ? 1 : 4;
  return line.slice(at);
}

/** The first line from `at` on that fails the test. */
function endOf(lines, at, belongs) {
  while (at < lines.length && belongs(lines[at], at)) at++;
  return at;
}

const endOfText = (lines, at, level) =>
  endOf(lines, at, (line, index) => !isBlank(line) && !UNDERLINE.test(line) && !readerAt(lines, index, level));

function paragraph(lines, at, level) {
  const end = endOfText(lines, at + 1, level);
  const content = inline(lines.slice(at, end).map((line) => line.trim()).join("\n"));
  if (UNDERLINE.test(lines[end] ?? "")) return [element(lines[end].includes("=") ? "h1" : "h2", {}, content), end + 1];
  return [element("p", {}, content), end];
}

function heading(lines, at) {
  const [marker, hashes] = HEADING.exec(lines[at]);
  const text = lines[at].slice(marker.length).trim().replace(/ #+$/, "");
  return [element(`h${hashes.length}`, {}, inline(text)), at + 1];
}

function code(lines, indent) {
  const text = lines.map((line) => dedent(line, indent)).join("\n");
  return element("pre", { tabindex: 0 }, [element("code", {}, [text.trimEnd()])]);
}

function fencedCode(lines, at) {
  const fence = FENCE.exec(lines[at])[1];
  const end = endOf(lines, at + 1, (line) => !(/^(?:`+|~+)$/.test(line.trim()) && line.includes(fence)));
  return [code(lines.slice(at + 1, end), indentOf(lines[at])), end + 1];
}

function indentedCode(lines, at) {
  const end = endOf(lines, at, (line) => isBlank(line) || indentOf(line) >= 4);
  return [code(lines.slice(at, end), 4), end];
}

function quote(lines, at, level) {
  const end = endOf(lines, at, (line) => QUOTE.test(line));
  const inner = lines.slice(at, end).map((line) => line.replace(QUOTE, ""));
  return [element("blockquote", {}, blocks(inner, level + 1)), end];
}

/** Two spaces nest a line under any item, since models often give a numbered one no more. */
function list(lines, at, level) {
  const kindOf = (line) => !isRule(line) && ITEM.exec(line)?.[1].at(-1);
  const kind = kindOf(lines[at]);
  const start = parseInt(ITEM.exec(lines[at])[1], 10);
  const node = Number.isNaN(start) ? element("ul") : element("ol", { start });
  while (at < lines.length && kindOf(lines[at]) === kind) {
    const marker = ITEM.exec(lines[at])[0];
    const indent = indentOf(marker);
    const end = endOf(lines, endOfText(lines, at + 1, level), (line) => isBlank(line) || indentOf(line) >= indent + 2);
    const rest = lines.slice(at + 1, end).map((line) => dedent(line, indent + marker.trimStart().length));
    node.append(element("li", {}, blocks([lines[at].slice(marker.length), ...rest], level + 1)));
    at = end;
  }
  return [node, at];
}

function cells(line) {
  const inner = line.trim().replace(/^\||(?<!\\)\|$/g, "");
  return inner.split(/(?<!\\)\|/).map((cell) => cell.trim().replaceAll("\\|", "|"));
}

/** Each column's, if this is the line under a table's header. */
function alignments(line) {
  const marks = cells(line);
  if (!line.includes("|") || !marks.every((mark) => /^:?-+:?$/.test(mark))) return null;
  return marks.map((mark) => (!mark.endsWith(":") ? "left" : mark.startsWith(":") ? "center" : "right"));
}

function table(lines, at) {
  const aligned = alignments(lines[at + 1]);
  const row = (line, tag) =>
    element("tr", {}, cells(line).map((cell, column) => element(tag, { class: aligned[column] ?? "" }, inline(cell))));
  const end = endOf(lines, at + 2, (line) => line.includes("|"));
  const body = element("tbody", {}, lines.slice(at + 2, end).map((line) => row(line, "td")));
  return [element("table", { tabindex: 0 }, [element("thead", {}, [row(lines[at], "th")]), body]), end];
}
