// What the browser keeps: the token and the theme.

import { redraw } from "./redraw.js";

/**
 * A browser that forbids storage throws. The page then works until it is closed.
 * @template T
 * @param {() => T} use
 */
function stored(use) {
  try {
    return use();
  } catch {
    return null;
  }
}

export let token = stored(() => sessionStorage.getItem("muster-token") ?? localStorage.getItem("muster-token"));

/**
 * A remembered token stays unless another is to be remembered, since any site can link here with a false one.
 * @param {string} given
 * @param {boolean} remember Beyond this tab.
 */
export function keepToken(given, remember) {
  token = given;
  stored(() => {
    sessionStorage.removeItem("muster-token");
    (remember ? localStorage : sessionStorage).setItem("muster-token", given);
  });
}

/** @param {"this" | "any"} which A refusal says nothing of a token that another tab has remembered. */
export function forgetToken(which) {
  stored(() => {
    for (const storage of [sessionStorage, localStorage]) {
      if (which === "any" || storage.getItem("muster-token") === token) storage.removeItem("muster-token");
    }
  });
  token = null;
}

export const systemIsDark = matchMedia("(prefers-color-scheme: dark)");
let chosenTheme = stored(() => localStorage.getItem("muster-theme"));

export function theme() {
  return chosenTheme ?? (systemIsDark.matches ? "dark" : "light");
}

/** Choosing the system's theme follows the system again. */
export function switchTheme() {
  const other = theme() === "dark" ? "light" : "dark";
  chosenTheme = (other === "dark") === systemIsDark.matches ? null : other;
  stored(() => (chosenTheme ? localStorage.setItem("muster-theme", other) : localStorage.removeItem("muster-theme")));
  redraw();
}
