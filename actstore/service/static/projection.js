import { card, count, distinct, element, get, keywords, menu, note, openStore, python, refresher, shade } from "./parts.js";

const PALETTE = ["#0072b2", "#e69f00", "#009e73", "#d55e00", "#cc79a7", "#56b4e9", "#6a3d9a", "#8c6d31", "#b2c232", "#e7298a", "#17becf", "#333333"];
const [WIDTH, HEIGHT, MARGIN, POINTS] = [960, 500, 34, 2000];

function colouring(points) {
  const values = points.map((point) => point.colour);
  const numbers = values.filter((value) => typeof value === "number");
  if (distinct(numbers).length > PALETTE.length) {
    const [low, high] = [Math.min(...numbers), Math.max(...numbers)];
    const colourOf = (value) => (value == null ? "#c5ccd5" : shade((value - low) / (high - low)));
    return { colourOf, legend: [high, (low + high) / 2, low].map((value) => [count(value), colourOf(value)]) };
  }
  const tally = new Map();
  for (const value of values) tally.set(value, (tally.get(value) ?? 0) + 1);
  const named = [...tally.keys()].filter((value) => value !== "" && value != null);
  const shown = named.sort((a, b) => tally.get(b) - tally.get(a)).slice(0, PALETTE.length);
  const colourOf = (value) => PALETTE[shown.indexOf(value)] ?? "#c5ccd5";
  const rest = tally.size > shown.length ? [[named.length > shown.length ? "other" : "no value", "#c5ccd5"]] : [];
  return { colourOf, legend: [...shown.map((value) => [String(value), colourOf(value)]), ...rest] };
}

function scatter({ points, variance }) {
  const scale = (axis, from, to) => {
    const values = points.map((point) => point[axis]);
    const [low, high] = [Math.min(...values), Math.max(...values)];
    return (value) => from + ((value - low) / (high - low || 1)) * (to - from);
  };
  const [x, y] = [scale("x", MARGIN + 10, WIDTH - 10), scale("y", HEIGHT - MARGIN - 10, 10)];
  const { colourOf, legend } = colouring(points);
  const tooltip = element("div", { class: "tooltip", role: "tooltip", hidden: true });
  const dot = (point) => element("circle", {
    cx: x(point.x), cy: y(point.y), r: 3.4, fill: colourOf(point.colour), "fill-opacity": 0.75,
    onmouseenter: ({ clientX, clientY }) => {
      const [before, own, after] = point.context;
      tooltip.replaceChildren(before, own && element("mark", {}, own), after, note(`text ${point.text}`, point.colour === "" ? "" : ` · ${point.colour}`));
      tooltip.hidden = false;
      Object.assign(tooltip.style, { left: `${Math.max(0, Math.min(clientX + 14, innerWidth - 400))}px`, top: `${Math.min(clientY + 14, innerHeight - 110)}px` });
    },
    onmouseleave: () => (tooltip.hidden = true),
  });
  const title = (axis) => `component ${axis + 1} (${(100 * variance[axis]).toFixed(1)}% of variance)`;
  const drawing = element("svg", { viewBox: `0 0 ${WIDTH} ${HEIGHT}`, role: "img", "aria-label": "Principal components" },
    element("line", { x1: MARGIN, x2: WIDTH, y1: HEIGHT - MARGIN, y2: HEIGHT - MARGIN, stroke: "#c5ccd5" }),
    element("line", { x1: MARGIN, x2: MARGIN, y1: 0, y2: HEIGHT - MARGIN, stroke: "#c5ccd5" }),
    element("text", { x: WIDTH / 2, y: HEIGHT - 10, "text-anchor": "middle" }, title(0)),
    element("text", { transform: `translate(20 ${HEIGHT / 2}) rotate(-90)`, "text-anchor": "middle" }, title(1)),
    points.map(dot));
  const entries = legend.map(([name, colour]) => element("li", {}, element("i", { style: { background: colour } }), name));
  return element("div", { class: "plot" }, drawing, element("ul", { class: "legend" }, entries), tooltip);
}

function code({ model, component, layers, unit, where, outliers }) {
  return [
    `import numpy as np\nfrom sklearn.decomposition import PCA\n${openStore()}`,
    `x = store.select(${keywords({ model, component, layers, unit, where })})[0, 0]`,
    `x = x[np.sort(np.random.default_rng(0).choice(len(x), min(len(x), ${POINTS}), replace=False))].load().dropna("token")`,
    !outliers && "norms = np.linalg.norm(x, axis=1)\nx = x[norms <= 10 * np.median(norms)]",
    'points = PCA(2, svd_solver="randomized", random_state=0).fit_transform(x.values)',
  ].filter(Boolean).join("\n");
}

export async function projectionView({ corpus, models }) {
  const labels = Object.keys(models);
  if (!labels.length) return [card("No model yet", note("Run actstore extract with this store."))];
  const [controls, plot] = [element("div", { class: "card controls" }), element("div", { class: "stack" })];
  const refresh = refresher(plot);
  const asked = { model: labels.find((label) => models[label].complete) ?? labels[0], outliers: false };

  const load = () => refresh(async () => {
    const own = { ...asked };
    const found = await get("v1/projection", { ...own, points: POINTS });
    const outliers = found.outliers ? ` ${count(found.outliers)} with over ten times the median norm are ${own.outliers ? "among them" : "left out"}.` : "";
    const shown = `${count(found.points.length)} of ${count(found.total)} ${own.unit}s at layer ${own.layers}, on their own principal components.`;
    return [card(null, scatter(found), note(shown + outliers)), python(code(own))];
  });

  function draw() {
    const model = models[asked.model];
    const choice = (name, values, usual = values[0]) => {
      if (!values.includes(asked[name])) asked[name] = usual;
      return menu(name, values, asked[name], (value) => draw((asked[name] = value)));
    };
    const menus = [choice("model", labels), choice("component", Object.keys(model.components))];
    menus.push(choice("unit", model.recipe.unit === "subword" ? ["word", "text", "subword"] : [model.recipe.unit]));
    const own = { word: [...corpus.word_columns, "lower", "start"], subword: model.token_columns, text: [] }[asked.unit];
    const columns = distinct([...own, ...corpus.text_columns]);
    menus.push(choice("colour", columns, ["upos", "label", "role"].find((name) => columns.includes(name)) ?? columns[0]));
    const { layers } = model.components[asked.component];
    if (!layers.includes(asked.layers)) asked.layers = layers[layers.length >> 1];
    const layerName = element("span", {}, `layer ${asked.layers}`);
    const slider = element("input", {
      type: "range", name: "layer", min: 0, max: layers.length - 1, value: layers.indexOf(asked.layers),
      oninput: ({ target }) => (layerName.textContent = `layer ${layers[target.value]}`),
      onchange: ({ target }) => load((asked.layers = layers[target.value])),
    });
    const filter = element("input", {
      type: "text", name: "where", value: asked.where, placeholder: "upos in ('NOUN', 'VERB')", spellcheck: "false",
      onchange: ({ target }) => load((asked.where = target.value.trim() || null)),
    });
    const outliers = element("input", { type: "checkbox", name: "outliers", checked: asked.outliers, onchange: ({ target }) => load((asked.outliers = target.checked)) });
    controls.replaceChildren(...menus, element("label", {}, layerName, slider), element("label", { class: "wide" }, "where", filter), element("label", {}, "outliers", outliers));
    load();
  }

  draw();
  return [controls, plot];
}
