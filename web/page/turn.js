// One turn in the log: what was asked, a sign of progress until something comes, and the replies.

import { $, make } from "./dom.js";
import { Reply } from "./reply.js";

// A reader who is within this many pixels of the log's end is taken to be following it.
const FOLLOWING_PIXELS = 40;
const CLOCK_MILLISECONDS = 250;
// After drawing, the page waits this many times as long as that took. So a huge block is drawn less often, and cannot
// take up all of the page's time.
const PAUSE_FACTOR = 4;
const MIN_PAUSE_MILLISECONDS = 16;

export class Turn {
  element = make("div", "turn");
  replies = [];
  #question;
  #progress;
  #row = make("div", "replies");
  #drawTimer = null;
  #nextDrawTime = 0;

  // `question` is { text, isChat, beams, maxTokens }.
  constructor(question) {
    this.#question = question;
    this.#progress = makeProgress(question.beams);
    if (question.isChat) this.element.append(make("div", "asked", question.text));
    this.element.append(this.#progress, this.#row);
    $("log").append(this.element);
    $("log").scrollTop = $("log").scrollHeight;
  }

  get isBlank() {
    return this.replies.every((reply) => reply.isBlank);
  }

  append(choices) {
    for (const choice of choices) {
      this.replies[choice.index] ??= new Reply(this.#question);
      this.replies[choice.index].append(choice);
    }
    this.#drawTimer ??= setTimeout(() => this.#draw(), this.#nextDrawTime - performance.now());
  }

  // `interruption` says why the stream ended, for any reply that the server had not finished by then.
  end(interruption) {
    clearTimeout(this.#drawTimer);
    this.#draw();
    this.whileFollowing(() => this.replies.forEach((reply) => reply.end(interruption)));
  }

  // Makes a change, and keeps the newest text in sight unless the reader has scrolled away from it.
  whileFollowing(change) {
    const log = $("log");
    const isFollowing = log.scrollHeight - log.scrollTop - log.clientHeight < FOLLOWING_PIXELS;
    change();
    if (!isFollowing) return;
    // Beams come whole and the best is first, so they are read from the top.
    if (this.#question.beams > 1) this.#row.scrollIntoView({ block: "start" });
    else log.scrollTop = log.scrollHeight;
  }

  #draw() {
    const began = performance.now();
    this.whileFollowing(() => {
      this.#progress.remove();
      this.replies.forEach((reply) => {
        if (!reply.element.parentNode) this.#row.append(reply.element);
        reply.draw();
      });
    });
    const now = performance.now();
    this.#nextDrawTime = now + Math.max(MIN_PAUSE_MILLISECONDS, PAUSE_FACTOR * (now - began));
    this.#drawTimer = null;
  }
}

// The server sends nothing of a beam search until it is over, so the time taken is all there is to show.
function makeProgress(beams) {
  const label =
    beams > 1 ? `Searching with ${beams} beams. They appear when the search ends.` : "Waiting for the first token.";
  const clock = make("span", "clock", "0 s");
  clock.ariaHidden = "true"; // The log is a live region, and a screen reader would read out every second.
  const progress = make("p", "progress", label);
  progress.append(clock);

  const began = performance.now();
  const timer = setInterval(() => {
    clock.textContent = `${Math.floor((performance.now() - began) / 1000)} s`;
    if (!progress.isConnected) clearInterval(timer);
  }, CLOCK_MILLISECONDS);
  return progress;
}
