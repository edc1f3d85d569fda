// Bars of error on a log scale, under a dashed line for what is allowed.

const MARGIN = { left: 44, right: 8, top: 22, bottom: 22 };
const MOST_DECADES = 14;
const POINTER_LINE = 14;

const sizeOf = (error) => error ?? Infinity;
const largest = (errors) => errors.reduce((best, error, index) => (sizeOf(error) > sizeOf(errors[best]) ? index : best), 0);

function decades(bars) {
  const positive = (values) => values.filter((value) => value > 0).map(Math.log10).sort((a, b) => a - b);
  const all = positive(bars.flatMap((bar) => [bar.error, bar.limit]));
  if (!all.length) return [-6, 0];
  // A bar that is not finite reaches the top, which must then be well clear of all the others.
  const high = Math.floor(all.at(-1)) + (bars.some((bar) => bar.error === null) ? 3 : 1);
  // Tiny errors may fall off the bottom of the scale, but the allowance may not.
  const floor = Math.min(high - MOST_DECADES, Math.floor(positive(bars.map((bar) => bar.limit))[0] ?? high) - 1);
  return [Math.max(Math.ceil(all[0]) - 2, floor), high];
}

function drawBars(bars, { width, height, pointers = [], describe, choose, caption }) {
  const [low, high] = decades(bars);
  const bottom = height - MARGIN.bottom;
  const ceiling = MARGIN.top + POINTER_LINE * Math.max(0, pointers.length - 1);
  const step = (width - MARGIN.left - MARGIN.right) / bars.length;
  const x = (index) => MARGIN.left + index * step;
  const yOfPower = (power) => bottom - (Math.max(0, power - low) / (high - low)) * (bottom - ceiling);
  const y = (value) => yOfPower(value === null ? high : value > 0 ? Math.log10(value) : low);
  const marks = [];

  for (let power = high; power >= low; power -= Math.ceil((high - low) / (height / 36))) {
    const at = yOfPower(power);
    marks.push(svg("line", { class: "rule", x1: MARGIN.left, x2: x(bars.length), y1: at, y2: at }));
    marks.push(svg("text", { x: MARGIN.left - 6, y: at + 4, "text-anchor": "end" }, number(Number(`1e${power}`))));
  }

  const thickness = Math.max(1, Math.min(step * 0.72, 22));
  const paths = { within: "", over: "" };
  let limit = "";
  // Bars that are labelled by their own number get round labels.
  const round = [1, 10, 100, 1e3, 1e4].flatMap((power) => [power, 2 * power, 5 * power]);
  const every = bars.at(-1).label === String(bars.length - 1) ? (round.find((n) => n * step >= 48) ?? 1) : 1;
  let freeFrom = 0;
  let signFreeFrom = 0;
  bars.forEach((bar, index) => {
    const middle = x(index + 0.5);
    const top = Math.min(y(bar.error), bottom - 1);
    const column = (from, to) => `M${middle - thickness / 2} ${from}V${to}h${thickness}V${from}z`;
    paths.within += column(bottom, top);
    if (isOver(bar.error, bar.limit)) {
      // Only the excess is marked, but never so thinly that it could be missed.
      paths.over += column(Math.max(y(bar.limit ?? 0), top + 3), top);
    }
    if (bar.error === null && !pointers.some((pointer) => pointer.index === index) && middle >= signFreeFrom) {
      signFreeFrom = middle + 14;
      marks.push(svg("text", { class: "pointer", x: middle, y: top - 4, "text-anchor": "middle" }, "∞"));
    }
    if (bar.limit != null) limit += `${limit ? "L" : "M"}${x(index)} ${y(bar.limit)}H${x(index + 1)}`;
    const half = bar.label.length * 3.2;
    if (index % every === 0 && middle - half >= freeFrom && middle + half <= width) {
      marks.push(svg("text", { x: middle, y: height - 6, "text-anchor": "middle" }, bar.label));
      freeFrom = middle + Math.max(half, 8) + 20;
    }
  });
  for (const [kind, d] of Object.entries(paths)) if (d) marks.push(svg("path", { class: kind, d }));
  if (limit) marks.push(svg("path", { class: "limit", d: limit }));

  pointers.forEach(({ index, name }, line) => {
    const text = `${name}: ${bars[index].label}`;
    const half = text.length * 3.6;
    const at = x(index + 0.5);
    const base = MARGIN.top - 10 + POINTER_LINE * line;
    marks.push(svg("line", { class: "limit", x1: at, x2: at, y1: base + 4, y2: y(bars[index].error) }));
    marks.push(svg("text", { class: "pointer", x: Math.max(half, Math.min(at, width - half)), y: base, "text-anchor": "middle" }, text));
  });

  const cursor = svg("rect", { class: "cursor", y: ceiling, height: bottom - ceiling, width: 0 });
  const under = (event) => {
    const offset = event.clientX - event.currentTarget.getBoundingClientRect().left - MARGIN.left;
    const at = (pixels) => Math.max(0, Math.min(bars.length - 1, Math.floor(pixels / step)));
    if (step >= 2) return at(offset);
    // Of bars that are too thin to tell apart, the tallest is the one that can be seen.
    const near = bars.slice(at(offset - 2), at(offset + 2) + 1);
    return at(offset - 2) + largest(near.map((bar) => bar.error));
  };
  const pointermove = (event) => {
    const index = under(event);
    fill(cursor, { x: x(index), width: Math.max(step, 2) }, []);
    showTip(cursor.getBoundingClientRect(), ...describe(index));
  };
  const pointerleave = () => {
    cursor.setAttribute("width", 0);
    restoreTip();
  };
  const click = (event) => (choose ? choose(under(event)) : pointermove(event));
  return svg("svg", { height, role: "img", "aria-label": caption, pointermove, pointerleave, click }, cursor, marks);
}

