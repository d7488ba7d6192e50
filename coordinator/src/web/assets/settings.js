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
 * @param {string} given
 * @param {boolean} remember Beyond this tab.
 */
export function keepToken(given, remember) {
  forgetToken();
  token = given;
  stored(() => (remember ? localStorage : sessionStorage).setItem("muster-token", given));
}

export function forgetToken() {
  stored(() => {
    // Another tab may have remembered a newer one.
    for (const storage of [sessionStorage, localStorage]) {
      if (storage.getItem("muster-token") === token) storage.removeItem("muster-token");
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
