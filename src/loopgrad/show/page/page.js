// The script of the page that steps through a derivation. It computes nothing: the page already holds every picture,
// in both notations and with the numbers of every time step. This only chooses what is visible and highlighted.
//
// The derivation is a list of entries: the inputs, then each variable's value (forward), then each gradient (backward).
// An entry, a box and an arrow refer to the same variable by its number, in data-variable, data-source or data-target.
// All words come from the page.
"use strict";

const NO_VARIABLE = "-1"; // the source of a bundle of arrows
const SCROLL_MARGIN = 16; // pixels kept clear round a box that is scrolled into view
const DRAG_THRESHOLD = 5; // pixels that the mouse may move during a click
const ZOOM_STEP = 1.25;
const MOST_ZOOM = 3;
const MOST_FITTED_ZOOM = 1.1;
const OVERHANG = 8; // pixels by which a term may reach into the margin
const LEAST_SHRINK = 0.62; // of a term that is too wide; past that it scrolls

const all = (selector, root = document) => [...root.querySelectorAll(selector)];
const byId = (id) => document.getElementById(id);
const clamp = (x, low, high) => Math.max(low, Math.min(high, x));

const isFramed = window.parent !== window; // as in a notebook
const entries = all(".entry");
const article = document.querySelector("article");
const pane = byId("picture");
const card = byId("card");
const stepMenu = byId("step");
const viewMenu = byId("view");
const notationSwitch = byId("indices");

let position = 0; // of the current entry
let chosenBox = null; // the box that the reader has clicked, if any
let scale = 1;
let fitRule = readableScale; // finds the scale again when the pane or the picture changes; null after zooming by hand

function visiblePicture() {
  return all("#picture > * > svg").find((svg) => svg.getClientRects().length);
}

// Stepping through the entries

// The position of the entry in which a variable gets its value or its gradient, or -1 if there is none.
function positionOf(phase, variable) {
  return entries.findIndex((entry) => entry.dataset.phase === phase && entry.dataset.variable === variable);
}

// Makes an entry the current one and scrolls to it, and shows the card of `box`, if one is given.
function goTo(wanted, box = null) {
  document.body.classList.remove("overview");
  highlight(wanted, box);
  scrollToEntry();
  scrollToCurrentBox();
}

function highlight(wanted, box) {
  position = clamp(wanted, 0, entries.length - 1);
  const { phase, variable } = entries[position].dataset;
  document.body.dataset.phase = phase;
  entries.forEach((entry, i) => {
    entry.classList.toggle("now", i === position);
    entry.classList.toggle("later", i > position);
  });
  updateBoxes(phase, variable);
  updateArrows(phase, variable);
  updateHeader();
  showCard(box);
  saveState();
}

// Highlights the current variable's boxes, and hides the numbers that have not been computed yet.
function updateBoxes(phase, variable) {
  for (const box of all(".box")) {
    const own = box.dataset.variable;
    const isGiven = "given" in box.dataset;
    const isCurrent = phase === "given" ? isGiven : own === variable && !(isGiven && phase === "forward");
    box.classList.toggle("now", isCurrent);
    box.classList.toggle("no-value", !isGiven && positionOf("forward", own) > position);
    box.classList.toggle("no-grad", positionOf("backward", own) > position);
  }
}

// Highlights the arrows that the current entry uses, and hides labels until the backward pass reaches them.
function updateArrows(phase, variable) {
  for (const arrow of all(".arrow, .label")) {
    const { source, target } = arrow.dataset;
    const reachedAt = source === NO_VARIABLE ? entries.length - 1 : positionOf("backward", source);
    const isWaiting = reachedAt > position;
    arrow.classList.toggle("now", (phase === "forward" ? target : source) === variable);
    arrow.classList.toggle("no-grad", isWaiting);
    // Between neurons the slopes are the weights, which are known from the start.
    arrow.classList.toggle("no-slope", isWaiting && !arrow.closest("[data-view=neurons]"));
  }
}

function updateHeader() {
  byId("status").textContent = entries[position].dataset.status;
  // A button that was really disabled would lose the focus.
  byId("first").ariaDisabled = byId("back").ariaDisabled = position === 0;
  byId("last").ariaDisabled = byId("next").ariaDisabled = position === entries.length - 1;
}

