"use strict";
// Stored text reaches the page only as text nodes, through `element`.

const { samples, marks } = JSON.parse(document.getElementById("data").textContent);
const byId = (id) => document.getElementById(id);
const form = byId("filters");
const field = (name) => form.elements[name];
const PAGE = 100;
let opened = null;
let pictures = {}; // Of that episode, by name.

function element(tag, properties, ...children) {
  const node = Object.assign(document.createElement(tag), properties);
  node.append(...children.flat().filter(Boolean));
  return node;
}

const number = (count) => count.toLocaleString("en");
const points = (entry) => (entry.reward === null ? "–" : String(+(100 * entry.reward).toFixed(1)));
const distinct = (values) => [...new Set(values)].sort();
const sample = () => samples.find((one) => one.name === field("source").value);
const option = (value, label = value) => element("option", { value }, label);

// Filters

// A code does not write level 0 of a user's own component.
for (const { entries } of samples) {
  const letters = distinct(entries.flatMap((entry) => entry.levels.map((level) => level[0])));
  for (const { levels } of entries.filter((entry) => entry.levels.length)) {
    levels.push(...letters.filter((letter) => !levels.some((level) => level[0] === letter)).map((letter) => `${letter}0`));
  }
}

function offerChoices() {
  const { entries, read, scope } = sample();
  const group = (label, kind, values) =>
    element("optgroup", { label }, distinct(values).map((value) => option(`${kind}:${value}`, value)));
  const offer = (name, options) => field(name).replaceChildren(option("", "any"), ...options);
  offer("harness", [
    group("Settings", "setting", entries.map((entry) => entry.setting)),
    group("Levels", "level", entries.flatMap((entry) => entry.levels)),
    group("Harnesses", "name", entries.map((entry) => entry.harness)),
  ]);
  for (const name of ["status", "category"]) {
    offer(name, distinct(entries.map((entry) => entry[name])).map((value) => option(value)));
  }
  offer("mark", Object.entries(marks).map(([mark, label]) => option(mark, label)));
  const stored = `${number(read)} episodes${scope && ` ${scope}`}`;
  byId("sample").textContent =
    entries.length === read
      ? `The page holds all ${stored}.`
      : `The page holds a sample of ${number(entries.length)} of the ${stored}, spread evenly over harnesses and outcomes, so rare ones are over-represented.`;
}

function setFilters({ source, ...wanted }) {
  if (samples.some((one) => one.name === source)) field("source").value = source;
  else if (source) wanted = { task: `no episodes of ${source} are stored` };
  offerChoices();
  for (const input of form.elements) {
    if (input.name === "source") continue;
    const value = wanted[input.name] ?? "";
    input.value = value;
    if (input.value !== value) input.append(option(value, value.replace(/^\w+:/, ""))); // None was sampled.
    input.value = value;
  }
  showList();
}

function matching() {
  const want = Object.fromEntries(new FormData(form));
  const [, kind, value] = want.harness.match(/^(\w+):(.*)$/s) ?? [];
  const tests = {
    harness: (entry) =>
      kind === "level"
        ? value.split(" ").every((level) => entry.levels.includes(level))
        : value === (kind === "name" ? entry.harness : entry.setting),
    status: (entry) => entry.status === want.status,
    category: (entry) => entry.category === want.category,
    mark: (entry) => entry.marks.includes(want.mark),
    task: (entry) => (isWholeTask ? entry.task === want.task : entry.task.toLowerCase().includes(want.task.toLowerCase())),
    least: (entry) => +points(entry) >= +want.least,
    most: (entry) => +points(entry) <= +want.most,
  };
  const isWholeTask = sample().entries.some((entry) => entry.task === want.task);
  const active = Object.keys(tests).filter((name) => want[name] !== "");
  const sign = { low: 1, high: -1 }[want.order] ?? 0;
  const compare = (a, b) => (a > b) - (a < b);
  const byReward = (a, b) => sign && ((a.reward === null) - (b.reward === null) || sign * (a.reward - b.reward));
  return sample()
    .entries.filter((entry) => active.every((name) => tests[name](entry)))
    .sort((a, b) => byReward(a, b) || compare(a.task, b.task) || compare(a.harness, b.harness) || a.rollout - b.rollout);
}

function showList() {
  const entries = matching();
  byId("matches").textContent = `${number(entries.length)} shown.`;
  byId("list").replaceChildren();
  byId("episode").replaceChildren();
  opened = null;
  extendList(entries, 0);
  byId("list").firstChild?.click();
  byId("list").scrollTop = 0;
}

function extendList(entries, start) {
  for (const entry of entries.slice(start, start + PAGE)) {
    const score = element("span", { className: "chip" }, points(entry));
    if (entry.reward !== null) score.style.setProperty("--heat", Math.min(1, Math.max(0, entry.reward)));
    const about = element("small", {}, `${entry.harness} · ${entry.status}`);
    const button = element("button", { className: "entry" }, score, element("span", {}, entry.task, about));
    button.onclick = () => {
      byId("list").querySelector("[aria-current]")?.removeAttribute("aria-current");
      button.ariaCurrent = "true";
      open(entry);
    };
    byId("list").append(button);
  }
  if (entries.length > start + PAGE) {
    const more = element("button", { className: "more" }, "Show more");
    more.onclick = () => (more.remove(), extendList(entries, start + PAGE));
    byId("list").append(more);
  }
}

// One episode

