// Small SVG charts. A series is {name, colour, points: [[x, y], ...]}; a colour is a CSS class.

const MARGIN = { left: 42, right: 16, top: 16, bottom: 20 };
const ROWS_IN_A_CARD = 3; // more meters take the height of two cards

function ticks(low, high, whole) {
  if (high === low) high = low + 1;
  const rough = (high - low) / 3;
  const unit = 10 ** Math.floor(Math.log10(rough));
  const round = [1, 2, 5, 10].map((factor) => factor * unit).find((step) => step >= rough);
  const step = whole ? Math.max(1, round) : round;
  const first = Math.floor(low / step);
  return Array.from({ length: Math.ceil(high / step) - first + 1 }, (_, n) => (first + n) * step);
}

/** Options: share (0 to 100%), whole (counts), stacked (bars), labels (names for x = 0, 1...). */
function plot(series, width, height, options) {
  const { share, whole, stacked, labels, format } = options;
  const points = series.flatMap((one) => one.points);
  const xs = distinct(points.map(([x]) => x)).sort((a, b) => a - b);
  const totals = [...grouped(points, ([x]) => x).values()].map((at) => sum(at.map(([, y]) => y)));
  const ys = stacked ? totals : points.map(([, y]) => y);
  const [least, most] = [Math.min, Math.max].map((end) => ys.reduce((a, b) => end(a, b), 0));
  const levels = share ? [0, 0.5, 1] : ticks(least, most, whole);
  const pad = stacked ? 0.6 : labels || xs.length === 1 ? 0.3 : 0;
  const scale = (from, to, start, end) => (v) => start + ((v - from) / (to - from)) * (end - start);
  const x = scale(xs[0] - pad, xs.at(-1) + pad, MARGIN.left, width - MARGIN.right);
  const y = scale(levels[0], levels.at(-1), height - MARGIN.bottom, MARGIN.top);
  const sparse = (n) => (xs.length - 1 - n) % Math.ceil((xs.length * 62) / width) === 0;
  const marks = labels
    ? xs.filter((_, n) => sparse(n))
    : distinct([xs[0], ...ticks(xs[0], xs.at(-1), true)]).filter(
        (at) => at === xs[0] || (x(at) > x(xs[0]) + 24 && at <= xs.at(-1)),
      );

  function line({ colour, points }) {
    const path = points.map(([a, b]) => `${x(a).toFixed(1)},${y(b).toFixed(1)}`).join(" ");
    const floor = `${x(points.at(-1)[0])},${y(0)} ${x(points[0][0])},${y(0)}`;
    const dots = labels || points.length === 1 ? points : points.slice(-1);
    const named = labels?.length <= 6 && series.length === 1 ? points : [];
    return svg(
      "g",
      { class: colour },
      series.length === 1 && svg("polygon", { class: "area", points: `${path} ${floor}` }),
      svg("polyline", { class: "line", points: path }),
      dots.map(([a, b]) => svg("circle", { cx: x(a), cy: y(b), r: 3 })),
      named.map(([a, b]) => svg("text", { class: "value", x: x(a), y: y(b) - 7 }, format(b))),
    );
  }

  const heights = new Map();
  function bars({ colour, points }) {
    const thick = Math.min(28, 0.76 * (x(1) - x(0)));
    const pieces = points.map(([a, b]) => {
      const below = heights.get(a) ?? 0;
      heights.set(a, below + b);
      return `M${x(a) - thick / 2},${y(below)}h${thick}V${y(below + b)}h${-thick}z`;
    });
    return svg("path", { class: `${colour} bar`, d: pieces.join("") });
  }

  const cursor = svg("line", { class: "cursor", y1: MARGIN.top, y2: y(levels[0]) });
  const picture = svg(
    "svg",
    { width, height, role: "img", "aria-label": options.title, tabindex: 0, id: `chart-${options.title}` },
    levels.map((level) => [
      svg("line", { class: "grid", x1: MARGIN.left, x2: width - 8, y1: y(level), y2: y(level) }),
      svg("text", { class: "level", x: MARGIN.left - 6, y: y(level) + 3 }, format(level)),
    ]),
    marks.map((at) => svg("text", { x: x(at), y: height - 5 }, labels?.[at] ?? String(at))),
    series.map(stacked ? bars : line),
    cursor,
  );
  const nearest = ({ offsetX }) =>
    xs.reduce((best, at) => (Math.abs(x(at) - offsetX) < Math.abs(x(best) - offsetX) ? at : best));
  let pointed = xs.at(-1);
  const point = (at) => {
    for (const end of ["x1", "x2"]) cursor.setAttribute(end, x((pointed = at)));
    options.onPoint(at);
  };
  const move = onArrows((by) => point(xs[xs.indexOf(pointed) + by] ?? pointed));
  picture.onpointermove = (event) => point(nearest(event));
  picture.onclick = (event) => options.onPick?.(nearest(event));
  picture.onkeydown = (event) => (event.key === "Enter" ? options.onPick?.(pointed) : move(event));
  picture.addEventListener("focus", () => point(pointed));
  picture.addEventListener("blur", (picture.onpointerleave = () => options.onPoint(null)));
  return picture;
}

/** A titled chart that reads out the last values, or those under the pointer or the arrow keys. */
function chart(title, allSeries, options = {}) {
  const series = allSeries.filter((one) => one.points.length);
  if (!series.length) return null;
  const format = options.format ?? (options.share ? percent : figure);
  const [readout, frame] = [withProps(h("span.readout"), { ariaLive: "polite" }), h("div.plot")];
  const onPoint = (at) =>
    fill(
      readout,
      at !== null && h("span.quiet", options.labels?.[at] ?? `step ${at}`),
      series.map(({ name, colour, points }) => {
        const point = at === null ? points.at(-1) : points.find(([x]) => x === at);
        if (options.stacked && at === null) return h(`span.${colour}.key`, name);
        return point && h(`b.${colour}`, format(point[1]));
      }),
    );
  onPoint(null);
  const card = h("figure.panel", h(options.longTitle ? "figcaption.long" : "figcaption", h("span", title), readout), frame);
  card.draw = () => {
    const all = { ...options, title, format, onPoint };
    fill(frame, plot(series, frame.clientWidth, frame.clientHeight, all));
  };
  return card;
}

/** Rows of [name, [{colour, share, text}, ...]]. */
function meters(title, rows) {
  if (!rows.length) return null;
  const meter = ({ colour, share, text }) => {
    const filled = h("i");
    filled.style.width = percent(Math.min(Math.max(share, 0), 1));
    return h(`div.meter.${colour}`, h("span", filled), h("b", text));
  };
  const lines = rows.map(([name, parts]) => [h("span", name), h("div", parts.map(meter))]);
  const tall = rows.length > ROWS_IN_A_CARD;
  const caption = h("figcaption", h("span", title), tall && h("span.readout", h("span.quiet", `${rows.length} in all`)));
  return h(tall ? "figure.panel.tall" : "figure.panel", caption, h("div.meters", lines));
}
