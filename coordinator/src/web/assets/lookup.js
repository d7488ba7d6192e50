// Answers that the stream does not carry, fetched while a view needs them.

import { get, Refusal } from "./client.js";
import { connection } from "./connection.js";
import { redraw } from "./redraw.js";

/** However fast its subject changes, a lookup is repeated no sooner than this. */
const PAUSE_MS = 500;
const RETRY_MS = 5000;

/** @template T */
export class Lookup {
  /** @type {{ value?: T, error?: string }} */
  #answer = {};
  #path = "";
  /** @type {unknown[]} */
  #inputs = [];
  #isBusy = false;

  /**
   * Gives the last answer at once, and asks again if any of `inputs` is another than last time.
   * @param {string} path
   * @param {unknown[]} inputs
   */
  of(path, ...inputs) {
    if (path !== this.#path) [this.#path, this.#answer, this.#inputs] = [path, {}, []];
    inputs.push(connection.count);
    if (!this.#isBusy && connection.state === "live" && inputs.some((input, at) => input !== this.#inputs[at])) {
      this.#inputs = inputs;
      this.#ask(path);
    }
    return this.#answer;
  }

  /** @param {string} path */
  async #ask(path) {
    this.#isBusy = true;
    try {
      const value = await get(path);
      if (path === this.#path) this.#answer = { value };
    } catch (error) {
      const isGone = error instanceof Refusal && error.status === 404;
      const why = error instanceof Refusal ? error.message : "the coordinator did not answer";
      if (path === this.#path) this.#answer = { value: isGone ? undefined : this.#answer.value, error: why };
      if (!isGone) setTimeout(() => this.#inputs.splice(0), RETRY_MS);
    }
    redraw();
    setTimeout(() => {
      this.#isBusy = false;
      redraw();
    }, PAUSE_MS);
  }
}
