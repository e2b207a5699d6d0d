"use strict";
// Draws the data that chart/mod.rs embeds. All plots of a connection share one time axis.

const data = JSON.parse(document.getElementById("data").textContent);
const byId = (id) => document.getElementById(id);
const theme = (name) => getComputedStyle(document.documentElement).getPropertyValue(`--${name}`);
const PSN_SPACE = 2 ** 24;
const wrapped = (psn) => ((psn % PSN_SPACE) + PSN_SPACE) % PSN_SPACE;

// In the order of summary::Event.
const [DATA, ACK, MARKED, RESENT, TRIMMED, NAK, RNR, CNP] = [0, 1, 2, 3, 4, 5, 6, 7];
const EVENTS = [
  { name: "packet", sign: "●", colour: "accent" },
  { name: "acknowledged", sign: "━", colour: "soft" },
  { name: "ECN mark", sign: "╹", colour: "warn" },
  { name: "retransmission", sign: "○", colour: "bad" },
  { name: "trimmed", sign: "□", colour: "warn" },
  { name: "NAK", sign: "×", colour: "ink" },
  { name: "RNR NAK", sign: "△", colour: "warn" },
  { name: "CNP", sign: "╻", colour: "bad" },
];
const MARGIN = { left: 72, right: 14, top: 12, bottom: 28 };

function element(tag, properties, ...children) {
  const made = Object.assign(document.createElement(tag), properties);
  made.append(...children);
  return made;
}

function sums(differences) {
  let sum = 0;
  return Float64Array.from(differences, (difference) => (sum += difference));
}

/** Round values between two bounds, at most about `count` of them. */
function ticks(low, high, count) {
  const rough = Math.max((high - low) / count, 1);
  const step = [1, 2, 5, 10].map((n) => n * 10 ** Math.floor(Math.log10(rough))).find((n) => n >= rough);
  const first = Math.ceil(low / step);
  return { step, values: Array.from({ length: Math.floor(high / step) - first + 1 }, (_, n) => (first + n) * step) };
}

function time(nanos, step, greatest = nanos) {
  const [size, unit] = [[1e9, "s"], [1e6, "ms"], [1e3, "µs"], [1, "ns"]].find(([n]) => Math.abs(greatest) >= n) ?? [1, "ns"];
  return `${(nanos / size).toFixed(Math.max(0, Math.ceil(Math.log10(size / step) - 1e-9)))} ${unit}`;
}

function tip(event, text) {
  const box = Object.assign(byId("tip"), { hidden: !text, textContent: text });
  box.style.left = `${Math.min(event.clientX + 14, innerWidth - box.offsetWidth - 8)}px`;
  box.style.top = `${event.clientY + 16}px`;
}

/** The span of time on show, which the address keeps so that a view can be shared. */
const view = {
  plots: [],
  show(from, to) {
    const [first, last] = this.whole;
    const span = Math.min(Math.max(to - from, 100), last - first);
    this.from = Math.min(Math.max(from, first), last - span);
    this.to = this.from + span;
    this.draw();
    clearTimeout(this.saving);
    const place = `#${byId("connections").selectedIndex},${Math.round(this.from)},${Math.round(this.to)}`;
    this.saving = setTimeout(() => history.replaceState(null, "", place), 300);
  },
  draw() {
    this.plots.forEach((plot) => plot.draw());
  },
};

class Plot {
  constructor({ space, sent, points }) {
    for (const [name, column] of Object.entries(points)) this[name] = sums(column);
    this.paths = sent.paths;
    this.rank = new Map(sent.paths.map((path, index) => [path.source_port, index]));
    this.canvas = element("canvas", { role: "img", ariaLabel: `${space}: PSN against time` });
    const route = `${sent.source} → ${sent.destination} qp 0x${sent.dest_qp.toString(16).padStart(6, "0")}`;
    const heading = element("h2", {}, space, element("span", {}, `PSN against time, ${route}`));
    this.card = element("section", { className: "card" }, heading, this.canvas, this.legend());
    if (this.paths.length > 1) this.card.append(...this.shares());
    this.listen();
  }

