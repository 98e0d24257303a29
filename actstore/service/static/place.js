// Keeps the reader's place: what is being typed, the focus and the scroll, through redrawing, reloading, links and Back.

const main = document.getElementById("view");
const HANDLERS = ["onchange", "oninput", "onkeydown"];
const MOST_PLACES = 100;

const keyOf = (node) => node.getAttribute("name") ?? node.getAttribute("href");
const find = (root, key) => key && [...root.querySelectorAll("[name], [href]")].find((node) => keyOf(node) === key);
const focused = () => (main.contains(document.activeElement) ? document.activeElement : null);
const isTyped = (node) => node.type === "text" && node.value !== node.defaultValue;
const ancestry = (node, root) => (node === root ? [] : [...ancestry(node.parentNode, root), node]);
const savedPlaces = () => JSON.parse(sessionStorage.getItem("places") ?? "[]");

export function savePlace(hash) {
  const control = focused();
  const typed = control && isTyped(control) ? [control.value, control.selectionStart, control.selectionEnd] : null;
  const place = { hash, scroll: scrollY, focus: control && keyOf(control), typed };
  const others = savedPlaces().filter((saved) => saved.hash !== hash);
  sessionStorage.setItem("places", JSON.stringify([place, ...others].slice(0, MOST_PLACES)));
}

// The address at which a view was last left.
export const lastAddressOf = (view) => savedPlaces().find(({ hash }) => hash.split("?")[0] === `#${view}`)?.hash;

// Returns whether this address has been left before.
export function restorePlace(hash) {
  const place = savedPlaces().find((saved) => saved.hash === hash);
  if (!place) return false;
  const control = find(main, place.focus);
  if (!focused() || !isTyped(focused())) {
    control?.focus({ preventScroll: true });
    if (control && place.typed) {
      const [value, start, end] = place.typed;
      control.value = value;
      control.setSelectionRange(start, end);
    }
  }
  scrollTo(0, place.scroll);
  return true;
}

// Makes a control that stays on the page act and look as its successor does, except for what is being typed in it.
function update(control, successor) {
  for (const name of HANDLERS) control[name] = successor[name];
  const typed = isTyped(control);
  const { value, checked } = successor;
  for (const attribute of successor.attributes) control.setAttribute(attribute.name, attribute.value);
  if (control.options && control.textContent !== successor.textContent) control.replaceChildren(...successor.children);
  if (control.type === "text") control.defaultValue = value;
  if (!typed && control.value !== value) control.value = value;
  if (control.type === "checkbox") control.checked = checked;
}

// A control that is taken out of the page loses its caret, and submits what it holds. So the focused one stays, with its
// ancestors, and everything around them is replaced.
export function redraw(content) {
  const fresh = document.createElement("div");
  fresh.append(...content);
  const control = focused();
  const successor = control && find(fresh, keyOf(control));
  const kept = control ? ancestry(control, main) : [];
  const successors = successor ? ancestry(successor, fresh) : [];
  const isAlike = (node, depth) => node.tagName === successors[depth].tagName && node.className === successors[depth].className;
  if (!control?.matches("input, select") || kept.length !== successors.length || !kept.every(isAlike)) {
    if (control) control.onchange = null;
    main.replaceChildren(...fresh.childNodes);
    successor?.focus({ preventScroll: true });
    return;
  }
  update(control, successor);
  for (const [depth, node] of kept.entries()) {
    const siblings = [...successors[depth].parentNode.childNodes];
    const index = siblings.indexOf(successors[depth]);
    for (const old of [...node.parentNode.childNodes]) if (old !== node) old.remove();
    node.before(...siblings.slice(0, index));
    node.after(...siblings.slice(index + 1));
  }
}

export const revealedKeys = () => [...main.querySelectorAll("[data-reveal]")].map((node) => node.dataset.reveal);

// Scrolls to the last thing that has been opened since the keys were `before`, unless it is in sight.
export function revealSince(before) {
  const opened = [...main.querySelectorAll("[data-reveal]")].findLast((node) => !before.includes(node.dataset.reveal));
  const top = opened?.getBoundingClientRect().top;
  if (top < 0 || top > innerHeight - 300) opened.scrollIntoView();
}
