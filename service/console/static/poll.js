// Keeping figures fresh.

import { fill } from "./dom.js";
import { failure } from "./widgets.js";

export const EVERY_MS = 2000;

/** Calls `read` while `figures` is on a visible page. A failure shows in `outcome` until a call succeeds. */
export async function poll(read, figures, outcome, onfailure = () => {}) {
  do {
    try {
      if (!document.hidden) await read();
      fill(outcome);
    } catch (error) {
      if (!outcome.firstChild) fill(outcome, failure(error));
      onfailure();
    }
    await new Promise((resume) => setTimeout(resume, EVERY_MS));
  } while (figures.isConnected);
}
