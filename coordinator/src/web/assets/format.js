// Numbers, sizes and times as people read them.

const NUMBER = new Intl.NumberFormat("en");
const CLOCK = new Intl.DateTimeFormat("en", { timeStyle: "medium", hourCycle: "h23" });
const DAY = new Intl.DateTimeFormat("en", { month: "short", day: "numeric" });
const DATE = new Intl.DateTimeFormat("en", { dateStyle: "medium" });

/** @param {number} value */
export function number(value) {
  return NUMBER.format(value);
}

/**
 * @param {number} value
 * @param {string} noun
 */
export function count(value, noun) {
  return `${number(value)} ${noun}${value === 1 ? "" : "s"}`;
}

/** @param {number} value */
export function bytes(value) {
  const units = ["B", "KiB", "MiB", "GiB", "TiB", "PiB"];
  const power = Math.min(Math.floor(Math.log2(Math.max(value, 1)) / 10), units.length - 1);
  const scaled = value / 1024 ** power;
  return `${scaled.toFixed(power > 0 && scaled < 10 ? 1 : 0)} ${units[power]}`;
}

/** @param {number} seconds */
export function duration(seconds) {
  const whole = Math.max(0, Math.round(seconds));
  if (whole < 60) return `${whole} s`;
  if (whole < 3600) return `${Math.floor(whole / 60)} min ${whole % 60} s`;
  if (whole < 86_400) return `${Math.floor(whole / 3600)} h ${Math.floor(whole / 60) % 60} min`;
  return `${Math.floor(whole / 86_400)} d ${Math.floor(whole / 3600) % 24} h`;
}

/**
 * In the browser's time zone, with as much of the date as is not today's.
 * @param {string | number} at
 */
export function moment(at) {
  const [date, today] = [new Date(at), new Date()];
  if (Number.isNaN(date.getTime())) return String(at);
  if (date.toDateString() === today.toDateString()) return CLOCK.format(date);
  return `${(date.getFullYear() === today.getFullYear() ? DAY : DATE).format(date)}, ${CLOCK.format(date)}`;
}

/** @param {string | null} commit */
export function shortCommit(commit) {
  return commit?.replace(/^([0-9a-f]{7})[0-9a-f]+/, "$1") ?? "";
}

/**
 * Sorts web-2 before web-10, several times faster than a collator.
 * @param {string} text
 */
export function naturalKey(text) {
  return text.replace(/\d+/g, (digits) => digits.padStart(12, "0"));
}
