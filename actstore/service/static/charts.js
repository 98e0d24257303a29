// Colours, heatmaps and lines.
import { brief, digits, distinct, element, inPapers } from "./parts.js";

// No two are shades of one hue at one lightness, since a filter can leave any two side by side.
export const PALETTE = [
  "#0072b2", "#e69f00", "#009e73", "#d7191c", "#f49ac2", "#6a3d9a", "#222222", "#8c5a1e", "#b5d61d", "#f032e6",
  "#42d4f4", "#800020", "#7f7f7f", "#ffe119", "#14532d", "#c3a6ff", "#808000", "#8fe3b0", "#ff7f50", "#000080",
];
const VIRIDIS = [[68, 1, 84], [59, 82, 139], [33, 145, 140], [94, 201, 98], [253, 231, 37]];
const BLUE_TO_RED = [[33, 102, 172], [146, 197, 222], [247, 247, 247], [244, 165, 130], [178, 24, 43]];
const DASHES = ["", "7 3", "2 3", "9 3 2 3"];

function channels(share, stops) {
  const place = Math.min(Math.max(share || 0, 0), 0.9999) * (stops.length - 1);
  const [low, high] = stops.slice(Math.floor(place));
  return low.map((value, channel) => Math.round(value + (high[channel] - value) * (place % 1)));
}

export const shade = (share, stops = VIRIDIS) => `rgb(${channels(share, stops)})`;
export const range = (values) => [values.reduce((a, b) => Math.min(a, b), Infinity), values.reduce((a, b) => Math.max(a, b), -Infinity)];

export function scale(values, from, to) {
  const [low, high] = range(values);
  return (value) => (high > low ? from + ((value - low) / (high - low)) * (to - from) : (from + to) / 2);
}

export const legend = (entries) =>
  element("ul", { class: "legend" }, entries.map(([name, colour]) => element("li", {}, element("i", { style: { background: colour } }), element("bdi", {}, name))));

// `down` and `across` are columns of the rows. `describe` gives a cell's further attributes, such as its link.
export function heatmap(rows, { down, across, value, title, diverging = false, describe = () => ({}), spell = String, spellRow = String, corner = `${down} \\ ${across}` }) {
  const sorted = (name) => distinct(rows.map((row) => row[name])).sort((a, b) => (isNaN(a - b) ? 0 : a - b));
  const cells = new Map(rows.map((row) => [JSON.stringify([row[down], row[across]]), row]));
  let [low, high] = range(rows.map(value).filter((number) => number != null));
  if (diverging) [low, high] = [-Math.max(-low, high), Math.max(-low, high)];
  const [stops, columns] = [diverging ? BLUE_TO_RED : VIRIDIS, sorted(across)];
  const places = Math.max(-low, high) < 0.1 ? 3 : 2;
  const cell = (row) => {
    if (!row || value(row) == null) return element("td");
    const [red, green, blue] = channels(high > low ? (value(row) - low) / (high - low) : 0.5, stops);
    const style = { background: `rgb(${[red, green, blue]})`, color: 0.3 * red + 0.59 * green + 0.11 * blue < 135 ? "#fff" : "#111" };
    const own = describe(row);
    return element("td", {}, element(own.href ? "a" : "span", { style, ...own }, digits(value(row), places)));
  };
  const line = (name) => element("tr", {}, element("th", { scope: "row", dir: "auto" }, spellRow(name)), columns.map((column) => cell(cells.get(JSON.stringify([name, column])))));
  const headings = [corner.replaceAll("_", " "), ...columns.map(spell)].map((name) => element("th", { scope: "col" }, name));
  const gradient = `linear-gradient(to right, ${stops.map((stop) => `rgb(${stop})`)})`;
  return [
    element("div", { class: "scroll", tabindex: 0 }, element("table", { class: "heatmap" }, element("thead", {}, element("tr", {}, headings)), element("tbody", {}, sorted(down).map(line)))),
    low <= high ? element("p", { class: "key" }, `${title}: ${brief(low)}`, element("i", { style: { background: gradient } }), brief(high)) : null,
  ];
}

// The options of a heatmap whose rows are layers and whose columns are heads.
export const BY_HEAD = { down: "layer", across: "head", corner: "layer (in papers) \\ head", spellRow: (layer) => `${layer} (${inPapers(layer, "x")})` };

// Each series has a `name` and `points` of [x, y], or of [x, y, low, high] for a band.
export function lines(series, across, up) {
  const [width, height, left, bottom] = [760, 320, 80, 42];
  const points = series.flatMap((one) => one.points);
  const [xs, ys] = [points.map(([x]) => x), points.flatMap(([, ...values]) => values).filter((value) => value != null)];
  const [x, y, [low, high]] = [scale(xs, left + 12, width - 14), scale(ys, height - bottom - 8, 12), range(ys)];
  const path = (pairs) => pairs.map(([at, value]) => `${x(at)},${y(value)}`).join(" ");
  const drawn = series.flatMap(({ points: own }, index) => {
    const [colour, known, banded] = [PALETTE[index % PALETTE.length], own.filter((point) => point[1] != null), own.filter((point) => point[2] != null)];
    const band = [...banded.map(([at, , below]) => [at, below]), ...banded.map(([at, , , above]) => [at, above]).reverse()];
    return [
      element("polygon", { points: path(band), fill: colour, stroke: colour, "stroke-width": banded.length === 1 ? 14 : 1, opacity: 0.18 }),
      element("polyline", { points: path(known), fill: "none", stroke: colour, "stroke-width": 2, "stroke-dasharray": DASHES[index % DASHES.length] }),
      ...known.map(([at, value]) => element("circle", { cx: x(at), cy: y(value), r: 3, fill: colour })),
    ];
  });
  const marks = distinct(xs).sort((a, b) => a - b).filter((_, index, all) => index % Math.ceil(all.length / 17) === 0);
  const drawing = element("svg", { viewBox: `0 0 ${width} ${height}`, role: "img", "aria-label": `${up} by ${across}` },
    distinct([0, 0.25, 0.5, 0.75, 1].map((share) => low + share * (high - low))).flatMap((value) => [
      element("line", { x1: left, x2: width, y1: y(value), y2: y(value), stroke: "#e1e5ea" }),
      element("text", { x: left - 6, y: y(value) + 4, "text-anchor": "end" }, brief(value)),
    ]),
    marks.map((at) => element("text", { x: x(at), y: height - bottom + 14, "text-anchor": "middle" }, brief(at))),
    element("text", { x: width / 2, y: height - 6, "text-anchor": "middle" }, across),
    element("text", { transform: `translate(12 ${height / 2}) rotate(-90)`, "text-anchor": "middle" }, up),
    drawn);
  return element("div", { class: "plot" }, drawing, legend(series.map(({ name }, index) => [name, PALETTE[index % PALETTE.length]])));
}
