// The server's models, and which of them the page talks to.

import { listModels } from "./client.js";
import { $, make } from "./dom.js";

const PLACEHOLDERS = {
  generate: $("prompt").placeholder,
  embed: "A query, and under it a document on each line (Shift+Enter). They are sorted by their likeness to it.",
  rerank: "A query, and under it a document on each line (Shift+Enter). They are sorted by their relevance.",
  classify: "A text to classify on each line (Shift+Enter).",
};

const choice = Object.assign(make("select"), { id: "choice", onchange: showChoice });
const label = make("label", "choosing", "Model");
label.append(choice);

let cards = [];

export async function loadModels() {
  cards = await listModels();
  choice.replaceChildren(...cards.map((card) => make("option", "", card.id)));
  if (cards.length > 1) $("sampling").before(label);
  showChoice();
}

// The name is left out for the default model, and until the list has come.
export function chosenModel() {
  const index = Math.max(0, choice.selectedIndex);
  return { name: index ? cards[index].id : undefined, task: cards[index]?.tasks?.[0] ?? "generate" };
}

// A model's metrics are under its first name, and its other names and its adapters follow that in the list.
export function namesForMetrics() {
  return cards.slice(0, choice.selectedIndex + 1).map((card) => card.id).reverse();
}

function showChoice() {
  const { task } = chosenModel();
  $("model").textContent = cards[choice.selectedIndex].id;
  $("prompt").placeholder = PLACEHOLDERS[task];
  $("sampling").hidden = task !== "generate";
  $("hint").hidden = task !== "generate";
}
