// Parses what is inside a Markdown block: escapes, code, emphasis and links. markdown.js describes nodes and lines.
//
// It reads the text once, from left to right. A mark that may open something goes in as text, and is taken out when
// its partner comes. So whatever is not understood stays as the model wrote it.

// Only the newest marks wait for a partner. This bounds both the nesting and the search.
const MAX_OPENERS = 16;

// These patterns are the only way to an href, and each names the schemes that it lets through.
const BARE_ADDRESS = /https?:\/\/[^\s<>[\]`*"]+/;
const BRACKETED_ADDRESS = /<(?:https?:\/\/|mailto:)[^\s<>]+>/;
const LINK_TARGET = /\(((?:https?:\/\/|mailto:)(?:[^\s()]|\([^\s()]*\)){1,2000})(?: "([^"]*)")?\)/iy;

const PUNCTUATION = /[!-/:-@[-`{-~]/;
const ESCAPE = new RegExp(`\\\\${PUNCTUATION.source}`);
const MARKS = [ESCAPE, /`+|\*+|_+|~+|!?\[|\]/, BRACKETED_ADDRESS, BARE_ADDRESS];
const MARK = new RegExp(MARKS.map((mark) => mark.source).join("|"), "g");

export function element(tag, children, attributes = {}) {
  return { tag, attributes, children };
}

export function parseInline(lines) {
  const text = lines.map((line) => line.text).join("\n");
  const offsets = [];
  for (const line of lines) {
    for (let at = 0; at <= line.text.length; at += 1) offsets.push(line.start + at);
  }
  return inSource(new InlineParser(text).parse(), offsets);
}

// Turns ranges of the joined lines into ranges of the source, where there may be gaps between the lines.
function inSource(nodes, offsets) {
  const moved = [];
  for (const node of nodes) {
    if (node.tag) {
      moved.push({ ...node, children: inSource(node.children, offsets) });
      continue;
    }
    for (const offset of offsets.slice(node.start, node.end)) {
      if (moved.at(-1)?.end === offset) moved.at(-1).end += 1;
      else moved.push({ start: offset, end: offset + 1 });
    }
  }
  return moved;
}

class InlineParser {
  #text;
  #nodes = [];
  #openers = []; // Each is { mark, index }, where `index` is the mark's place in #nodes.
  #backticks = new Map(); // For each length, this has where the runs of that many backticks start, the last first.

  constructor(text) {
    this.#text = text;
    for (const { 0: run, index } of [...text.matchAll(/`+/g)].reverse()) {
      if (!this.#backticks.has(run.length)) this.#backticks.set(run.length, []);
      this.#backticks.get(run.length).push(index);
    }
  }

  parse() {
    let at = 0;
    for (;;) {
      const found = matchAt(MARK, this.#text, at);
      this.#addText(at, found?.index ?? this.#text.length);
      if (!found) return this.#nodes;
      at = this.#read(found[0], found.index, found.index + found[0].length);
    }
  }

  // This and the methods that it calls return the offset at which to go on.
  #read(mark, start, end) {
    if (mark[0] === "\\") return this.#addText(start + 1, end);
    if (mark[0] === "`") return this.#readCode(start, end);
    if (mark[0] === "<") return this.#readBracketedAddress(start, end);
    if (mark[0] === "h") return this.#readBareAddress(mark, start);
    if (mark === "[" || mark === "![") return this.#open("[", start, end);
    if (mark === "]") return this.#closeLink(start, end);
    return this.#readEmphasis(mark, start, end);
  }

  #addText(start, end) {
    this.#nodes.push({ start, end });
    return end;
  }

  #open(mark, start, end) {
    this.#openers.push({ mark, index: this.#nodes.length });
    if (this.#openers.length > MAX_OPENERS) this.#openers.shift();
    return this.#addText(start, end);
  }

  #readCode(start, end) {
    const runs = this.#backticks.get(end - start) ?? [];
    while (runs.at(-1) < end) runs.pop();
    if (runs.length === 0) return this.#addText(start, end);
    const close = runs.pop();
    const code = this.#text.slice(end, close);
    const padding = code.startsWith(" ") && code.endsWith(" ") && code.trim() ? 1 : 0;
    this.#nodes.push(element("code", [{ start: end + padding, end: close - padding }]));
    return close + end - start;
  }

  #readEmphasis(mark, start, end) {
    const { canOpen, canClose } = rolesOf(mark, this.#text[start - 1] ?? " ", this.#text[end] ?? " ");
    // In *a**b**c*, the first ** could close the *, but is meant to open.
    const fits = (opener) => opener.mark[0] === mark[0] && !(canOpen && opener.mark.length + mark.length === 3);
    while (canClose && start < end) {
      const place = this.#openers.findLastIndex(fits);
      if (place < 0) break;
      start += this.#closeEmphasis(place, end - start);
    }
    if (canOpen && start < end) return this.#open(this.#text.slice(start, end), start, end);
    return this.#addText(start, end);
  }

  // Wraps all that follows an opener, and returns how many of the `available` closing characters that took.
  #closeEmphasis(place, available) {
    const opener = this.#openers[place];
    const used = Math.min(opener.mark.length, available, 2);
    const tag = { "*": "em", "**": "strong", _: "em", __: "strong", "~~": "del" }[opener.mark.slice(0, used)];
    this.#nodes.push(element(tag, this.#nodes.splice(opener.index + 1)));
    this.#nodes[opener.index].end -= used;
    opener.mark = opener.mark.slice(used);
    this.#openers.length = opener.mark ? place + 1 : place;
    return used;
  }

  // An image becomes a link too, since loading it would tell its site what the model put in the address.
  #closeLink(start, end) {
    const place = this.#openers.findLastIndex((opener) => opener.mark === "[");
    if (place < 0) return this.#addText(start, end);
    const [opener] = this.#openers.splice(place, 1);
    const [target, address, title] = matchAt(LINK_TARGET, this.#text, end) ?? [];
    if (!target || !URL.canParse(address)) return this.#addText(start, end);

    const [bracket, ...label] = this.#nodes.splice(opener.index);
    const hasLabel = this.#text.slice(bracket.end, start).trim() !== "";
    this.#openers.length = place;
    this.#addLink(address, hasLabel ? label : [{ start: end + 1, end: end + 1 + address.length }], title);
    return end + target.length;
  }

  #readBracketedAddress(start, end) {
    const address = this.#text.slice(start + 1, end - 1);
    if (!URL.canParse(address)) return this.#addText(start, end);
    this.#addLink(address, [{ start: start + 1, end: end - 1 }]);
    return end;
  }

  #readBareAddress(mark, start) {
    const sentenceMarks = mark.includes("(") ? ".,;:!?'_~" : ".,;:!?'_~)";
    let end = start + mark.length;
    while (sentenceMarks.includes(this.#text[end - 1])) end -= 1;
    const address = this.#text.slice(start, end);
    const mayBeLabel = this.#openers.some((opener) => opener.mark === "[");
    if (mayBeLabel || !URL.canParse(address)) return this.#addText(start, end);
    this.#addLink(address, [{ start, end }]);
    return end;
  }

  // A link opens a new tab, since leaving the page would lose the chat.
  #addLink(href, children, title = href) {
    this.#nodes.push(element("a", children, { href, title, target: "_blank", rel: "noopener noreferrer" }));
    this.#openers = this.#openers.filter((opener) => opener.mark !== "["); // A link cannot hold another.
  }
}

// What a run of *, _ or ~ can do between these two characters.
function rolesOf(mark, before, after) {
  const isBetween = (pattern) => pattern.test(before) && pattern.test(after);
  const hasLength = mark[0] === "~" ? mark.length === 2 : mark.length <= 3;
  const isInName = mark[0] === "_" && isBetween(/[\p{L}\p{N}]/u);
  // CommonMark would take the stars out of 2*3*4 and 2**3.
  const isArithmetic = mark === "*" ? /[\w)]/.test(before) && /[\w(]/.test(after) : isBetween(/\d/);
  if (!hasLength || isInName || isArithmetic) return { canOpen: false, canClose: false };
  return { canOpen: touchesText(after, before), canClose: touchesText(before, after) };
}

function touchesText(inside, outside) {
  if (/\s/.test(inside)) return false;
  return !PUNCTUATION.test(inside) || !/[a-z\d]/i.test(outside);
}

function matchAt(pattern, text, at) {
  pattern.lastIndex = at;
  return pattern.exec(text);
}
