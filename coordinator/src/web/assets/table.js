// The table of nodes. Only the rows in sight exist as elements.

import { h } from "./dom.js";
import { choice, matcher, searchBox } from "./filters.js";
import { census, compare } from "./fleet.js";
import { count, number, shortCommit } from "./format.js";
import { note } from "./parts.js";
import { redraw } from "./redraw.js";
import { link, refine } from "./route.js";
import { badge, NODE_STATES } from "./states.js";

/** @import { Census, Member } from "./fleet.js" */

/** Rows beyond each edge, for the scrolling that happens before the next frame. */
const SPARE_ROWS = 6;
const narrow = matchMedia("(max-width: 720px)");

/** @type {{ name: string, key: (node: Member) => string | number, cell: (node: Member) => import("./dom.js").Content }[]} */
const COLUMNS = [
  {
    name: "name",
    key: (node) => node.nameKey,
    cell: (node) => h("a", { href: link("nodes", node.name), tabindex: -1 }, node.name),
  },
  { name: "state", key: (node) => NODE_STATES.indexOf(node.shown), cell: (node) => badge(node.shown) },
  { name: "pool", key: (node) => node.pool, cell: (node) => node.pool },
  { name: "address", key: (node) => node.addressKey, cell: (node) => node.address },
  { name: "revision", key: (node) => node.revision ?? 0, cell: (node) => node.revision },
  { name: "agent", key: (node) => node.commit ?? "", cell: (node) => shortCommit(node.commit) },
  { name: "reason", key: (node) => node.why || "\uffff", cell: (node) => node.why },
];

/** @type {Map<string, (node: Member) => boolean>} */
const LACKS = new Map([
  ["not-online", (node) => !node.online],
  ["not-healthy", (node) => !node.healthy],
  ["not-converged", (node) => !node.converged],
]);

/** It outlasts a visit to a node, so that the way back leads to the same row. */
const place = { address: link("nodes"), scrolled: 0, chosen: "" };
/** @type {{ census: Census | null, query: string, rows: Member[] }} */
let listed = { census: null, query: "", rows: [] };

/** @type {WeakMap<Member, { index: number, isChosen: boolean, sketch: import("./dom.js").Sketch }>} */
const sketched = new WeakMap();

/** The table as it was left. */
export function tableLink() {
  return place.address;
}

/** @param {URLSearchParams} query */
function rowsFor(query) {
  const all = census();
  if (listed.census === all && listed.query === query.toString()) return listed.rows;
  if (listed.query !== query.toString()) Object.assign(place, { scrolled: 0, chosen: "" });
  const [pool, state, sort] = [query.get("pool"), query.get("state"), query.get("sort") ?? ""];
  const isInState = LACKS.get(state ?? "") ?? ((node) => !state || node.shown === state);
  const matches = matcher(query.get("q") ?? "");
  const rows = all.members.filter((node) => (!pool || node.pool === pool) && isInState(node) && matches(node.text));
  const [column, sign] = [COLUMNS.find(({ name }) => name === sort.replace(/^-/, "")), sort[0] === "-" ? -1 : 1];
  if (column) rows.sort((a, b) => sign * compare(column.key(a), column.key(b)));
  listed = { census: all, query: query.toString(), rows };
  return rows;
}

/** @param {URLSearchParams} query */
export function tableView(query) {
  const [rows, all] = [rowsFor(query), census()];
  place.address = location.hash;
  /** @param {KeyboardEvent & { target: HTMLElement }} event */
  const keydown = (event) => {
    if (!event.target.matches("input") || !["ArrowDown", "Enter"].includes(event.key)) return;
    event.preventDefault();
    /** @type {HTMLElement | null} */ (document.querySelector(".grid"))?.focus();
  };
  /** @type {(value: string, text?: string) => [string, string]} */
  const option = (value, text = value) => [value, text];
  const states = NODE_STATES.filter((state) => all.states.has(state) || state === query.get("state"));
  const lacks = [...LACKS.keys()].map((lack) => option(lack, lack.replace("-", " ")));
  const orders = COLUMNS.flatMap(({ name }) => [
    option(name === "name" ? "" : name, `By ${name}`),
    option(`-${name}`, `By ${name}, reversed`),
  ]);
  const total = count(all.members.length, "node");
  return [
    h("h1.unseen", {}, "Nodes"),
    h(
      "div.filters",
      { role: "search", on: { keydown } },
      searchBox("Search names, addresses, reasons"),
      choice("pool", "Pool", [option("", "All pools"), ...[...all.pools.keys()].sort().map((pool) => option(pool))]),
      choice("state", "State", [option("", "All states"), ...states.map((state) => option(state)), ...lacks]),
      narrow.matches && choice("sort", "Order", orders),
      h(
        "span.muted",
        { role: "status" },
        rows.length === all.members.length ? total : `${number(rows.length)} of ${total}`,
      ),
    ),
    grid(rows, query.get("sort") || "name"),
  ];
}

