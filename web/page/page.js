// Whatever a model or a user wrote enters the page through textContent, never as markup.

const ALTERNATIVES = 5;
const $ = (id) => document.getElementById(id);
const tokenOf = new WeakMap();
let key = "";
let messages = [];
let running = null; // This is the AbortController of the request in flight.

function make(tag, className = "", text = "") {
  return Object.assign(document.createElement(tag), { className, textContent: text });
}

function showError(message) {
  $("error").textContent = message;
  $("error").hidden = !message;
}

async function call(path, options = {}) {
  const headers = { "Content-Type": "application/json", ...(key && { Authorization: `Bearer ${key}` }) };
  const response = await fetch(path, { ...options, headers });
  $("unlock").hidden = response.status !== 401;
  if (!response.ok) throw new Error((await response.json()).error.message);
  return response;
}

async function connect() {
  try {
    $("model").textContent = (await (await call("v1/models")).json()).data[0].id;
    showError("");
    $("prompt").focus();
  } catch (error) {
    showError(key || $("unlock").hidden ? error.message : "");
    $("key").focus();
  }
}

// Streams

async function* events(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let pending = "";
  for (let read = await reader.read(); !read.done; read = await reader.read()) {
    const parts = (pending + read.value).split("\n\n");
    pending = parts.pop();
    for (const part of parts) {
      if (part === "data: [DONE]") return;
      const event = JSON.parse(part.slice("data: ".length));
      if (event.error) throw new Error(event.error.message);
      yield event;
    }
  }
  throw new Error("The connection was lost.");
}

function bytesOf(name) {
  if (!/^bytes:(\\x[0-9a-f]{2})+$/.test(name)) return new TextEncoder().encode(name);
  return Uint8Array.from(name.split("\\x").slice(1), (hex) => parseInt(hex, 16));
}

// Gives the logprobs of either route in one shape.
function tokensIn({ logprobs }) {
  if (!logprobs) return [];
  if (logprobs.content) {
    return logprobs.content.map(({ token, logprob, bytes, top_logprobs }) => ({
      name: token,
      logprob,
      bytes: Uint8Array.from(bytes),
      others: top_logprobs.map((other) => [other.token, other.logprob]),
    }));
  }
  return logprobs.tokens.map((name, at) => ({
    name,
    logprob: logprobs.token_logprobs[at],
    bytes: bytesOf(name),
    others: Object.entries(logprobs.top_logprobs[at]),
  }));
}

// One choice of a response, shown token by token. `given` is the text that it continues.
class Reply {
  text = "";
  #decoder = new TextDecoder();

  constructor(parent, given) {
    this.element = parent.appendChild(make("div", "reply"));
    this.element.append(make("span", "given", given));
  }

  append(choice) {
    this.text += choice.text ?? choice.delta.content ?? "";
    if (choice.score !== undefined) {
      this.element.prepend(make("span", "score", `#${choice.index + 1}  score ${choice.score.toFixed(3)}`));
    }
    for (const token of tokensIn(choice)) {
      // A character whose bytes are in several tokens is shown with the last of them.
      const text = this.#decoder.decode(token.bytes, { stream: true });
      if (!text) continue;
      const element = make("span", "token", text);
      element.tabIndex = this.element.querySelector(".token") ? -1 : 0;
      element.style.setProperty("--improbability", 1 - Math.exp(token.logprob));
      tokenOf.set(element, token);
      this.element.append(element);
    }
  }
}

async function send() {
  const text = $("prompt").value;
  const chat = $("mode").value === "chat";
  const n = $("beams").valueAsNumber;
  const asked = [...messages, { role: "user", content: text }];
  const body = {
    stream: true,
    n,
    use_beam_search: n > 1,
    temperature: $("temperature").valueAsNumber,
    max_tokens: $("max-tokens").valueAsNumber,
    ...(chat ? { messages: asked, logprobs: true, top_logprobs: ALTERNATIVES } : { prompt: text, logprobs: ALTERNATIVES }),
  };
  const response = await call(chat ? "v1/chat/completions" : "v1/completions", {
    method: "POST",
    body: JSON.stringify(body),
    signal: running.signal,
  });

  const log = $("log");
  if (chat) log.append(make("div", "asked", text));
  const row = log.appendChild(make("div", "replies"));
  const replies = Array.from({ length: n }, () => new Reply(row, chat ? "" : text));
  if (chat) $("prompt").value = "";
  log.scrollTop = log.scrollHeight;
  try {
    for await (const event of events(response)) {
      const following = log.scrollHeight - log.scrollTop - log.clientHeight < 40;
      for (const choice of event.choices) replies[choice.index].append(choice);
      if (following) log.scrollTop = log.scrollHeight;
    }
  } finally {
    if (chat && row.isConnected) messages = [...asked, { role: "assistant", content: replies[0].text }];
  }
}

