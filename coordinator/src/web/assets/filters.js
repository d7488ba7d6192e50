// The controls that narrow a list. Their values live in the route.

import { h } from "./dom.js";
import { refine, route } from "./route.js";

/**
 * @param {string} parameter
 * @param {string} value
 * @returns {import("./dom.js").Props}
 */
function bound(parameter, value) {
  return {
    name: parameter,
    on: { input: (event) => refine({ [parameter]: event.target.value }) },
    after: (control) => {
      if (control.value !== value) control.value = value;
    },
  };
}

/** @param {string} label */
export function searchBox(label) {
  const props = { type: "search", placeholder: label, "aria-label": label, autocapitalize: "off", spellcheck: "false" };
  return h("input", { ...props, autocomplete: "off", ...bound("q", route().query.get("q") ?? "") });
}

/**
 * @param {string} parameter
 * @param {string} label
 * @param {[value: string, text: string][]} options
 */
export function choice(parameter, label, options) {
  const value = route().query.get(parameter) ?? "";
  // A link may name a value that nothing has any more.
  const all = options.some(([own]) => own === value) ? options : [...options, [value, value]];
  const items = all.map(([own, text]) => h("option", { key: own, value: own }, text));
  return h("select", { "aria-label": label, ...bound(parameter, value) }, items);
}

/**
 * Every word must occur, and none that begins with a minus.
 * @param {string} search
 * @returns {(lowercase: string) => boolean}
 */
export function matcher(search) {
  const words = search
    .toLowerCase()
    .split(/\s+/)
    .filter((word) => word && word !== "-");
  return (text) => words.every((word) => (word[0] === "-" ? !text.includes(word.slice(1)) : text.includes(word)));
}
