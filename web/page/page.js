// The page's two forms: the key, and the prompt with its buttons.

import { watchTokens } from "./alternatives.js";
import { KeyError, setKey, streamEvents } from "./client.js";
import { $ } from "./dom.js";
import { watchFigures } from "./figures.js";
import { chosenModel, loadModels } from "./models.js";
import { showScores } from "./scores.js";
import { Turn } from "./turn.js";

const ALTERNATIVES = 5;
const SHORT_MAX_TOKENS = 128;

let messages = [];
let running = null; // This is the AbortController of the request in flight.

// Errors and the key

function showError(error) {
  $("error").textContent = error.message;
  $("error").hidden = false;
  if (error instanceof KeyError) {
    $("unlock").hidden = false;
    $("key").ariaInvalid = "true";
    $("key").focus();
    $("key").select();
  }
}

function hideError() {
  $("error").textContent = "";
  $("error").hidden = true;
  $("key").ariaInvalid = "false";
}

function hideUnlock() {
  if ($("unlock").contains(document.activeElement)) $("prompt").focus();
  $("unlock").hidden = true;
}

async function connect() {
  hideError();
  try {
    await loadModels();
    hideUnlock();
  } catch (error) {
    showError(error);
  }
}

// Sending

// A chat has no limit, since a thought can take thousands of tokens, and a number that large would be refused by a
// small context. A completion may never end, and beams show nothing until they do, so those are kept short.
function defaultMaxTokens() {
  const isShort = $("mode").value !== "chat" || $("beams").valueAsNumber > 1;
  return isShort ? SHORT_MAX_TOKENS : undefined;
}

function showDefaultMaxTokens() {
  $("max-tokens").placeholder = defaultMaxTokens() ?? "none";
}

function readQuestion() {
  return {
    text: $("prompt").value,
    isChat: $("mode").value === "chat",
    beams: $("beams").valueAsNumber,
    maxTokens: $("max-tokens").valueAsNumber || defaultMaxTokens(),
    temperature: $("temperature").valueAsNumber,
  };
}

function eventsFor({ text, isChat, beams, maxTokens, temperature }, signal) {
  const model = chosenModel().name;
  const body = { model, stream: true, n: beams, use_beam_search: beams > 1, temperature, max_tokens: maxTokens };
  if (!isChat) return streamEvents("v1/completions", { ...body, prompt: text, logprobs: ALTERNATIVES }, signal);
  const asked = [...messages, { role: "user", content: text }];
  const chatBody = { ...body, messages: asked, logprobs: true, top_logprobs: ALTERNATIVES };
  return streamEvents("v1/chat/completions", chatBody, signal);
}

async function score(signal) {
  try {
    await showScores(chosenModel(), $("prompt").value, signal);
  } catch (error) {
    if (!signal.aborted) showError(error);
  }
}

async function send(signal) {
  const question = readQuestion();
  // This comes before any waiting, since whatever is typed from now on is the next message.
  if (question.isChat) $("prompt").value = "";
  const turn = new Turn(question);
  let failure = null;
  try {
    for await (const event of eventsFor(question, signal)) turn.append(event.choices);
    if (turn.isBlank && turn.replies.some((reply) => reply.wasAborted)) {
      throw new Error("The server aborted the request before it replied. Send it again.");
    }
  } catch (error) {
    failure = error;
  }
  if (!turn.element.isConnected) return; // Clear was pressed.

  turn.end(signal.aborted ? "you stopped it" : "an error interrupted it");
  if (!failure) hideUnlock();
  if (failure && !signal.aborted) turn.whileFollowing(() => showError(failure));
  if (failure && turn.isBlank) {
    turn.element.remove();
    giveBack(question);
  } else if (question.isChat) {
    messages.push({ role: "user", content: question.text }, turn.replies[0].message);
  }
}

// Returns a message that got no reply to the prompt's box, ahead of anything typed since.
function giveBack({ text, isChat }) {
  const prompt = $("prompt");
  if (!isChat) return; // A completion's prompt never left the box.
  if (prompt.value) prompt.setRangeText(`${text}\n`, 0, 0);
  else prompt.value = text;
}

// Send and Stop each keep their place, so the second half of a double click never lands on the other.
function setRunning(controller) {
  running = controller;
  // Unlike `disabled`, this lets a button keep the keyboard's focus.
  $("send").ariaDisabled = String(running !== null);
  $("stop").ariaDisabled = String(running === null);
}

$("unlock").onsubmit = (event) => {
  event.preventDefault();
  setKey($("key").value);
  connect();
};
$("ask").onsubmit = (event) => {
  event.preventDefault();
  if (running) return;
  hideError();
  setRunning(new AbortController());
  const act = chosenModel().task === "generate" ? send : score;
  act(running.signal).finally(() => setRunning(null));
};
$("ask").oninput = showDefaultMaxTokens;
$("prompt").onkeydown = (event) => {
  if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
  event.preventDefault();
  if (!running) $("ask").requestSubmit();
};
$("send").onclick = (event) => {
  // A short reply can be over before the second half of a double click, which would send again.
  if (running || event.detail > 1) event.preventDefault();
  $("prompt").focus();
};
$("stop").onclick = () => running?.abort();
$("clear").onclick = () => {
  running?.abort();
  messages = [];
  $("log").replaceChildren($("hint"));
  if ($("unlock").hidden) hideError(); // A message about the key is still true.
};

showDefaultMaxTokens();
connect();
watchTokens();
watchFigures();
