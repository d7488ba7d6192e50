// The page's copy of the fleet.

import { naturalKey } from "./format.js";
import { stateOf } from "./states.js";

export const MOST_EVENTS = 2000;

/**
 * A node, with what sorting and searching need worked out once.
 * @typedef {NodeView & { shown: string, why: string, nameKey: string, addressKey: string, text: string }} Member
 */
/** @typedef {{ members: Member[], states: Map<string, number> }} Group */
/**
 * A new one is made whenever a node has changed, so its identity says whether what derives from it still holds.
 * @typedef {Group & {
 *   pools: Map<string, Group>, byName: Map<string, Member>, online: number, healthy: number, converged: number
 * }} Census
 */

/** @type {StatusView | null} */
export let status = null;
/** @type {VipView[]} */
export let vips = [];
/** @type {AuditEvent[]} Oldest first. */
export let events = [];
/** @type {Map<string, Member> | null} */
let nodes = null;
/** @type {Census | null} */
let counted = null;

export function isKnown() {
  return status !== null && nodes !== null;
}

export function forget() {
  [status, vips, events, nodes, counted] = [null, [], [], null, null];
}

/** What one connection brings. The old copy stays on show until the new one is whole. */
export class Intake {
  /** @type {StatusView | null} */
  #status = null;
  /** @type {Map<string, Member>} */
  #nodes = new Map();
  /** @type {Map<string, VipView>} */
  #vips = new Map();
  /** @type {AuditEvent[]} */
  #events = [];
  #awaited = new Set(["status", "nodes", "vips", "earlier"]);

  isWhole() {
    return this.#awaited.size === 0;
  }

  /**
   * @param {string} type That of a message of the stream, or "earlier" for the events before it.
   * @param {any} data
   */
  take(type, data) {
    if (type === "status") {
      // The coordinator has been upgraded, and its page with it.
      if (status && status.coordinator.commit !== data.coordinator.commit) location.reload();
      this.#status = data;
    } else if (type === "nodes") {
      merge(this.#nodes, data, (node) => [node.id, member(node)]);
    } else if (type === "vips") {
      merge(this.#vips, data, (vip) => [vipKey(vip), vip]);
    } else if (type === "event") {
      if (data.id > (this.#events.at(-1)?.id ?? 0) && this.#events.push(data) > MOST_EVENTS) this.#events.shift();
    } else if (type === "earlier") {
      // They may overlap those that the stream has brought.
      const last = data.at(-1)?.id ?? 0;
      this.#events = [...data, ...this.#events.filter((event) => event.id > last)].slice(-MOST_EVENTS);
    }
    if (data.more) return;
    const isLastAwaited = this.#awaited.delete(type);
    if (!this.isWhole()) return;
    // A change keeps its node's place, so each census has next to nothing to sort.
    if (isLastAwaited) this.#nodes = new Map([...this.#nodes].sort(([, a], [, b]) => compare(a.nameKey, b.nameKey)));
    [status, events] = [this.#status, this.#events];
    if (isLastAwaited || type === "nodes") [nodes, counted] = [this.#nodes, null];
    if (isLastAwaited || type === "vips")
      vips = [...this.#vips.values()].sort((a, b) => compare(naturalKey(a.name), naturalKey(b.name)));
  }
}

/** @param {VipView} vip */
export function vipKey(vip) {
  return [vip.name, ...vip.addresses].join(" ");
}

/**
 * @template T
 * @param {Map<string, T>} known
 * @param {Changes<any>} changes
 * @param {(item: any) => [string, T]} entry
 */
function merge(known, changes, entry) {
  for (const key of changes.removed) known.delete(key);
  for (const item of changes.changed) known.set(...entry(item));
}

/**
 * @param {NodeView} node
 * @returns {Member}
 */
function member(node) {
  const shown = stateOf(node);
  const why = [...new Set([node.reason, node.health_reason, ...node.warnings])].filter(Boolean).join("; ");
  const words = [
    node.name,
    node.pool,
    shown,
    node.state,
    node.drained ? "drained" : "",
    node.address,
    node.commit,
    why,
  ];
  const [nameKey, addressKey] = [naturalKey(node.name), naturalKey(node.address ?? "")];
  return Object.assign(node, { shown, why, nameKey, addressKey, text: words.join("\n").toLowerCase() });
}

/**
 * @template {string | number} T
 * @param {T} a
 * @param {T} b
 */
export function compare(a, b) {
  return a < b ? -1 : a > b ? 1 : 0;
}

/** @returns {Census} Its members are in the order of their names. */
export function census() {
  if (counted) return counted;
  const members = [...(nodes?.values() ?? [])].sort((a, b) => compare(a.nameKey, b.nameKey));
  counted = { members, states: new Map(), pools: new Map(), byName: new Map(), online: 0, healthy: 0, converged: 0 };
  for (const node of members) {
    /** @type {Group} */
    const pool = counted.pools.get(node.pool) ?? { members: [], states: new Map() };
    counted.pools.set(node.pool, pool);
    pool.members.push(node);
    for (const { states } of [counted, pool]) states.set(node.shown, (states.get(node.shown) ?? 0) + 1);
    counted.byName.set(node.name, node);
    counted.online += Number(node.online);
    counted.healthy += Number(node.healthy);
    counted.converged += Number(node.converged);
  }
  return counted;
}
