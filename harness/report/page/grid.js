// The two views over all cases: image by size factor, and error by position.

const GRID_ROWS = 8;

function groupBy(items, key) {
  const groups = new Map();
  for (const item of items) {
    if (!groups.has(key(item))) groups.set(key(item), []);
    groups.get(key(item)).push(item);
  }
  return groups;
}

// Cases arrive worst first, so a cell's first case speaks for it, and rows are in order too.
function gridCell(result, cases, reveal) {
  if (!cases) return html("td", { class: "muted" }, "·");
  const [worst] = cases;
  const error = worst.compared ? worst.worst : undefined;
  const alike = cases.filter((item) => item.verdict === worst.verdict).length;
  const share = alike < cases.length ? `${alike} of ${cases.length}` : count(cases.length, "case");
  const remark = [worst.stage ?? (worst.verdict === "error" && "error"), cases.length > 1 && share];
  const attributes = {
    class: `cell ${worst.verdict} ${level(error, result.allowed.worst)}`,
    title: `${worst.name}: ${worst.verdict}`,
    click: () => reveal(worst.index),
  };
  const text = html("span", { class: "sign" }, worst.compared ? number(error) : "no figure");
  return html("td", {}, html("button", attributes, text, html("small", {}, remark.filter(Boolean).join(" · "))));
}

function gridSection(result, reveal) {
  if (!result.cases.some((item) => item.images.length)) return null;
  const factors = [...new Set(result.cases.map((item) => item.factor))].sort((a, b) => (a ?? Infinity) - (b ?? Infinity));
  const row = (cases) => {
    const cells = groupBy(cases, (item) => item.factor);
    const shown = cases.find((item) => item.thumbnails.length);
    const name = html("div", {}, shown && picture(shown.thumbnails[0], ""), cases[0].images.join(" + ") || "no image");
    return html("tr", {}, html("th", { scope: "row" }, name), factors.map((factor) => gridCell(result, cells.get(factor), reveal)));
  };
  const heads = factors.map((factor) => html("th", { scope: "col" }, factor === null ? "unscaled" : `×${factor}`));
  const body = html("tbody");
  const rows = [...groupBy(result.cases, (item) => JSON.stringify(item.images)).values()];
  const { button } = paged(body, rows, GRID_ROWS, row);
  const table = html("table", { class: "grid" }, html("thead", {}, html("tr", {}, html("td"), heads)), body);
  return html(
    "section",
    {},
    html("h2", {}, "Image by size factor ", html("small", {}, "worst error, in nats")),
    html("div", { class: "card" }, html("div", { class: "scroll" }, table), button, legend(result.allowed.worst)),
  );
}

function positionSection(result, reveal) {
  const { positions } = result;
  if (!positions.length) return null;
  const describe = (position) => [
    html("p", {}, html("b", {}, `Position ${position}`), `: error ${number(positions[position].error)}`),
    html("small", {}, `Click to open ${result.cases.find((item) => item.index === positions[position].case).name}`),
  ];
  const options = { height: 200, describe, choose: (position) => reveal(positions[position].case) };
  return html(
    "section",
    {},
    html("h2", {}, "Error by position ", html("small", {}, "over all cases")),
    html("div", { class: "card" }, positionChart(positions.map((item) => item.error), result.allowed.worst, options)),
  );
}
