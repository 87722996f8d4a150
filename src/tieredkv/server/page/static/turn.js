// One turn on the page: the question, the thoughts, the answer and its sources.

import { wasTaken } from "./conversation.js";
import { button, counted, element, readableBytes, setChildren } from "./dom.js";
import { markdown } from "./markdown.js";

export const fileChip = ({ name, size }) =>
  element("li", {}, [element("bdi", {}, [name]), element("small", {}, [readableBytes(size)])]);

export class TurnView {
  #thoughts = element("div", { dir: "auto" });
  #fold = element("details", { class: "thoughts" }, [element("summary"), this.#thoughts]);
  #answer = element("div", { class: "answer" });
  #ending = element("div", { class: "ending" });
  #shown = {};

  constructor({ text, files }, retry) {
    const copy = button("Copy", "Copy the answer", () => copyText(this.#shown.answer, copy));
    this.actions = { copy, retry: button("Try again", "Try again", retry) };
    const question = element("div", { class: "question" }, [element("ul", { class: "files" }, files.map(fileChip))]);
    if (text) question.append(element("p", { dir: "auto" }, [text]));
    const actions = element("div", { class: "actions" }, Object.values(this.actions));
    this.node = element("article", {}, [question, this.#fold, this.#answer, this.#ending, actions]);
  }

  update(turn, isWriting, isLast) {
    const { answer, thoughts, finish } = turn.reply;
    const note = isWriting ? "" : noteOn(turn);
    if (answer !== this.#shown.answer) setChildren(this.#answer, markdown(answer), (a, b) => a.isEqualNode(b));
    if (thoughts !== this.#shown.thoughts) this.#thoughts.textContent = thoughts.trim();
    if (note !== this.#shown.note || finish !== this.#shown.finish) {
      setChildren(this.#ending, [element("p", { class: "note" }, [note]), ...sourcesOf(turn.reply)]);
    }
    this.#shown = { answer, thoughts, note, finish };
    this.#fold.hidden = !thoughts.trim();
    this.#fold.firstChild.textContent = isWriting && !answer ? "Thinking…" : "Thoughts";
    this.actions.copy.hidden = isWriting || !answer;
    this.actions.retry.hidden = isWriting || !isLast;
    this.node.setAttribute("aria-busy", isWriting);
  }

  /** For a screen reader, which is told the answer once and whole. */
  get spoken() {
    return `${this.#answer.innerText}\n${this.#ending.innerText}`;
  }
}

function noteOn(turn) {
  const { finish, stopped, error, sources } = turn.reply;
  if (!wasTaken(turn)) return error ?? "This has no answer, so the model will not see it.";
  if (finish) return finish === "length" ? "The answer reached the limit on its length." : "";
  const cause = stopped ? "Stopped." : (error ?? "This answer is not finished.");
  return sources ? `${cause} It was not checked against its sources.` : cause;
}

function sourcesOf({ sources = [], supported, cited = [] }) {
  if (supported === undefined || cited === null) return []; // no search, or no question
  const verdict = supported
    ? element("div", { class: "sources", role: "group", "aria-label": "Sources" }, cited.map((at) => passage(sources[at])))
    : element("p", { class: "unsupported" }, [element("b", {}, ["No source."]), " No passage supports this answer."]);
  const others = sources.filter((_, at) => !cited.includes(at));
  if (!others.length) return [verdict];
  const summary = element("summary", {}, [`${counted(others.length, "passage")} found but not cited`]);
  return [verdict, element("details", { class: "uncited" }, [summary, ...others.map(passage)])];
}

function passage({ place, text }) {
  const quoted = element("blockquote", { dir: "auto", tabindex: 0 }, [text.replace(/^\n+/, "").trimEnd()]);
  const node = element("details", { class: "passage" }, [element("summary", {}, [place]), quoted]);
  node.addEventListener("toggle", () => node.scrollIntoView({ block: "nearest" }));
  return node;
}

/** navigator.clipboard is missing on plain http. */
function copyText(text, control) {
  const holder = element("textarea", { class: "unseen", readonly: "" }, [text]);
  control.after(holder);
  holder.select();
  control.textContent = document.execCommand("copy") ? "Copied" : "Not copied";
  holder.remove();
  control.focus();
  setTimeout(() => (control.textContent = "Copy"), 2000);
}
