// One node.

import { chart } from "./chart.js";
import { h } from "./dom.js";
import * as fleet from "./fleet.js";
import { bytes, count, duration, moment, shortCommit } from "./format.js";
import { Lookup } from "./lookup.js";
import { card, eventList, meter, note, notice, paged, prose, stateList, time, unread } from "./parts.js";
import { link } from "./route.js";
import { badge, stateOf } from "./states.js";
import { tableLink } from "./table.js";

/** Samples are not on the stream. */
const REFRESH_MS = 10_000;

/** @type {Lookup<NodeDetail>} */
const details = new Lookup();
/** @type {Lookup<LoadPoint[]>} */
const loads = new Lookup();

/** @param {string} name */
export function nodeView(name) {
  const [path, beat] = [`nodes/${encodeURIComponent(name)}`, Math.floor(Date.now() / REFRESH_MS)];
  const lastEvent = fleet.events.findLast((event) => event.node === name);
  const { value: node, error } = details.of(path, beat, fleet.census().byName.get(name), lastEvent);
  const heading = h(
    "div.heading",
    {},
    h("a", { href: tableLink() }, "Nodes"),
    h("span.muted", {}, "/"),
    h("h1", {}, node?.name ?? name),
    node && badge(stateOf(node)),
  );
  if (!node) return [heading, error ? notice("failed", error) : note("Reading the node…")];

  const recent = loads.of(`${path}/load`, beat, node.sample?.uptime_seconds);
  const allEvents = h("a", { href: link("events", "", { node: node.name }) }, "All of its events");
  return [
    heading,
    error && notice("unhealthy", `This may be out of date: ${error}.`),
    node.warnings.map((warning) => notice("warning", warning)),
    h(
      "div.columns.woven",
      {},
      h(
        "div",
        {},
        conditions(node),
        recent.value ? load(node, recent.value) : card("Load", null, unread("its load", recent.error)),
        resources(node),
        card("Events", allEvents, eventList(node.events.toReversed())),
      ),
      h("div", {}, checks(node), node.vrrp.length > 0 && vrrp(node), machine(node)),
    ),
  ];
}

/** @param {NodeDetail} node */
function conditions(node) {
  const verdict = (/** @type {boolean} */ holds) => (holds ? "yes" : node.state === "unknown" ? "unknown" : "no");
  const isOnItsWay = node.state === "working" || node.state === "queued";
  /** @type {import("./parts.js").Line[]} */
  const lines = [
    { name: "Online", state: verdict(node.online) },
    { name: "Healthy", state: node.online ? verdict(node.healthy) : "unknown", detail: node.health_reason },
    {
      name: "Converged",
      state: isOnItsWay ? node.state : verdict(node.converged),
      detail: node.reason && prose(node.reason),
    },
    ...node.conditions.map(({ kind, status, reason, message, changed_at }) => ({
      name: `Server ${kind}`,
      state: status ? "yes" : "no",
      detail: [message || reason, ", since ", time(changed_at)],
    })),
  ];
  if (node.drained) lines.push({ name: "Traffic", state: "drained" });
  if (node.paused_until) lines.push({ name: "Agent", state: "paused", detail: `until ${moment(node.paused_until)}` });
  return card("Conditions", null, h("div.conditions", {}, stateList(lines)));
}

/**
 * @param {NodeDetail} node
 * @param {LoadPoint[]} points
 */
