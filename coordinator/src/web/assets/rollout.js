// A rollout wave by wave, and those before it.

import { now } from "./connection.js";
import { h } from "./dom.js";
import * as fleet from "./fleet.js";
import { count, duration, number, shortCommit } from "./format.js";
import { Lookup } from "./lookup.js";
import { card, meter, nodeLink, note, notice, paged, prose, stateList, time, unread } from "./parts.js";
import { link } from "./route.js";
import { badge, glyph, lookOf } from "./states.js";

/** @type {Lookup<RolloutView[]>} */
const history = new Lookup();

/** @param {string} subject A revision's number, or nothing for the latest. */
export function rolloutView(subject) {
  const latest = fleet.status?.rollout;
  if (!latest) return card("Rollouts", null, note("No fleet has been applied yet."));
  const { value, error } = history.of("revisions", latest.revision, latest.state, latest.nodes);
  const all = [latest, ...(value ?? []).filter(({ revision }) => revision < latest.revision).reverse()];
  const shown = subject ? all.find(({ revision }) => String(revision) === subject) : latest;
  const lines = all.map(({ revision, state, summary, author, created_at }) => ({
    name: h(
      "a",
      { href: link("rollouts", revision), "aria-current": revision === shown?.revision && "true" },
      `Revision ${revision}`,
    ),
    state,
    detail: [summary, h("br"), time(created_at), ` by ${author}`],
  }));
  const missing = value ? notice("failed", `The history has no revision ${subject}.`) : unread("the history", error);
  return [
    h("div.heading", {}, h("h1", {}, `Revision ${shown?.revision ?? subject}`), shown && badge(shown.state)),
    h(
      "div.columns",
      {},
      h("div", {}, shown ? details(shown) : missing),
      h(
        "div",
        {},
        card("History", null, paged(lines, "revisions", 20, stateList), shown && error && unread("the history", error)),
      ),
    ),
  ];
}

/** @param {RolloutView} rollout */
export function rolloutGlance(rollout) {
  const title = h("a", { href: link("rollouts") }, `Revision ${rollout.revision}`);
  return card(
    title,
    badge(rollout.state),
    h("p.summary", {}, rollout.summary),
    progress(rollout),
    hindrances(rollout),
    waves(rollout, 4, false),
  );
}

/** @param {RolloutView} rollout */
function details(rollout) {
  const { byName } = fleet.census();
  const changing = rollout.in_flight.flatMap((name) => byName.get(name) ?? []);
  changing.sort((a, b) => Number(a.converged) - Number(b.converged) || fleet.compare(a.nameKey, b.nameKey));
  /** @param {fleet.Member} node */
  const line = (node) => ({ name: nodeLink(node.name), state: node.shown, detail: node.why });
  const facts = [
    ["Change", rollout.summary],
    ["Applied", [time(rollout.created_at), ` by ${rollout.author}`]],
    [rollout.ended_at ? "Took" : "Open for", lasted(rollout.created_at, rollout.ended_at)],
    ["Agent", shortCommit(rollout.agent_commit)],
    ["Given to", `${number(rollout.nodes)} of ${count(byName.size, "node")}`],
  ];
  return [
    hindrances(rollout),
    h(
      "section.card",
      {},
      h(
        "dl.facts",
        {},
        facts.map(([name, value]) => [h("dt", {}, name), h("dd", {}, value)]),
      ),
    ),
    card("Waves", null, progress(rollout), waves(rollout, Infinity, true)),
    changing.length > 0 &&
      card(
        "In this wave",
        number(changing.length),
        paged(changing, "nodes", 20, (some) => stateList(some.map(line))),
      ),
  ];
}

/**
 * Counts each node once, although the rollout and the nodes come in messages of their own, and either may be newer.
 * @param {RolloutView} rollout
 */