  /** Hues a golden angle apart, leaving out the reds that mean trouble. */
  colour(port) {
    const hue = 60 + ((200 + (this.rank.get(port) ?? 0) * 0.618034 * 280) % 280);
    return `oklch(var(--lightness) 0.15 ${hue.toFixed(0)})`;
  }

  legend() {
    const present = new Set(this.event);
    const entries = EVENTS.filter((_, index) => present.has(index)).map(({ name, sign, colour }) =>
      element("span", {}, element("b", { style: `color: var(--${colour})` }, sign), name));
    const hint = element("span", { className: "hint" }, "Drag to zoom, Shift-drag to pan, double-click to reset");
    return element("div", { className: "legend" }, ...entries, hint);
  }

  shares() {
    const most = Math.max(...this.paths.map((path) => path.share));
    const percent = (share) => `${(100 * share).toFixed(1)}%`;
    const bars = element("div", { className: "paths" });
    for (const { source_port: port, share, packets, ecn_marked: marked } of this.paths) {
      const text = `port ${port}: ${percent(share)}\n${packets} packets${marked ? `, ${marked} marked` : ""}`;
      const bar = element("i", { style: `height: ${(100 * share) / most}%; background: ${this.colour(port)}` });
      const choose = () => {
        this.chosen = this.chosen === port ? undefined : port;
        bars.classList.toggle("chosen", this.chosen !== undefined);
        this.paths.forEach((path, index) => (bars.children[index].ariaPressed = path.source_port === this.chosen));
        this.draw();
      };
      const events = { onclick: choose, onpointermove: (e) => tip(e, text), onpointerleave: (e) => tip(e, "") };
      bars.append(element("button", { ariaLabel: text, ...events }, bar));
    }
    const caption = `Share of each of ${this.paths.length} paths, at most ${percent(most)}`;
    return [bars, element("div", { className: "legend" }, caption, element("span", { className: "hint" }, "Click a path to see it alone"))];
  }

  listen() {
    const at = (event) => view.from + ((event.offsetX - MARGIN.left) / this.width) * (view.to - view.from);
    let anchor;
    this.canvas.onpointerdown = (event) => {
      anchor = at(event);
      this.canvas.setPointerCapture(event.pointerId);
    };
    this.canvas.onpointermove = (event) => {
      tip(event, anchor === undefined ? this.describe(event.offsetX, event.offsetY) : "");
      if (anchor === undefined) return;
      if (event.shiftKey) view.show(view.from + anchor - at(event), view.to + anchor - at(event));
      else this.draw([anchor, at(event)]);
    };
    this.canvas.onpointerup = (event) => {
      const [from, to] = [Math.min(anchor, at(event)), Math.max(anchor, at(event))];
      anchor = undefined;
      if (!event.shiftKey && this.x(to) - this.x(from) > 4) view.show(from, to);
      else this.draw();
    };
    this.canvas.onpointercancel = () => (anchor = undefined);
    this.canvas.onpointerleave = (event) => tip(event, "");
    this.canvas.ondblclick = () => view.show(...view.whole);
  }

  describe(x, y) {
    let [nearest, least] = [undefined, 12];
    for (const i of this.visible) {
      const distance = Math.hypot(this.x(this.nanos[i]) - x, (this.event[i] === CNP ? MARGIN.top : this.y(this.psn[i])) - y);
      if (distance <= least) [nearest, least] = [i, distance];
    }
    if (nearest === undefined) return "";
    const [event, port] = [this.event[nearest], this.port[nearest]];
    const what = EVENTS[event].name + (event === CNP ? "" : `, PSN ${wrapped(this.psn[nearest])}`);
    return `${what}\nframe ${this.frame[nearest]} at ${time(this.nanos[nearest], 1000)}${port ? `\nsource port ${port}` : ""}`;
  }

