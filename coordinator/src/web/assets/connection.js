// Keeps the stream open, feeds `fleet` from it, and knows when the coordinator is lost.

import { get, Refusal, stream } from "./client.js";
import * as fleet from "./fleet.js";
import { redraw } from "./redraw.js";
import { forgetToken, token } from "./settings.js";

/** The coordinator pings every 3 s. */
const SILENCE_MS = 10_000;
const LONGEST_RETRY_MS = 5000;
/** A browser opens only six connections to one host, so hidden tabs give theirs up. */
const HIDDEN_MS = 20_000;

export const connection = {
  /** @type {"signed-out" | "connecting" | "live" | "lost"} */
  state: token ? "connecting" : "signed-out",
  /** Why it is lost, or signed out. */
  why: "",
  /** When the coordinator was last heard while the page was live. */
  heardAt: 0,
  /** How far the coordinator's clock is ahead of the browser's. */
  clockOffset: 0,
  /** Grows each time that the page has caught up. */
  count: 0,
};

let attempt = new AbortController();
let [failures, retry, dozing, isAsleep] = [0, 0, 0, false];

function hangUp() {
  clearTimeout(retry);
  attempt.abort();
  attempt = new AbortController();
}

export async function connect() {
  hangUp();
  if (!token) return;
  if (connection.state !== "lost") Object.assign(connection, { state: "connecting", why: "" });
  redraw();
  isAsleep = document.hidden;
  if (isAsleep) return;

  const own = attempt;
  let why = "it ended the stream";
  try {
    await follow(own);
  } catch (error) {
    if (own === attempt && error instanceof Refusal && (error.status === 401 || error.status === 403)) {
      return signOut(`The coordinator refuses the token: ${error.message}.`);
    }
    why = own.signal.aborted ? own.signal.reason : error instanceof Refusal ? error.message : "it cannot be reached";
  }
  if (own !== attempt) return;
  hangUp();
  Object.assign(connection, { state: "lost", why });
  retry = setTimeout(connect, Math.min(250 * 2 ** failures++, LONGEST_RETRY_MS) * (0.5 + Math.random() / 2));
  redraw();
}

/** @param {AbortController} own */
async function follow(own) {
  const intake = new fleet.Intake();
  let watchdog = 0;
  const bytes = () => {
    clearTimeout(watchdog);
    watchdog = setTimeout(() => own.abort(`it has not answered for ${SILENCE_MS / 1000} s`), SILENCE_MS);
    if (connection.state === "live") connection.heardAt = Date.now();
  };
  /** @type {(type: string, data: any) => void} */
  const message = (type, data) => {
    if (type === "hello") {
      get(`events?limit=${fleet.MOST_EVENTS}`).then(
        (events) => own === attempt && message("earlier", events),
        () => own.abort("its events cannot be read"),
      );
    }
    if (type === "hello" || type === "ping") connection.clockOffset = Date.parse(data.at) - Date.now();
    intake.take(type, data);
    if (connection.state !== "live" && intake.isWhole()) {
      Object.assign(connection, { state: "live", why: "", heardAt: Date.now(), count: connection.count + 1 });
      failures = 0;
    }
    redraw();
  };
  bytes();
  try {
    await stream("stream?topics=status,nodes,vips,events", own.signal, { bytes, message });
  } finally {
    clearTimeout(watchdog);
  }
}

/** @param {string} why Nothing, if the operator has asked for it. */
export function signOut(why = "") {
  hangUp();
  forgetToken(why ? "this" : "any");
  fleet.forget();
  Object.assign(connection, { state: "signed-out", why, heardAt: 0 });
  redraw();
}

/** By the coordinator's clock. It stands still while the coordinator is lost. */
export function now() {
  return (connection.state === "lost" ? connection.heardAt : Date.now()) + connection.clockOffset;
}

document.addEventListener("visibilitychange", () => {
  clearTimeout(dozing);
  if (document.hidden) dozing = setTimeout(connect, HIDDEN_MS);
  else if (isAsleep) connect();
});
addEventListener("online", () => connection.state === "lost" && connect());
