// One choice of a response: its score, its shaded tokens, and a note if it did not end well.

import { offerAlternatives } from "./alternatives.js";
import { make } from "./dom.js";
import { continuesCharacter, endsInsideCharacter, jointLogprob, textOf, tokensIn } from "./tokens.js";

export class Reply {
  element = make("div", "reply");
  text = "";
  #finishReason = null;
  #maxTokens;
  #body = make("div");
  #unshown = []; // These tokens end inside a character, and wait for the rest of it.
  #lastSpan = null;
  #lastSpanTokens = [];

  // `given` is the text that the reply continues.
  constructor(given, maxTokens) {
    this.#maxTokens = maxTokens;
    this.#body.append(make("span", "given", given));
    this.element.append(this.#body);
  }

  get isBlank() {
    return this.#lastSpan === null;
  }

  get wasAborted() {
    return this.#finishReason === "abort";
  }

  append(choice) {
    this.text += choice.text ?? choice.delta.content ?? "";
    this.#finishReason = choice.finish_reason;
    if (choice.score !== undefined) {
      this.element.prepend(make("div", "score", `#${choice.index + 1}  score ${choice.score.toFixed(3)}`));
    }
    for (const token of tokensIn(choice)) {
      if (token.bytes.length === 0) continue; // This is a special token, which is no part of the text.
      this.#unshown.push(token);
      if (!endsInsideCharacter(this.#unshown)) this.#showTokens();
    }
  }

  // `interruption` says why the stream ended, for a reply that the server had not finished by then.
  end(interruption) {
    if (this.#unshown.length > 0) this.#showTokens();
    const note = this.#note(interruption);
    if (note) this.element.append(make("p", "note", note));
  }

  #note(interruption) {
    if (!this.#finishReason) return `Cut off: ${interruption}.`;
    if (this.#finishReason === "length") return `Cut off: it reached Max tokens (${this.#maxTokens}).`;
    if (this.wasAborted) return "Cut off: the server aborted the request.";
    return this.isBlank ? "The model ended its reply without any text." : "";
  }

  // All the tokens of one character share a span, which is shaded by how unlikely they were together.
  #showTokens() {
    const tokens = this.#unshown.splice(0);
    if (!continuesCharacter(textOf(this.#lastSpanTokens), textOf(tokens))) this.#startSpan();
    this.#lastSpanTokens.push(...tokens);
    this.#lastSpan.textContent = textOf(this.#lastSpanTokens);
    this.#lastSpan.style.setProperty("--improbability", 1 - Math.exp(jointLogprob(this.#lastSpanTokens)));
    offerAlternatives(this.#lastSpan, this.#lastSpanTokens);
  }

  #startSpan() {
    const span = make("span", "token");
    span.tabIndex = this.isBlank ? 0 : -1; // Tab stops once in a reply, and the arrow keys do the rest.
    this.#body.append(span);
    this.#lastSpan = span;
    this.#lastSpanTokens = [];
  }
}
