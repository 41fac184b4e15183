// Text only ever reaches the page as text nodes, so nothing in a run's files can become markup.
const byId = (id) => document.getElementById(id);

function element(tag, className, ...children) {
  const made = document.createElement(tag);
  if (className) made.className = className;
  made.append(...children);
  return made;
}

// A new element of the same kind as `svg`, which it is added to.
function shape(svg, tag, attributes, text = "") {
  const made = document.createElementNS(svg.namespaceURI, tag);
  for (const [name, value] of Object.entries(attributes)) made.setAttribute(name, value);
  made.textContent = text;
  return svg.appendChild(made);
}

function painted(target, color) {
  target.style.background = color;
  return target;
}

const swatch = (color) => painted(element("span", "swatch"), color);
const themed = (name) => `var(--${name})`;
const rankColor = (rank) => `hsl(${(215 + rank * 137.5) % 360} 55% 56%)`;

function fillLegend(id, entries) {
  byId(id).replaceChildren(
    ...entries.map(([color, text]) => element("li", "", swatch(themed(color)), text)));
}

function row(label, body, className = "") {
  return element("div", `row ${className}`, element("div", "label", ...label), element("div", "body", ...body));
}

// A bar in a lane, from and to shares of the lane's width.
function bar(from, to, color, text = "") {
  const isDark = ["backward", "computing", "optimizer", "transferring"].includes(color);
  const made = element("div", isDark ? "bar light" : "bar", element("span", "", text));
  made.style.left = `${100 * from}%`;
  made.style.width = `${100 * (to - from)}%`;
  return painted(made, themed(color));
}

const rounded = (value) => Number(value.toPrecision(3)).toLocaleString("en", { maximumSignificantDigits: 3 });
const whole = (value) => Math.round(value).toLocaleString("en");
const counted = (count, noun) => `${whole(count)} ${noun}${count === 1 ? "" : "s"}`;
const largest = (values) => values.reduce((a, b) => Math.max(a, b), -Infinity);
const smallest = (values) => values.reduce((a, b) => Math.min(a, b), Infinity);
const ascending = (values) => [...new Set(values)].sort((a, b) => a - b);

function timeText(microseconds) {
  if (microseconds >= 1e6) return `${rounded(microseconds / 1e6)} s`;
  return microseconds >= 1e3 ? `${rounded(microseconds / 1e3)} ms` : `${rounded(microseconds)} µs`;
}

function sizeText(bytes) {
  const power = Math.min(3, Math.floor(Math.log2(Math.max(bytes, 1)) / 10));
  return `${rounded(bytes / 1024 ** power)} ${["B", "KiB", "MiB", "GiB"][power]}`;
}

// Round values from low to high, about `count` of them.
function ticks(low, high, count, leastGap = 0) {
  const rough = Math.max((high - low) / count, leastGap);
  const unit = 10 ** Math.floor(Math.log10(rough));
  const gap = unit * [1, 2, 5, 10].find((factor) => unit * factor >= rough);
  const first = Math.ceil(low / gap);
  return Array.from({ length: Math.floor(high / gap) - first + 1 }, (_, i) => (first + i) * gap);
}

const MOST_DRAWN_RANKS = 32;

// The first ranks and the slowest.
function drawnRanks(trace) {
  return [...trace.ranks.keys()].filter(
    (rank) => trace.ranks[rank].traced && (rank < MOST_DRAWN_RANKS || rank === trace.slowest_rank));
}
