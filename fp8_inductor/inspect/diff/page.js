"use strict";
// Every name from the model goes into a text node. Nothing here writes markup.
const data = JSON.parse(document.getElementById("data").textContent);
const SVG = "http://www.w3.org/2000/svg";
const HEIGHT = 32, ROW = 50, GAP = 12, LETTER = 6.7, LONGEST = 30, WHOLE = 24;
const byId = (id) => document.getElementById(id);
const state = { change: null, phase: "forward" };

function make(tag, attributes, ...children) {
  const drawn = ["svg", "g", "rect", "path", "text", "title"].includes(tag);
  const element = drawn ? document.createElementNS(SVG, tag) : document.createElement(tag);
  for (const [key, value] of Object.entries(attributes)) {
    if (key.startsWith("on")) element.addEventListener(key.slice(2), value);
    else element.setAttribute(key, value);
  }
  element.append(...children.filter(Boolean));
  return element;
}

const shortened = (text) => (text.length > LONGEST ? "\u2026" + text.slice(1 - LONGEST) : text);
const fileName = (source) => source?.split(/[\\/]/).at(-1);
const isFp8 = (change) => change.hunks.some((hunk) => hunk.rows.some((row) => row.after?.matmul?.fp8));
// A node keeps its name when another op takes its place, so the op is given where the name does not tell it.
const caption = ({ name, op }) => shortened(op && op !== "input" && !name.includes(op) ? `${name}: ${op}` : name);
const mean = (numbers) => numbers.reduce((a, b) => a + b, 0) / numbers.length;

// One side's nodes, inputs first. Of a large module, only the changes and their neighbours are drawn.
function nodesOf(hunk, side) {
  const lines = hunk.rows.flatMap((row) => [row.before, row.after].filter(Boolean).map((line) => [row, line]));
  const changed = new Set(lines.filter(([row]) => row.changed).map(([, line]) => line.name));
  const feeding = new Set(lines.filter(([row]) => row.changed).flatMap(([, line]) => Object.keys(line.inputs)));
  const near = (line) =>
    changed.has(line.name) || feeding.has(line.name) || Object.keys(line.inputs).some((name) => changed.has(name));
  const whole = !changed.size || hunk.rows.filter((row) => !row.changed).length <= WHOLE;
  const nodes = new Map();
  for (const row of hunk.rows.filter((row) => row[side] && (whole || near(row[side])))) {
    const kind = !row.changed ? "same" : row.before && row.after ? "changed" : row.after ? "added" : "removed";
    nodes.set(row[side].name, { line: row[side], kind, sources: [], users: [] });
  }
  for (const node of [...nodes.values()]) {
    for (const [name, type] of Object.entries(node.line.inputs)) {
      if (!nodes.has(name)) nodes.set(name, { line: { name, type }, kind: "outside", sources: [], users: [] });
      node.sources.push(nodes.get(name));
      nodes.get(name).users.push(node);
    }
  }
  const ordered = [...nodes.values()].filter((node) => !node.sources.length);
  for (const node of nodes.values()) node.waiting = node.sources.length;
  for (const node of ordered) ordered.push(...node.users.filter((user) => !--user.waiting));
  return ordered;
}

// Layers from top to bottom. An edge that passes a layer gets a place in it, so that it crosses no node.
function layOut(nodes) {
  for (const node of nodes) {
    node.layer = Math.max(-1, ...node.sources.map((source) => source.layer)) + 1;
    node.width = LETTER * Math.max(caption(node.line).length, 0.9 * shortened(node.line.type).length) + 14;
    node.links = [];
  }
  for (const node of [...nodes].reverse()) {
    if (node.users.length) node.layer = Math.min(...node.users.map((user) => user.layer)) - 1;
  }
  const places = [...nodes], edges = [];
  for (const source of nodes) {
    const trunk = [source];
    for (let layer = source.layer + 1; layer < Math.max(...source.users.map((user) => user.layer)); layer++) {
      trunk.push({ layer, width: 2, links: [] });
    }
    places.push(...trunk.slice(1));
    edges.push(...source.users.map((user) => [...trunk.slice(0, user.layer - source.layer), user]));
  }
  for (const edge of edges) {
    edge.slice(1).forEach((lower, i) => { lower.links.push(edge[i]); edge[i].links.push(lower); });
  }
  const layers = [];
  for (const place of places) (layers[place.layer] ??= []).push(Object.assign(place, { x: 0 }));
  for (let sweep = 0; sweep < 12; sweep++) {
    const step = sweep % 2 ? -1 : 1;
    for (const layer of step > 0 ? [...layers].reverse() : layers) {
      for (const place of layer ?? []) {
        const pulls = place.links.filter((other) => sweep > 7 || other.layer === place.layer + step);
        if (pulls.length) place.x = mean(pulls.map((other) => other.x));
      }
      if (layer) spread(layer);
    }
  }
  const left = Math.min(...places.map((place) => place.x - place.width / 2)) - 3;
  for (const place of places) Object.assign(place, { x: place.x - left, y: 3 + place.layer * ROW });
  return { edges, width: Math.max(...places.map((p) => p.x + p.width / 2)) + 3, height: layers.length * ROW };
}

