// The chosen model's figures in the header, read from /metrics once a second.

import { $, make } from "./dom.js";
import { chosenModel, namesForMetrics } from "./models.js";

// Until the list of models has come, which may need a key, these are all the lines. The default model's are first.
function linesOfChosenModel(text) {
  const lines = text.split("\n");
  const labelled = (name) => lines.filter((line) => line.includes(`model_name=${JSON.stringify(name)}`));
  return namesForMetrics().map(labelled).find((found) => found.length) ?? lines;
}

export async function watchFigures() {
  let before = null;
  for (;;) {
    let figures = { engine: "unreachable" };
    try {
      const lines = linesOfChosenModel(await (await fetch("metrics")).text());
      const metric = (name) => Number(lines.find((line) => line.startsWith(`${name}{`)).split(" ").at(-1));
      const { name, task } = chosenModel();
      const generates = task === "generate";
      const tokens = metric(generates ? "vllm:generation_tokens_total" : "ringmill:computed_tokens_total");
      const now = { at: performance.now() / 1000, tokens, name };
      const pace = before && before.name === name ? (now.tokens - before.tokens) / (now.at - before.at) : 0;
      const hits = metric("vllm:prefix_cache_hits_total") / Math.max(1, metric("vllm:prefix_cache_queries_total"));
      const cache = {
        "KV used": `${(100 * metric("vllm:kv_cache_usage_perc")).toFixed(1)}%`,
        "cache hits": `${Math.round(100 * hits)}%`,
      };
      figures = {
        "tokens/s": Math.max(0, Math.round(pace)),
        running: metric("vllm:num_requests_running"),
        waiting: metric("vllm:num_requests_waiting"),
        ...(generates ? cache : {}),
        restarts: metric("ringmill:restarts_total"),
      };
      before = now;
    } catch {
      before = null;
    }
    $("figures").replaceChildren(
      ...Object.entries(figures).map(([name, value]) => {
        const pair = make("div");
        pair.append(make("dt", "", name), make("dd", "", value.toLocaleString()));
        return pair;
      }),
    );
    await new Promise((resolve) => setTimeout(resolve, 1000));
    await new Promise(requestAnimationFrame); // No frame comes while the tab is hidden, so polling stops.
  }
}