  /** Fits the scales to what lies within the view. */
  fit(height) {
    let [low, high] = [Infinity, -Infinity];
    this.visible = [];
    this.nanos.forEach((nanos, i) => {
      if (nanos < view.from || nanos > view.to) return;
      this.visible.push(i);
      if (this.event[i] !== CNP) [low, high] = [Math.min(low, this.psn[i]), Math.max(high, this.psn[i])];
    });
    if (low > high) [low, high] = [0, 0];
    const pad = Math.max((high - low) * 0.04, 1);
    [this.low, this.high] = [low - pad, high + pad];
    this.x = (nanos) => MARGIN.left + ((nanos - view.from) / (view.to - view.from)) * this.width;
    this.y = (psn) => MARGIN.top + ((this.high - psn) / (this.high - this.low)) * height;
  }

  draw(selection) {
    const { clientWidth, clientHeight } = this.canvas;
    Object.assign(this.canvas, { width: clientWidth * devicePixelRatio, height: clientHeight * devicePixelRatio });
    const pen = this.canvas.getContext("2d");
    pen.scale(devicePixelRatio, devicePixelRatio);
    const bottom = clientHeight - MARGIN.bottom;
    this.width = clientWidth - MARGIN.left - MARGIN.right;
    this.fit(bottom - MARGIN.top);
    this.drawAxes(pen, bottom);
    this.drawAcks(pen);
    const radius = Math.min(3.5, Math.max(1.5, 90 / Math.sqrt(this.visible.length)));
    const shown = this.visible.filter((i) => this.chosen === undefined || this.port[i] === this.chosen);
    this.drawPackets(pen, shown, radius);
    this.drawTrouble(pen, shown, radius + 1.8, bottom);
    if (selection) {
      Object.assign(pen, { fillStyle: theme("accent"), globalAlpha: 0.15 });
      pen.fillRect(this.x(selection[0]), MARGIN.top, this.x(selection[1]) - this.x(selection[0]), bottom - MARGIN.top);
    }
  }

  drawAxes(pen, bottom) {
    const [line, soft] = [theme("line"), theme("soft")];
    Object.assign(pen, { font: "11px system-ui, sans-serif", textAlign: "right", textBaseline: "middle" });
    const rule = (box, ...label) => {
      Object.assign(pen, { fillStyle: line }).fillRect(...box.map(Math.round));
      Object.assign(pen, { fillStyle: soft }).fillText(...label);
    };
    for (const psn of ticks(this.low, this.high, 8).values) {
      rule([MARGIN.left, this.y(psn), this.width, 1], wrapped(psn), MARGIN.left - 10, this.y(psn));
    }
    pen.textAlign = "center";
    const { step, values } = ticks(view.from, view.to, this.width / 90);
    for (const nanos of values) {
      rule([this.x(nanos), MARGIN.top, 1, bottom - MARGIN.top], time(nanos, step, view.to), this.x(nanos), bottom + 15);
    }
  }

  drawAcks(pen) {
    let acked;
    pen.beginPath();
    for (const i of this.visible.filter((i) => this.event[i] === ACK)) {
      if (acked !== undefined) pen.lineTo(this.x(this.nanos[i]), this.y(acked));
      acked = Math.max(acked ?? -Infinity, this.psn[i]);
      pen.lineTo(this.x(this.nanos[i]), this.y(acked));
    }
    Object.assign(pen, { strokeStyle: theme("soft"), lineWidth: 1.2 }).stroke();
  }

  drawPackets(pen, shown, radius) {
    const lightness = theme("lightness");
    const inks = new Map();
    let [lastX, lastY, lastPort] = [];
    for (const i of shown) {
      if (this.event[i] !== DATA && this.event[i] !== MARKED && this.event[i] !== RESENT) continue;
      const [x, y, port] = [this.x(this.nanos[i]), this.y(this.psn[i]), this.port[i]];
      // A dot that the last one covers costs time and shows nothing.
      if (Math.abs(x - lastX) + Math.abs(y - lastY) < 0.5) continue;
      if (!inks.has(port)) inks.set(port, this.colour(port).replace("var(--lightness)", lightness));
      if (port !== lastPort) pen.fillStyle = inks.get(port);
      [lastX, lastY, lastPort] = [x, y, port];
      pen.beginPath();
      pen.arc(x, y, radius, 0, 2 * Math.PI);
      pen.fill();
    }
  }

