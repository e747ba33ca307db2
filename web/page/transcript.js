// All that a reply's tokens spell, and which of them spell the thought and the answer.
//
//   tokens    <think> \n Hm . \n </think> \n\n Yes .
//   thought              Hm .
//   answer                                     Yes .
//
// Markers differ by model, so none is known here. The server's deltas say what the text is, and each is looked up
// among the tokens that no delta has claimed yet. Text that is not found there is shown all the same, without a shade.

import { continuesCharacter, endsInsideCharacter, textOf } from "./tokens.js";

// A character can take any number of accents, and the work for each grows with their number.
const MAX_CLUSTER_TOKENS = 32;
// When a delta is not found, older tokens than these are dropped, so that the searches stay short.
const MAX_LAG_TOKENS = 64;

export class Transcript {
  #decoder = new TextDecoder("utf-8", { ignoreBOM: true });
  #cluster = []; // A cluster holds one token, or all the tokens that it takes to make a character.
  #unfinished = []; // These tokens end inside a character, and wait for the rest of it.
  #unclaimed = []; // These are pieces. A piece is { text, cluster }.
  #lastClaimant = null;

  add(tokens) {
    for (const token of tokens) {
      if (token.bytes.length === 0) continue; // This is a special token, which is no part of the text.
      this.#unfinished.push(token);
      const text = this.#decoder.decode(Uint8Array.from(token.bytes), { stream: true });
      this.#unclaimed.push({ text, cluster: this.#unfinished });
      if (this.#unfinished.length >= MAX_CLUSTER_TOKENS || !endsInsideCharacter(this.#unfinished)) {
        this.#finishCluster();
      }
    }
  }

  // Max tokens can fall inside a character, whose first bytes then become a placeholder.
  end() {
    if (this.#unfinished.length > 0) this.#unclaimed.push({ text: this.#decoder.decode(), cluster: this.#unfinished });
  }

  // Takes the text that one event adds to each part, and returns it as pieces.
  claim(thought, answer) {
    if (!thought && !answer) return { thought: [], answer: [] };
    // The answer is found first, so that the thought is not found inside it.
    const answerAt = this.#find(answer, this.#lastClaimant === "answer" && !thought, Infinity);
    const thoughtAt = this.#find(thought, this.#lastClaimant === "thought", answerAt < 0 ? Infinity : answerAt);
    const claimed = { thought: this.#piecesAt(thoughtAt, thought), answer: this.#piecesAt(answerAt, answer) };
    if (answerAt >= 0) this.#unclaimed = slicePieces(this.#unclaimed, answerAt + answer.length, Infinity);
    else if (thoughtAt >= 0) this.#unclaimed = slicePieces(this.#unclaimed, thoughtAt + thought.length, Infinity);
    else this.#unclaimed = this.#unclaimed.slice(-MAX_LAG_TOKENS);
    this.#lastClaimant = answer ? "answer" : "thought";
    return claimed;
  }

  // An accent, or the second half of a flag, joins the cluster before it.
  #finishCluster() {
    const tokens = this.#unfinished;
    this.#unfinished = [];
    if (this.#cluster.length < MAX_CLUSTER_TOKENS && continuesCharacter(textOf(this.#cluster), textOf(tokens))) {
      this.#cluster.push(...tokens);
      for (const piece of this.#unclaimed.slice(-tokens.length)) {
        if (piece.cluster === tokens) piece.cluster = this.#cluster;
      }
    } else {
      this.#cluster = tokens;
    }
  }

  // The offset of `text` in the unclaimed pieces before `limit`, or -1.
  #find(text, continues, limit) {
    if (!text) return -1;
    const spelled = this.#unclaimed.map((piece) => piece.text).join("").slice(0, limit);
    if (continues && spelled.startsWith(text)) return 0;
    // A marker may have the same letters, as <think> has "think". But it comes before the text, so the search runs
    // backwards. And text starts where a token does, unless a marker or a line break shares that token.
    let at = this.#unclaimed.reduce((length, piece) => length + piece.text.length, 0);
    for (const piece of this.#unclaimed.toReversed()) {
      at -= piece.text.length;
      if (spelled.startsWith(text, at)) return at;
    }
    return spelled.lastIndexOf(text);
  }

  #piecesAt(at, text) {
    if (!text) return [];
    return at < 0 ? [{ text, cluster: null }] : slicePieces(this.#unclaimed, at, at + text.length);
  }
}

function slicePieces(pieces, start, end) {
  const sliced = [];
  let at = 0;
  for (const { text, cluster } of pieces) {
    const inside = text.slice(Math.max(0, start - at), Math.max(0, end - at));
    if (inside) sliced.push({ text: inside, cluster });
    at += text.length;
  }
  return sliced;
}
