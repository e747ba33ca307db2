// The engine's figures in the header, read from /metrics once a second.

import { $, make } from "./dom.js";

export async function watchFigures() {
  let before = null;
  for (;;) {
    let figures = { engine: "unreachable" };
    try {
      const text = await (await fetch("metrics")).text();
      const metric = (name) => Number(text.match(new RegExp(`^${name}\\{.*\\} (\\S+)$`, "m"))[1]);
      const now = { at: performance.now() / 1000, tokens: metric("vllm:generation_tokens_total") };
      const hits = metric("vllm:prefix_cache_hits_total") / Math.max(1, metric("vllm:prefix_cache_queries_total"));
      figures = {
        "tokens/s": before ? Math.max(0, Math.round((now.tokens - before.tokens) / (now.at - before.at))) : 0,
        running: metric("vllm:num_requests_running"),
        waiting: metric("vllm:num_requests_waiting"),
        "KV used": `${(100 * metric("vllm:kv_cache_usage_perc")).toFixed(1)}%`,
        "cache hits": `${Math.round(100 * hits)}%`,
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
