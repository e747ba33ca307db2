// Tries a model that embeds, reranks or classifies on the lines of the prompt, and shows a table of its scores.

import { post } from "./client.js";
import { $, make } from "./dom.js";

const TITLES = { embed: ["Cosine", "Document"], rerank: ["Relevance", "Document"], classify: ["Label", "Text"] };

export async function showScores({ name, task }, text, signal) {
  const lines = text.split("\n").filter((line) => line.trim());
  if (task !== "classify" && lines.length < 2) {
    throw new Error("Write a query, and at least one document on a line under it. Shift+Enter starts a new line.");
  }
  const ask = (path, body) => post(path, { ...body, model: name }, signal);
  const rows = await { embed, rerank, classify }[task](ask, lines);

  const table = make("table");
  table.append(makeRow("th", TITLES[task]), ...rows.map((cells) => makeRow("td", cells)));
  const reply = make("div", "reply markdown");
  reply.append(table);
  const turn = make("div", "turn");
  if (task !== "classify") turn.append(make("div", "asked", lines[0]));
  turn.append(reply);
  $("log").append(turn);
  $("log").scrollTop = $("log").scrollHeight;
}

async function embed(ask, lines) {
  const { data } = await ask("v1/embeddings", { input: lines, normalize: true });
  const [query, ...documents] = data.map((item) => item.embedding);
  const cosines = documents.map((vector) => vector.reduce((sum, value, at) => sum + value * query[at], 0));
  const order = [...cosines.keys()].sort((a, b) => cosines[b] - cosines[a]);
  return order.map((index) => [cosines[index].toFixed(3), lines[1 + index]]);
}

async function rerank(ask, [query, ...documents]) {
  const { results } = await ask("v1/rerank", { query, documents });
  return results.map((result) => [result.relevance_score.toFixed(3), documents[result.index]]);
}

async function classify(ask, lines) {
  const { data } = await ask("v1/classify", { input: lines });
  return data.map((item) => [`${item.label} ${Math.max(...item.probs).toFixed(3)}`, lines[item.index]]);
}

function makeRow(tag, cells) {
  const row = make("tr");
  row.append(...cells.map((cell) => make(tag, "", cell)));
  return row;
}
