"use strict";
const $ = (id) => document.getElementById(id);
const facts = JSON.parse($("facts").textContent);
const ops = facts.ops.map((op, number) => ({ ...op, number, why: [op.why_f32, op.why].filter(Boolean).join("; ") }));

// Strings become text nodes, so no name is ever read as markup.
function element(tag, properties, ...children) {
  const made = Object.assign(document.createElement(tag), properties);
  made.append(...children);
  return made;
}

function size(bytes) {
  const unit = Math.min(3, Math.floor(Math.log2(Math.max(bytes / 2, 1)) / 10));
  return `${(bytes / 1024 ** unit).toFixed(unit ? 1 : 0)} ${["B", "KiB", "MiB", "GiB"][unit]}`;
}

function duration(seconds) {
  if (seconds === undefined) return "";
  if (seconds >= 1) return `${seconds.toFixed(2)} s`;
  return seconds >= 1e-3 ? `${(seconds * 1e3).toFixed(2)} ms` : `${(seconds * 1e6).toFixed(1)} µs`;
}

function showSummary() {
  const verdict = facts.fits ? "Fits" : "Does not fit";
  $("title").textContent = `${verdict} ${facts.target}, with the policy ${facts.policy}${facts.traced ? " and traces" : ""}`;
  $("notes").append(...facts.notes.map((note) => element("li", {}, note)));
  const shares = Object.entries(facts.seconds_by_bound).slice(0, 3)
    .map(([bound, seconds]) => `${Math.round((100 * seconds) / facts.estimated_seconds)}% ${bound}`);
  const figures = [
    ["Estimated time", duration(facts.estimated_seconds), shares.join(", ")],
    ["L1 peak, a core", size(facts.l1_peak_bytes), `of ${size(facts.l1_limit_bytes)}`],
    ["DRAM", size(facts.dram_peak_bytes), `of ${size(facts.dram_capacity_bytes)}; a call moves ${size(facts.dram_bytes)} of activations`],
    ["Ops on the card", String(facts.device_ops), `${facts.host_ops} on the host, ${facts.round_trips} round trips`],
  ];
  if (facts.mesh[0] * facts.mesh[1] > 1) {
    figures.push(["Each chip sends", size(facts.collective_bytes), `in ${facts.collectives} collectives, on a mesh of ${facts.mesh.join("×")}`]);
  }
  const profile = facts.profile;
  if (profile) {
    const found = `${profile.matched_kernels} of ${profile.kernels} kernels, estimated at ${duration(profile.kernel_seconds)}`;
    figures.push(["Measured", duration(profile.measured_seconds), found]);
  }
  for (const [name, figure, remark] of figures) {
    $("figures").append(element("div", {}, element("dt", {}, name), element("dd", {}, figure, element("small", {}, remark))));
  }
  const row = (tag, cells) => cells.map((cell, n) => element(tag, { className: n ? "number" : "" }, cell));
  $("policies").append(element("tr", {}, ...row("th", ["Policy", "Estimated", "DRAM traffic", "L1 peak"])));
  for (const [name, each] of Object.entries(facts.policies)) {
    const cells = [name, duration(each.estimated_seconds), size(each.dram_bytes), size(each.l1_peak_bytes)];
    $("policies").append(element("tr", { className: name === facts.policy ? "selected" : "" }, ...row("td", cells)));
  }
}

// The map's own units: time runs from 0 to SIDE, and so do addresses, from the top of L1 down.
const SIDE = 1000, NARROWEST = SIDE / 1e5;
const map = $("map");
const x = (seconds) => (SIDE * seconds) / (facts.estimated_seconds || 1);
const y = (address) => SIDE * (1 - address / (facts.l1_capacity_bytes || 1));
const view = { x: [0, SIDE], y: [0, SIDE] };
const blocks = ops.map(() => []);

function shape(tag, attributes) {
  const made = document.createElementNS(map.namespaceURI, tag);
  for (const [name, value] of Object.entries(attributes)) made.setAttribute(name, value);
  return map.appendChild(made);
}

