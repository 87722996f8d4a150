// The message that is being typed, with its files. A file is { name, size, data }, where data is a data: URL.

import { button, byId, notify, readableBytes } from "./dom.js";
import { fileChip } from "./turn.js";

const MOST_BYTES = (Number(document.documentElement.dataset.requestBytes) * 3) / 4; // a request has them in base64
const DRAFT = `tieredkv draft ${location.pathname}`;
const box = byId("message");
const isTouch = matchMedia("(pointer: coarse)").matches; // focus would raise a keyboard, which has no Shift+Enter
let files = [];
let reading = Promise.resolve();

export function focus() {
  if (!isTouch) box.focus();
}

/** Resolves when the files that were dropped so far have been read. */
export const ready = () => reading;

/** Empties the composer, and gives what it held, or null. */
export function take() {
  const draft = { text: box.value.replace(/^\n+/, "").trimEnd(), files };
  if (!draft.text && !files.length) return null;
  show("", []);
  return draft;
}

/** Puts a message back, before whatever has been typed since. */
export function restore(draft) {
  show([draft.text, box.value].filter(Boolean).join("\n"), [...draft.files, ...files]);
}

function show(text, attached) {
  files = attached;
  if (box.value !== text) box.value = text;
  const chips = files.map((file) => {
    const chip = fileChip(file);
    chip.append(button("×", `Remove ${file.name}`, () => {
      show(box.value, files.filter((other) => other !== file));
      focus();
    }));
    return chip;
  });
  byId("attached").replaceChildren(...chips);
  edited();
}

function edited() {
  box.style.height = "auto";
  box.style.height = `${box.scrollHeight}px`;
  try {
    sessionStorage.setItem(DRAFT, box.value);
  } catch {} // the browser may forbid storage
}

function attach(chosen) {
  notify("");
  for (const file of chosen) {
    reading = reading.then(() => read(file)).then(
      (data) => show(box.value, [...files, { name: file.name, size: file.size, data }]),
      (reason) => notify(`${file.name} was not attached: ${reason}.`),
    );
  }
  focus();
}

function read(file) {
  return new Promise((resolve, reject) => {
    if (files.reduce((sum, each) => sum + each.size, file.size) > MOST_BYTES) {
      return reject(`this server takes ${readableBytes(MOST_BYTES)} of files in a conversation (--max-request)`);
    }
    const reader = new FileReader();
    reader.onload = () => (file.size ? resolve(reader.result) : reject("it is empty"));
    reader.onerror = () => reject("it is a folder, or cannot be read");
    reader.readAsDataURL(file);
  });
}

box.addEventListener("input", edited);
box.addEventListener("keydown", (event) => {
  const isComposing = event.isComposing || event.keyCode === 229; // Safari ends a composition before its Enter
  if (event.key !== "Enter" || event.shiftKey || isComposing || isTouch) return;
  event.preventDefault();
  box.form.requestSubmit();
});
byId("attach").addEventListener("click", () => byId("picker").click());
byId("picker").addEventListener("change", ({ target }) => {
  attach([...target.files]);
  target.value = "";
});
for (const type of ["dragover", "dragleave", "drop"]) {
  addEventListener(type, (event) => {
    if (!event.dataTransfer.types.includes("Files")) return;
    event.preventDefault();
    document.body.classList.toggle("dropping", type === "dragover");
    if (type === "drop") attach([...event.dataTransfer.files]);
  });
}
try {
  show(sessionStorage.getItem(DRAFT) ?? "", []);
} catch {}
