// Numbers and times, as the page writes them.

const formatter = options => new Intl.NumberFormat("en", {...options, signDisplay: "negative"});
const PLAIN = formatter({maximumFractionDigits: 4});
const COMPACT = formatter({notation: "compact", maximumSignificantDigits: 4});

export const number = (value, digits = 0) => PLAIN.format(Number(value.toFixed(digits)));

export const compact = value => COMPACT.format(value);

export const count = (value, noun) => `${number(value)} ${noun}${value === 1 ? "" : "s"}`;

export const percent = share => `${number(100 * share, share < 0.1 ? 1 : 0)}%`;

export function duration(seconds) {
  if (seconds === 0) return "0 s";
  if (seconds < 1) return `${number(1000 * seconds)} ms`;
  if (seconds < 120) return `${seconds.toFixed(1)} s`;
  if (seconds < 7200) return `${number(seconds / 60, 1)} min`;
  return `${number(seconds / 3600, 1)} h`;
}

const CLOCK = new Intl.DateTimeFormat("en-GB", {timeStyle: "medium"});
const DAY = new Intl.DateTimeFormat("en-GB", {day: "numeric", month: "short"});

/** A Unix time in the reader's zone, with its date if that is not today's. */
export function time(at, withSeconds = true) {
  const day = DAY.format(1000 * at);
  const clock = CLOCK.format(1000 * at).slice(0, withSeconds ? 8 : 5);
  return day === DAY.format() ? clock : `${day} ${clock}`;
}
