"use strict";
const all = (selector, root = document) => [...root.querySelectorAll(selector)];
const byId = (id) => document.getElementById(id);
const clamp = (x, low, high) => Math.max(low, Math.min(high, x));
const entries = all(".entry");
const [room, card, step, view, indices] = ["picture", "card", "step", "view", "indices"].map(byId);
const picture = () => all("#picture > * > svg").find((svg) => svg.getClientRects().length);
let position = 0, scale = 1, fitting = readable, opened = null;

// Where in the sequence a variable gets its value, or its gradient. -1: it has no such turn.
const turn = (phase, variable) =>
  entries.findIndex((entry) => entry.dataset.phase === phase && entry.dataset.variable === variable);

function go(wanted, box = null) {
  position = clamp(wanted, 0, entries.length - 1);
  const { phase, variable } = entries[position].dataset;
  document.body.dataset.phase = phase;
  entries.forEach((entry, i) => {
    entry.classList.toggle("now", i === position);
    entry.classList.toggle("later", i > position);
  });
  for (const box of all(".box")) {
    const own = box.dataset.variable;
    const given = "given" in box.dataset;
    box.classList.toggle("now", phase === "given" ? given : own === variable && !(given && phase === "forward"));
    box.classList.toggle("no-value", !given && turn("forward", own) > position);
    box.classList.toggle("no-grad", turn("backward", own) > position);
  }
  for (const arrow of all(".arrow, .label")) {
    const { source } = arrow.dataset; // -1 for a bundle of arrows, which waits for the end
    const waits = (source === "-1" ? entries.length - 1 : turn("backward", source)) > position;
    arrow.classList.toggle("now", arrow.dataset[phase === "forward" ? "target" : "source"] === variable);
    arrow.classList.toggle("no-grad", waits);
    arrow.classList.toggle("no-slope", waits && !arrow.closest("[data-view=neurons]"));
  }
  const alike = entries.filter((entry) => entry.dataset.phase === phase);
  const count = `${alike.indexOf(entries[position]) + 1} of ${alike.length}`;
  byId("status").textContent = { given: "The inputs", forward: `Forward, ${count}`, backward: `Backward, ${count}` }[phase];
  // A button that was really disabled would lose the focus.
  byId("first").ariaDisabled = byId("back").ariaDisabled = position === 0;
  byId("last").ariaDisabled = byId("next").ariaDisabled = position === entries.length - 1;
  const tall = entries[position].offsetHeight > all("article")[0].clientHeight;
  entries[position].scrollIntoView({ block: position ? (tall ? "start" : "center") : "nearest" });
  open(box);
  follow();
  try {
    history.replaceState({ position, step: step.value, view: view.value, indices: indices.checked }, "");
  } catch {} // browsers limit how often this may be called
}

function follow() {
  const now = all(".box.now", picture());
  const box = opened ?? now.find((item) => !("given" in item.dataset)) ?? now[0];
  if (box) reveal(box);
}

// Firefox's scrollIntoView misplaces the parts of an SVG.
function reveal(box) {
  const { left, right, top, bottom } = box.getBoundingClientRect(), pane = room.getBoundingClientRect();
  const by = (start, end, size) => Math.min(start - 16, Math.max(0, end + 16 - size));
  room.scrollBy(by(left - pane.left, right - pane.left, room.clientWidth), by(top - pane.top, bottom - pane.top, room.clientHeight));
}

// Shows a box's numbers, in the half of the pane that the box is not in.
function open(box) {
  const numbers = box?.querySelector(".card");
  opened = box;
  card.hidden = !numbers;
  if (!numbers) return;
  card.replaceChildren(numbers.cloneNode(true));
  card.firstChild.removeAttribute("display");
  const [inner, outer] = [box, room].map((item) => item.getBoundingClientRect());
  card.className = inner.top + inner.bottom > outer.top + outer.bottom ? "high" : "low";
}

// Everything follows from the menus. Scans may differ in length, so each shows the nearest step that it has.
function show() {
  const distance = (item) => Math.abs(item.dataset.step - step.value);
  for (const parent of new Set(all("[data-step]").map((item) => item.parentNode))) {
    const versions = all(":scope > [data-step]", parent);
    const nearest = versions.reduce((a, b) => (distance(b) < distance(a) ? b : a));
    for (const item of versions) item.style.display = item === nearest ? "block" : "none";
  }
  document.body.dataset.notation = indices.checked ? "indices" : "matrix";
  for (const item of all("[data-view]")) item.hidden = item.dataset.view !== view.value;
  const cut = all(".equation").map((item) => [item, item.scrollWidth > item.clientWidth]);
  for (const [item, isCut] of cut) isCut ? (item.tabIndex = 0) : item.removeAttribute("tabindex");
  zoom(fitting?.() ?? scale, fitting);
  go(position, picture().contains(opened) ? opened : null);
}

