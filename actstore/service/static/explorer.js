import { current } from "./address.js";
import { apiView } from "./api.js";
import { card, caveat, element, get, missingFrom, note, problem, sayMissing } from "./parts.js";
import { lastAddressOf, redraw, restorePlace, revealSince, revealedKeys, savePlace } from "./place.js";
import { projectionView } from "./projection.js";
import { resultsView } from "./results.js";
import { searchView } from "./search.js";
import { storeView } from "./store.js";
import { textView } from "./text.js";

const VIEWS = { store: storeView, results: resultsView, projection: projectionView, search: searchView, text: textView, api: apiView };
const place = document.getElementById("view");
let latest = 0;
let shownView = null;
let isDrawn = false;  // whether the page shows the current address

function tokenForm() {
  const input = element("input", { type: "password", name: "token", required: true, autocomplete: "off" });
  const onsubmit = (event) => {
    event.preventDefault();
    sessionStorage.setItem("token", input.value.trim());
    show();
  };
  const form = element("form", { class: "controls", onsubmit }, element("label", { class: "wide" }, "Token", input), element("button", { class: "plain" }, "Open"));
  const wrong = element("p", { class: "error", role: "alert" }, "Wrong token. Try again.");
  return [card("This store needs its token", form, sessionStorage.getItem("token") ? wrong : note("It is the ACTSTORE_TOKEN of whoever started the service."))];
}

function markLinks(name) {
  for (const link of document.querySelectorAll("nav a")) {
    const view = link.hash.slice(1).split("?")[0];
    link.href = (view !== name && lastAddressOf(view)) || `#${view}`;
    if (view === name) link.setAttribute("aria-current", "page");
    else link.removeAttribute("aria-current");
  }
}

async function contentOf(name, asked) {
  try {
    const catalogue = await get("v1/catalogue");
    document.getElementById("corpus").textContent = catalogue.corpus.name;
    return await VIEWS[name](catalogue, asked);
  } catch (error) {
    return error.status === 401 ? tokenForm() : [problem(error)];
  }
}

async function show() {
  const own = ++latest;
  const { view, asked } = current();
  const name = Object.hasOwn(VIEWS, view) ? view : "store";
  if (view && view !== name) sayMissing(asked, `There is no view “${view}”, so this shows the store.`);
  const isReturn = history.state === "seen";  // by Back, Forward or a reload
  history.replaceState("seen", "");
  isDrawn = false;
  markLinks(name);
  place.setAttribute("aria-busy", "true");
  const content = await contentOf(name, asked);
  if (own !== latest) return;  // a later view has overtaken this one

  const missing = missingFrom(asked);
  const isOtherView = name !== shownView;
  const opened = revealedKeys();
  redraw([...(missing.length ? [element("section", { class: "card", role: "note" }, missing.map(caveat))] : []), ...content]);
  if (!((isReturn || isOtherView) && restorePlace(location.hash))) {
    if (isOtherView) scrollTo(0, 0);
    revealSince(opened);
  }
  shownView = name;
  isDrawn = true;
  place.setAttribute("aria-busy", "false");
}

history.scrollRestoration = "manual";  // the browser would scroll before the view has been drawn
addEventListener("hashchange", ({ oldURL }) => {
  if (isDrawn) savePlace(new URL(oldURL).hash);
  show();
});
addEventListener("pagehide", () => isDrawn && savePlace(location.hash));
addEventListener("retry", () => {
  savePlace(location.hash);
  show();
});
show();
