// One choice of a response: its score, its folded thought, its answer, and a note if it did not end well.

import { make } from "./dom.js";
import { parseMarkdown } from "./markdown.js";
import { Passage, parsePlain } from "./passage.js";
import { tokensIn } from "./tokens.js";
import { Transcript } from "./transcript.js";

export class Reply {
  element = make("div", "reply");
  #maxTokens;
  #finishReason = null;
  #isThinking = false;
  #transcript = new Transcript();
  #thought = new Passage("", parsePlain);
  #answer;
  #score = make("div", "score");
  #fold = make("details", "thought");
  #summary = make("summary");

  constructor({ text, isChat, maxTokens }) {
    this.#maxTokens = maxTokens;
    this.#answer = isChat ? new Passage("markdown", parseMarkdown) : new Passage("continuation", parsePlain);
    this.#fold.append(this.#summary, this.#thought.element);
    if (!isChat) this.element.append(make("span", "given", text));
    this.element.append(this.#answer.element);
  }

  // The reply as it goes into a chat's history.
  get message() {
    return { role: "assistant", content: this.#answer.text, reasoning: this.#thought.text || undefined };
  }

  get isBlank() {
    return !this.#answer.text && !this.#hasThought;
  }

  get wasAborted() {
    return this.#finishReason === "abort";
  }

  // A model that is told not to think may still write its markers, with only line breaks between them.
  get #hasThought() {
    return /\S/.test(this.#thought.text);
  }

  // Nothing of this shows until `draw`.
  append(choice) {
    this.#finishReason = choice.finish_reason;
    if (choice.score !== undefined) this.#score.textContent = `#${choice.index + 1}  score ${choice.score.toFixed(3)}`;
    this.#transcript.add(tokensIn(choice));
    if (this.#finishReason) this.#transcript.end();

    const thought = choice.delta?.reasoning ?? "";
    const answer = choice.text ?? choice.delta.content ?? "";
    const pieces = this.#transcript.claim(thought, answer);
    this.#thought.append(pieces.thought);
    this.#answer.append(pieces.answer);
    if (thought) this.#isThinking = true;
    if (answer) this.#isThinking = false;
  }

  draw() {
    if (this.#score.textContent && !this.#score.parentNode) this.element.prepend(this.#score);
    if (this.#hasThought && !this.#fold.parentNode) this.#answer.element.before(this.#fold);
    const label = this.#isThinking ? "Thinking…" : "Thought";
    if (this.#summary.textContent !== label) this.#summary.textContent = label; // A screen reader reads each change.
    this.#fold.classList.toggle("thinking", this.#isThinking);
    this.#thought.draw();
    this.#answer.draw();
  }

  // `interruption` says why the stream ended, for a reply that the server had not finished by then.
  end(interruption) {
    this.#isThinking = false;
    this.draw();
    const note = this.#note(interruption);
    if (note) this.element.append(make("p", "note", note));
  }

  #note(interruption) {
    const hasAnswer = /\S/.test(this.#answer.text);
    const cutOff = this.#hasThought && !hasAnswer ? "Cut off while thinking, before any answer" : "Cut off";
    if (!this.#finishReason) return `${cutOff}: ${interruption}.`;
    if (this.wasAborted) return `${cutOff}: the server aborted the request.`;
    if (this.#finishReason === "length") {
      if (!this.#maxTokens) return `${cutOff}: the model's context is full. Press Clear to start a new chat.`;
      return `${cutOff}: it reached Max tokens (${this.#maxTokens}).`;
    }
    if (hasAnswer) return "";
    return this.#hasThought ? "The model thought, but gave no answer." : "The model ended its reply without any text.";
  }
}