// Round values from low to high, at multiples of 1, 2 or 5 times a power of ten.
function ticks(low, high, count) {
  const power = 10 ** Math.floor(Math.log10((high - low) / count));
  const step = power * [1, 2, 5, 10].find((factor) => factor * power >= (high - low) / count);
  const first = Math.ceil(low / step), digits = Math.max(0, -Math.floor(Math.log10(step)));
  return Array.from({ length: Math.floor(high / step) - first + 1 }, (_, n) => ((first + n) * step).toFixed(digits));
}

function drawAxis(id, side, low, high, count, unit) {
  const labels = high > low ? ticks(low, high, count).filter((tick) => side === "bottom" || tick < high - (high - low) / 25) : [];
  $(id).replaceChildren(...labels.map((tick) => {
    const label = element("span", {}, `${tick} ${unit}`);
    label.style[side] = `${(100 * (tick - low)) / (high - low)}%`;
    return label;
  }));
}

function look(axis, start, length) {
  length = Math.min(Math.max(length, NARROWEST), SIDE);
  view[axis] = [Math.min(Math.max(start, 0), SIDE - length), length];
  const [[left, width], [top, height]] = [view.x, view.y];
  map.setAttribute("viewBox", `${left} ${top} ${width} ${height}`);
  const ms = (1e3 * facts.estimated_seconds) / SIDE, kib = facts.l1_capacity_bytes / 1024 / SIDE;
  drawAxis("times", "left", left * ms, (left + width) * ms, Math.max(2, map.clientWidth / 110), "ms");
  drawAxis("addresses", "bottom", (SIDE - top - height) * kib, (SIDE - top) * kib, 7, "KiB");
}

function zoom(axis, factor, around) {
  const [start, length] = view[axis], next = Math.min(Math.max(length * factor, NARROWEST), SIDE);
  look(axis, start + around * (length - next), next);
}

function describe(op, buffer) {
  const what = buffer ? `${buffer.kind}, ${size(buffer.bytes)} at ${buffer.address.toLocaleString("en")}` : `result in ${op.place}`;
  $("details").textContent = [`#${op.number} ${op.op}`, op.path, what, op.why].filter(Boolean).join("  ·  ");
}

function showMap() {
  shape("rect", { id: "band", y: 0, height: SIDE, width: 0 });
  if (facts.l1_limit_bytes < facts.l1_capacity_bytes) {
    const level = y(facts.l1_capacity_bytes - facts.l1_limit_bytes);
    shape("line", { id: "limit", x1: 0, x2: SIDE, y1: level, y2: level });
  }
  for (const buffer of facts.l1_buffers) {
    const top = y(buffer.address + buffer.bytes), width = x(buffer.end_seconds - buffer.start_seconds);
    const block = shape("rect", { class: buffer.kind, "data-op": buffer.op, x: x(buffer.start_seconds), y: top, width, height: y(buffer.address) - top });
    block.addEventListener("pointerenter", () => describe(ops[buffer.op], buffer));
    blocks[buffer.op].push(block);
  }
  map.addEventListener("wheel", (event) => {
    event.preventDefault();
    const box = map.getBoundingClientRect(), factor = 1.25 ** Math.sign(event.deltaY || event.deltaX);
    if (event.shiftKey) zoom("y", factor, (event.clientY - box.top) / box.height);
    else zoom("x", factor, (event.clientX - box.left) / box.width);
  }, { passive: false });
  let drag = null;
  map.addEventListener("pointerdown", (event) => {
    drag = { event, x: view.x[0], y: view.y[0], moved: false };
    map.setPointerCapture(event.pointerId);
  });
  map.addEventListener("pointermove", (event) => {
    if (!drag) return;
    const across = event.clientX - drag.event.clientX, down = event.clientY - drag.event.clientY;
    drag.moved ||= Math.hypot(across, down) > 3;
    look("x", drag.x - (across * view.x[1]) / map.clientWidth, view.x[1]);
    look("y", drag.y - (down * view.y[1]) / map.clientHeight, view.y[1]);
  });
  map.addEventListener("pointerup", () => {
    const number = drag && !drag.moved ? drag.event.target.dataset.op : undefined;
    drag = null;
    if (number !== undefined) reveal(select(ops[number]));
  });
  map.addEventListener("pointercancel", () => (drag = null));
  $("zoom-in").onclick = () => zoom("x", 0.5, 0.5);
  $("zoom-out").onclick = () => zoom("x", 2, 0.5);
  $("zoom-reset").onclick = () => ["x", "y"].forEach((axis) => look(axis, 0, SIDE));
  look("x", 0, SIDE);
}

