// A sample of one layer on its first two principal components.
import { address, change } from "./address.js";
import { PALETTE, hueOf, legend, range, scale, shade } from "./charts.js";
import { brief, card, count, distinct, element, get, keywords, link, menu, note, openStore, orProblem, pick, python } from "./parts.js";
import { chooseSite } from "./site.js";

const [WIDTH, HEIGHT, MARGIN, POINTS, MOST_NAMED] = [960, 500, 34, 2000, 20];
const GREY = "#c5ccd5";
const STEPS = { ArrowRight: 1, ArrowDown: 1, ArrowLeft: -1, ArrowUp: -1, PageDown: 100, PageUp: -100 };

// `classes` are the commonest values in the whole store, so a colour depends on neither the layer nor the filter.
function colouring({ points, classes }) {
  const values = points.map((point) => point.colour);
  if (classes.length > PALETTE.length && classes.every((value) => typeof value === "number")) {
    const [low, high] = range(values.filter((value) => value != null));
    const colourOf = (value) => (value == null ? GREY : shade((value - low) / (high - low)));
    return { colourOf, entries: distinct([high, (low + high) / 2, low]).map((value) => [brief(value), colourOf(value)]) };
  }
  const [named, tally] = [classes.filter((value) => value !== ""), new Map()];
  const colourOf = (value) => (value === "" || value == null ? GREY : (PALETTE[named.indexOf(value)] ?? hueOf(value)));
  for (const value of values) tally.set(value, (tally.get(value) ?? 0) + 1);
  const shown = [...tally.keys()].sort((a, b) => tally.get(b) - tally.get(a)).slice(0, MOST_NAMED);
  const rest = tally.size > shown.length ? [[`and ${count(tally.size - shown.length)} more`, "transparent"]] : [];
  return { colourOf, entries: [...shown.map((value) => [String(value ?? "") || "no value", colourOf(value)]), ...rest] };
}

function scatter(found, site) {
  const points = found.points.toSorted((a, b) => a.x - b.x);
  const [x, y] = [scale(points.map((point) => point.x), MARGIN + 10, WIDTH - 10), scale(points.map((point) => point.y), HEIGHT - MARGIN - 10, 10)];
  const { colourOf, entries } = colouring(found);
  const pointed = element("div", { class: "pointed", role: "status" }, note("Point at a token, or focus the plot and use the arrow keys. A click or Enter gives its neighbours."));
  const neighbours = (point) => address("search", { ...site, like: point.token });
  const dots = new Map();
  let index = -1;
  const show = (point) => {
    dots.get(points[index])?.classList.remove("chosen");
    index = points.indexOf(point);
    dots.get(point).classList.add("chosen");
    const [before, own, after] = point.context;
    pointed.replaceChildren(
      element("p", { dir: "auto" }, before, own && element("mark", {}, own), after),
      element("p", { class: "pager" }, element("bdi", {}, String(point.colour ?? "")), link(neighbours(point), "Neighbours"), link(address("text", { text: point.text }), `Text ${point.text}`)));
  };
  for (const point of found.points) {
    const actions = { onmouseenter: () => show(point), onclick: () => (location.hash = neighbours(point)) };
    dots.set(point, element("circle", { cx: x(point.x), cy: y(point.y), r: 3.4, fill: colourOf(point.colour), "fill-opacity": 0.75, ...actions }));
  }
  const onkeydown = (event) => {
    if (event.key === "Enter" && index >= 0) location.hash = neighbours(points[index]);
    if (!Object.hasOwn(STEPS, event.key)) return;
    event.preventDefault();
    show(points[Math.min(Math.max(index + STEPS[event.key], 0), points.length - 1)]);
  };
  const title = (axis) => `component ${axis + 1} (${(100 * found.variance[axis]).toFixed(1)}% of variance)`;
  const drawing = element("svg", { viewBox: `0 0 ${WIDTH} ${HEIGHT}`, class: "points", role: "application", tabindex: 0, "aria-label": "Principal components", onkeydown },
    element("line", { x1: MARGIN, x2: WIDTH, y1: HEIGHT - MARGIN, y2: HEIGHT - MARGIN, stroke: GREY }),
    element("line", { x1: MARGIN, x2: MARGIN, y1: 0, y2: HEIGHT - MARGIN, stroke: GREY }),
    element("text", { x: WIDTH / 2, y: HEIGHT - 10, "text-anchor": "middle" }, title(0)),
    element("text", { transform: `translate(20 ${HEIGHT / 2}) rotate(-90)`, "text-anchor": "middle" }, title(1)),
    [...dots.values()]);
  return [pointed, element("div", { class: "plot" }, drawing, legend(entries))];
}

function code(selection, outliers) {
  return [
    `import numpy as np\nfrom sklearn.decomposition import PCA\n${openStore()}`,
    `x = store.select(${keywords(selection)})[0, 0]`,
    `x = x[np.sort(np.random.default_rng(0).choice(len(x), min(len(x), ${POINTS}), replace=False))].load().dropna("token")`,
    !outliers && "norms = np.linalg.norm(x, axis=1)\nx = x[norms <= 10 * np.median(norms)]",
    'points = PCA(2, svd_solver="randomized", random_state=0).fit_transform(x.values)',
  ].filter(Boolean).join("\n");
}

export async function projectionView({ corpus, models }, asked) {
  if (!Object.keys(models).length) return [card("No model yet", note("Run actstore extract with this store."))];
  const { site, menus } = chooseSite(models, asked);
  const own = { word: [...corpus.word_columns, "lower", "start"], subword: models[site.model].token_columns, text: [] }[site.unit];
  const columns = distinct([...own, ...corpus.text_columns]);
  const colour = pick(columns, asked.colour, ["upos", "label", "role"].find((name) => columns.includes(name)));
  const outliers = asked.outliers === "true";
  const keep = element("input", { type: "checkbox", name: "outliers", checked: outliers, onchange: ({ target }) => change({ outliers: target.checked || null }) });
  const { layer, ...rest } = site;
  const plot = await orProblem(async () => {
    const found = await get("v1/projection", { ...rest, layers: layer, colour, outliers, points: POINTS });
    const massive = found.outliers ? ` ${count(found.outliers)} with over ten times the median norm are ${outliers ? "among them" : "left out"}.` : "";
    const shown = `${count(found.points.length)} of ${count(found.total)} ${site.unit}s at layer ${layer}, on their own principal components.`;
    return [card(null, ...scatter(found, site), note(shown + massive)), python(code({ ...rest, layers: layer }, outliers))];
  });
  return [element("div", { class: "card controls" }, menus, menu("colour", columns, colour), element("label", {}, "outliers", keep)), ...plot];
}