// How far below the top of the derivation's pane an element begins.
function offsetOf(item) {
  return item.getBoundingClientRect().top - article.getBoundingClientRect().top;
}

// Centres the current entry, or shows its start if it is too tall. scrollIntoView would scroll a notebook too.
function scrollToEntry() {
  const entry = entries[position];
  const margin = Math.max(0, (article.clientHeight - entry.offsetHeight) / 2);
  article.scrollTop = position === 0 ? 0 : article.scrollTop + offsetOf(entry) - margin;
}

function scrollToCurrentBox() {
  const current = all(".box.now", visiblePicture());
  const box = chosenBox ?? current.find((item) => !("given" in item.dataset)) ?? current[0];
  if (box) scrollToBox(box);
}

// Scrolls the pane as little as it takes. Firefox's scrollIntoView misplaces the parts of an SVG.
function scrollToBox(box) {
  const inner = box.getBoundingClientRect();
  const outer = pane.getBoundingClientRect();
  const distance = (start, end, size) => Math.min(start - SCROLL_MARGIN, Math.max(0, end + SCROLL_MARGIN - size));
  pane.scrollBy(
    distance(inner.left - outer.left, inner.right - outer.left, pane.clientWidth),
    distance(inner.top - outer.top, inner.bottom - outer.top, pane.clientHeight),
  );
}

// Shows a box's numbers, in the half of the pane that the box is not in. With null, closes the card.
function showCard(box) {
  const numbers = box?.querySelector(".card");
  chosenBox = box;
  card.hidden = !numbers;
  if (!numbers) return;
  card.replaceChildren(numbers.cloneNode(true));
  card.firstChild.removeAttribute("display");
  const inner = box.getBoundingClientRect();
  const outer = pane.getBoundingClientRect();
  card.className = inner.top + inner.bottom > outer.top + outer.bottom ? "high" : "low";
}

// Goes to the entry for a box's value, or during the backward pass to that for its gradient, if it has one.
function chooseBox(box) {
  const phases = document.body.dataset.phase === "backward" ? ["backward", "forward"] : ["forward"];
  goTo(Math.max(...phases.map((phase) => positionOf(phase, box.dataset.variable))), box);
}

// The menus

// Makes the page agree with the menus, and with the size of the window. What the reader is looking at stays in place.
function refresh() {
  if (!pane.offsetWidth) return; // a notebook hides the cells that are out of view
  const isInView = (entry) => offsetOf(entry) + entry.offsetHeight > 0 && offsetOf(entry) < article.clientHeight;
  const anchor = [entries[position], ...entries].find(isInView) ?? entries[position];
  const [offset, height] = [offsetOf(anchor), anchor.offsetHeight];
  const { scrollLeft, scrollTop } = pane;
  const wasAtTop = article.scrollTop === 0;

  showTimeStep();
  document.body.dataset.notation = notationSwitch.checked ? "indices" : "matrix";
  for (const item of all("[data-view]")) item.hidden = item.dataset.view !== viewMenu.value;
  fitWideTerms();
  zoom(fitRule ? fitRule() : scale, fitRule);
  highlight(position, visiblePicture().contains(chosenBox) ? chosenBox : null);

  pane.scrollTo(scrollLeft, scrollTop);
  // Of an entry that begins above the pane, the same share stays hidden.
  const wanted = offset < 0 && height ? (offset * anchor.offsetHeight) / height : offset;
  if (!wasAtTop) article.scrollTop += offsetOf(anchor) - wanted;
}

// Scans may differ in length, so each text shows the nearest time step that it has.
function showTimeStep() {
  const distance = (item) => Math.abs(item.dataset.step - stepMenu.value);
  for (const parent of new Set(all("[data-step]").map((item) => item.parentNode))) {
    const versions = all(":scope > [data-step]", parent);
    const nearest = versions.reduce((a, b) => (distance(b) < distance(a) ? b : a));
    for (const item of versions) item.style.display = item === nearest ? "block" : "none";
  }
}