// Moves a layer's places apart by as little as it can: neighbours that overlap move on as one block.
function spread(layer) {
  layer.sort((a, b) => a.x - b.x);
  const blocks = [];
  let offset = 0;
  for (const place of layer) {
    let block = { members: [[place, offset + place.width / 2]] };
    offset += place.width + GAP;
    for (;;) {
      block.shift = mean(block.members.map(([member, at]) => member.x - at));
      if (!blocks.length || blocks.at(-1).shift <= block.shift) break;
      block = { members: [...blocks.pop().members, ...block.members] };
    }
    blocks.push(block);
  }
  for (const block of blocks) for (const [place, at] of block.members) place.x = block.shift + at;
}

function curve(edge) {
  const bends = edge.slice(1).map((to, i) => {
    const middle = to.y - (ROW - HEIGHT) / 2;
    return `C${edge[i].x},${middle} ${to.x},${middle} ${to.x},${to.y}` + (to.line ? "" : `v${HEIGHT}`);
  });
  return `M${edge[0].x},${edge[0].y + HEIGHT}${bends.join("")}`;
}

function drawSide(hunk, side, heading) {
  const nodes = nodesOf(hunk, side);
  if (!nodes.length) return make("section", { "data-side": side }, make("h3", {}, heading), make("p", { class: "faint" }, "No nodes."));
  const { edges, width, height } = layOut(nodes);
  const paths = edges.map((edge) => make("path", { class: "edge", d: curve(edge) }));
  const boxes = nodes.map((node) => {
    const select = () => {
      document.querySelectorAll(".selected").forEach((element) => element.classList.remove("selected"));
      for (const element of [box, ...paths.filter((_, i) => edges[i].includes(node))]) element.classList.add("selected");
      showDetails(node);
    };
    const { name, type } = node.line;
    const box = make(
      "g",
      { class: `node ${node.kind}`, "data-name": name, transform: `translate(${node.x},${node.y})`, tabindex: 0,
        role: "button", onclick: select, onkeydown: (event) => event.key === "Enter" && select() },
      make("title", {}, node.line.text ?? name),
      make("rect", { x: -node.width / 2, width: node.width, height: HEIGHT, rx: 5 }),
      make("text", { y: type ? 13 : 20 }, caption(node.line)),
      make("text", { y: 26, class: /^e\dm\d/.test(type) ? "fp8" : "" }, shortened(type)),
    );
    return box;
  });
  const size = `width: 100%; max-width: ${width}px; min-width: ${0.7 * width}px`;
  const drawing = make("svg", { viewBox: `0 0 ${width} ${height}`, style: size }, ...paths, ...boxes);
  return make("section", { "data-side": side, style: `flex: ${width + 60} 1 0; min-width: min(35%, ${0.7 * width + 24}px)` }, make("h3", {}, heading), drawing);
}

function facts(pairs) {
  const known = Object.entries(pairs).filter(([, value]) => value);
  return make("dl", {}, ...known.flatMap(([key, value]) => [make("dt", {}, key), make("dd", {}, String(value))]));
}

function operandDetails(operand) {
  const kind = [operand.scale_source, `per ${operand.granularity}`, operand.pow2 && "power of 2", operand.guarded && "guarded"];
  return [
    make("h3", {}, `Operand: ${operand.name}`),
    facts({ format: operand.format, scale: kind.filter(Boolean).join(", "), producer: operand.producer, bound: operand.bound }),
    ...(operand.derivation.length
      ? [make("h3", {}, "Derivation of the bound"), make("ol", {}, ...operand.derivation.map((step) => make("li", {}, step)))]
      : []),
  ];
}

