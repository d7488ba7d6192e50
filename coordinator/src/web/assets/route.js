// All that says which view is shown lives in the address's fragment, so every view can be shared as a link.

import { redraw } from "./redraw.js";

/** @typedef {{ view: string, subject: string, query: URLSearchParams }} Route */

/** @returns {Route} */
export function route() {
  const [, view = "", subject = "", query = ""] = /^#\/([^/?]*)\/?([^?]*)\??(.*)$/.exec(location.hash) ?? [];
  try {
    return { view, subject: decodeURIComponent(subject), query: new URLSearchParams(query) };
  } catch {
    return { view, subject, query: new URLSearchParams(query) };
  }
}

/**
 * @param {string} view
 * @param {string | number} subject
 * @param {Record<string, string>} query
 */
export function link(view, subject = "", query = {}) {
  const search = new URLSearchParams(Object.entries(query).filter(([, value]) => value)).toString();
  return `#/${view}${subject === "" ? "" : `/${encodeURIComponent(subject)}`}${search && `?${search}`}`;
}

/**
 * Changes the view's filters, and adds no step to the history.
 * @param {Record<string, string>} changes
 */
export function refine(changes) {
  const { view, subject, query } = route();
  history.replaceState(null, "", link(view, subject, { ...Object.fromEntries(query), ...changes }));
  redraw();
}
