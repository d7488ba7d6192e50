// What surrounds every view: the masthead, the word on a lost coordinator, the keys, and signing in.

import { connect, connection, signOut } from "./connection.js";
import { h } from "./dom.js";
import * as fleet from "./fleet.js";
import { duration, moment } from "./format.js";
import { note, notice, prose } from "./parts.js";
import { link } from "./route.js";
import { keepToken, switchTheme, theme } from "./settings.js";
import { badge, glyph } from "./states.js";

export const TABS = [
  { view: "", label: "Overview" },
  { view: "nodes", label: "Nodes" },
  { view: "rollouts", label: "Rollouts" },
  { view: "vips", label: "VIPs" },
  { view: "events", label: "Events" },
];

const KEYS = [
  ["1 to 5", "Overview, nodes, rollouts, VIPs, events"],
  ["/", "Search. A word after a minus must not occur"],
  ["Arrows, Home, End", "Move in the table, or in a pool's map"],
  ["Enter", "Open the node"],
  ["Esc", "From a node back to the table"],
  ["t", "Light or dark"],
  ["?", "This list"],
];

const ICONS = {
  theme: "M8 1.5a6.5 6.5 0 100 13 6.5 6.5 0 000-13zM8 1.5v13M8 5l4-2M8 8.5l6-3M8 12l6.4-3.2",
  keys: "M1.5 3.5h13v9h-13zM4 6.5h.5M7.75 6.5h.5M11.5 6.5h.5M5 9.75h6",
  out: "M6.5 2.5h-4v11h4M6.5 8h8M11.5 5l3 3-3 3",
};

/**
 * @param {keyof typeof ICONS} icon
 * @param {string} label
 * @param {() => void} click
 */
function tool(icon, label, click) {
  const picture = h("svg", { viewBox: "0 0 16 16", "aria-hidden": "true" }, h("path", { d: ICONS[icon] }));
  return h(`button.tool.${icon}`, { "aria-label": label, title: label, on: { click } }, picture);
}

/** @param {string} current */
export function masthead(current) {
  const isIn = connection.state !== "signed-out";
  const states = {
    live: badge("yes", "Live"),
    lost: badge("failed", "Disconnected"),
    connecting: badge("queued", "Connecting"),
  };
  const tabs = TABS.map(({ view, label }) =>
    h("a", { href: link(view), "aria-current": view === current && "page" }, label),
  );
  const version = fleet.status && `Muster ${fleet.status.coordinator.version} (${fleet.status.coordinator.commit})`;
  return h(
    "header.masthead",
    {},
    h(
      "div.brand",
      { title: version },
      h("img", { src: "assets/icon.svg", alt: "" }),
      h("b", {}, "Muster"),
      h("span", {}, fleet.status?.fleet),
    ),
    isIn && h("nav", { "aria-label": "Views" }, tabs),
    h(
      "div.tools",
      {},
      connection.state !== "signed-out" && h("span", { id: "connection", role: "status" }, states[connection.state]),
      tool("theme", theme() === "dark" ? "Use the light theme" : "Use the dark theme", switchTheme),
      isIn && tool("keys", "Show the keys", () => document.querySelector("dialog")?.showModal()),
      isIn && tool("out", "Sign out", () => signOut()),
    ),
  );
}

export function banner() {
  if (connection.state !== "lost") return null;
  const { heardAt, why } = connection;
  const age =
    heardAt > 0 && `This is the fleet as of ${moment(heardAt)}, ${duration((Date.now() - heardAt) / 1000)} ago. `;
  return h(
    "div.banner",
    {},
    glyph("failed"),
    // The age stands outside the alert, or a screen reader would say it all again each second.
    h("p", {}, h("b", { role: "alert" }, "Lost the coordinator: ", prose(why), ". "), age, "The page keeps trying."),
    h("button", { on: { click: () => connect() } }, "Try now"),
  );
}

export function help() {
  const keys = KEYS.map(([key, what]) => [h("dt", {}, h("kbd", {}, key)), h("dd", {}, what)]);
  const close = h("button", { on: { click: (event) => event.target.closest("dialog").close() } }, "Close");
  return h("dialog.card", { "aria-label": "Keys" }, h("h2", {}, "Keys"), h("dl.facts", {}, keys), close);
}

export function signIn() {
  /** @param {SubmitEvent} event */
  const submit = (event) => {
    event.preventDefault();
    const element = /** @type {HTMLFormElement} */ (event.target);
    const form = new FormData(element);
    // A refusal can come before the next frame, and then this form stays.
    element.reset();
    const given = String(form.get("token")).trim();
    if (!/^[\x21-\x7e]+$/.test(given)) return signOut("That is not a token: it has spaces or unusual characters.");
    keepToken(given, form.has("remember"));
    connect();
  };
  const field = {
    name: "token",
    type: "password",
    required: true,
    autocomplete: "current-password",
    "data-focus": true,
  };
  return h(
    "form.card.sign-in",
    { on: { submit } },
    h("h1", {}, "Sign in"),
    connection.why && h("div", { role: "alert" }, notice("failed", connection.why)),
    // A password manager keeps the token under this name.
    h("input", { name: "user", autocomplete: "username", value: "muster", hidden: true }),
    h("label", {}, "API token", h("input", field)),
    h("label.check", {}, h("input", { name: "remember", type: "checkbox" }), "Remember it in this browser"),
    h("button.primary", {}, "Open the dashboard"),
    note(
      "The page only reads. To make a token for it, run ",
      h("code", {}, "muster api-token create NAME --role read"),
    ),
  );
}