// Each bar has `error`, `limit` and `label`. The chart is drawn at its real width, so that text keeps its size.
function chart(bars, options) {
  const plot = html("div");
  plot.style.height = `${options.height}px`;
  new ResizeObserver(([{ contentRect }]) => {
    if (contentRect.width) plot.replaceChildren(drawBars(bars, { ...options, width: contentRect.width }));
  }).observe(plot);
  return html("figure", { class: "chart" }, plot, html("figcaption", {}, options.caption));
}

function positionChart(errors, allowed, options) {
  const bars = errors.map((error, position) => ({ error, limit: allowed, label: String(position) }));
  const limit = allowed == null ? "" : ` Dashed: the ${number(allowed)} allowed.`;
  const index = largest(errors);
  const pointers = isOver(errors[index], allowed) && errors[index] !== null ? [{ index, name: "worst position" }] : [];
  return chart(bars, { ...options, pointers, caption: `Worst error at each position, in nats.${limit}` });
}

function spanChart({ spans, allowed }) {
  const bars = spans.map(({ error, start }) => ({ error, limit: allowed.mean, label: String(start) }));
  const describe = (index) => [html("p", {}, html("b", {}, `From position ${bars[index].label}`), `: ${number(bars[index].error)}`)];
  const caption = "Mean error of all rollouts by position, in nats. Dashed: what is allowed over all positions.";
  return chart(bars, { height: 190, describe, caption });
}

function layerChart({ points, pointers }) {
  const bars = points.map(({ error, threshold, label }) => ({ error, limit: threshold, label }));
  const describe = (index) => [
    html("b", {}, bars[index].label),
    html("p", {}, `Relative error ${number(bars[index].error)}, threshold ${number(bars[index].limit)}`),
  ];
  const caption = "Relative error of the activations, from input to output. Dashed: the most that rounding explains.";
  return chart(bars, { height: 190, pointers, describe, caption });
}