function load({ sample, facts }, points) {
  if (!sample && points.length === 0) return card("Load", null, note("The node has sent no sample in the last hour."));
  const [cpus, memory] = [facts?.cpus ?? 0, facts?.memory_bytes ?? 0];
  const averages = sample && `${sample.load.map((each) => each.toFixed(2)).join(", ")} on ${count(cpus, "CPU")}`;
  const used =
    sample && memory > 0 && `${bytes(Math.max(0, memory - sample.memory_available_bytes))} of ${bytes(memory)}`;
  const top = Math.ceil(Math.max(1, cpus, ...points.map((point) => point.load)));
  /** @param {{ mount: string, total_bytes: number, available_bytes: number }} disk */
  const disk = ({ mount, total_bytes: total, available_bytes: free }) =>
    h(
      "li",
      {},
      h("span.name", {}, h("b", {}, "Disk "), h("code", {}, mount)),
      h("span.muted", {}, free < total / 10 && "only ", `${bytes(free)} free of ${bytes(total)}`),
      meter(total - free, total, free < total / 10 ? "warn" : "busy"),
    );
  return card(
    "Load",
    h("span.muted", {}, "The highest of each minute"),
    h(
      "div.charts",
      {},
      chart(
        "Load average",
        averages,
        points.map(({ at, load }) => ({ at, value: load })),
        top,
        "",
      ),
      chart(
        "Memory in use",
        used,
        points.map(({ at, memory_used_percent }) => ({ at, value: memory_used_percent })),
        100,
        "%",
      ),
    ),
    paged(sample?.disks ?? [], "disks", 8, (disks) => h("ul.disks", {}, disks.map(disk))),
  );
}

/** @param {NodeDetail} node */
function nothing(node) {
  if (!node.online) return note("Unknown while the node is not connected.");
  return note(node.state === "working" ? "None reported yet." : "None.");
}

/** @param {NodeDetail} node */
function resources(node) {
  const sorted = node.resources.toSorted((a, b) => Number(a.state === "converged") - Number(b.state === "converged"));
  const lines = sorted.map(({ key, state, message, diff, repairs }) => {
    const remarks = [message, repairs > 0 && `put back ${count(repairs, "time")}`].filter(Boolean).join("; ");
    return {
      name: h("code", {}, key),
      state,
      detail: (remarks || diff) && [remarks, diff && h("pre", { tabindex: 0 }, diff)],
    };
  });
  return card(
    "Resources",
    lines.length || null,
    lines.length ? paged(lines, "resources", 50, stateList) : nothing(node),
  );
}

/** @param {NodeDetail} node */
function checks(node) {
  const sorted = node.checks.toSorted((a, b) => Number(a.state === "passing") - Number(b.state === "passing"));
  const lines = sorted.map(({ name, state, message }) => ({ name, state, detail: message }));
  return card("Checks", lines.length || null, lines.length ? paged(lines, "checks", 50, stateList) : nothing(node));
}

/** @param {NodeDetail} node */
function vrrp(node) {
  const lines = node.vrrp.map(({ instance, state, addresses, problem }) => ({
    name: instance,
    state,
    detail: [addresses.join(", "), problem].filter(Boolean).join("; "),
  }));
  return card("VRRP", h("a", { href: link("vips") }, "All VIPs"), paged(lines, "vrrp", 50, stateList));
}

/** @param {NodeDetail} node */
function machine(node) {
  const { facts } = node;
  /** @type {[string, import("./dom.js").Content][]} */
  const rows = [
    ["Pool", h("a", { href: link("nodes", "", { pool: node.pool }) }, node.pool)],
    ["Revision", node.revision && h("a", { href: link("rollouts", node.revision) }, node.revision)],
    ["Address", node.address],
    ["Zone", [node.region, node.zone].filter(Boolean).join(", ")],
    ["Machine", node.provider_id ?? node.machine],
    ["Lifecycle", node.lifecycle?.replaceAll("_", " ")],
    ["System", facts?.os],
    ["Kernel", [facts?.kernel, node.arch].filter(Boolean).join(", ")],
    ["Up for", node.sample && duration(node.sample.uptime_seconds)],
    ["Agent", node.commit && `${node.version} (${shortCommit(node.commit)})${facts?.confined ? ", confined" : ""}`],
    ["Link", node.remote && `${node.transport?.toUpperCase()} from ${node.remote}`],
    ["Coordinator", node.coordinator],
    ["Certificate", node.certificate_expires_at && ["until ", time(node.certificate_expires_at)]],
    ["Created", time(node.created_at)],
    ["ID", h("code", {}, node.id)],
  ];
  const known = rows.filter(([, value]) => value);
  return card(
    "Machine",
    null,
    h(
      "dl.facts",
      {},
      known.map(([name, value]) => [h("dt", {}, name), h("dd", {}, value)]),
    ),
  );
}
