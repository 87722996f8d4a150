// Joins the parts: which conversation is open, the list of them, sending, and the dialog for the key.

import * as api from "./api.js";
import * as composer from "./composer.js";
import { Conversation, randomId, wasTaken } from "./conversation.js";
import { button, byId, element, notify, setChildren } from "./dom.js";
import { showMemory } from "./memory.js";
import * as store from "./store.js";
import { TurnView } from "./turn.js";

const answering = new Map(); // conversations by id. An answer goes on while another conversation is open
let current, views, frame, listed;

function open() {
  const id = location.hash.slice(1) || randomId();
  current = answering.get(id) ?? new Conversation(id, changed);
  views = new Map();
  byId("turns").replaceChildren();
  notify("");
  changed(true);
}

function changed(listToo) {
  frame ??= requestAnimationFrame(showTurns);
  if (listToo) showList();
}

function showTurns() {
  frame = null;
  const { turns, writing } = current;
  const scroller = byId("scroller");
  const isAtEnd = scroller.scrollHeight - scroller.scrollTop - scroller.clientHeight < 40;
  const nodes = turns.map((turn) => {
    const key = String(turn.key);
    if (!views.has(key)) views.set(key, new TurnView(turn, () => ask(current.turns.at(-1), current.turns.at(-1))));
    views.get(key).update(turn, turn === writing, turn === turns.at(-1));
    return views.get(key).node;
  });
  setChildren(byId("turns"), nodes);
  showMemory(turns.findLast((turn) => turn.reply.memory)?.reply.memory);
  const hadFocus = document.activeElement === byId(writing ? "send" : "stop");
  byId("send").hidden = Boolean(writing);
  byId("stop").hidden = !writing;
  if (hadFocus) composer.focus();
  if (isAtEnd) scroller.scrollTop = scroller.scrollHeight;
}

async function showList() {
  const all = await store.conversations();
  const state = JSON.stringify([current.id, all]);
  if (state === listed) return;
  listed = state;
  document.title = all.find(({ id }) => id === current.id)?.title ?? "tieredkv";
  const items = all.map(({ id, title }) => {
    const link = element("a", { href: `#${id}`, dir: "auto", "aria-current": id === current.id }, [title]);
    return element("li", {}, [link, button("×", `Delete ${title}`, () => remove(id, title))]);
  });
  setChildren(byId("conversations"), items, (a, b) => a.isEqualNode(b));
}

async function remove(id, title) {
  if (!confirm(`Delete “${title}” and its files?`)) return;
  answering.get(id)?.stop();
  await store.remove(id);
  if (id === current.id) location.replace("#");
  showList();
  byId("new").focus();
}

async function ask(draft, replaced) {
  const conversation = current;
  if (conversation.writing) return;
  notify("");
  composer.focus();
  history.replaceState(null, "", `#${conversation.id}`);
  byId("scroller").scrollTop = byId("scroller").scrollHeight;
  byId("status").textContent = "Answering…";
  answering.set(conversation.id, conversation);
  const { turn, error } = await conversation.ask(draft, replaced);
  answering.delete(conversation.id);
  if (conversation !== current) return;
  showTurns();
  byId("status").textContent = wasTaken(turn) ? views.get(String(turn.key)).spoken : "No answer.";
  if (wasTaken(turn)) return;
  if (!replaced) {
    composer.restore(turn);
    await conversation.remove(turn);
  }
  if (error) report(error);
}

function report(error) {
  if (!error.needsKey) return notify(error.message);
  byId("key-error").textContent = api.hasKey() ? "That key is wrong." : "";
  if (!byId("key-dialog").open) byId("key-dialog").showModal();
  byId("key").select();
}

const showMenu = (isOpen) => byId("menu").setAttribute("aria-expanded", isOpen);

byId("composer").addEventListener("submit", async (event) => {
  event.preventDefault();
  await composer.ready();
  await current.loaded;
  const draft = !current.writing && composer.take();
  if (draft) ask(draft);
});
byId("key-form").addEventListener("submit", async (event) => {
  event.preventDefault();
  try {
    byId("model").textContent = await api.signIn(byId("key").value, byId("remember").checked);
    byId("key-dialog").close();
    composer.focus();
  } catch (error) {
    if (error.needsKey) report(error);
    else byId("key-error").textContent = error.message;
  }
});
byId("stop").addEventListener("click", () => current.stop());
byId("menu").addEventListener("click", () => showMenu(byId("menu").getAttribute("aria-expanded") === "false"));
byId("sidebar").addEventListener("click", ({ target }) => {
  if (!target.closest("a")) return;
  showMenu(false);
  setTimeout(composer.focus); // following a link clears the focus
});
addEventListener("keydown", (event) => {
  if (event.key !== "Escape" || event.isComposing) return;
  current.stop();
  showMenu(false);
});
addEventListener("hashchange", open);
store.watch((id) => {
  (id === current.id ? current : answering.get(id))?.load();
  showList();
});

open();
composer.focus();
api.modelName().then((name) => (byId("model").textContent = name), report);
