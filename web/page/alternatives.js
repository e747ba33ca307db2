// The popover that lists what else might have come in a token's place.

import { $, make } from "./dom.js";
import { jointLogprob } from "./tokens.js";

const GAP_PIXELS = 6;

const popover = $("alternatives");
const tokensOf = new WeakMap();
let anchor = null; // This is the span that the popover is open for.
let nextFrame = 0;

// A span has several tokens when it takes that many to make a character.
export function offerAlternatives(span, tokens) {
  tokensOf.set(span, tokens);
  if (span === anchor) fill();
}

export function watchTokens() {
  const log = $("log");
  log.addEventListener("mouseover", ({ target }) => open(target));
  log.addEventListener("focusin", ({ target }) => open(target));
  log.addEventListener("mouseout", ({ target }) => closeIfOpenFor(target));
  log.addEventListener("focusout", ({ target }) => closeIfOpenFor(target));
  log.addEventListener("keydown", (event) => {
    const step = { ArrowLeft: -1, ArrowRight: 1 }[event.key];
    if (!step || !tokensOf.has(event.target)) return;
    event.preventDefault(); // The key would also scroll a wide table or block of code.
    const spans = [...event.target.closest(".passage").querySelectorAll(".token")];
    spans[spans.indexOf(event.target) + step]?.focus();
  });
  document.addEventListener("keydown", ({ key }) => {
    if (key === "Escape") close();
  });
}

function open(span) {
  if (!tokensOf.has(span)) return;
  close();
  anchor = span;
  anchor.setAttribute("aria-describedby", popover.id);
  fill();
  nextFrame = requestAnimationFrame(followAnchor);
}

function close() {
  cancelAnimationFrame(nextFrame);
  anchor?.removeAttribute("aria-describedby");
  anchor = null;
  popover.hidden = true;
}

function closeIfOpenFor(span) {
  if (span === anchor) close();
}

// Text can scroll, wrap anew or be removed, and no one event tells of all that. So each frame looks.
function followAnchor() {
  const box = anchor.getBoundingClientRect();
  const view = $("log").getBoundingClientRect();
  const isInSight = anchor.isConnected && box.bottom > view.top && box.top < view.bottom;
  if (!isInSight) {
    close();
    return;
  }
  popover.hidden = false;
  const { offsetWidth: width, offsetHeight: height } = popover;
  const fitsBelow = box.bottom + height + 2 * GAP_PIXELS < innerHeight;
  const top = fitsBelow ? box.bottom + GAP_PIXELS : box.top - height - GAP_PIXELS;
  const left = Math.min(box.left, innerWidth - width - GAP_PIXELS);
  popover.style.top = `${Math.max(GAP_PIXELS, top)}px`;
  popover.style.left = `${Math.max(GAP_PIXELS, left)}px`;
  nextFrame = requestAnimationFrame(followAnchor);
}

// Of several tokens, the least likely one is where the model had the most choice.
function fill() {
  const tokens = tokensOf.get(anchor);
  const token = tokens.reduce((least, each) => (each.logprob < least.logprob ? each : least));
  const logprobs = new Map([...token.others, [token.name, token.logprob]]);
  const ranked = [...logprobs].sort((a, b) => b[1] - a[1]);
  popover.replaceChildren(...ranked.map(([name, logprob]) => makeLine(name, logprob, name === token.name)));
  if (tokens.length > 1) {
    const together = `${tokens.length} tokens, together ${percent(jointLogprob(tokens))}.`;
    popover.prepend(make("p", "", `${together}\nThe least likely was token ${tokens.indexOf(token) + 1}:`));
  }
}

function makeLine(name, logprob, isChosen) {
  const line = make("div", isChosen ? "chosen" : "");
  line.style.setProperty("--share", percent(logprob));
  // Quotes show a token's spaces. The name of part of a character, like bytes:\xe8, is escaped already.
  const label = name.startsWith("bytes:\\x") ? name : JSON.stringify(name);
  line.append(make("span", "name", label), make("span", "", percent(logprob)));
  return line;
}

function percent(logprob) {
  return `${(100 * Math.exp(logprob)).toFixed(1)}%`;
}
