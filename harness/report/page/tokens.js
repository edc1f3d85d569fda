// A case's tokens shaded by error, with both sides' logprobs on hover or focus.

const tokenText = (result, id) => result.tokens[id] ?? `<${id}>`;
const oneLine = (text) => text.replaceAll("\n", "\\n").replaceAll("\t", "\\t");

const TOP_ROWS = 8;
const OWN_ROWS = 5;

// The row that a position's error came from. Where a side gave no logprob for the token, one of those that
// it did give is the most that it can be, and the error is the least that the difference can be.
function decidingRow(sides, error) {
  if (error === undefined) return null;
  const rows = [];
  for (const id of new Set(sides.flatMap((side) => [...side.keys()]))) {
    const values = sides.map((side) => side.get(id));
    if (values.includes(null)) return { id };
    const lacking = values.indexOf(undefined);
    if (lacking < 0) rows.push({ id, gap: Math.abs(values[0] - values[1]) });
    else for (const bound of sides[lacking].values()) rows.push({ id, bound, gap: values[1 - lacking] - bound });
  }
  // Stored values are rounded, so of rows that fit about as well, one with both values is the likelier.
  const miss = (row) => Math.abs(row.gap - error) + ("bound" in row ? 1e-6 : 0);
  const closest = rows.sort((a, b) => miss(a) - miss(b))[0];
  return error && closest && miss(closest) < 0.01 * error + 2e-6 ? closest : null;
}

function topTable(result, detail, position) {
  const sides = [detail.reference, detail.candidate].map((rows) => new Map(rows[position] ?? []));
  const [reference, candidate] = sides;
  const best = (id) => Math.max(reference.get(id) ?? -Infinity, candidate.get(id) ?? -Infinity);
  const deciding = decidingRow(sides, detail.errors[position]);
  const needed = [...sides.flatMap((side) => [...side.keys()].slice(0, OWN_ROWS)), deciding?.id, detail.ids[position]];
  const ids = [...new Set([...candidate.keys(), ...reference.keys()])]
    .sort((a, b) => best(b) - best(a) || 0)
    .filter((id, rank) => rank < TOP_ROWS || needed.includes(id));
  if (!ids.length) return [];

  const isBounded = (id) => id === deciding?.id && "bound" in deciding;
  const value = (side, id) => {
    const missing = isBounded(id) ? `≤ ${deciding.bound.toFixed(5)}` : "–";
    const text = side.has(id) ? (side.get(id)?.toFixed(5) ?? "not finite") : missing;
    return html("td", { class: side.keys().next().value === id ? "best" : "" }, text);
  };
  const gap = (id) => {
    if (isBounded(id)) return html("td", { class: level(deciding.gap, result.allowed.worst) }, `≥ ${number(deciding.gap)}`);
    if (!sides.every((side) => side.has(id))) return html("td");
    const finite = sides.every((side) => side.get(id) !== null);
    const error = finite ? Math.abs(reference.get(id) - candidate.get(id)) : null;
    return html("td", { class: level(error, result.allowed.worst) }, number(error));
  };
  const row = (id) => {
    const name = `${id === detail.ids[position] ? "▸" : " "} "${oneLine(tokenText(result, id))}" `;
    const token = html("td", {}, name, html("small", {}, String(id)));
    return html("tr", { class: id === deciding?.id ? "deciding" : "" }, token, value(reference, id), value(candidate, id), gap(id));
  };
  return [
    html("table", {}, html("tr", {}, ["token", ...result.names, "apart"].map((head) => html("th", {}, head))), ids.map(row)),
    html("small", {}, "Logprobs. ▸ chosen · framed: gives the error · bold: that side's best · – not among that side's best"),
  ];
}

function describeToken(result, detail, position) {
  const error = detail.errors[position];
  const verdict = error === undefined ? "not compared" : `error ${number(error)}`;
  const over = isOver(error, result.allowed.worst) ? ", over the allowance" : "";
  return [html("p", {}, html("b", {}, `Position ${position}`), `: ${verdict}${over}`), ...topTable(result, detail, position)];
}

// One tab stop for the whole output: the arrow keys move within it.
function tokenStrip(result, item, detail) {
  let current = 0;
  const worst = isOver(item.worst, result.allowed.worst) || item.stage === "model" ? item.at : null;
  const tokens = detail.ids.map((id, position) => {
    const show = () => showTip(tokens[position].getBoundingClientRect(), ...describeToken(result, detail, position));
    const focus = () => {
      tokens[current].tabIndex = -1;
      tokens[(current = position)].tabIndex = 0;
      show();
    };
    const attributes = {
      class: `token ${level(detail.errors[position], result.allowed.worst)}${position === worst ? " worst" : ""}`,
      tabindex: position ? -1 : 0,
      "aria-describedby": "tip",
    };
    const click = () => history.replaceState(null, "", withFilters(address(result, item.index, position)));
    const events = { pointermove: show, pointerleave: restoreTip, describe: show, focus, blur: hideTip, click };
    return html("span", { ...attributes, ...events }, oneLine(tokenText(result, id)) || `<${id}>`);
  });
  const keydown = (event) => {
    const next = { ArrowLeft: current - 1, ArrowRight: current + 1, Home: 0, End: tokens.length - 1 }[event.key];
    if (next === undefined || event.altKey || event.metaKey) return;
    event.preventDefault();
    tokens[next]?.focus();
  };
  return html("div", { class: "tokens", role: "group", "aria-label": "Generated tokens", keydown }, tokens);
}
