// One pool's nodes on a canvas, since ten thousand elements would be slow. Pointer and keys move a cursor over it.

import { h } from "./dom.js";
import { count } from "./format.js";
import { redraw } from "./redraw.js";
import { link } from "./route.js";
import { theme } from "./settings.js";
import { badge, lookOf, SHAPES } from "./states.js";

/** @import { Member } from "./fleet.js" */
/** @typedef {{ columns: number, pitch: number }} Grid The pitch is in CSS pixels. */

/** @type {WeakMap<HTMLCanvasElement, Grid & { manner: string, members: Member[], sprites: Map<string, CanvasPattern> }>} */
const painted = new WeakMap();
/** @type {Grid & { pool: string, index: number } | null} */
let cursor = null;

/**
 * @param {string} pool
 * @param {Member[]} members
 * @param {number} fleetSize Decides the size of a cell, which only a pool that cannot fill a line exceeds.
 */
export function cells(pool, members, fleetSize) {
  /** @type {(canvas: HTMLCanvasElement, index: number | null) => void} */
  const point = (canvas, index) => {
    const grid = painted.get(canvas);
    cursor =
      grid && index !== null && members[index] ? { pool, index, columns: grid.columns, pitch: grid.pitch } : null;
    redraw();
  };
  const open = () => {
    const node = cursor?.pool === pool && members[cursor.index];
    if (node) location.hash = link("nodes", node.name);
    cursor = null;
  };
  /** @param {MouseEvent & { target: HTMLCanvasElement }} event */
  const follow = ({ target, offsetX, offsetY }) => {
    const { columns = 1, pitch = 1 } = painted.get(target) ?? {};
    const column = Math.floor(offsetX / pitch);
    point(target, column >= 0 && column < columns ? Math.floor(offsetY / pitch) * columns + column : null);
  };
  /** @type {Record<string, (event: any) => void>} */
  const on = {
    mousemove: follow,
    mouseleave: (event) => point(event.target, null),
    click: (event) => {
      follow(event);
      open();
    },
    focus: (event) => event.target.matches(":focus-visible") && point(event.target, 0),
    blur: (event) => point(event.target, null),
    keydown: (event) => {
      if (event.key === "Enter") return open();
      const [at, columns] = [cursor?.pool === pool ? cursor.index : 0, painted.get(event.target)?.columns ?? 1];
      /** @type {Record<string, number>} */
      const moves = {
        ArrowLeft: at - 1,
        ArrowRight: at + 1,
        ArrowUp: at - columns,
        ArrowDown: at + columns,
        Home: 0,
        End: members.length - 1,
      };
      const next = moves[event.key];
      if (next === undefined || event.altKey || event.metaKey) return;
      event.preventDefault();
      point(event.target, members[next] ? next : at);
      requestAnimationFrame(() => document.querySelector(".tip")?.scrollIntoView({ block: "nearest" }));
    },
  };
  const label = `Map of pool ${pool}, ${count(members.length, "node")}. The arrow keys choose one, and Enter opens it.`;
  const after = (/** @type {HTMLCanvasElement} */ canvas) => paint(canvas, members, fleetSize);
  return h(
    "div.cells",
    {},
    h("canvas", { tabindex: 0, role: "application", "aria-label": label, on, after }),
    h("div", { "aria-live": "polite" }, cursor?.pool === pool && tip(cursor, members[cursor.index])),
  );
}

/**
 * @param {Grid & { index: number }} where
 * @param {Member | undefined} node
 */
function tip({ index, columns, pitch }, node) {
  if (!node) return null;
  const [column, row] = [index % columns, Math.floor(index / columns)];
  const vars = { x: `${column * pitch}px`, y: `${row * pitch}px`, pitch: `${pitch}px`, across: column / columns };
  return h(
    "div.cursor",
    { vars },
    h("div.tip", {}, h("b", {}, node.name), " ", badge(node.shown), node.why && h("p", {}, node.why)),
  );
}

/**
 * Paints only where a state has changed, and a run of equal cells at a stroke.
 * @param {HTMLCanvasElement} canvas
 * @param {Member[]} members
 * @param {number} fleetSize
 */
function paint(canvas, members, fleetSize) {
  const [width, context] = [canvas.parentElement?.clientWidth ?? 0, canvas.getContext("2d")];
  if (!context || width === 0) return;
  const room = (canvas.closest(".pools")?.clientWidth ?? width) * 380;
  const wanted = Math.max(8, Math.sqrt(room / fleetSize), width / 2 / members.length);
  const side = Math.round(Math.min(20, wanted) * devicePixelRatio);
  const pitch = side / devicePixelRatio;
  const columns = Math.max(1, Math.floor(width / pitch));
  const manner = [side, columns, members.length, devicePixelRatio, theme()].join();
  const before = painted.get(canvas)?.manner === manner ? painted.get(canvas) : undefined;
  if (before?.members === members) return;
  if (!before) {
    [canvas.width, canvas.height] = [columns * side, Math.ceil(members.length / columns) * side];
    canvas.style.width = `${columns * pitch}px`;
  }
  const sprites = before?.sprites ?? new Map();
  for (let first = 0, end = 1; first < members.length; first = end++) {
    const state = members[first]?.shown ?? "";
    if (before?.members[first]?.shown === state) continue;
    while (end % columns !== 0 && members[end]?.shown === state) end++;
    if (!sprites.has(state)) sprites.set(state, context.createPattern(sprite(canvas, state, side), "repeat"));
    const [x, y, length] = [(first % columns) * side, Math.floor(first / columns) * side, (end - first) * side];
    context.fillStyle = sprites.get(state);
    context.clearRect(x, y, length, side);
    context.fillRect(x, y, length, side);
  }
  painted.set(canvas, { manner, members, sprites, columns, pitch });
}

/**
 * @param {HTMLCanvasElement} canvas Is asked for the theme's colour.
 * @param {string} state
 * @param {number} side
 */
function sprite(canvas, state, side) {
  const { shape, tone } = lookOf(state);
  const picture = Object.assign(document.createElement("canvas"), { width: side, height: side });
  const context = picture.getContext("2d");
  // Most nodes are well, and must not outshine the few that are not.
  canvas.style.color = `var(--${state === "converged" ? "calm" : state === "queued" ? "faint" : tone})`;
  if (context) {
    context.fillStyle = getComputedStyle(canvas).color;
    context.scale(side / 17.5, side / 17.5);
    context.fill(new Path2D(SHAPES[shape]), "evenodd");
  }
  return picture;
}
