// Pieces that several views use.

import { h } from "./dom.js";
import { moment, number } from "./format.js";
import { link, refine, route } from "./route.js";
import { badge, glyph } from "./states.js";

/** @import { Content } from "./dom.js" */

/**
 * @param {Content} title
 * @param {Content} aside Beside the title.
 * @param {Content[]} body
 */
export function card(title, aside, ...body) {
  return h("section.card", {}, h("header", {}, h("h2", {}, title), h("div.aside", {}, aside)), body);
}

/** @param {Content[]} content */
export function note(...content) {
  return h("p.note", {}, content);
}

/**
 * Stands in for an answer that has not come, which must not pass for an empty one.
 * @param {string} what
 * @param {string | undefined} error
 */
export function unread(what, error) {
  return error ? notice("failed", `Cannot read ${what}: ${error}.`) : note(`Reading ${what}…`);
}

/**
 * Sets Muster's commands, which stand between backticks, as code.
 * @param {string} text
 */
export function prose(text) {
  return text.split(/`(muster[^`]*)`/).map((part, index) => (index % 2 ? h("code", {}, part) : part));
}

/**
 * @param {string} state
 * @param {string} text
 */
export function notice(state, text) {
  return h("p.notice", {}, glyph(state), h("span", {}, prose(text)));
}

/** @param {string} at */
export function time(at) {
  return h("time", { datetime: at, title: at }, moment(at));
}

/** @param {string} name */
export function nodeLink(name) {
  return h("a", { href: link("nodes", name) }, name);
}

/**
 * The text beside it must say the same.
 * @param {number} part
 * @param {number} whole
 * @param {string} tone
 */
export function meter(part, whole, tone = "good") {
  const share = whole > 0 ? Math.min(1, Math.max(0, part / whole)) : 0;
  return h(`div.meter.${tone}`, { "aria-hidden": "true", vars: { share } });
}

/** @typedef {{ state: string, word?: string, name: Content, detail?: Content }} Line */

/**
 * Things that each have a state.
 * @param {Line[]} lines
 */
export function stateList(lines) {
  /** @param {Line} line */
  const item = ({ state, word, name, detail }) =>
    h("li", {}, h("span.name", {}, name), badge(state, word), detail ? h("div.detail", {}, detail) : null);
  return h("ul.states", {}, lines.map(item));
}

/**
 * The start of a list that may be too long to draw, and a button for more of it.
 * @template T
 * @param {T[]} items
 * @param {string} parameter Of the route: how many are shown.
 * @param {number} step
 * @param {(items: T[]) => Content} draw
 */
export function paged(items, parameter, step, draw) {
  const shown = Math.max(step, Number(route().query.get(parameter)) || 0);
  const on = { click: () => refine({ [parameter]: String(shown + step) }) };
  const rest = items.length - shown;
  return [draw(items.slice(0, shown)), rest > 0 && h("button.more", { on }, `Show more (${number(rest)} left)`)];
}

/** @param {AuditEvent[]} events Newest first. */
export function eventList(events) {
  /** @param {AuditEvent} event */
  const item = ({ id, at, kind, node, author, message }) =>
    h(
      "li",
      { key: id },
      time(at),
      h("span.kind", {}, kind),
      h(
        "span.message",
        {},
        node && [nodeLink(node), " "],
        prose(message),
        author && h("span.muted", {}, ` by ${author}`),
      ),
    );
  return events.length ? h("ol.events", {}, events.map(item)) : note("No events.");
}