  drawTrouble(pen, shown, r, bottom) {
    const line = (x, y, ...rest) => {
      pen.moveTo(x, y);
      for (let n = 0; n < rest.length; n += 2) pen.lineTo(rest[n], rest[n + 1]);
    };
    const shapes = {
      [MARKED]: (x) => line(x, bottom, x, bottom - 7),
      [RESENT]: (x, y) => (pen.moveTo(x + r, y), pen.arc(x, y, r, 0, 2 * Math.PI)),
      [TRIMMED]: (x, y) => pen.rect(x - r, y - r, 2 * r, 2 * r),
      [NAK]: (x, y) => (line(x - r, y - r, x + r, y + r), line(x - r, y + r, x + r, y - r)),
      [RNR]: (x, y) => line(x - r, y + r, x, y - r, x + r, y + r, x - r, y + r),
      [CNP]: (x) => line(x, MARGIN.top, x, MARGIN.top + 7),
    };
    for (const [event, shape] of Object.entries(shapes)) {
      Object.assign(pen, { strokeStyle: theme(EVENTS[event].colour), lineWidth: 1.1 });
      let [lastX, lastY] = [];
      for (const i of shown.filter((i) => this.event[i] === Number(event))) {
        const [x, y] = [this.x(this.nanos[i]), this.y(this.psn[i])];
        if (Math.abs(x - lastX) + Math.abs(y - lastY) < 1) continue;
        [lastX, lastY] = [x, y];
        pen.beginPath();
        shape(x, y);
        pen.stroke();
      }
    }
  }
}

function showConnection(index, span) {
  const { rows, findings, plots } = data.connections[index];
  const items = findings.map((finding) => element("li", {}, finding));
  byId("findings").replaceChildren(...(items.length ? items : [element("li", { className: "clean" }, "Nothing.")]));
  byId("figures").replaceChildren(...rows.map(([label, cells]) =>
    element("tr", {}, element("th", {}, label), ...cells.map((cell) => element("td", {}, cell)))));
  view.plots = plots.map((plot) => new Plot(plot));
  const empty = element("section", { className: "card hint" }, "This connection has no PSN sequence to draw.");
  byId("plots").replaceChildren(...(plots.length ? view.plots.map((plot) => plot.card) : [empty]));
  if (!plots.length) return;
  const first = Math.min(...view.plots.map((plot) => plot.nanos[0]));
  const last = Math.max(...view.plots.map((plot) => plot.nanos.at(-1)));
  const pad = Math.max((last - first) * 0.015, 500);
  view.whole = [first - pad, last + pad];
  view.show(...(span ?? view.whole));
}

function start() {
  document.title = `${data.name} · veroce decode`;
  byId("name").textContent = data.name;
  byId("headline").textContent = data.headline;
  byId("capture-findings").append(...data.findings.map((finding) => element("li", {}, finding)));
  const [routine, trouble] = data.oneIn;
  byId("notes").textContent = [
    routine > 1 && `The charts show one ordinary packet in ${routine}; the figures count them all.`,
    trouble > 1 && `They show one retransmission, NAK or CNP in ${trouble}.`,
    data.omitted > 0 && `${data.omitted} more connections are left out: choose one with --qp.`,
  ].filter(Boolean).join(" ");
  const list = byId("connections");
  if (!data.connections.length) return [list, document.querySelector("main")].forEach((part) => part.remove());
  list.append(...data.connections.map(({ title }) => element("option", {}, title.replace("<>", "⇄").replace(">", "→").replace("  ", " · "))));
  list.onchange = () => showConnection(list.selectedIndex);
  const [index, from, to] = location.hash.slice(1).split(",").map(Number);
  list.selectedIndex = index in data.connections ? index : 0;
  showConnection(list.selectedIndex, to > from ? [from, to] : undefined);
  addEventListener("resize", () => view.draw());
  matchMedia("(prefers-color-scheme: dark)").onchange = () => view.draw();
}

start();
