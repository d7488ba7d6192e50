// The fleet at a glance.

import { h } from "./dom.js";
import * as fleet from "./fleet.js";
import { count, number } from "./format.js";
import { map } from "./map.js";
import { card, eventList, meter, nodeLink, note, notice, prose, stateList } from "./parts.js";
import { rolloutGlance } from "./rollout.js";
import { link } from "./route.js";
import { badge, NODE_STATES } from "./states.js";
import { vipLine } from "./vips.js";

const MOST_LISTED = 5;
const NEED_NOBODY = ["working", "queued", "converged"];

export function overview() {
  const [census, status] = [fleet.census(), fleet.status];
  if (!status?.fleet)
    return card("No fleet yet", null, note(prose("`muster init` writes a fleet file, and `muster apply` applies it.")));
  const more = (/** @type {string} */ view, /** @type {string} */ text) => h("a", { href: link(view) }, text);
  return [
    h("h1.unseen", {}, "Overview"),
    status.frozen_by && notice("paused", `${status.frozen_by} has frozen the fleet. \`muster thaw\` lets it go on.`),
    status.problems.slice(0, MOST_LISTED).map((problem) => notice("unhealthy", problem)),
    status.problems.length > MOST_LISTED &&
      notice("unhealthy", `${status.problems.length - MOST_LISTED} more problems: \`muster status\` lists them.`),
    h(
      "div.columns.woven",
      {},
      h(
        "div",
        {},
        totals(census),
        map(census),
        card("Latest events", more("events", "All events"), eventList(fleet.events.slice(-6).reverse())),
      ),
      h(
        "div",
        {},
        status.rollout && rolloutGlance(status.rollout),
        attention(census),
        fleet.vips.length > 0 &&
          card("VIPs", more("vips", "All VIPs"), stateList(fleet.vips.slice(0, MOST_LISTED).map(vipLine))),
      ),
    ),
  ];
}

/** @param {fleet.Census} census */
function totals(census) {
  const [all, unknown] = [census.members.length, census.states.get("unknown")];
  /** @param {"online" | "healthy" | "converged"} what */
  const total = (what) =>
    h(
      "a.card.total",
      { href: link("nodes", "", census[what] < all ? { state: `not-${what}` } : {}) },
      h("span.label", {}, what),
      h(
        "span",
        {},
        h("b", {}, number(census[what])),
        h("span.muted", {}, ` of ${number(all)}`, unknown ? `, ${number(unknown)} unknown` : ""),
      ),
      meter(census[what], all),
    );
  return h("div.totals", {}, total("online"), total("healthy"), total("converged"));
}

/** @param {fleet.Census} census */
function attention(census) {
  const states = NODE_STATES.filter((state) => census.states.has(state) && !NEED_NOBODY.includes(state));
  const groups = states.map((state) => census.members.filter((node) => node.shown === state));
  const total = groups.reduce((sum, group) => sum + group.length, 0);
  // A rack that is offline must not hide the one node whose check fails.
  const ofEach = total > MOST_LISTED ? Math.max(1, Math.floor(MOST_LISTED / groups.length)) : total;
  const lines = groups.flatMap((group) =>
    group.slice(0, ofEach).map((node, at) => ({
      state: node.shown,
      name: [
        nodeLink(node.name),
        at === ofEach - 1 &&
          group.length > ofEach && [
            " and ",
            h("a", { href: link("nodes", "", { state: node.shown }) }, `${number(group.length - ofEach)} more`),
          ],
      ],
      detail: node.why && h("span.brief", {}, prose(node.why)),
    })),
  );
  const all = total > 0 && h("a", { href: link("nodes", "", { sort: "state" }) }, count(total, "node"));
  return card("Needs attention", all, total > 0 ? stateList(lines) : badge("yes", "Nothing"));
}
