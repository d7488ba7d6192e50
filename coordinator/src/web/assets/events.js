// The audit trail, newest first.

import { h } from "./dom.js";
import { choice, matcher, searchBox } from "./filters.js";
import * as fleet from "./fleet.js";
import { count } from "./format.js";
import { Lookup } from "./lookup.js";
import { eventList, note, paged, prose, unread } from "./parts.js";
import { refine } from "./route.js";

/** @type {Lookup<AuditEvent[]>} */
const ofNode = new Lookup();

/** @param {URLSearchParams} query */
export function eventsView(query) {
  const [node, kind, matches] = [query.get("node"), query.get("kind"), matcher(query.get("q") ?? "")];
  // One node's events may be older than all that the page holds.
  const last = fleet.events.findLast((event) => event.node === node);
  const answer = node ? ofNode.of(`events?${new URLSearchParams({ node })}`, last) : { value: fleet.events };
  const all = answer.value ?? [];
  const text = (/** @type {AuditEvent} */ event) =>
    [event.node, event.kind, event.author, event.vip, event.message].join("\n");
  const found = all.filter((event) => (!kind || event.kind === kind) && matches(text(event).toLowerCase())).reverse();
  /** @type {[string, string][]} */
  const kinds = [...new Set(all.map((event) => event.kind))].sort().map((each) => [each, each]);
  const isCut = !node && all.length >= fleet.MOST_EVENTS;
  return [
    h("h1.unseen", {}, "Events"),
    h(
      "div.filters",
      { role: "search" },
      searchBox("Search events"),
      choice("kind", "Kind", [["", "All kinds"], ...kinds]),
      node &&
        h("button", { "aria-label": `Not only ${node}`, on: { click: () => refine({ node: "" }) } }, `Only ${node} ×`),
      answer.value && h("span.muted", { role: "status" }, count(found.length, "event")),
    ),
    h(
      "section.card",
      {},
      (!answer.value || answer.error) && unread("its events", answer.error),
      answer.value && paged(found, "events", 100, eventList),
      isCut &&
        note(prose(`The page holds the latest ${count(fleet.MOST_EVENTS, "event")}; \`muster events\` has the rest.`)),
    ),
  ];
}
