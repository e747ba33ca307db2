// Parses Markdown's blocks into a tree. It never copies text, so each character can still be traced to its token.
//
// A node is an element, { tag, attributes, children }, or a range of the source, { start, end }.
// A line is { text, start }: what is left of it after the marks of the quotes and lists around it, and where that is.

import { element, parseInline } from "./markdown-inline.js";

// Deeper quotes and lists stay text. This bounds the stack, and the number of times that a line is read.
const MAX_DEPTH = 10;
const TAB_COLUMNS = 4;

const FENCE = /^\s*(`{3,}(?=[^`]*$)|~{3,})/;
const HEADING = /^ {0,3}(#{1,6})[ \t]/;
const UNDERLINE = /^(?:={3,}|-{3,})$/;
const RULE = /^(?:-{3,}|\*{3,}|_{3,})$/;
const QUOTE = /^ {0,3}> ?/;
const ITEM = /^[ \t]*(?:[-+*]|(\d{1,9})[.)])[ \t]{1,4}/;
const COLUMN = /^(:?)-+(:?)$/;

// Each reader takes (lines, at, depth), and gives the block that starts at that line with the number of the next line.
const BLOCKS = [
  { startsAt: (lines, at) => FENCE.test(lines[at].text), read: readCode },
  { startsAt: (lines, at) => HEADING.test(lines[at].text), read: readHeading },
  { startsAt: (lines, at) => isRule(lines[at]), read: (_, at) => [element("hr", []), at + 1] },
  { startsAt: (lines, at, depth) => depth < MAX_DEPTH && QUOTE.test(lines[at].text), read: readQuote },
  { startsAt: (lines, at, depth) => depth < MAX_DEPTH && ITEM.test(lines[at].text), read: readList },
  { startsAt: startsTable, read: readTable },
];

// Gives the blocks from offset `from` on. Each has a `start`, from which a later call can go on.
export function parseMarkdown(source, from) {
  const lines = [];
  let start = from;
  for (const text of source.slice(from).split("\n")) {
    lines.push({ text, start });
    start += text.length + 1;
  }
  return readBlocks(lines, 0);
}

function readBlocks(lines, depth) {
  const blocks = [];
  let at = skipBlanks(lines, 0);
  while (at < lines.length) {
    const read = readerFor(lines, at, depth) ?? readParagraph;
    const [block, next] = read(lines, at, depth);
    blocks.push({ ...block, start: lines[at].start });
    at = skipBlanks(lines, next);
  }
  return blocks;
}

function readerFor(lines, at, depth) {
  return BLOCKS.find((block) => block.startsAt(lines, at, depth))?.read;
}

// Line breaks and indents are kept, since a model means them, as in a poem or in code without a fence.
function readParagraph(lines, at, depth) {
  const isUnderline = (line) => UNDERLINE.test(line.text.trim());
  const end = endOfRun(lines, at + 1, (line, n) => !isBlank(line) && !isUnderline(line) && !readerFor(lines, n, depth));
  const children = parseInline(lines.slice(at, end));
  if (end < lines.length && isUnderline(lines[end])) {
    return [heading(lines[end].text.includes("=") ? 1 : 2, children), end + 1];
  }
  return [element("p", children), end];
}

function readHeading(lines, at) {
  const [mark, hashes] = lines[at].text.match(HEADING);
  return [heading(hashes.length, parseInline([trim(slice(lines[at], mark.length))])), at + 1];
}

// The page's own title is the h1.
function heading(level, children) {
  return element(`h${Math.min(level + 1, 6)}`, children);
}

function isRule({ text }) {
  return RULE.test(text.replace(/\s/g, ""));
}

// A fence that is not closed runs to the end, as it does while the code streams.
function readCode(lines, at) {
  const [mark, fence] = lines[at].text.match(FENCE);
  const closes = (text) => text.startsWith(fence) && text === fence[0].repeat(text.length);
  const end = endOfRun(lines, at + 1, (line) => !closes(line.text.trim()));
  const indent = indentOf(lines[at]);
  const code = lines.slice(at + 1, end).map((line) => rangeOf(dedent(line, indent)));
  for (const range of code.slice(0, -1)) range.end += 1; // This takes in the line break.

  const language = trim(slice(lines[at], mark.length));
  const caption = language.text ? [element("figcaption", [rangeOf(language)])] : [];
  return [element("figure", [...caption, element("pre", [element("code", code)])]), end + 1];
}