function setRunning(controller) {
  running = controller;
  $("stop").hidden = !running;
  $("send").hidden = Boolean(running);
}

// Alternatives

function showAlternatives({ target }) {
  const token = tokenOf.get(target);
  const tip = $("alternatives");
  tip.hidden = !token;
  if (!token) return;
  const ranked = [...new Map([...token.others, [token.name, token.logprob]])].sort((a, b) => b[1] - a[1]);
  tip.replaceChildren(
    ...ranked.map(([name, logprob]) => {
      const line = make("div", name === token.name ? "chosen" : "");
      const share = `${(100 * Math.exp(logprob)).toFixed(1)}%`;
      line.style.setProperty("--share", share);
      line.append(make("span", "", JSON.stringify(name)), make("span", "", share));
      return line;
    }),
  );
  const box = target.getBoundingClientRect();
  const fitsBelow = box.bottom + tip.offsetHeight + 12 < innerHeight;
  tip.style.left = `${Math.max(4, Math.min(box.left, innerWidth - tip.offsetWidth - 4))}px`;
  tip.style.top = `${fitsBelow ? box.bottom + 6 : box.top - tip.offsetHeight - 6}px`;
}

// Engine figures

async function watchFigures() {
  let before = null;
  for (;;) {
    let figures = { engine: "unreachable" };
    try {
      const text = await (await fetch("metrics")).text();
      const metric = (name) => Number(text.match(new RegExp(`^${name}\\{.*\\} (\\S+)$`, "m"))[1]);
      const now = { at: performance.now() / 1000, tokens: metric("vllm:generation_tokens_total") };
      const hits = metric("vllm:prefix_cache_hits_total") / Math.max(1, metric("vllm:prefix_cache_queries_total"));
      figures = {
        "tokens/s": before ? Math.max(0, Math.round((now.tokens - before.tokens) / (now.at - before.at))) : 0,
        running: metric("vllm:num_requests_running"),
        waiting: metric("vllm:num_requests_waiting"),
        "KV used": `${(100 * metric("vllm:kv_cache_usage_perc")).toFixed(1)}%`,
        "cache hits": `${Math.round(100 * hits)}%`,
        restarts: metric("ringmill:restarts_total"),
      };
      before = now;
    } catch {
      before = null;
    }
    $("figures").replaceChildren(
      ...Object.entries(figures).map(([name, value]) => {
        const pair = make("div");
        pair.append(make("dt", "", name), make("dd", "", value.toLocaleString()));
        return pair;
      }),
    );
    await new Promise((resolve) => setTimeout(resolve, 1000));
    await new Promise(requestAnimationFrame); // No frame comes while the tab is hidden, so polling stops.
  }
}

$("unlock").onsubmit = (event) => {
  event.preventDefault();
  key = $("key").value.trim();
  connect();
};
$("ask").onsubmit = async (event) => {
  event.preventDefault();
  if (running) return;
  showError("");
  setRunning(new AbortController());
  await send().catch((error) => showError(error.name === "AbortError" ? "" : error.message));
  setRunning(null);
};
$("prompt").onkeydown = (event) => {
  if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
  event.preventDefault();
  $("ask").requestSubmit();
};
$("stop").onclick = () => running?.abort();
$("clear").onclick = () => {
  running?.abort();
  messages = [];
  $("log").replaceChildren($("hint"));
};
$("log").onkeydown = ({ key: pressed, target }) => {
  ({ ArrowLeft: target.previousElementSibling, ArrowRight: target.nextElementSibling })[pressed]?.focus();
};
document.addEventListener("mouseover", showAlternatives);
document.addEventListener("focusin", showAlternatives);

connect();
watchFigures();
