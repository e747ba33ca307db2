// Talks to the server. Every failure leaves here with a message that says what happened and what to do.

const UNREACHABLE =
  "The server cannot be reached. Check your connection and that ringmill is still running, then try again.";
const CONNECTION_LOST =
  "The connection was lost before the reply ended. Check that ringmill is still running, then try again.";
const UNREADABLE =
  "The server's answer could not be read. Check any proxy in front of ringmill, then try again.";
const KEY_MISSING = "This server needs a key. Enter it in the API key field below, and press Unlock.";
const KEY_WRONG = "The server did not accept that key. Correct it in the API key field below, and press Unlock.";
const KEY_UNSENDABLE =
  "That key has a character that cannot be sent, such as a curly quote, an accent or an invisible space. " +
  "Type it again in the API key field below, and press Unlock.";

const PRINTABLE_ASCII = /^[ -~]*$/;
const DATA_PREFIX = "data:";

// A failure that another key would mend.
export class KeyError extends Error {}

let key = "";

export function setKey(text) {
  key = text.trim();
}

export async function listModels() {
  const response = await call("v1/models");
  const models = await response.json().catch(() => null);
  if (!models?.data?.[0]?.id) throw new Error(UNREADABLE);
  return models.data;
}

export async function post(path, body, signal) {
  const response = await call(path, { method: "POST", body: JSON.stringify(body), signal });
  return response.json().catch((cause) => {
    throw new Error(UNREADABLE, { cause });
  });
}

// Yields the events of a streamed reply. It returns only if the server said that the stream was whole.
export async function* streamEvents(path, body, signal) {
  const response = await call(path, { method: "POST", body: JSON.stringify(body), signal });
  if (!response.headers.get("Content-Type")?.startsWith("text/event-stream")) throw notFromRingmill(response);
  for await (const line of linesOf(response)) {
    if (!line.startsWith(DATA_PREFIX)) continue;
    const data = line.slice(DATA_PREFIX.length).trim();
    if (data === "[DONE]") return;
    const event = parseJson(data);
    if (!event?.choices) throw new Error(event?.error?.message ?? UNREADABLE);
    yield event;
  }
  throw new Error(CONNECTION_LOST);
}

async function call(path, options = {}) {
  // fetch would refuse such a header with the same error that it gives for a server that is gone.
  if (!PRINTABLE_ASCII.test(key)) throw new KeyError(KEY_UNSENDABLE);
  const headers = { "Content-Type": "application/json" };
  if (key) headers.Authorization = `Bearer ${key}`;
  const response = await fetch(path, { ...options, headers }).catch((cause) => {
    throw new Error(UNREACHABLE, { cause });
  });
  if (!response.ok) throw await refusalIn(response);
  return response;
}

async function refusalIn(response) {
  if (response.status === 401) return new KeyError(key ? KEY_WRONG : KEY_MISSING);
  const body = await response.json().catch(() => null);
  const message = body?.error?.message;
  return message ? new Error(message) : notFromRingmill(response);
}

// The body is left out, since it is usually a whole web page.
function notFromRingmill({ status }) {
  return new Error(
    `Something else, probably a proxy, answered in ringmill's place (HTTP ${status}). ` +
      "Check that ringmill is running and that the proxy lets requests through, then try again.",
  );
}

async function* linesOf(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let unfinished = "";
  for (;;) {
    const { value, done } = await reader.read().catch((cause) => {
      throw new Error(CONNECTION_LOST, { cause });
    });
    if (done) return;
    const lines = (unfinished + value).split("\n");
    unfinished = lines.pop();
    yield* lines;
  }
}

function parseJson(text) {
  try {
    return JSON.parse(text);
  } catch {
    return null;
  }
}