// Shrinks each term that is wider than the page. One that would become too small to read is marked as cut off
// instead, and can be reached with Tab and scrolled with the arrow keys.
function fitWideTerms() {
  for (const term of all(".term[style]")) {
    term.removeAttribute("style");
    term.removeAttribute("tabindex");
    term.classList.remove("cut");
  }
  // Firefox lets a formula overflow its box by a few pixels, which does no harm unless the box ends the line.
  const room = (term) => term.closest(".equation").getBoundingClientRect().right - term.getBoundingClientRect().left;
  const isWide = (term) => term.scrollWidth > room(term) + OVERHANG;
  // Measure all before changing any, so that the page is laid out once.
  const wide = all(".term").filter(isWide);
  const shares = wide.map((term) => (0.97 * room(term)) / term.scrollWidth);
  wide.forEach((term, i) => term.style.setProperty("--shrink", Math.max(shares[i], LEAST_SHRINK)));
  for (const term of wide.filter(isWide)) {
    term.classList.add("cut");
    term.tabIndex = 0;
  }
}

// Paper cannot scroll, so the style sheet shrinks a wide term to fit it. For that it needs each term's width in em.
function measureForPrint() {
  for (const item of all(".moment.printed")) item.style.display = "block";
  const formulas = all(".term math");
  const widths = formulas.map((math) => math.getBoundingClientRect().width / parseFloat(getComputedStyle(math).fontSize));
  formulas.forEach((math, i) => math.style.setProperty("--ems", Math.max(widths[i], 1)));
  showTimeStep();
}

function shiftTimeStep(by) {
  stepMenu.selectedIndex = clamp(stepMenu.selectedIndex + by, 0, stepMenu.length - 1);
  refresh();
}

// Zooming

// The scale at which the whole picture fits the pane.
function wholeScale() {
  const { width, height } = visiblePicture().viewBox.baseVal;
  return Math.min((pane.offsetWidth - 2) / width, (pane.offsetHeight - 2) / height, MOST_FITTED_ZOOM);
}

// The scale that shows the whole picture if its text can then be read, and otherwise the least at which it can.
function readableScale() {
  const least = Number(visiblePicture().dataset.leastScale);
  const tolerance = pane.offsetWidth > 450 ? 0.8 : 1; // on a large screen, subscripts may be a little smaller
  return wholeScale() >= least * tolerance ? wholeScale() : least;
}

// Sets the scale and the fitRule, so that the point (x, y) of the pane stays where it is.
function zoom(wanted, rule = null, x = pane.clientWidth / 2, y = pane.clientHeight / 2) {
  const svg = visiblePicture();
  const before = svg.getBoundingClientRect();
  const outer = pane.getBoundingClientRect();
  scale = clamp(wanted, wholeScale(), MOST_ZOOM);
  fitRule = rule;
  svg.style.width = `${svg.viewBox.baseVal.width * scale}px`;
  svg.style.height = `${svg.viewBox.baseVal.height * scale}px`;
  const after = svg.getBoundingClientRect();
  const growth = after.width / before.width;
  pane.scrollBy(
    after.left + (outer.left + x - before.left) * growth - outer.left - x,
    after.top + (outer.top + y - before.top) * growth - outer.top - y,
  );
  markCutSides();
}

// Marks the sides on which the picture is cut off, so that a part of a number is not taken for the whole.
function markCutSides() {
  const { classList } = byId("pane");
  classList.toggle("more-left", pane.scrollLeft > 1);
  classList.toggle("more-right", pane.scrollLeft + pane.clientWidth < pane.scrollWidth - 1);
}

function zoomBy(factor) {
  zoom(scale * factor);
  scrollToCurrentBox();
}

// The browser's history. It is told not to restore the menus, so after Back or a reload they come from here.

function saveState() {
  if (isFramed) return;
  try {
    history.replaceState({ position, step: stepMenu.value, view: viewMenu.value, indices: notationSwitch.checked }, "");
  } catch {} // browsers limit how often this may be called
}

function restoreState() {
  if (history.state) {
    position = history.state.position;
    stepMenu.value = history.state.step;
    viewMenu.value = history.state.view;
    notationSwitch.checked = history.state.indices;
  }
  // The file may have been written anew since, with other options.
  if (viewMenu.selectedIndex < 0) viewMenu.selectedIndex = 0;
  if (stepMenu.selectedIndex < 0) stepMenu.selectedIndex = 0;
}

