// Requests to the API. `EventSource` cannot send a token, so the stream is read with `fetch` too.

import { token } from "./settings.js";

export class Refusal extends Error {
  /**
   * @param {number} status
   * @param {string} message
   */
  constructor(status, message) {
    super(message);
    this.status = status;
  }
}

/**
 * @param {string} path
 * @param {AbortSignal} signal
 */
async function request(path, signal) {
  const headers = { Authorization: `Bearer ${token}` };
  const response = await fetch(`v1/${path}`, { headers, signal, cache: "no-store", redirect: "error" });
  if (response.ok) return response;
  const body = await response.json().catch(() => null);
  throw new Refusal(response.status, body?.error ?? `HTTP status ${response.status}`);
}

/**
 * @param {string} path
 * @returns {Promise<any>}
 */
export async function get(path) {
  return (await request(path, AbortSignal.timeout(30_000))).json();
}

/**
 * Returns when the coordinator ends the stream.
 * @param {string} path
 * @param {AbortSignal} signal
 * @param {{ bytes: () => void, message: (type: string, data: any) => void }} on
 */
export async function stream(path, signal, on) {
  const reader = (await request(path, signal)).body?.pipeThrough(new TextDecoderStream()).getReader();
  let [rest, type] = ["", ""];
  for (let read = await reader?.read(); read && !read.done; read = await reader?.read()) {
    on.bytes();
    const lines = read.value.split("\n");
    lines[0] = rest + lines[0];
    rest = lines.pop() ?? "";
    // The coordinator gives each message its type first, and one line of data.
    for (const line of lines) {
      if (line.startsWith("event: ")) type = line.slice("event: ".length);
      if (line.startsWith("data: ")) on.message(type, JSON.parse(line.slice("data: ".length)));
    }
  }
}
