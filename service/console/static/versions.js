// A domain's versions: how good each is, how it behaves in traffic, and the buttons that move the traffic.

import { path } from "./api.js";
import { changesTo } from "./changes.js";
import { el, fill } from "./dom.js";
import { bytes, count, counted, percent } from "./format.js";
import { poll } from "./poll.js";
import { badge, button, muted, table, when } from "./widgets.js";

const LABELS_IN_MIX = 3;

export function versionsTab({ api }, domain, { manages, changed, deleted }) {
  const { version: live, canary } = domain.traffic;
  const changes = changesTo(api, domain);
  const outcome = el("div", { class: "outcome" });
  const uses = new Map(domain.versions.map(({ version }) => [version, el("div")]));
  const columns = ["Version", "Accuracy", "Bundle", ...(manages ? ["Answers", "Actions"] : [])];
  const { element, body, row } = table("Versions", columns);

  function versionRow(version) {
    const number = version.version;
    return row(
      [
        el("strong", {}, `v${number} `),
        standing(number),
        domain.tenant && el("small", {}, when(version.created_at)),
      ],
      version.accuracy === null ? muted("not measured") : el("strong", {}, percent(version.accuracy)),
      contents(version),
      ...(manages ? [uses.get(number), el("div", { class: "actions" }, actions(number))] : []),
    );
  }

  function standing(number) {
    if (number === live)
      return badge(canary ? `live ${Number((100 - canary.percent).toFixed(6))}%` : "live", "good");
    return number === canary?.version ? badge(`canary ${canary.percent}%`, "warn") : badge("no traffic");
  }

  function actions(number) {
    const act = (label, change) => button(label, async () => changed(await change(number)));
    const idle = number !== live && number !== canary?.version;
    return [
      number !== live && live !== null && act(idle ? "Canary" : "Change share", changes.canary),
      number !== live && act("Make live", changes.makeLive),
      idle && domain.versions.length > 1 && act("Delete", changes.deleteVersion),
    ];
  }

  async function showUse() {
    const stats = await api.get(path`v1/admin/domains/${domain.domain}/stats`);
    for (const use of stats.versions) if (uses.has(use.version)) fill(uses.get(use.version), behaviour(use));
  }

  fill(body, domain.versions.toReversed().map(versionRow));
  const note = "Accuracy is what the bundle records of its validation images.";
  if (!manages) return el("div", { class: "stack" }, element, muted(note));

  poll(showUse, element, outcome);
  const rollBack = button(
    canary ? "End canary" : "Roll back",
    async () => changed(await changes.rollBack()),
    {
      disabled: !canary && domain.previous === null,
    },
  );
  const tools = el("div", { class: "tools" }, split(domain.traffic), rollBack);
  const remove = button("Delete domain", async () => (await changes.deleteDomain()) && deleted(), {
    class: "quiet",
  });
  const foot = el(
    "div",
    { class: "tools foot" },
    muted(`${note} Answers are one replica's, since it started.`),
    remove,
  );
  return el("div", { class: "stack" }, tools, outcome, element, foot);
}

function split({ version, canary }) {
  if (version === null)
    return muted("Every version is staged. Make one live to answer callers who pin none.");
  const part = (number, share, tone) => {
    const element = el("span", { class: tone }, `v${number}`);
    element.style.flexGrow = share;
    return element;
  };
  const share = canary?.percent ?? 0;
  const parts = [part(version, 100 - share, "good"), canary && part(canary.version, share, "warn")];
  return el("div", { class: "split", "aria-hidden": "true" }, parts);
}

function contents({ classes, method, task, preprocessing, digest, bytes: size }) {
  const kind = [counted(classes, "label"), task === "multi-label" && task, method]
    .filter(Boolean)
    .join(" · ");
  const shape = `${preprocessing.width} × ${preprocessing.height} · ${bytes(size)} · `;
  return [kind, el("small", {}, shape, el("code", { title: `SHA-256 ${digest}` }, digest.slice(0, 8)))];
}

function behaviour({ requests, failed_requests: failed, images, uncertain, labels }) {
  if (!requests) return muted("none yet");
  const commonest = Object.entries(labels).sort(([, a], [, b]) => b - a);
  const mix = commonest
    .slice(0, LABELS_IN_MIX)
    .map(([label, times], place) => [
      place > 0 && ", ",
      el("bdi", {}, label),
      ` (${percent(times / images)})`,
    ]);
  const totals = `${counted(images, "image")} · ${count(uncertain)} uncertain `;
  const failures = failed > 0 && badge(`${count(failed)} of ${counted(requests, "request")} failed`, "bad");
  return [totals, failures, el("small", {}, mix)];
}