function whole() {
  const { width, height } = picture().viewBox.baseVal;
  return Math.min((room.offsetWidth - 2) / width, (room.offsetHeight - 2) / height, 1.1);
}

// The whole picture if that can be read, and else a part. On a large screen, scripts may be a little smaller.
function readable() {
  const least = Number(picture().dataset.leastScale);
  return whole() >= least * (room.offsetWidth > 600 ? 0.8 : 1) ? whole() : least;
}

// The point (x, y) of the pane stays where it is. `rule` finds the scale again when the pane or the picture changes.
function zoom(to, rule = null, x = room.clientWidth / 2, y = room.clientHeight / 2) {
  const svg = picture(), before = svg.getBoundingClientRect(), pane = room.getBoundingClientRect();
  [scale, fitting] = [clamp(to, whole(), 3), rule];
  svg.style.width = `${svg.viewBox.baseVal.width * scale}px`;
  svg.style.height = `${svg.viewBox.baseVal.height * scale}px`;
  const after = svg.getBoundingClientRect(), growth = after.width / before.width;
  room.scrollBy(
    after.left + (pane.left + x - before.left) * growth - pane.left - x,
    after.top + (pane.top + y - before.top) * growth - pane.top - y,
  );
}

function shiftStep(by) {
  step.selectedIndex = clamp(step.selectedIndex + by, 0, step.length - 1);
  show();
}

const moves = {
  first: () => go(0),
  back: () => go(position - 1),
  next: () => go(position + 1),
  last: () => go(entries.length - 1),
  in: () => (zoom(scale * 1.25), follow()),
  out: () => (zoom(scale / 1.25), follow()),
  fit: () => zoom(whole(), whole),
};
const keys = { Home: moves.first, ArrowLeft: moves.back, ArrowRight: moves.next, End: moves.last, Escape: () => open(null) };
Object.assign(keys, { "+": moves.in, "=": moves.in, "-": moves.out, 0: moves.fit });
if (step.length > 1) Object.assign(keys, { ArrowUp: () => shiftStep(-1), ArrowDown: () => shiftStep(1) });

for (const [id, move] of Object.entries(moves)) byId(id).onclick = move;
step.onchange = indices.onchange = onresize = show;
view.onchange = () => ((fitting = readable), show());
card.onclick = () => getSelection().isCollapsed && open(null);
entries.forEach((entry, i) => {
  entry.tabIndex = -1; // takes the focus of a click, so that the arrows go on stepping
  entry.onclick = () => getSelection().isCollapsed && (entry.focus({ preventScroll: true }), go(i));
});

function choose(box) {
  const phases = document.body.dataset.phase === "backward" ? ["backward", "forward"] : ["forward"];
  go(Math.max(...phases.map((phase) => turn(phase, box.dataset.variable))), box);
}

document.onkeydown = (event) => {
  const { key, target } = event;
  // The arrows belong to a menu, or to something cut off, while that has the focus.
  const upright = key === "ArrowUp" || key === "ArrowDown";
  const scrolls = upright ? target.scrollHeight > target.clientHeight + 1 : target.scrollWidth > target.clientWidth;
  const isTaken = key.startsWith("Arrow") && (target === view ? upright : scrolls && target.matches("#picture, #card, article, .equation"));
  const action = target.matches(".box") && ["Enter", " "].includes(key) ? () => choose(target) : keys[key];
  if (action && !(event.altKey || event.ctrlKey || event.metaKey || isTaken)) {
    event.preventDefault();
    action();
  }
};

let dragged = 0;
room.onmousedown = (event) => {
  event.preventDefault(); // no selection, and no focus that would take the arrows
  dragged = 0;
  onmousemove = ({ clientX, clientY }) => {
    dragged += Math.abs(event.clientX - clientX) + Math.abs(event.clientY - clientY);
    room.scrollBy(event.clientX - clientX, event.clientY - clientY);
    event = { clientX, clientY };
  };
  onmouseup = () => (onmousemove = null);
};
room.addEventListener("focusin", ({ target }) => target.matches(".box") && reveal(target));
room.onclick = ({ target }) => dragged < 5 && (target.closest(".box") ? choose(target.closest(".box")) : open(null));
room.onwheel = (event) => {
  if (!event.ctrlKey) return; // a pinch on a touchpad sets it too
  event.preventDefault();
  const { left, top } = room.getBoundingClientRect();
  zoom(scale * Math.exp(-clamp(event.deltaY, -25, 25) / 100), null, event.clientX - left, event.clientY - top);
};

// The browser is told not to restore the menus, so after Back or a reload they come from here, with the rest.
if (history.state) ({ position, step: step.value, view: view.value, indices: indices.checked } = history.state);
if (view.selectedIndex < 0) view.selectedIndex = 0; // the file has been written anew since
if (step.selectedIndex < 0) step.selectedIndex = 0;
show();
Promise.allSettled([...document.fonts].map((font) => font.load())).then(show); // widths change with the fonts
