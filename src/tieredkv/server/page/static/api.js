// Requests to the server, and the key that they carry.

const KEY = `tieredkv key ${location.pathname}`;
const TOO_LARGE = "This conversation and its files are too large. Start a new one, or raise --max-request.";
let key = "";
try {
  key = sessionStorage.getItem(KEY) ?? localStorage.getItem(KEY) ?? "";
} catch {} // the browser may forbid storage

export const hasKey = () => Boolean(key);

/** Tries the key, and keeps it if the server takes it: for this tab, or for good. Gives the model's name. */
export async function signIn(given, remember) {
  key = given;
  const name = await modelName();
  try {
    for (const storage of [sessionStorage, localStorage]) storage.removeItem(KEY);
    (remember ? localStorage : sessionStorage).setItem(KEY, key);
  } catch {}
  return name;
}

export async function modelName() {
  const models = await (await request("v1/models")).json();
  return models.data[0].id;
}

/** Yields the chunks of a streamed answer. */
export async function* chat(messages, signal) {
  const body = JSON.stringify({ messages, stream: true });
  const response = await request("v1/chat/completions", { method: "POST", body, signal });
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let rest = "";
  while (true) {
    const { value, done } = await reader.read().catch(() => ({ done: true }));
    if (done) throw new Error("The connection to the server was lost.");
    const lines = (rest + value).split("\n");
    rest = lines.pop();
    for (const line of lines.filter((each) => each.startsWith("data: "))) {
      if (line === "data: [DONE]") return;
      const chunk = JSON.parse(line.slice("data: ".length));
      if (chunk.error) throw refusal(chunk.error);
      yield chunk;
    }
  }
}

async function request(path, options = {}) {
  const headers = {
    "content-type": "application/json",
    "x-api-key": String.fromCharCode(...new TextEncoder().encode(key)), // Authorization may be a proxy's
    "x-tieredkv-page": "1", // see access.py
  };
  const response = await fetch(path, { ...options, headers }).catch(() => null);
  if (!response) throw new Error("The server cannot be reached.");
  if (response.ok) return response;
  if (response.status === 413) throw new Error(TOO_LARGE);
  const body = await response.json().catch(() => null);
  throw refusal(body?.error ?? { message: `the server answered with status ${response.status}` });
}

function refusal({ message, code }) {
  const error = new Error(`No answer: ${String(message).replace(/^messages: /, "")}`);
  return Object.assign(error, { needsKey: code === "invalid_api_key" });
}
