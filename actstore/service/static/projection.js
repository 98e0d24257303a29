// A sample of one layer on its first two principal components.
import { address, change, changed } from "./address.js";
import { PALETTE, legend, range, scale, shade } from "./charts.js";
import { brief, card, caveat, count, distinct, element, get, keywords, link, menu, note, openStore, orProblem, pick, python } from "./parts.js";
import { chooseSite } from "./site.js";

const [WIDTH, HEIGHT, MARGIN, POINTS] = [960, 500, 34, 2000];
const MOST_NUMBERS_NAMED = 12;  // more than these get a colour scale
const GREY = "#c5ccd5";
const STEPS = { ArrowRight: 1, ArrowDown: 1, ArrowLeft: -1, ArrowUp: -1, PageDown: 100, PageUp: -100 };

// `classes` are the commonest values in the whole store, so a colour depends on neither the layer nor the filter.
function colouring({ points, classes }) {
  const values = points.map((point) => point.colour);
  const numbers = values.filter((value) => typeof value === "number");
  if (classes.length > MOST_NUMBERS_NAMED && classes.every((value) => typeof value === "number") && distinct(numbers).length > 1) {
    const [low, high] = range(numbers);
    const middle = numbers.every(Number.isInteger) ? Math.floor((low + high) / 2) : (low + high) / 2;
    const colourOf = (value) => (value == null ? GREY : shade((value - low) / (high - low)));
    return { colourOf, entries: distinct([high, middle, low]).map((value) => [brief(value), colourOf(value)]) };
  }
  const tally = new Map();
  for (const value of values) tally.set(value ?? "", (tally.get(value ?? "") ?? 0) + 1);
  const present = [...tally.keys()].filter((value) => value !== "").sort((a, b) => tally.get(b) - tally.get(a));
  const usual = (value) => PALETTE[classes.filter((name) => name !== "").indexOf(value)];
  // A value that is rare in the store takes a colour that no value here has.
  const free = PALETTE.filter((colour) => !present.some((value) => usual(value) === colour));
  const colours = new Map(present.map((value) => [value, usual(value) ?? free.shift()]).filter(([, colour]) => colour));
  const rest = [present.length > colours.size && `${count(present.length - colours.size)} others`, tally.has("") && "no value"].filter(Boolean);
  const entries = [...colours].map(([value, colour]) => [String(value), colour]);
  return { colourOf: (value) => colours.get(value) ?? GREY, entries: rest.length ? [...entries, [rest.join(", or "), GREY]] : entries };
}

// Pointing only shows a token. The links belong to the chosen one, so that they stay put while the mouse goes to them.
function scatter(found, site, asked) {
  const points = found.points.toSorted((a, b) => a.x - b.x);
  const [x, y] = [scale(points.map((point) => point.x), MARGIN + 10, WIDTH - 10), scale(points.map((point) => point.y), HEIGHT - MARGIN - 10, 10)];
  const { colourOf, entries } = colouring(found);
  const pointed = element("div", { class: "pointed", role: "status" }, note("Click a point, or focus the plot and use the arrow keys. A double click or Enter gives its neighbours."));
  const hovered = element("p", { class: "hovered note", dir: "auto" });
  const neighbours = (point) => address("search", { ...site, like: point.token });
  const inText = ({ text, start, end }) =>
    address("text", { model: site.model, component: site.component, layer: site.layer, text, start: start == null ? null : Math.max(start, end - 1) });
  const context = ({ context: [before, own, after] }, reach = Infinity) => [before.slice(-reach), own && element("mark", {}, own), after];
  const dots = new Map();
  let index = -1;
  const show = (point) => {
    dots.get(points[index])?.classList.remove("chosen");
    index = points.indexOf(point);
    dots.get(point).classList.add("chosen");
    pointed.replaceChildren(
      element("p", { dir: "auto" }, context(point)),
      element("p", { class: "pager" }, element("bdi", {}, String(point.colour ?? "")), link(neighbours(point), "Neighbours"), link(inText(point), `Text ${point.text}`)));
  };
  const remember = () => history.replaceState(history.state, "", changed({ point: points[index].token }));
  for (const point of found.points) {
    const actions = {
      onmouseenter: () => hovered.replaceChildren(...context(point, 50)),
      onclick: () => {
        show(point);
        remember();
      },
      ondblclick: () => (location.hash = neighbours(point)),
    };
    dots.set(point, element("circle", { cx: x(point.x), cy: y(point.y), r: 3.4, fill: colourOf(point.colour), "fill-opacity": 0.75, ...actions }));
  }
  const chosen = points.find((point) => String(point.token) === asked.point);
  if (chosen) show(chosen);
  const onkeyup = (event) => void (Object.hasOwn(STEPS, event.key) && index >= 0 && remember());
  const onkeydown = (event) => {
    if (event.key === "Enter" && index >= 0) location.hash = neighbours(points[index]);
    if (!Object.hasOwn(STEPS, event.key)) return;
    event.preventDefault();
    show(points[Math.min(Math.max(index + STEPS[event.key], 0), points.length - 1)]);
  };
  const title = (axis) => `component ${axis + 1} (${(100 * found.variance[axis]).toFixed(1)}% of variance)`;
  const drawing = element("svg", { viewBox: `0 0 ${WIDTH} ${HEIGHT}`, class: "points", role: "application", tabindex: 0, "aria-label": "Principal components", name: "plot", onkeydown, onkeyup },
    element("line", { x1: MARGIN, x2: WIDTH, y1: HEIGHT - MARGIN, y2: HEIGHT - MARGIN, stroke: GREY }),
    element("line", { x1: MARGIN, x2: MARGIN, y1: 0, y2: HEIGHT - MARGIN, stroke: GREY }),
    element("text", { x: WIDTH / 2, y: HEIGHT - 10, "text-anchor": "middle" }, title(0)),
    element("text", { transform: `translate(20 ${HEIGHT / 2}) rotate(-90)`, "text-anchor": "middle" }, title(1)),
    [...dots.values()]);
  return [pointed, hovered, element("div", { class: "plot" }, drawing, legend(entries))];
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
  const { site, menus } = chooseSite(models, asked, { model: () => ({ point: null }), unit: () => ({ point: null }) });
  const own = { word: [...corpus.word_columns, "lower", "start"], subword: models[site.model].token_columns, text: [] }[site.unit];
  const columns = distinct([...own, ...corpus.text_columns]);
  const colour = pick(columns, asked, "colour", ["upos", "label", "role"].find((name) => columns.includes(name)));
  const outliers = asked.outliers === "true";
  const keep = element("input", { type: "checkbox", name: "outliers", checked: outliers, onchange: ({ target }) => change({ outliers: target.checked || null }) });
  const { layer, ...rest } = site;
  const plot = await orProblem(async () => {
    const found = await get("v1/projection", { ...rest, layers: layer, colour, outliers, points: POINTS });
    const massive = found.outliers ? ` ${count(found.outliers)} with over ten times the median norm are ${outliers ? "among them" : "left out"}.` : "";
    const shown = `${count(found.points.length)} of ${count(found.total)} ${site.unit}s at layer ${layer}, on their own principal components.`;
    return [card(null, found.notices.map(caveat), ...scatter(found, site, asked), note(shown + massive)), python(code({ ...rest, layers: layer }, outliers))];
  });
  return [element("div", { class: "card controls" }, menus, menu("colour", columns, colour), element("label", {}, "outliers", keep)), ...plot];
}
