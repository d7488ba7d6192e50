// Starts the page, and draws the view that the address names.

import { connect, connection } from "./connection.js";
import { h, show } from "./dom.js";
import { eventsView } from "./events.js";
import * as fleet from "./fleet.js";
import { banner, help, masthead, signIn, TABS } from "./frame.js";
import { nodeView } from "./node.js";
import { overview } from "./overview.js";
import { note } from "./parts.js";
import { drawWith, redraw } from "./redraw.js";
import { rolloutView } from "./rollout.js";
import { link, route } from "./route.js";
import { keepToken, switchTheme, systemIsDark, theme } from "./settings.js";
import { tableView } from "./table.js";
import { vipsView } from "./vips.js";

/** @param {import("./route.js").Route} where */
function content({ view, subject, query }) {
  if (connection.state === "signed-out") return signIn();
  if (!fleet.isKnown()) return connection.state === "lost" ? null : note("Reading the fleet…");
  switch (view) {
    case "":
      return overview();
    case "nodes":
      return subject ? nodeView(subject) : tableView(query);
    case "rollouts":
      return rolloutView(subject);
    case "vips":
      return vipsView(subject);
    case "events":
      return eventsView(query);
    default:
      return note("There is no such view. ", h("a", { href: link("") }, "Go to the overview."));
  }
}

const page = /** @type {HTMLElement} */ (document.getElementById("page"));
let [shownPlace, wantsSearch] = ["", false];

drawWith(() => {
  const where = route();
  const place = `${connection.state === "signed-out"} ${where.view}/${where.subject}`;
  const tab = TABS.find(({ view }) => view === where.view);
  const title = [where.subject, tab?.label, fleet.status?.fleet, "Muster"].filter(Boolean).join(" · ");
  const isLost = connection.state === "lost";
  document.title = isLost ? `Disconnected · ${title}` : title;
  document.documentElement.dataset.theme = theme();
  const main = h(
    "main",
    { key: place, tabindex: -1, "data-stale": connection.state !== "live" && fleet.isKnown() },
    content(where),
  );
  show(page, [h("div.top", {}, masthead(where.view), banner()), main, help()]);
  if (place !== shownPlace) {
    const first = page.querySelector("[data-focus]") ?? (shownPlace ? page.querySelector("main") : null);
    if (first instanceof HTMLElement) first.focus({ preventScroll: true });
    scrollTo(0, 0);
    shownPlace = place;
  }
  if (wantsSearch) page.querySelector("input")?.select();
  wantsSearch = false;
});

/** `muster demo` hands its token over in the fragment, which no request carries. */
function takeTokenFromAddress() {
  const given = /^#token=([\x21-\x7e]+)$/.exec(location.hash)?.[1];
  if (given) {
    history.replaceState(null, "", link(""));
    keepToken(given, false);
  }
  return Boolean(given);
}

addEventListener("keydown", (event) => {
  const isTyping = event.target instanceof Element && event.target.matches("input, select");
  if (isTyping || event.ctrlKey || event.metaKey || event.altKey || connection.state === "signed-out") return;
  const [tab, dialog, { view, subject }] = [TABS[Number(event.key) - 1], page.querySelector("dialog"), route()];
  if (dialog?.open) return;
  if (tab) location.hash = link(tab.view);
  else if (event.key === "t") switchTheme();
  else if (event.key === "?") dialog?.showModal();
  else if (event.key === "Escape" && view === "nodes" && subject)
    page.querySelector("main")?.querySelector("a")?.click();
  else if (event.key === "/") {
    if (!page.querySelector("input")) location.hash = link("nodes");
    wantsSearch = true;
    redraw();
  } else return;
  event.preventDefault();
});
addEventListener("hashchange", () => (takeTokenFromAddress() ? connect() : redraw()));
addEventListener("resize", redraw);
systemIsDark.addEventListener("change", redraw);
// For the durations that are running.
setInterval(redraw, 1000);

takeTokenFromAddress();
connect();
redraw();
