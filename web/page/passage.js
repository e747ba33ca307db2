// A text that grows, such as a thought or an answer, drawn with a shaded span for each token.

import { offerAlternatives } from "./alternatives.js";
import { make } from "./dom.js";
import { jointLogprob } from "./tokens.js";

// More text can change the last block, or join it to the one before, as when "2" turns into a list's "2. ".
// Earlier blocks are settled, and are neither parsed nor drawn again.
const UNSETTLED_BLOCKS = 2;

const drawnFrom = new WeakMap(); // This has the node that each element was last drawn from.

export function parsePlain(source, from) {
  return [{ start: from, end: source.length }];
}

export class Passage {
  element;
  text = "";
  #parse;
  #ranges = []; // Each is { start, end, cluster }, and together they cover the text.
  #drawnLength = 0;
  #settledLength = 0;
  #lastSettled = null;
  #tabStop = null;

  // `parse` is parsePlain or parseMarkdown.
  constructor(className, parse) {
    this.element = make("div", `passage ${className}`);
    this.#parse = parse;
  }

  // transcript.js describes pieces and clusters.
  append(pieces) {
    for (const { text, cluster } of pieces) {
      const start = this.text.length;
      this.text += text;
      const last = this.#ranges.at(-1);
      if (last?.cluster === cluster) last.end = this.text.length;
      else this.#ranges.push({ start, end: this.text.length, cluster });
    }
  }

  draw() {
    if (this.#drawnLength === this.text.length) return;
    this.#drawnLength = this.text.length;
    const focused = document.activeElement;
    const blocks = this.#splitByToken(this.#parse(this.text, this.#settledLength));
    const elements = patch(this.element, this.#lastSettled, blocks);
    if (blocks.length > UNSETTLED_BLOCKS) {
      this.#settledLength = blocks.at(-UNSETTLED_BLOCKS).start;
      this.#lastSettled = elements.at(-UNSETTLED_BLOCKS - 1);
    }
    this.#placeTabStop();
    if (!focused.isConnected) this.#refocus(drawnFrom.get(focused).cluster);
  }

  // Replaces each range of the source with a span for each cluster in it.
  #splitByToken(nodes) {
    return nodes.flatMap((node) => {
      if (!node.tag) return this.#spans(node);
      return { ...node, children: this.#splitByToken(node.children) };
    });
  }

  #spans({ start, end }) {
    const spans = [];
    for (let index = this.#rangeAt(start); start < end; index += 1) {
      const { cluster, end: clusterEnd } = this.#ranges[index];
      spans.push({ tag: "span", start, cluster, text: this.text.slice(start, Math.min(end, clusterEnd)) });
      start = clusterEnd;
    }
    return spans;
  }

  #rangeAt(offset) {
    let low = 0;
    let high = this.#ranges.length;
    while (low < high) {
      const middle = Math.floor((low + high) / 2);
      if (this.#ranges[middle].end <= offset) low = middle + 1;
      else high = middle;
    }
    return low;
  }

  // Tab stops once in a passage, and the arrow keys do the rest.
  #placeTabStop() {
    if (this.#tabStop?.isConnected) return;
    this.#tabStop = this.element.querySelector(".token");
    if (this.#tabStop) this.#tabStop.tabIndex = 0;
  }

  // A token gets a new span when its place in the tree changes, as when the ** after it arrives.
  #refocus(cluster) {
    const spans = [...this.element.querySelectorAll(".token")];
    spans.find((span) => drawnFrom.get(span).cluster === cluster)?.focus({ preventScroll: true });
  }
}

// Makes the children of `parent` that follow `after` show these nodes, and returns them.
// An element is kept wherever it can be, and with it the reader's selection and focus.
function patch(parent, after, nodes) {
  let next = after ? after.nextElementSibling : parent.firstElementChild;
  const elements = nodes.map((node) => {
    let element = next;
    next = next?.nextElementSibling;
    if (!element || !canShow(element, node)) {
      const old = element;
      element = document.createElement(node.tag);
      if (old) old.replaceWith(element);
      else parent.append(element);
    }
    if (node.children) drawElement(element, node);
    else drawSpan(element, node);
    drawnFrom.set(element, node);
    return element;
  });
  while (next) {
    const spare = next;
    next = next.nextElementSibling;
    spare.remove();
  }
  return elements;
}

function canShow(element, node) {
  const old = drawnFrom.get(element);
  return old.tag === node.tag && old.cluster === node.cluster;
}

function drawElement(element, { attributes, children }) {
  for (const name of element.getAttributeNames()) {
    if (!(name in attributes)) element.removeAttribute(name);
  }
  for (const [name, value] of Object.entries(attributes)) {
    if (element.getAttribute(name) !== value) element.setAttribute(name, value);
  }
  patch(element, null, children);
}

function drawSpan(span, { text, cluster }) {
  const oldText = drawnFrom.get(span)?.text;
  if (text === oldText) return;
  if (oldText && text.startsWith(oldText)) span.firstChild.appendData(text.slice(oldText.length));
  else span.textContent = text;
  if (!cluster) return;
  span.className = "token";
  if (!oldText) span.tabIndex = -1;
  span.style.setProperty("--improbability", 1 - Math.exp(jointLogprob(cluster)));
  offerAlternatives(span, cluster);
}