function showDetails({ line, kind }) {
  const [, format, shape] = /^(\w+)(\[.*\])$/.exec(line.type) ?? [];
  const status = { same: "unchanged", outside: "made elsewhere" }[kind] ?? kind;
  const parts = [make("h2", {}, line.name), facts({ status, op: line.op, shape, format, rule: line.rule, source: fileName(line.source) })];
  if (line.text) parts.push(make("pre", { class: "wrapped" }, line.text));
  const matmul = line.matmul;
  if (matmul) {
    const wanted = { input: "input", weight: "weight", gradient: "grad_output" }[line.rule.split(" ")[1]];
    const own = matmul.operands.filter((operand) => operand.name === wanted);
    parts.push(
      ...(own.length ? own : matmul.operands).flatMap(operandDetails),
      make("h3", {}, `Matmul: ${matmul.role}`),
      facts({
        "M, N, K": matmul.shape.join(", "), FP8: matmul.fp8 ? "yes" : "no", reason: matmul.reason, kernel: matmul.kernel,
        swizzle: matmul.swizzle, gain: matmul.estimated_gain && `${matmul.estimated_gain}x (an estimate)`,
      }),
    );
  }
  for (const source of line.code ?? []) parts.push(make("h3", {}, "Kernel"), make("pre", {}, source));
  byId("details").replaceChildren(...parts);
}

function showChange() {
  const change = state.change;
  const hunk = change.hunks.find((each) => each.phase === state.phase) ?? change.hunks[0];
  const tabs = change.hunks.map((each) =>
    make("button", { "aria-pressed": each === hunk, onclick: () => { state.phase = each.phase; showChange(); } }, each.phase));
  const keys = ["removed", "changed", "added"].map((kind) => make("span", { class: `key ${kind}` }, kind));
  const about = [
    change.modules.length > 1 && `${change.modules.length} alike; ${change.modules[0]} is drawn`,
    hunk.rules.length ? `Rules: ${hunk.rules.join(", ")}` : "Unchanged",
    ...change.left_alone.map((reason) => `Left alone: ${reason}`),
  ];
  byId("heading").replaceChildren(
    make("h2", {}, change.title),
    make("p", {}, about.filter(Boolean).join(". ") + "."),
    make("p", { class: "source", title: hunk.source }, hunk.source && `${fileName(hunk.source)}: ${hunk.statement}`),
    make("div", { class: "controls" }, ...tabs, ...keys),
  );
  byId("graphs").replaceChildren(drawSide(hunk, "before", data.sides[0]), drawSide(hunk, "after", data.sides[1]));
  byId("details").replaceChildren(make("p", { class: "faint" }, "Click a node for its shape, format, scale and bound."));
  listModules();
}

function outline(change) {
  const rows = change.hunks.flatMap((hunk) => hunk.rows).filter((row) => row.changed);
  const counts = `+${rows.filter((row) => row.after).length} \u2212${rows.filter((row) => row.before).length}`;
  const several = data.changes.some((other) => other.graph !== change.graph);
  const parts = [isFp8(change) && "FP8", several && `graph ${change.graph}`, change.stage !== "linears" && `pass ${change.stage}`, change.changed && counts];
  return [...parts, ...change.left_alone].filter(Boolean).join(" \u00b7 ");
}

function listModules() {
  const word = byId("search").value.trim().toLowerCase();
  const listed = data.changes.filter((change) =>
    (change.changed || change.left_alone.length || byId("everything").checked) &&
    [change.title, ...change.modules].some((name) => name.toLowerCase().includes(word)));
  byId("modules").replaceChildren(...listed.map((change) => make(
    "button",
    { onclick: () => { state.change = change; showChange(); }, ...(change === state.change && { "aria-current": true }) },
    change.title.replaceAll(/\.(?=[^.]*[a-z])/g, ".\u200b"),
    make("small", {}, outline(change)),
  )));
}

document.title = byId("title").textContent = `FP8 graph diff: ${data.title}`;
byId("summary").textContent = data.notes[0] ?? "";
byId("notes").append(...data.notes.slice(1).map((note) => make("p", {}, note)));
byId("search").oninput = byId("everything").onchange = listModules;
const changed = data.changes.filter((change) => change.changed);
state.change = changed.find(isFp8) ?? changed[0] ?? data.changes[0];
byId("everything").checked = !state.change?.changed;
if (state.change) showChange();
else byId("heading").append(make("h2", {}, "No changes."));
