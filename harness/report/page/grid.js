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

const factorName = (factor) => (factor === null ? "unscaled" : `size ${factor}`);

// Cases arrive worst first, so rows are in order too, and a cell's first case has its worst verdict.
function gridCell(result, cases) {
  if (!cases) return html("td", { class: "muted absent" }, "·");
  const size = (item) => (item.compared ? (item.worst ?? Infinity) : -1);
  const worst = cases.filter((item) => item.verdict === cases[0].verdict).reduce((a, b) => (size(b) > size(a) ? b : a));
  const error = worst.compared ? worst.worst : undefined;
  const alike = cases.filter((item) => item.verdict === worst.verdict).length;
  const share = alike < cases.length ? `${alike} of ${cases.length}` : count(cases.length, "case");
  const remark = [worst.stage ? `at ${worst.stage}` : worst.verdict === "error" && "error", cases.length > 1 && share];
  const attributes = {
    class: `cell ${worst.verdict} ${level(error, result.allowed.worst)}`,
    title: `${worst.name}: ${worst.verdict}`,
    click: () => go(address(result, worst.index)),
  };
  const text = html("span", { class: "sign" }, worst.compared ? number(error) : "no figure");
  return html("td", { "data-factor": factorName(worst.factor) }, html("button", attributes, text, html("small", {}, remark.filter(Boolean).join(" · "))));
}

function gridSection(result) {
  if (!result.cases.some((item) => item.images.length)) return null;
  const factors = [...new Set(result.cases.map((item) => item.factor))].sort((a, b) => (a ?? Infinity) - (b ?? Infinity));
  const row = (cases) => {
    const cells = groupBy(cases, (item) => item.factor);
    const shown = cases.find((item) => item.thumbnails.length);
    const name = html("div", {}, shown && picture(shown.thumbnails[0], ""), cases[0].images.join(" + ") || "no image");
    return html("tr", {}, html("th", { scope: "row" }, name), factors.map((factor) => gridCell(result, cells.get(factor))));
  };
  const heads = factors.map((factor) => html("th", { scope: "col" }, factorName(factor)));
  const body = html("tbody");
  const rows = [...groupBy(result.cases, (item) => JSON.stringify(item.images)).values()];
  const { button } = paged(body, rows, GRID_ROWS, row);
  const table = html("table", { class: "grid" }, html("thead", {}, html("tr", {}, html("td"), heads)), body);
  return html(
    "section",
    {},
    html("h2", {}, "Image by size factor ", html("small", {}, ["worst error", unitOf(result)].filter(Boolean).join(", in "))),
    html("div", { class: "card" }, html("div", { class: "scroll" }, table), button, legend(result)),
  );
}

function positionSection(result) {
  const { positions } = result;
  if (!positions.length) return null;
  const describe = (position) => [
    html("p", {}, html("b", {}, `Position ${position}`), `: error ${number(positions[position].error)}`),
    html("small", {}, `Click to open ${result.cases.find((item) => item.index === positions[position].case).name}`),
  ];
  const options = { height: 200, describe, choose: (position) => go(address(result, positions[position].case, position)) };
  return html(
    "section",
    {},
    html("h2", {}, "Error by position ", html("small", {}, "over all cases")),
    html("div", { class: "card" }, positionChart(positions.map((item) => item.error), result.allowed.worst, options)),
  );
}