// Buttons and keys

const buttons = {
  first: () => goTo(0),
  back: () => goTo(position - 1),
  next: () => goTo(position + 1),
  last: () => goTo(entries.length - 1),
  in: () => zoomBy(ZOOM_STEP),
  out: () => zoomBy(1 / ZOOM_STEP),
  fit: () => zoom(wholeScale(), wholeScale),
};
const keys = {
  Home: buttons.first,
  ArrowLeft: buttons.back,
  ArrowRight: buttons.next,
  End: buttons.last,
  Escape: () => showCard(null),
  "+": buttons.in,
  "=": buttons.in,
  "-": buttons.out,
  0: buttons.fit,
};
if (stepMenu.length > 1) {
  keys.ArrowUp = () => shiftTimeStep(-1);
  keys.ArrowDown = () => shiftTimeStep(1);
}

// Whether the focused element needs this arrow key itself: the menu of pictures does, and so does whatever is cut off.
function needsKey(target, key) {
  if (!key.startsWith("Arrow")) return false;
  const isVertical = key === "ArrowUp" || key === "ArrowDown";
  if (target === viewMenu) return isVertical;
  const overflows = isVertical ? target.scrollHeight > target.clientHeight + 1 : target.scrollWidth > target.clientWidth;
  return overflows && target.matches("#picture, #card, article, .cut");
}

document.onkeydown = (event) => {
  const { key, target } = event;
  if (event.altKey || event.ctrlKey || event.metaKey || needsKey(target, key)) return;
  const pressesBox = target.matches(".box") && ["Enter", " "].includes(key);
  const action = pressesBox ? () => chooseBox(target) : keys[key];
  if (action) {
    event.preventDefault();
    action();
  }
};

for (const [id, action] of Object.entries(buttons)) byId(id).onclick = action;
stepMenu.onchange = notationSwitch.onchange = window.onresize = refresh;
window.onbeforeprint = measureForPrint;
viewMenu.onchange = () => {
  fitRule = readableScale;
  refresh();
  scrollToCurrentBox();
};

// The mouse. A click that ends a selection of text does nothing.

card.onclick = () => {
  if (getSelection().isCollapsed) showCard(null);
};
entries.forEach((entry, i) => {
  entry.tabIndex = -1; // takes the focus on a click, so that the arrow keys go on stepping
  entry.onclick = () => {
    if (!getSelection().isCollapsed) return;
    entry.focus({ preventScroll: true });
    goTo(i);
  };
});

let dragDistance = 0;
pane.onmousedown = (event) => {
  event.preventDefault(); // no selection, and no focus that would take the arrow keys
  window.focus(); // in a notebook, the keys now come to this page
  dragDistance = 0;
  let previous = event;
  window.onmousemove = (move) => {
    const dx = previous.clientX - move.clientX;
    const dy = previous.clientY - move.clientY;
    dragDistance += Math.abs(dx) + Math.abs(dy);
    pane.scrollBy(dx, dy);
    previous = move;
  };
  window.onmouseup = () => {
    window.onmousemove = null;
  };
};
pane.onclick = ({ target }) => {
  if (dragDistance >= DRAG_THRESHOLD) return;
  const box = target.closest(".box");
  if (box) {
    chooseBox(box);
  } else {
    showCard(null);
  }
};
pane.onscroll = markCutSides;
pane.onwheel = (event) => {
  if (!event.ctrlKey) return; // a pinch on a touchpad sets ctrlKey too
  event.preventDefault();
  const { left, top } = pane.getBoundingClientRect();
  const factor = Math.exp(-clamp(event.deltaY, -25, 25) / 100);
  zoom(scale * factor, null, event.clientX - left, event.clientY - top);
};
pane.addEventListener("focusin", ({ target }) => {
  if (target.matches(".box")) scrollToBox(target);
});

function start() {
  refresh();
  if (!pane.offsetWidth) return;
  scrollToEntry();
  scrollToCurrentBox();
}

document.body.classList.toggle("framed", isFramed);
document.body.classList.toggle("overview", isFramed); // a notebook shows every number until the reader takes a step
restoreState();
start();
Promise.allSettled([...document.fonts].map((font) => font.load())).then(start); // widths change with the fonts