/**
 * @param {Member[]} rows
 * @param {string} sort
 */
function grid(rows, sort) {
  const height = narrow.matches ? 56 : 36;
  const inSight = Math.ceil(innerHeight / height);
  const first = Math.max(0, Math.min(Math.floor(place.scrolled / height), rows.length - inSight) - SPARE_ROWS);
  const drawn = rows.slice(first, first + inSight + 2 * SPARE_ROWS);

  /** @type {(element: HTMLElement, index: number) => void} */
  const choose = (element, index) => {
    const at = Math.max(0, Math.min(index, rows.length - 1));
    const room = element.clientHeight - (narrow.matches ? 0 : height);
    place.chosen = rows[at]?.id ?? "";
    place.scrolled = Math.max(Math.min(place.scrolled, at * height), (at + 1) * height - room);
    element.scrollTop = place.scrolled;
    redraw();
  };
  /** @type {Record<string, (event: any) => void>} */
  const on = {
    scroll: (event) => {
      place.scrolled = event.target.scrollTop;
      redraw();
    },
    focus: (event) => {
      if (!place.chosen && event.target.matches(":focus-visible"))
        choose(event.target, Math.ceil(place.scrolled / height));
    },
    keydown: (event) => {
      if (event.target !== event.currentTarget || event.altKey || event.metaKey) return;
      const at = rows.findIndex((node) => node.id === place.chosen);
      if (event.key === "Enter") return open(rows[at]);
      const page = Math.floor(event.target.clientHeight / height) - 1;
      /** @type {Record<string, number>} */
      const moves = {
        ArrowUp: at - 1,
        ArrowDown: at + 1,
        PageUp: at - page,
        PageDown: at + page,
        Home: 0,
        End: rows.length,
      };
      const next = moves[event.key];
      if (next === undefined) return;
      event.preventDefault();
      choose(event.target, next);
    },
  };
  /** @param {HTMLElement} element */
  const after = (element) => {
    // Only for a new element or a new list: otherwise this would undo scrolling whose event is still to come.
    if (element.dataset.query === listed.query) return;
    element.dataset.query = listed.query;
    element.scrollTop = place.scrolled;
  };

  const heads = COLUMNS.map(({ name }) => {
    const order = sort === name ? "ascending" : sort === `-${name}` && "descending";
    const click = () => refine({ sort: sort === name ? `-${name}` : name });
    return h(`div.${name}`, { role: "columnheader", "aria-sort": order }, h("button", { on: { click } }, name));
  });
  const aria = {
    role: "grid",
    "aria-label": "Nodes",
    "aria-rowcount": rows.length + 1,
    "aria-activedescendant": drawn.some((node) => node.id === place.chosen) && `node-${place.chosen}`,
  };
  return h(
    "div.card.grid",
    { ...aria, tabindex: 0, "data-focus": true, vars: { row: `${height}px`, rows: rows.length }, on, after },
    h("div.row.heads", { role: "row", "aria-rowindex": 1 }, heads),
    h(
      "div.rows",
      { role: "rowgroup" },
      drawn.map((node, offset) => row(node, first + offset)),
    ),
    rows.length === 0 && note(census().members.length ? "No node matches." : "No node has joined yet."),
  );
}

/** @param {Member | undefined} node */
function open(node) {
  if (node) [place.chosen, location.hash] = [node.id, link("nodes", node.name)];
}

/**
 * @param {Member} node
 * @param {number} index Its key, so that a sort or a search changes only the text of the rows.
 */
function row(node, index) {
  const [before, isChosen] = [sketched.get(node), node.id === place.chosen];
  if (before?.index === index && before.isChosen === isChosen) return before.sketch;
  /** @param {MouseEvent} event */
  const click = (event) => event.ctrlKey || event.metaKey || event.shiftKey || getSelection()?.toString() || open(node);
  const aria = { role: "row", "aria-rowindex": index + 2, "aria-selected": String(isChosen) };
  const cells = COLUMNS.map(({ name, cell }) =>
    h(`div.${name}`, { role: "gridcell", title: name === "reason" && node.why }, cell(node)),
  );
  const sketch = h(
    "div.row",
    { key: index, id: `node-${node.id}`, ...aria, vars: { at: index }, on: { click } },
    cells,
  );
  sketched.set(node, { index, isChosen, sketch });
  return sketch;
}
