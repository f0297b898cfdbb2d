// Shows the table of KV pages.
import { get } from "./api.js";
import { appendNumbers, byId } from "./dom.js";

const STATES = ["in_use", "held", "quarantined", "cached", "free"];

/** Shows the pools' present counts. The table is hidden if the server gives none. */
export async function refreshPools() {
  const pools = await get("pools").catch(() => []);
  hidePools();
  for (const pool of pools) {
    const counts = STATES.map((state) => pool.pages[state] ?? 0);
    if (counts.some((count) => count > 0)) {
      appendNumbers(byId("pools"), `${pool.pipeline} ${pool.stage}`, counts);
      byId("pools-card").hidden = false;
    }
  }
}

export function hidePools() {
  byId("pools").replaceChildren();
  byId("pools-card").hidden = true;
}
