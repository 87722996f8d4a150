// Conversations in IndexedDB. Each turn is a record of its own, so tabs that add to one conversation lose nothing.
// A turn's key is [conversation, position, a random id]. Its reply is kept apart, since it changes and files are large.

import { notify } from "./dom.js";

const NAME = `tieredkv ${location.pathname}`;
const STORES = ["conversations", "questions", "replies"];
const tabs = new BroadcastChannel(NAME);
let database;

const outcome = (request) =>
  new Promise((resolve, reject) => {
    request.onsuccess = request.oncomplete = () => resolve(request.result);
    request.onerror = request.onabort = (event) => reject(event.target.error);
  });

function connect() {
  const request = indexedDB.open(NAME, 1);
  request.onupgradeneeded = () => STORES.forEach((name) => request.result.createObjectStore(name));
  return outcome(request);
}

/** Gives `work` the stores in one transaction. If the browser refuses, this says so and gives null. */
async function transact(mode, work) {
  try {
    const transaction = (await (database ??= connect())).transaction(STORES, mode);
    const stores = Object.fromEntries(STORES.map((name) => [name, transaction.objectStore(name)]));
    const [result] = await Promise.all([work(stores), outcome(transaction)]);
    return result;
  } catch (error) {
    database = null;
    notify(`This browser cannot keep the conversation, so a reload will lose it: ${error?.message || error?.name}`);
    return null;
  }
}

async function change(id, work) {
  await transact("readwrite", work);
  tabs.postMessage(id);
}

const turnsOf = (id) => IDBKeyRange.bound([id], [id, Infinity]);

/** `listener` gets the id of each conversation that another tab changes. */
export const watch = (listener) => tabs.addEventListener("message", (event) => listener(event.data));

export async function conversations() {
  const all = await transact("readonly", (stores) => outcome(stores.conversations.getAll()));
  return (all ?? []).sort((a, b) => b.updated - a.updated);
}

export const turns = (id) =>
  transact("readonly", async (stores) => {
    const questions = await outcome(stores.questions.getAll(turnsOf(id)));
    const replies = await outcome(stores.replies.getAll(turnsOf(id)));
    return questions.map((question, at) => ({ ...question, reply: replies[at] }));
  });

export function addTurn({ reply, ...question }) {
  const [id] = question.key;
  return change(id, async (stores) => {
    stores.questions.add(question, question.key);
    stores.replies.add(reply, question.key);
    const known = await outcome(stores.conversations.get(id));
    const title = known?.title ?? [...(question.text || question.files[0].name).slice(0, 200)].slice(0, 80).join("");
    stores.conversations.put({ id, title, updated: Date.now() }, id);
  });
}

/** A turn that has been deleted stays deleted. */
export const saveReply = ({ key, reply }) =>
  change(key[0], async (stores) => {
    if (await outcome(stores.replies.count(key))) stores.replies.put(reply, key);
  });

/** Removes one turn, or all. A conversation goes with its last turn. */
export const remove = (id, keys = turnsOf(id)) =>
  change(id, async (stores) => {
    stores.questions.delete(keys);
    stores.replies.delete(keys);
    if (!(await outcome(stores.replies.count(turnsOf(id))))) stores.conversations.delete(id);
  });