function whereabouts({ revision, in_flight }) {
  const [{ members }, wave] = [fleet.census(), new Set(in_flight)];
  const arrived = members.filter((node) => wave.has(node.name) && node.converged && node.revision === revision).length;
  const toCome = members.filter((node) => !wave.has(node.name) && (node.revision ?? revision) < revision).length;
  return { all: members.length, arrived, toCome, left: toCome + wave.size - arrived };
}

/** @param {RolloutView} rollout */
function progress(rollout) {
  if (rollout.state !== "running" && rollout.state !== "paused") return null;
  const { all, left } = whereabouts(rollout);
  const done = Math.max(0, all - left);
  const words = [
    h("b", {}, `${Math.floor((100 * done) / Math.max(all, 1))}%`),
    h("span.muted", {}, `${count(left, "node")} to go`),
  ];
  return h("div.progress", {}, h("div.line", {}, words), meter(done, all, lookOf(rollout.state).tone));
}

/** @param {RolloutView} rollout */
function hindrances({ reason, waiting_for, returning, unrecovered, untried }) {
  return [
    reason && notice("failed", reason),
    unrecovered.length > 0 &&
      notice(
        "failed",
        `Taking it back failed on ${count(unrecovered.length, "node")}. ${unrecovered.slice(0, 3).join("; ")}`,
      ),
    returning > 0 && notice("working", `Taking back ${count(returning, "node")}.`),
    untried && notice("warning", "No node was there to try it."),
    waiting_for && h("p.waiting", {}, h("b", {}, "Waiting: "), prose(waiting_for)),
  ];
}

/**
 * @param {string} from
 * @param {string | null} to
 */
function lasted(from, to) {
  return duration(((to ? Date.parse(to) : now()) - Date.parse(from)) / 1000);
}

/**
 * @param {RolloutView} rollout
 * @param {number} most
 * @param {boolean} withNames
 */
function waves(rollout, most, withNames) {
  const counted = whereabouts(rollout);
  const shown = rollout.recent_waves.slice(-most);
  const earlier = (shown[0]?.number ?? 1) - 1;
  const isAhead =
    rollout.revision === fleet.status?.rollout?.revision && !["halted", "aborted"].includes(rollout.state);
  const toCome = isAhead ? counted.toCome : 0;
  if (shown.length === 0 && toCome === 0) return note("No wave has begun.");

  /** @type {(state: string, title: string, aside: string, ...rest: import("./dom.js").Content[]) => import("./dom.js").Content} */
  const step = (state, title, aside, ...rest) =>
    h(
      "li",
      { key: title },
      glyph(state),
      h("div", {}, h("div.line", {}, h("b", {}, title), h("span.muted", {}, aside)), rest),
    );
  /** @param {WaveView} wave */
  const item = (wave) => {
    const isUnderway = wave.state === "underway" || wave.state === "soaking";
    const arrived = wave.state === "underway" ? counted.arrived : wave.nodes;
    const amount = isUnderway ? `${number(arrived)} of ${count(wave.nodes, "node")}` : count(wave.nodes, "node");
    const took = isUnderway || wave.ended_at ? lasted(wave.began_at, wave.ended_at) : "";
    const others = wave.nodes - wave.first_nodes.length;
    const names = [
      wave.first_nodes.map((name, at) => [at > 0 && ", ", nodeLink(name)]),
      others > 0 && ` and ${number(others)} more`,
    ];
    return step(
      wave.state,
      `Wave ${wave.number}`,
      [wave.state.replaceAll("_", " "), amount, took].filter(Boolean).join(" · "),
      wave.state === "underway" && meter(arrived, wave.nodes, lookOf(wave.state).tone),
      withNames && h("div.detail", {}, time(wave.began_at), " · ", names),
    );
  };
  return h(
    "ol.waves",
    {},
    earlier > 0 && step("unknown", count(earlier, "earlier wave"), ""),
    shown.map(item),
    toCome > 0 && step("to_come", rollout.state === "done" ? "To catch up" : "To come", count(toCome, "node")),
  );
}