const columns = [
  ["#", "number", String], ["Op", "op"], ["Path", "path"], ["Runs on", "runs_on"], ["Shape", "shape"], ["Result in", "place"],
  ["Estimated", "estimated_seconds", duration],
  ...(facts.profile ? [["Kernels", "kernel_seconds", duration], ["Measured", "measured_seconds", duration]] : []),
  ["Bound by", "bound"], ["DRAM traffic", "dram_bytes", size], ["L1", "l1_bytes", size], ["Why", "why"],
];
const spilled = new Set(facts.spills.map((spill) => spill.op));
const body = element("tbody", {});
const rows = [];
let selected = null;

function select(op) {
  for (const [each, isOn] of [[selected, false], [op, true]]) {
    if (each) for (const part of [rows[each.number], ...blocks[each.number]]) part.classList.toggle("selected", isOn);
  }
  $("band").setAttribute("x", x(op.start_seconds));
  $("band").setAttribute("width", x(op.estimated_seconds));
  describe(op);
  return (selected = op);
}

function reveal(op) {
  if (rows[op.number].hidden) {
    [$("filter").value, $("show").value] = ["", "all"];
    filter();
  }
  $("scroller").scrollTop = rows[op.number].offsetTop - $("scroller").clientHeight / 2;
}

function filter() {
  const wanted = $("filter").value.toLowerCase(), show = $("show").value;
  for (const op of ops) {
    const isShown = show === "all" || (show === "host" ? op.runs_on === "host" : spilled.has(op.number));
    rows[op.number].hidden = !isShown || ![op.op, op.path, op.place, op.why].join(" ").toLowerCase().includes(wanted);
  }
  $("count").textContent = `${rows.filter((row) => !row.hidden).length} of ${ops.length}`;
}

function sort(heading, key, isNumber) {
  const was = heading.getAttribute("aria-sort"), descending = was ? was === "ascending" : isNumber && key !== "number";
  for (const other of heading.parentNode.children) other.removeAttribute("aria-sort");
  heading.setAttribute("aria-sort", descending ? "descending" : "ascending");
  const value = (op) => (key === "shape" ? op.shape.reduce((a, b) => a * b, 1) : op[key] ?? -1);
  const collator = new Intl.Collator("en", { numeric: true });
  const compare = (a, b) => (typeof a === "number" ? a - b : collator.compare(a, b));
  for (const op of [...ops].sort((a, b) => (descending ? -1 : 1) * compare(value(a), value(b)))) body.append(rows[op.number]);
}

function showTable() {
  const headings = columns.map(([name, key, format]) => {
    const heading = element("th", { className: format ? "number" : "" }, element("button", {}, name));
    heading.onclick = () => sort(heading, key, Boolean(format));
    return heading;
  });
  for (const op of ops) {
    const text = (key, format) => (format ? format(op[key]) : key === "shape" ? `${op.shape.join("×")} ${op.format}` : op[key]);
    const row = element("tr", { tabIndex: 0 }, ...columns.map(([, key, format]) => element("td", { className: format ? "number" : "" }, text(key, format))));
    row.onclick = () => {
      const width = Math.min(view.x[1], Math.max(8 * x(op.estimated_seconds), (40 * SIDE) / ops.length));
      look("x", x(select(op).start_seconds + op.estimated_seconds / 2) - width / 2, width);
    };
    row.onkeydown = (event) => event.key === "Enter" && row.click();
    rows.push(body.appendChild(row));
  }
  $("ops").append(element("thead", {}, element("tr", {}, ...headings)), body);
  $("filter").oninput = $("show").onchange = filter;
  filter();
}

showSummary();
showMap();
showTable();
