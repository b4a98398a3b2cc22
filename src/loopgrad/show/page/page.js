"use strict";
const all = (selector, root = document) => [...root.querySelectorAll(selector)];
const byId = (id) => document.getElementById(id);
const entries = all(".entry");
let position = 0;

// Where in the sequence a variable gets its value, or its gradient. -1: it has no such turn.
const turn = (phase, variable) =>
  entries.findIndex((entry) => entry.dataset.phase === phase && entry.dataset.variable === variable);

function go(wanted) {
  position = Math.max(0, Math.min(entries.length - 1, wanted));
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
  byId("first").disabled = byId("back").disabled = position === 0;
  byId("last").disabled = byId("next").disabled = position === entries.length - 1;
  entries[position].scrollIntoView({ block: position ? "center" : "end" });
  all("[data-view]:not([hidden]) .box.now")[0]?.scrollIntoView({ block: "nearest", inline: "nearest" });
}

// Scans may differ in length, so each shows the nearest step that it has.
function showStep() {
  const wanted = Number(byId("step").value);
  const distance = (item) => Math.abs(item.dataset.step - wanted);
  for (const parent of new Set(all("[data-step]").map((item) => item.parentNode))) {
    const versions = all(":scope > [data-step]", parent);
    const nearest = versions.reduce((a, b) => (distance(b) < distance(a) ? b : a));
    for (const item of versions) item.style.display = item === nearest ? "block" : "none";
  }
}

function showView() {
  for (const view of all("[data-view]")) view.hidden = view.dataset.view !== byId("view").value;
  byId("picture").classList.toggle("full", byId("zoom").checked);
}

function shiftStep(by) {
  const select = byId("step");
  select.selectedIndex = Math.max(0, Math.min(select.length - 1, select.selectedIndex + by));
  showStep();
}

const moves = {
  first: () => go(0),
  back: () => go(position - 1),
  next: () => go(position + 1),
  last: () => go(entries.length - 1),
};
const keys = { Home: moves.first, ArrowLeft: moves.back, ArrowRight: moves.next, End: moves.last };
if (byId("step").length > 1) Object.assign(keys, { ArrowUp: () => shiftStep(-1), ArrowDown: () => shiftStep(1) });

for (const [id, move] of Object.entries(moves)) byId(id).onclick = move;
byId("step").onchange = showStep;
byId("view").onchange = byId("zoom").onchange = showView;
entries.forEach((entry, i) => (entry.onclick = () => getSelection().isCollapsed && go(i)));
for (const box of all(".box")) {
  const own = box.dataset.variable;
  box.onclick = () => go(turn(document.body.dataset.phase === "backward" ? "backward" : "forward", own));
}
document.onkeydown = (event) => {
  const picksPicture = event.target === byId("view") && ["ArrowUp", "ArrowDown"].includes(event.key);
  if (event.key in keys && !(event.altKey || event.ctrlKey || event.metaKey || picksPicture)) {
    event.preventDefault();
    keys[event.key]();
  }
};

// A picture that would shrink past reading starts at full size, and scrolls.
showView();
const picture = all("[data-view]:not([hidden]) svg")[0];
const room = byId("picture");
byId("zoom").checked =
  Math.min(room.clientWidth / picture.width.baseVal.value, room.clientHeight / picture.height.baseVal.value) < 0.6;
showView();
showStep();
go(0);
