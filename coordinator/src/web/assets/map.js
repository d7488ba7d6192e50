// Every node, by pool and state: as a named tile in a small fleet, and as a cell of a canvas in a large one.

import { cells } from "./cells.js";
import { h } from "./dom.js";
import * as fleet from "./fleet.js";
import { count, number } from "./format.js";
import { Lookup } from "./lookup.js";
import { card, note, unread } from "./parts.js";
import { link } from "./route.js";
import { badge, glyph, NODE_STATES } from "./states.js";

const MOST_TILES = 80;

/** @type {Lookup<PoolView[]>} */
const declared = new Lookup();

/** @param {fleet.Census} census */
export function map(census) {
  const { value: pools, error } = declared.of("pools", fleet.status?.rollout?.revision);
  const byName = new Map(pools?.map((pool) => [pool.name, pool]));
  const names = [...new Set([...byName.keys(), ...census.pools.keys()])].sort();
  const all = census.members.length;
  const sections = names.map((name) => {
    const { members, states } = census.pools.get(name) ?? { members: [], states: new Map() };
    const { size = null, provider = null } = byName.get(name) ?? {};
    const amount =
      size === null || size === members.length
        ? count(members.length, "node")
        : `${number(members.length)} of ${count(size, "node")}`;
    const isLarge = all > MOST_TILES ? members.length > all / 8 : members.length > 2;
    return h(
      isLarge ? "section.pool.large" : "section.pool",
      { key: name },
      h(
        "header",
        {},
        h("h3", {}, h("a", { href: link("nodes", "", { pool: name }) }, name)),
        h("span.muted", {}, amount, provider && ` · ${provider}`),
        all > MOST_TILES && tally(states, name),
      ),
      all > MOST_TILES && members.length ? cells(name, members, all) : h("div.tiles", {}, members.map(tile)),
    );
  });
  return card(
    "Pools",
    tally(census.states),
    (error || (!pools && sections.length === 0)) && unread("the pools", error),
    sections.length ? h("div.pools", {}, sections) : pools && note("The fleet has no pool."),
  );
}

/** @param {fleet.Member} node */
function tile(node) {
  const props = { key: node.id, href: link("nodes", node.name), title: node.why || null };
  return h("a.tile", props, glyph(node.shown), h("b", {}, node.name), h("span.muted", {}, node.shown));
}

/**
 * How many nodes are in each state. The whole fleet's is the legend, and a pool's goes without the words.
 * @param {Map<string, number>} states
 * @param {string} pool
 */
function tally(states, pool = "") {
  const item = (/** @type {string} */ state) => {
    const amount = number(states.get(state) ?? 0);
    const [href, words] = [link("nodes", "", { pool, state }), `${amount} ${state}`];
    const props = pool ? { title: words, "aria-label": `${words} in ${pool}`, tabindex: -1 } : {};
    return h("a", { key: state, href, ...props }, badge(state, pool ? amount : words));
  };
  return h(
    "div.tally",
    {},
    NODE_STATES.filter((state) => states.has(state))
      .reverse()
      .map(item),
  );
}
