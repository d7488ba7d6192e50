// How each state looks. Each has a shape and a word as well as a colour.

import { h } from "./dom.js";

/** Paths in a square of 16, filled by the even-odd rule. They can be told apart at 6 pixels. */
export const SHAPES = {
  square: "M4 1h8q3 0 3 3v8q0 3-3 3H4q-3 0-3-3V4q0-3 3-3z",
  cross: "M3.5 .5L8 5l4.5-4.5 3 3L11 8l4.5 4.5-3 3L8 11l-4.5 4.5-3-3L5 8 .5 3.5z",
  triangle: "M8 .5L16 15H0z",
  slashed: "M1 1h14v14H1zM3 3v8.5L11.5 3zM13 13V4.5L4.5 13z",
  dash: "M2 6.5h12v3H2z",
  bars: "M2 1h4.5v14H2zM9.5 1H14v14H9.5z",
  diamond: "M8 0l8 8-8 8-8-8z",
  half: "M1 1h14v14H1zM3 3v5h10V3z",
  play: "M2.5 .5L15.5 8l-13 7.5z",
  ring: "M8 1.5a6.5 6.5 0 100 13 6.5 6.5 0 000-13zM8 3.5a4.5 4.5 0 110 9 4.5 4.5 0 010-9z",
  tick: "M0 8.5l2.3-2.3L6 9.9l7.7-7.7L16 4.5l-10 10z",
};

/** @typedef {{ shape: keyof typeof SHAPES, tone: "good" | "bad" | "warn" | "busy" | "held" | "quiet" }} Look */

/** @type {Record<string, Look>} */
const LOOKS = {
  failed: { shape: "cross", tone: "bad" },
  offline: { shape: "slashed", tone: "bad" },
  unhealthy: { shape: "triangle", tone: "warn" },
  warning: { shape: "diamond", tone: "warn" },
  unknown: { shape: "dash", tone: "quiet" },
  paused: { shape: "bars", tone: "held" },
  drained: { shape: "half", tone: "held" },
  working: { shape: "play", tone: "busy" },
  queued: { shape: "ring", tone: "quiet" },
  converged: { shape: "square", tone: "good" },
  yes: { shape: "tick", tone: "good" },
};

/** The states of resources, checks, peers, backends, rollouts and waves, by the look that they share. */
const ALIKE = {
  failed: ["failing", "fault", "down", "halted", "reverted", "no"],
  offline: ["stopped"],
  warning: ["differs", "held", "unsupported", "aborted"],
  paused: ["unapproved", "ahead"],
  working: ["running", "underway", "soaking"],
  queued: ["pending", "backup", "to_come"],
  converged: ["master"],
  yes: ["passing", "up", "done", "passed"],
};
for (const [model, states] of Object.entries(ALIKE)) {
  for (const state of states) LOOKS[state] = lookOf(model);
}

/** A node's states, the worst first. */
export const NODE_STATES = [
  "failed",
  "offline",
  "unhealthy",
  "warning",
  "unknown",
  "unapproved",
  "ahead",
  "paused",
  "differs",
  "drained",
  "working",
  "queued",
  "converged",
];

/**
 * @param {string} state
 * @returns {Look}
 */
export function lookOf(state) {
  return LOOKS[state] ?? { shape: "dash", tone: "quiet" };
}

/**
 * The API's state, unless that would hide a failing check, a warning or a drain.
 * @param {NodeView} node
 * @returns {string}
 */
export function stateOf(node) {
  if (node.state !== "converged" && node.state !== "queued") return node.state;
  if (!node.healthy) return "unhealthy";
  if (node.warnings.length) return "warning";
  return node.drained ? "drained" : node.state;
}

/** @param {string} state */
export function glyph(state) {
  const { shape, tone } = lookOf(state);
  return h(`svg.glyph.${tone}`, { viewBox: "0 0 16 16", "aria-hidden": "true" }, h("path", { d: SHAPES[shape] }));
}

/**
 * @param {string} state
 * @param {string} word
 */
export function badge(state, word = state.replaceAll("_", " ")) {
  return h("span.badge", {}, glyph(state), word);
}
