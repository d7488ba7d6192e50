// VIPs, with their holders, peers and backends.

import { h } from "./dom.js";
import * as fleet from "./fleet.js";
import { count, number } from "./format.js";
import { card, eventList, meter, nodeLink, note, notice, paged, stateList } from "./parts.js";
import { link } from "./route.js";
import { badge } from "./states.js";

const BACKEND_STATES = ["down", "unknown", "drained", "up"];

/** @param {string} subject A VIP's name, or nothing for all. */
export function vipsView(subject) {
  const vips = fleet.vips.filter((vip) => !subject || vip.name === subject);
  const none = note(subject ? `There is no VIP ${subject}.` : "The fleet has no VIP.");
  return [
    h("h1.unseen", {}, "VIPs"),
    vips.length ? paged(vips, "vips", 20, (some) => some.map(vipCard)) : card("VIPs", null, none),
  ];
}

/** @param {VipView} vip */
function standing({ holder, problem, peers }) {
  if (holder) return { state: problem ? "unhealthy" : "yes", word: `held by ${holder}` };
  if (peers.some((peer) => peer.state === "master")) return { state: "failed", word: "several holders" };
  const isKnown = problem && peers.every((peer) => peer.state !== "unknown");
  return isKnown ? { state: "failed", word: "no holder" } : { state: "unknown", word: "holder unknown" };
}

/**
 * One that has not called since the coordinator started is unknown, and not offline.
 * @param {VipView["peers"][number]} peer
 */
function peerState({ node, state }) {
  return fleet.census().byName.get(node)?.state === "offline" ? "offline" : state;
}

/** @param {BackendView} backend */
function backendState({ up, drained }) {
  return drained ? "drained" : up === null ? "unknown" : up ? "up" : "down";
}

/** @param {BackendView[]} backends */
function serving(backends) {
  return backends.filter((backend) => backendState(backend) === "up").length;
}

/** @param {BackendView[]} backends */
function tally(backends) {
  const [all, unknown] = [count(backends.length, "backend"), backends.filter(({ up }) => up === null).length];
  if (unknown > 0 && unknown === backends.length) return `${all}, state unknown`;
  return `${number(serving(backends))} of ${all} up${unknown > 0 ? `, ${number(unknown)} unknown` : ""}`;
}

/**
 * @param {VipView} vip
 * @returns {import("./parts.js").Line}
 */
export function vipLine(vip) {
  const services = vip.services.map(({ name, backends }) => `${name}: ${tally(backends)}`);
  const name = h("a", { href: link("vips", vip.name) }, vip.name);
  return { name, ...standing(vip), detail: [vip.addresses.join(", "), ...services].join(" · ") };
}

/** @param {VipView} vip */
function vipCard(vip) {
  const { state, word } = standing(vip);
  const peers = vip.peers.map((peer) => ({
    name: nodeLink(peer.node),
    state: peerState(peer),
    detail: [peer.drained && "drained", peer.problem].filter(Boolean).join("; "),
  }));
  const origin = [
    vip.pool ? `pool ${vip.pool}` : "hand-written",
    vip.router_id !== null && `router ID ${vip.router_id}`,
  ];
  return card(
    [h("a", { href: link("vips", vip.name) }, vip.name), " ", h("code", {}, vip.addresses.join(", "))],
    badge(state, word),
    vip.problem && notice("unhealthy", vip.problem),
    h(
      "div.vip",
      {},
      h("div", {}, subheading("Peers", origin.filter(Boolean).join(" · ")), paged(peers, "peers", 12, stateList)),
      vip.services.map(service),
    ),
    vip.transitions.length > 0 && [
      subheading("Latest transitions", ""),
      eventList(vip.transitions.slice(-5).reverse()),
    ],
  );
}

/** @type {(title: string, aside: string) => import("./dom.js").Content} */
const subheading = (title, aside) => h("div.line.subheading", {}, h("h3", {}, title), h("span.muted", {}, aside));

/** @param {VipView["services"][number]} service */
function service({ name, port, backends }) {
  const rank = (/** @type {BackendView} */ backend) => BACKEND_STATES.indexOf(backendState(backend));
  /** @param {BackendView} backend */
  const line = (backend) => ({
    name: [nodeLink(backend.node), " ", h("span.muted", {}, backend.address)],
    state: backendState(backend),
    detail: backend.message,
  });
  return h(
    "div",
    { key: name },
    subheading(`${name}, port ${port}`, tally(backends)),
    meter(serving(backends), backends.length),
    paged(
      backends.toSorted((a, b) => rank(a) - rank(b)),
      "backends",
      12,
      (some) => stateList(some.map(line)),
    ),
  );
}
