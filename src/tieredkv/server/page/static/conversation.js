// A conversation's turns, and the answer that is being written. A turn is { key, text, files, reply }.

import * as api from "./api.js";
import * as store from "./store.js";

const SAVE_EVERY = 1000; // milliseconds, while an answer streams

// crypto.randomUUID is missing on plain http.
export const randomId = () => crypto.getRandomValues(new BigUint64Array(1))[0].toString(36);

/** Only such a turn is sent again. One that the server never took might hold a file that it refuses. */
export const wasTaken = ({ reply }) => Boolean(reply.answer || reply.thoughts || reply.finish);

export class Conversation {
  turns = [];
  writing = null; // the turn that is being answered
  #controller;

  constructor(id, onChange) {
    Object.assign(this, { id, onChange });
    this.loaded = this.load();
  }

  async load() {
    const stored = (await store.turns(this.id)) ?? this.turns;
    const others = stored.filter((turn) => String(turn.key) !== String(this.writing?.key));
    this.turns = this.writing ? [...others, this.writing].sort((a, b) => a.key[1] - b.key[1]) : others;
    this.onChange();
  }

  stop() {
    this.#controller?.abort();
  }

  /** Gives the turn, and the error that ended it, if any. It takes the place of `replaced` once it has an answer. */
  async ask({ text, files }, replaced) {
    const key = [this.id, (this.turns.at(-1)?.key[1] ?? 0) + 1, randomId()];
    const turn = { key, text, files, reply: { answer: "", thoughts: "" } };
    const history = this.turns.filter((each) => each !== replaced && wasTaken(each));
    this.turns.push(turn);
    this.writing = turn;
    this.#controller = new AbortController();
    this.onChange();
    await store.addTurn(turn);
    this.onChange(true);

    let error;
    const saver = setInterval(() => store.saveReply(turn), SAVE_EVERY);
    try {
      const messages = history.flatMap((each) => [question(each), { role: "assistant", content: each.reply.answer }]);
      for await (const chunk of api.chat([...messages, question(turn)], this.#controller.signal)) {
        append(turn.reply, chunk);
        this.onChange();
      }
    } catch (caught) {
      if (this.#controller.signal.aborted) turn.reply.stopped = true;
      else [error, turn.reply.error] = [caught, caught.message];
    }
    clearInterval(saver);
    await store.saveReply(turn);
    if (replaced) await this.remove(wasTaken(turn) ? replaced : turn);
    this.writing = null;
    this.onChange(true);
    return { turn, error };
  }

  async remove({ key }) {
    await store.remove(this.id, key);
    this.turns = this.turns.filter((turn) => String(turn.key) !== String(key));
    this.onChange(true);
  }
}

function question({ text, files }) {
  if (!files.length) return { role: "user", content: text };
  const content = files.map((file) => ({ type: "file", file: { filename: file.name, file_data: file.data } }));
  if (text) content.push({ type: "text", text });
  return { role: "user", content };
}

function append(reply, { choices: [choice], sources, supported, cited, memory }) {
  reply.answer += choice.delta.content ?? "";
  reply.thoughts += choice.delta.reasoning_content ?? "";
  reply.sources ??= sources;
  if (choice.finish_reason) Object.assign(reply, { finish: choice.finish_reason, supported, cited, memory });
}
