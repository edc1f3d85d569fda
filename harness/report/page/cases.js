// The list of cases. A case's details are unpacked and built when it is first opened.

const CASE_ROWS = 50;

async function unpack(packed) {
  const bytes = Uint8Array.from(atob(packed), (character) => character.charCodeAt(0));
  return new Response(new Blob([bytes]).stream().pipeThrough(new DecompressionStream("deflate"))).json();
}

const titled = (title, ...content) => html("div", {}, html("h3", {}, title), content);

function findingList(findings) {
  const item = ({ stage, message, causes }) => {
    const text = html("p", { class: message.includes("\n") ? "text lines" : "text" }, message);
    const reasons = html("ul", { class: "bullets" }, causes.map((cause) => html("li", { class: "text" }, cause)));
    return html("li", {}, html("span", { class: "stage-name" }, stage), html("div", {}, text, causes.length > 0 && reasons));
  };
  return findings.length > 0 && html("ul", { class: "findings" }, findings.map(item));
}

function pixelViews(views) {
  const figures = ["reference", "candidate", "difference"]
    .filter((name) => name in views)
    .map((name) => html("figure", {}, picture(views[name], `Pixels: ${name}`), html("figcaption", {}, name)));
  return figures.length > 0 && titled("Pixels that reached the model", html("div", { class: "pixels" }, figures));
}

function texts({ reference_text: reference, candidate_text: candidate, ids }) {
  if (reference === candidate) {
    if (reference === null) return null;
    const text = html("pre", {}, reference);
    return html("details", { class: "fold", ...(ids.length ? {} : { open: "" }) }, html("summary", {}, "Text, the same on both sides"), text);
  }
  const side = (title, text) => text !== null && titled(title, html("pre", {}, text));
  return html("div", { class: "pair" }, side("Reference text", reference), side("Candidate text", candidate));
}

function caseDetail(result, item, detail) {
  const describe = (position) => describeToken(result, detail, position);
  const hint = html("small", {}, " · hover, or focus and use ← →, for both sides' logprobs");
  const images = [item.thumbnails.map((index) => picture(index, "The case's image")), html("small", {}, item.images.join(", "))];
  return html(
    "div",
    { class: "inside detail" },
    item.thumbnails.length > 0 && html("aside", {}, images),
    html(
      "div",
      {},
      detail.error && html("p", { class: "notice text lines" }, detail.error),
      detail.note && html("p", { class: "muted text" }, detail.note),
      findingList(detail.findings),
      item.prompt !== "" && titled("Prompt", html("pre", {}, item.prompt)),
      pixelViews(detail.views),
      detail.ids.length > 0 && titled(["Generated tokens", hint], tokenStrip(result, detail), legend(result.allowed.worst)),
      detail.errors.length > 0 && positionChart(detail.errors, result.allowed.worst, { height: 150, describe }),
      texts(detail),
    ),
  );
}

function caseRow(result, item) {
  const figure = (name, value) => html("span", { class: "figure" }, item.compared && [html("small", {}, `${name} `), value]);
  const summary = html(
    "summary",
    {},
    html("span", { class: `verdict ${item.verdict}` }, item.verdict[0].toUpperCase() + item.verdict.slice(1)),
    html("span", { class: "name" }, item.name, html("small", {}, item.prompt.slice(0, 200))),
    html("span", { class: "stage-name" }, item.stage),
    item.mean === null && item.worst !== null ? html("span") : figure("mean", number(item.mean)),
    figure("worst", html("span", { class: level(item.worst, result.allowed.worst) }, number(item.worst))),
  );
  const row = html("details", { class: "case" }, summary);
  row.addEventListener("toggle", async () => row.append(caseDetail(result, item, await unpack(item.detail))), { once: true });
  return row;
}

// Gives the section, and a function that opens a case by its index in the result.
function caseSection(result) {
  const built = new Map();
  const rowOf = (item) => built.get(item) ?? built.set(item, caseRow(result, item)).get(item);
  const search = html("input", { class: "control", type: "search", placeholder: "Search cases", "aria-label": "Search cases", input: refill });
  const verdicts = [...groupBy(result.cases, (item) => item.verdict)];
  const choice = html(
    "select",
    { class: "control", "aria-label": "Verdict", change: refill },
    html("option", { value: "" }, "All verdicts"),
    verdicts.map(([verdict, cases]) => html("option", { value: verdict }, `${verdict} (${cases.length})`)),
  );
  const tally = html("small", { role: "status" });
  const rows = html("div", { class: "rows" });
  const footer = html("div");
  let matches, pager;

  function refill() {
    const words = search.value.toLowerCase().split(/\s+/);
    matches = result.cases.filter((item) => {
      const text = `${item.name} ${item.images.join(" ")} ${item.stage ?? ""} ${item.prompt}`.toLowerCase();
      return (!choice.value || item.verdict === choice.value) && words.every((word) => text.includes(word));
    });
    rows.replaceChildren();
    pager = paged(rows, matches, CASE_ROWS, rowOf);
    footer.replaceChildren(pager.button);
    const share = matches.length < result.cases.length ? `${matches.length.toLocaleString("en")} of ` : "";
    tally.textContent = `${share}${count(result.cases.length, "case")}, worst first`;
  }

  function reveal(index) {
    const item = result.cases.find((other) => other.index === index);
    if (!matches.includes(item)) {
      search.value = choice.value = "";
      refill();
    }
    pager.showUpTo(matches.indexOf(item) + 1);
    const row = rowOf(item);
    row.open = true;
    row.firstChild.focus({ preventScroll: true });
    // A row near the end can reach the top of the window only once its details have lengthened the page.
    const growth = new ResizeObserver(() => {
      row.scrollIntoView();
      if (row.children.length > 1) growth.disconnect();
    });
    growth.observe(row);
  }

  refill();
  rowOf(result.cases[0]).open = true;
  const toolbar = html("div", { class: "toolbar" }, html("h2", {}, "Cases ", tally), search, choice);
  return { section: html("section", {}, toolbar, rows, footer), reveal };
}
