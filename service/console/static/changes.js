// The changes to a domain's traffic and versions. Each resolves to a sentence on what it did, or to null.

import { path } from "./api.js";
import { ask } from "./dialog.js";
import { el } from "./dom.js";
import { trafficSplit } from "./format.js";
import { field, nameInput } from "./widgets.js";

export function changesTo(api, domain) {
  const { domain: name, traffic, previous } = domain;
  const base = path`v1/admin/domains/${name}`;
  const say = (text) => el("p", {}, text);

  /** A page left open must not undo another's change: a canary's request names the live version too. */
  async function move(method, route, json, force) {
    const now = await api.get(path`v1/domains/${name}`);
    if (trafficSplit(now.traffic) !== trafficSplit(traffic) || now.previous !== previous) {
      const state = trafficSplit(now.traffic);
      throw new Error(`the traffic has changed since this page read it, to ${state}; cancel, and look again`);
    }
    const after = await api.call(method, `${base}/${route}`, { json, query: { force } });
    return `Traffic is now ${trafficSplit(after.traffic)}.`;
  }

  return {
    makeLive: (version) =>
      ask({
        title: `Make version ${version} live?`,
        content: say(
          `It takes all of the traffic to ${name} at once${traffic.canary ? ", and the canary ends" : ""}.`,
        ),
        action: "Make live",
        submit: (_, force) => move("PUT", "traffic", { version }, force),
      }),

    canary: (version) =>
      ask({
        title: `Canary on version ${version}`,
        content: field(
          "Percent of requests",
          percentInput(traffic.canary?.version === version ? traffic.canary.percent : 10),
          `Version ${traffic.version} answers the rest.`,
        ),
        action: "Set canary",
        submit: ({ percent }, force) =>
          move(
            "PUT",
            "traffic",
            { canary: { version, percent: Number(percent) } },
            force,
          ),
      }),

    rollBack: () =>
      ask({
        title: traffic.canary ? "End the canary?" : `Roll back to version ${previous}?`,
        content: say(
          `Version ${traffic.canary ? traffic.version : previous} takes all of the traffic to ${name}.`,
        ),
        action: traffic.canary ? "End canary" : "Roll back",
        submit: (_, force) => move("POST", "rollback", undefined, force),
      }),

    deleteVersion: (version) =>
      ask({
        title: `Delete version ${version}?`,
        content: say("Its bundle is erased for good, and callers who pin it get a 404."),
        action: "Delete",
        danger: true,
        submit: () =>
          api.call("DELETE", `${base}/versions/${version}`).then(() => `Version ${version} is deleted.`),
      }),

    deleteDomain: () =>
      ask({
        title: `Delete ${name}?`,
        content: [
          say("All of its versions are erased for good, and its callers get a 404."),
          field("Type its name to confirm", nameInput({ name: "typed", required: true, autofocus: true })),
        ],
        action: "Delete",
        danger: true,
        async submit({ typed }) {
          if (typed.trim() !== name) throw new Error(`that is not its name; type ${name} to delete it`);
          await api.call("DELETE", base);
          return `${name} is deleted.`;
        },
      }),
  };
}

function percentInput(value) {
  return el("input", {
    type: "number",
    name: "percent",
    min: 0,
    max: 100,
    step: "any",
    required: true,
    value,
  });
}
