// A figure over the last hour.

import { now } from "./connection.js";
import { h } from "./dom.js";
import { moment } from "./format.js";

const MINUTES = 60;

/**
 * A bar for each minute, so that a minute without a sample shows as a gap.
 * @param {string} title
 * @param {import("./dom.js").Content} present
 * @param {{ at: string, value: number | null }[]} points
 * @param {number} top
 * @param {string} unit
 */
export function chart(title, present, points, top, unit) {
  const bars = points.map(({ at, value }) => {
    const age = Math.max(0, Math.floor((now() - Date.parse(at)) / 60_000));
    if (value === null || age >= MINUTES) return null;
    return h("i", { title: `${value}${unit} at ${moment(at)}`, vars: { age, share: value / top } });
  });
  const values = points.flatMap(({ value }) => value ?? []);
  const range = values.length ? `between ${Math.min(...values)}${unit} and ${Math.max(...values)}${unit}` : "unknown";
  return h(
    "figure.chart",
    {},
    h("figcaption", {}, h("b", {}, title), h("span.muted", {}, present)),
    h(
      "div.bars",
      { role: "img", "aria-label": `${title} in the last hour: ${range}` },
      h("span", {}, `${top}${unit}`),
      bars,
    ),
    h("div.axis", { "aria-hidden": "true" }, h("span", {}, "1 h ago"), h("span", {}, "30 min"), h("span", {}, "now")),
  );
}
