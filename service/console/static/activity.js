// Live rate, latency and cache residency. The server decides whose: a tenant's key gets only that tenant's.

import { chart, WINDOW } from "./chart.js";
import { el, fill } from "./dom.js";
import { bytes, count, counted, duration, percent, rounded } from "./format.js";
import { EVERY_MS, poll } from "./poll.js";
import { Rates } from "./rates.js";
import { bar, heading, muted } from "./widgets.js";

const UNCOUNTED = "too many to count; the list of domains marks each one that is";

export function activityPage({ api }, signal) {
  const scope = muted();
  const outcome = el("div", { class: "outcome" });
  const figures = el("div", { class: "stack" });
  const rates = new Rates();
  let points = [];

  async function read() {
    const reading = await api.get("v1/admin/activity", {}, signal);
    const time = performance.now() / 1000;
    const now = rates.add(reading, time);
    points = [...points.filter((point) => time - point.time <= WINDOW), ...(now ? [{ ...now, time }] : [])];
    const whose = reading.tenant === null ? "All tenants" : `Tenant ${reading.tenant}`;
    fill(scope, `${whose} · ${counted(now?.replicas ?? 1, "replica")} seen · every ${EVERY_MS / 1000} s`);
    fill(figures, tiles(now), charts(points), memory(reading));
  }

  poll(read, figures, outcome, () => fill(figures)); // old figures would pass for live ones
  const top = el("div", { class: "title" }, heading("Activity"), scope);
  return { element: el("section", { class: "page stack" }, top, outcome, figures) };
}

function tiles(now) {
  const tile = (name, figure, aside) =>
    el(
      "div",
      { class: "card" },
      el("dt", {}, name),
      el("dd", {}, el("strong", {}, figure), el("small", {}, aside)),
    );
  return el(
    "dl",
    { class: "tiles" },
    tile("Images/s", rounded(now?.images), `${rounded(now?.requests)} requests/s`),
    tile("Median latency", duration(now?.median ?? null), `95% within ${duration(now?.p95 ?? null)}`),
    tile("Refused/s", rounded(now?.refused), "quota or queue full"),
    tile("Failed/s", rounded(now?.failed), "any other error"),
  );
}

function charts(points) {
  return el(
    "div",
    { class: "pair" },
    chart("Rate", { images: "images/s", refused: "refused/s", failed: "failed/s" }, points, count),
    chart("Latency", { median: "median", p95: "95th percentile" }, points, duration),
  );
}

function memory({ domains, resident_domains: resident, caches }) {
  const gauge = (name, share, text) => el("li", {}, el("strong", {}, name), muted(text), bar(share || 0));
  const cache = ([name, { entries, bytes: used, budget_bytes: budget, hits, misses, evictions }]) =>
    gauge(
      `Cache of ${name.replaceAll("_", " ")}`,
      used / budget,
      `${bytes(used)} of ${bytes(budget)} · ${count(entries)} held · ` +
        `${percent(hits / (hits + misses))} hits · ${count(evictions)} evicted`,
    );
  return el(
    "div",
    { class: "card memory" },
    el("h2", {}, "In this replica's memory"),
    el(
      "ul",
      {},
      gauge(
        "Domains",
        resident / domains,
        resident === null ? UNCOUNTED : `${count(resident)} of ${count(domains)}`,
      ),
      Object.entries(caches ?? {}).map(cache),
    ),
  );
}