function readQuote(lines, at, depth) {
  const end = endOfRun(lines, at, (line) => QUOTE.test(line.text));
  const inside = lines.slice(at, end).map((line) => slice(line, line.text.match(QUOTE)[0].length));
  return [element("blockquote", readBlocks(inside, depth + 1)), end];
}

function readList(lines, at, depth) {
  const tagOf = (line) => (line.text.match(ITEM)[1] ? "ol" : "ul");
  const tag = tagOf(lines[at]);
  const items = [];
  while (at < lines.length && readerFor(lines, at, depth) === readList && tagOf(lines[at]) === tag) {
    const [item, next] = readItem(lines, at, depth);
    items.push(item);
    at = next;
  }
  return [element(tag, items), at];
}

// Models often indent by two under "1.", where CommonMark wants three. So two are enough to be inside an item.
function readItem(lines, at, depth) {
  const [mark, number] = lines[at].text.match(ITEM);
  const indent = indentOf(lines[at]);
  const end = endOfRun(lines, at + 1, (line) => isBlank(line) || indentOf(line) >= indent + 2);
  const textColumn = indent + mark.trimStart().length;
  const rest = lines.slice(at + 1, end).map((line) => dedent(line, textColumn));
  const blocks = readBlocks([slice(lines[at], mark.length), ...rest], depth + 1);
  // An item keeps the number that the model gave it, which may be a year or a result.
  return [element("li", blocks, number ? { value: number } : {}), end];
}

function startsTable(lines, at) {
  if (!lines[at].text.includes("|") || !lines[at + 1]?.text.includes("|")) return false;
  const columns = cellsOf(lines[at + 1]);
  return columns.every((column) => COLUMN.test(column.text)) && columns.length === cellsOf(lines[at]).length;
}

// A row keeps any cells that it has beyond the header's.
function readTable(lines, at) {
  const alignments = cellsOf(lines[at + 1]).map(({ text }) => {
    const [, left, right] = text.match(COLUMN);
    if (!right) return {};
    return { class: left ? "center" : "right" };
  });
  const row = (line, tag) => {
    const cells = cellsOf(line).map((cell, column) => element(tag, parseInline([cell]), alignments[column]));
    return element("tr", cells);
  };
  const end = endOfRun(lines, at + 2, (line) => line.text.includes("|"));
  const body = lines.slice(at + 2, end).map((line) => row(line, "td"));
  return [element("table", [element("thead", [row(lines[at], "th")]), element("tbody", body)]), end];
}

function cellsOf(line) {
  const cells = [];
  let start = line.start;
  for (const text of line.text.split(/(?<!\\)\|/)) {
    cells.push(trim({ text, start }));
    start += text.length + 1;
  }
  if (isBlank(cells[0])) cells.shift();
  if (cells.length > 1 && isBlank(cells.at(-1))) cells.pop();
  return cells;
}

// Lines

// The number of the first line, from `at` on, that does not belong.
function endOfRun(lines, at, belongs) {
  while (at < lines.length && belongs(lines[at], at)) at += 1;
  return at;
}

function skipBlanks(lines, at) {
  return endOfRun(lines, at, isBlank);
}

function isBlank({ text }) {
  return text.trim() === "";
}

function indentOf({ text }) {
  return text.match(/^[ \t]*/)[0].replaceAll("\t", " ".repeat(TAB_COLUMNS)).length;
}

function dedent(line, columns) {
  let count = 0;
  while (columns > 0 && (line.text[count] === " " || line.text[count] === "\t")) {
    columns -= line.text[count] === "\t" ? TAB_COLUMNS : 1;
    count += 1;
  }
  return slice(line, count);
}

function slice({ text, start }, count) {
  return { text: text.slice(count), start: start + count };
}

function trim({ text, start }) {
  return { text: text.trim(), start: start + text.length - text.trimStart().length };
}

function rangeOf({ text, start }) {
  return { start, end: start + text.length };
}
