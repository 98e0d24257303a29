import { current } from "./address.js";
import { apiView } from "./api.js";
import { card, element, get, note, problem } from "./parts.js";
import { projectionView } from "./projection.js";
import { resultsView } from "./results.js";
import { searchView } from "./search.js";
import { storeView } from "./store.js";
import { textView } from "./text.js";

const VIEWS = { store: storeView, results: resultsView, projection: projectionView, search: searchView, text: textView, api: apiView };
const place = document.getElementById("view");
let latest = 0;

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

// The control that had the focus keeps it, and details that were just opened come into sight.
function replace(content) {
  const focused = place.contains(document.activeElement) && document.activeElement.getAttribute("name");
  const revealed = place.querySelector("[data-reveal]")?.dataset.reveal;
  place.replaceChildren(...content);
  [...place.querySelectorAll("[name]")].find((control) => control.getAttribute("name") === focused)?.focus({ preventScroll: true });
  const opened = place.querySelector("[data-reveal]");
  if (opened && opened.dataset.reveal !== revealed && opened.getBoundingClientRect().top > innerHeight - 300) opened.scrollIntoView({ block: "center" });
}

async function show() {
  const [own, { view, asked }] = [++latest, current()];
  const name = Object.hasOwn(VIEWS, view) ? view : "store";
  for (const link of document.querySelectorAll("nav a")) {
    if (link.hash === `#${name}`) link.setAttribute("aria-current", "page");
    else link.removeAttribute("aria-current");
  }
  place.setAttribute("aria-busy", "true");
  let content;
  try {
    const catalogue = await get("v1/catalogue");
    document.getElementById("corpus").textContent = catalogue.corpus.name;
    content = await VIEWS[name](catalogue, asked);
  } catch (error) {
    content = error.status === 401 ? tokenForm() : [problem(error)];
  }
  if (own !== latest) return;  // a later view has overtaken this one
  replace(content);
  place.setAttribute("aria-busy", "false");
}

addEventListener("hashchange", show);
show();