async function open(entry) {
  opened = entry;
  const bytes = Uint8Array.from(atob(entry.packed), (character) => character.charCodeAt(0));
  const episode = await new Response(new Response(bytes).body.pipeThrough(new DecompressionStream("deflate"))).json();
  if (opened !== entry) return;
  const { calls, screens } = episode;
  pictures = episode.pictures;
  const leaves = [...calls.keys()].filter((index) => !calls.some((call) => call.parent === index));
  const describe = (leaf) => `${calls[leaf].dead ? "dead" : calls[leaf].role}, ${pathTo(calls, leaf).length} call(s)`;
  const branch = element("select", { id: "branch" }, leaves.map((leaf, n) => option(leaf, `${n + 1} of ${leaves.length}: ${describe(leaf)}`)));
  const view = element("select", { id: "view" }, option("messages"), option("tokens"));
  const body = element("div", { className: "transcript" });
  const draw = () => {
    const path = calls.length ? pathTo(calls, +branch.value).map((index) => calls[index]) : [];
    const show = view.value === "tokens" ? showTokens : showCall;
    body.replaceChildren(...episode.messages.map((one) => showMessage(one)), ...path.flatMap((call) => show(call, entry)));
  };
  branch.onchange = view.onchange = draw;
  draw();
  const others = element("a", { href: "#episodes" }, "This task under other harnesses");
  others.dataset.show = JSON.stringify({ task: entry.task });
  const facts = [entry.harness, entry.status, `reward ${points(entry)}`, `step ${entry.step}`, `rollout ${entry.rollout}`];
  const extra = (title, text, open) => text && element("details", { open }, element("summary", {}, title), element("pre", {}, text));
  byId("episode").replaceChildren(
    element("div", {},
      element("h3", {}, entry.task),
      element("p", { className: "note" }, `${facts.join(" · ")}. `, entry.untrained && `Not trained: ${entry.untrained}. `, others),
      element("div", { className: "controls" },
        leaves.length > 1 && element("label", {}, "Branch ", branch),
        calls.length > 0 && calls.every((call) => call.tokens) && element("label", {}, "Show ", view)),
      extra("Error", episode.error, true),
      screens.length > 0 && element("div", { className: "screens" }, screens.map((one, n) => showImage(one, `${n + 1}. ${one.action}`))),
      body, extra("Grader's output", episode.grader), extra("Changed files", episode.files)),
  );
  byId("episode").scrollTop = 0;
}

function pathTo(calls, index) {
  const path = [];
  for (; index !== null; index = calls[index].parent) path.unshift(index);
  return path;
}

const isTrained = (call, entry) => call.weight > 0 && !entry.untrained;

function showCall(call, entry) {
  const tools = call.tools.map(([name, text]) => element("pre", {}, element("b", {}, name), " ", text));
  const notes = [
    call.role !== "main" && call.role,
    call.dead && "dead",
    call.truncated && "cut off",
    call.sampled !== null && `${number(call.sampled)} tokens ${isTrained(call, entry) ? "trained" : "sampled"}`,
    isTrained(call, entry) && call.weight !== 1 && `weight ${call.weight}`,
  ];
  return [
    ...(tools.length ? [element("details", {}, element("summary", {}, `Tools offered: ${tools.length}`), tools)] : []),
    ...call.messages.map((one) => showMessage(one)),
    showMessage(call.reply, isTrained(call, entry) ? "trained" : "sampled", notes.filter(Boolean)),
  ];
}

function showMessage({ role, text, thought, calls, images = [] }, kind = "", notes = []) {
  return element("div", { className: `message ${kind}` },
    element("p", { className: "label" }, [role, ...notes].join(" · ")),
    thought && element("pre", { className: "thought" }, thought),
    text && element("pre", { className: role === "tool" ? "" : "prose" }, text),
    images.map((image) => showImage(image)),
    calls.map(([name, given]) => element("pre", {}, element("b", {}, name), " ", given)));
}

function showImage({ name, width, height, point }, caption = "") {
  const alt = `An image of ${width} × ${height} pixels`;
  if (!pictures[name]) return element("p", { className: "note" }, `${caption} [${alt} is left out]`);
  const ring = point && element("i", { className: "point" });
  if (ring) Object.assign(ring.style, { left: `${(100 * point[0]) / width}%`, top: `${(100 * point[1]) / height}%` });
  const picture = element("div", {}, element("img", { src: pictures[name], alt }), ring);
  return element("figure", { className: "picture" }, picture, caption && element("figcaption", {}, caption));
}

function showTokens(call, entry) {
  const { context, pieces, percents } = call.tokens;
  const className = isTrained(call, entry) ? "trained" : "sampled";
  const token = (piece, index) => element("mark", { className, title: `${className}, drawn with ${percents[index]}%` }, piece);
  const rest = call.sampled > pieces.length && `[the report leaves out ${number(call.sampled - pieces.length)} tokens]`;
  return [element("pre", { className: "tokens" }, context, pieces.map(token), rest)];
}

// Controls

byId("x")?.addEventListener("change", ({ target }) => (byId("training").dataset.x = target.value));
byId("evaluation")?.addEventListener("change", ({ target }) => {
  document.querySelectorAll(".evaluation").forEach((panel, index) => (panel.hidden = index !== target.selectedIndex));
});
if (form) {
  field("source").append(...samples.map(({ name }) => option(name)));
  form.onsubmit = (event) => event.preventDefault();
  form.oninput = ({ target }) => (target.name === "source" ? setFilters(Object.fromEntries(new FormData(form))) : showList());
  document.addEventListener("click", ({ target }) => {
    const link = target.closest("[data-show]");
    if (link) setFilters(JSON.parse(link.dataset.show));
  });
  setFilters({ source: samples.find(({ name }) => name === byId("evaluation")?.value)?.name });
}
