// The only module that makes elements. A string always becomes a text node, so nothing that a node says can be markup.

/**
 * @typedef {object} Special
 * @property {string | number} [key] Keeps an element, and so its focus, when its siblings come and go.
 * @property {Record<string, string | number>} [vars] Custom properties, since the policy forbids style attributes.
 * @property {Record<string, (event: any) => void>} [on]
 * @property {(element: any) => void} [after] Runs once the whole page has been patched.
 */
/** @typedef {Special & Record<string, unknown>} Props */
/** @typedef {{ tag: string, props: Props, children: Content[] }} Sketch */
/** @typedef {Sketch | string | number | false | null | undefined | ContentList} Content */
/** @typedef {Content[]} ContentList */

const SVG = new Set(["svg", "path", "line", "circle"]);
const SPECIAL = new Set(["key", "vars", "on", "after"]);

/** @type {WeakMap<Node, { key: string, sketch: Sketch | null }>} */
const made = new WeakMap();

/**
 * Describes an element.
 * @param {string} selector A tag and its classes, as in "a.chip.wide".
 * @param {Props} props Its attributes. One that is `false` or missing is left out.
 * @param {Content[]} children
 * @returns {Sketch}
 */
export function h(selector, props = {}, ...children) {
  const [tag = "", ...classes] = selector.split(".");
  return { tag, props: classes.length ? { ...props, class: classes.join(" ") } : props, children };
}

/**
 * Changes only what differs, so that focus, selection and scrolling outlast an update.
 * @param {Element} parent
 * @param {Content} content
 */
export function show(parent, content) {
  /** @type {(() => void)[]} */
  const afterwards = [];
  patchChildren(parent, [content], afterwards);
  for (const run of afterwards) run();
}

/**
 * @param {Content[]} content
 * @param {string} place Stands in for a key, and does not shift when a list before it grows.
 * @param {Map<string, Sketch | string>} flat
 */
function flatten(content, place, flat) {
  content.forEach((item, index) => {
    if (Array.isArray(item)) flatten(item, `${place}${index}.`, flat);
    else if (typeof item === "string" || typeof item === "number") flat.set(`${place}${index}`, String(item));
    else if (item) {
      const key = `${place}${item.tag}:${item.props.key ?? index}`;
      flat.set(flat.has(key) ? `${key}\n${index}` : key, item);
    }
  });
  return flat;
}

/**
 * @param {Element} parent
 * @param {Content[]} content
 * @param {(() => void)[]} afterwards
 */
function patchChildren(parent, content, afterwards) {
  const wanted = flatten(content, "", new Map());
  /** @type {Map<string, ChildNode>} */
  const kept = new Map();
  for (const child of [...parent.childNodes]) {
    const key = made.get(child)?.key;
    if (key !== undefined && wanted.has(key)) kept.set(key, child);
    else child.remove();
  }
  let next = parent.firstChild;
  for (const [key, item] of wanted) {
    const child = kept.get(key) ?? create(item);
    if (child === next) next = child.nextSibling;
    else parent.insertBefore(child, next);
    // A view spares the work by giving the very sketch that it gave before.
    if (made.get(child)?.sketch === item) continue;
    if (typeof item !== "string") {
      const element = /** @type {HTMLElement} */ (child);
      patchProps(element, made.get(child)?.sketch?.props ?? {}, item.props);
      patchChildren(element, item.children, afterwards);
      if (item.props.after) afterwards.push(() => item.props.after?.(element));
    } else if (child.nodeValue !== item) {
      child.nodeValue = item;
    }
    made.set(child, { key, sketch: typeof item === "string" ? null : item });
  }
}

/** @param {Sketch | string} item */
function create(item) {
  if (typeof item === "string") return document.createTextNode(item);
  if (SVG.has(item.tag)) return document.createElementNS("http://www.w3.org/2000/svg", item.tag);
  return document.createElement(item.tag);
}

/**
 * @param {HTMLElement} element
 * @param {Props} old
 * @param {Props} props
 */
function patchProps(element, old, props) {
  for (const name of Object.keys({ ...old, ...props })) {
    const value = props[name];
    if (SPECIAL.has(name) || value === old[name]) continue;
    if (value === false || value === null || value === undefined) element.removeAttribute(name);
    else element.setAttribute(name, value === true ? "" : String(value));
  }
  for (const [name, value] of Object.entries(props.vars ?? {})) {
    if (old.vars?.[name] !== value) element.style.setProperty(`--${name}`, String(value));
  }
  for (const [type, listener] of Object.entries(old.on ?? {})) element.removeEventListener(type, listener);
  for (const [type, listener] of Object.entries(props.on ?? {})) element.addEventListener(type, listener);
}
