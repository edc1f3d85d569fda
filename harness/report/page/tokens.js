// A case's tokens shaded by error, with both sides' logprobs on hover or focus.

const tokenText = (result, id) => result.tokens[id] ?? `<${id}>`;
const oneLine = (text) => text.replaceAll("\n", "\\n").replaceAll("\t", "\\t");

function topTable(result, detail, position) {
  const sides = [detail.reference, detail.candidate].map((rows) => new Map(rows[position] ?? []));
  const [reference, candidate] = sides;
  const best = (id) => Math.max(reference.get(id) ?? -Infinity, candidate.get(id) ?? -Infinity);
  const ids = [...new Set([...candidate.keys(), ...reference.keys()])].sort((a, b) => best(b) - best(a) || 0);
  if (!ids.length) return [];

  const value = (side, id) => {
    const text = !side.has(id) ? "–" : (side.get(id)?.toFixed(5) ?? "not finite");
    return html("td", { class: side.keys().next().value === id ? "best" : "" }, text);
  };
  const gap = (id) => {
    if (!sides.every((side) => side.has(id))) return html("td");
    const finite = sides.every((side) => side.get(id) !== null);
    const error = finite ? Math.abs(reference.get(id) - candidate.get(id)) : null;
    return html("td", { class: level(error, result.allowed.worst) }, number(error));
  };
  const row = (id) => {
    const name = `${id === detail.ids[position] ? "▸" : " "} "${oneLine(tokenText(result, id))}" `;
    const token = html("td", {}, name, html("small", {}, String(id)));
    return html("tr", {}, token, value(reference, id), value(candidate, id), gap(id));
  };
  const heads = [
    ["token"],
    ["reference", html("br"), result.reference === "reference" ? "" : result.reference],
    ["candidate", html("br"), result.candidate === "candidate" ? "" : result.candidate],
    ["difference"],
  ];
  return [
    html("table", {}, html("tr", {}, heads.map((head) => html("th", {}, head))), ids.map(row)),
    html("small", {}, "Logprobs. ▸ chosen · bold: that side's best · – not given"),
  ];
}

function describeToken(result, detail, position) {
  const error = detail.errors[position];
  const verdict = error === undefined ? "not compared" : `error ${number(error)}`;
  const over = isOver(error, result.allowed.worst) ? ", over the allowance" : "";
  return [html("p", {}, html("b", {}, `Position ${position}`), `: ${verdict}${over}`), ...topTable(result, detail, position)];
}

// One tab stop for the whole output: the arrow keys move within it.
function tokenStrip(result, detail) {
  let current = 0;
  const tokens = detail.ids.map((id, position) => {
    const show = ({ target }) => showTip(target.getBoundingClientRect(), ...describeToken(result, detail, position));
    const focus = (event) => {
      tokens[current].tabIndex = -1;
      tokens[(current = position)].tabIndex = 0;
      show(event);
    };
    const attributes = {
      class: `token ${level(detail.errors[position], result.allowed.worst)}`,
      tabindex: position ? -1 : 0,
      "aria-describedby": "tip",
    };
    const events = { pointerenter: show, pointerleave: hideTip, focus, blur: hideTip };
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
