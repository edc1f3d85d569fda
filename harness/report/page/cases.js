// The list of cases. A case's details are unpacked and built when it is first opened.

const CASE_ROWS = 50;

async function unpack(packed) {
  const bytes = Uint8Array.from(atob(packed), (character) => character.charCodeAt(0));
  return new Response(new Blob([bytes]).stream().pipeThrough(new DecompressionStream("deflate"))).json();
}

const titled = (title, ...content) => html("div", {}, html("h3", {}, title), content);

// Each row is a side's name, and its text before, within and after the difference.
function excerptList(rows, kind = "") {
  const row = ([name, before, inside, after]) => [html("dt", {}, name), html("dd", {}, before, rows.length > 1 && html("mark", {}, inside), after)];
  return rows.length > 0 && html("dl", { class: `excerpts ${kind}` }, rows.map(row));
}

function findingList(findings) {
  const item = ({ stage, message, excerpts, prompts, causes }) => {
    const text = html("p", { class: message.includes("\n") ? "text lines" : "text" }, message);
    const reasons = html("ul", { class: "bullets" }, causes.map((cause) => html("li", { class: "text" }, cause)));
    const asText = prompts.length > 0 && [html("h3", {}, "As text"), excerptList(prompts, "prompts"), html("h3", {}, "As tokens")];
    const body = html("div", {}, text, asText, excerptList(excerpts), causes.length > 0 && reasons);
    return html("li", {}, html("span", { class: "stage-name" }, stage), body);
  };
  return findings.length > 0 && html("ul", { class: "findings" }, findings.map(item));
}

function pixelViews({ names }, { views, gap }) {
  const captions = { reference: names[0], candidate: names[1], difference: "difference" };
  const key = html("p", { class: "key" }, html("span", {}, "0"), html("i"), html("span", {}, gap));
  const figures = Object.entries(captions)
    .filter(([name]) => name in views)
    .map(([name, caption]) => {
      const image = picture(views[name], `Pixels: ${caption}`);
      return html("figure", {}, html("figcaption", {}, caption), image, name === "difference" && key);
    });
  const units = "Black is no difference and white the largest, in the values that the model gets, after normalising.";
  const remark = html("small", {}, gap !== "most" && ["The tile that differs most. ", "difference" in views && units]);
  return figures.length > 0 && titled("Pixels that reached the model", html("div", { class: "pixels" }, figures), remark);
}

const titledText = (title, text) => text !== null && titled(title, html("pre", {}, text));

// A pooling model writes nothing, so a case shows both sides' outputs in brief.
function pooledOutputs({ names }, { reference_text: reference, candidate_text: candidate }) {
  return html("div", { class: "pair" }, titledText(`${names[0]} gives`, reference), titledText(`${names[1]} gives`, candidate));
}

function texts({ names }, { reference_text: reference, reference_own_text: own, candidate_text: candidate, ids, findings }) {
  const pair = (title, text) => html("div", { class: "pair" }, titledText(title, text), titledText(`${names[1]} wrote`, candidate));
  const written = own !== null && pair(`${names[0]} would write`, own);
  if (findings.some(({ stage }) => stage === "text")) return [written, pair(`${names[0]} reads the same ids as`, reference)];
  if (written || candidate === null) return written;
  if (reference === null || findings.some(({ stage }) => stage === "sampling")) return titledText(`${names[1]} wrote`, candidate);
  const summary = html("summary", {}, "Text of these tokens, which both sides decode alike");
  return html("details", { class: "fold", ...(ids.length ? {} : { open: "" }) }, summary, html("pre", {}, candidate));
}

function caseDetail(result, item, detail) {
  const describe = (position) => describeToken(result, detail, position);
  const choose = (position) => go(address(result, item.index, position));
  const link = (text, position) => linkTo(html("a", { class: "link small" }, text), result, item.index, position);
  const hint = html("small", {}, " · hover, tap, or use ← → for both sides' logprobs");
  const images = [item.thumbnails.map((index) => picture(index, "The case's image")), html("small", {}, item.images.join(", "))];
  const links = [item.at !== null && !["sampling", "text"].includes(item.stage) && link(`Go to the worst token, ${item.at}`, item.at), link("Link to this case")];
  return html(
    "div",
    { class: "inside detail" },
    item.thumbnails.length > 0 && html("aside", {}, images),
    html(
      "div",
      {},
      html("p", { class: "jumps" }, links),
      detail.error && html("p", { class: "notice text lines" }, detail.error),
      detail.note && html("p", { class: "muted text" }, detail.note),
      findingList(detail.findings),
      item.prompt !== "" && titled("Prompt", html("pre", {}, item.prompt)),
      pixelViews(result, detail),
      detail.ids.length > 0 && titled([count(detail.ids.length, "generated token"), hint], tokenStrip(result, item, detail), legend(result)),
      !result.pools && detail.errors.length > 0 && positionChart(detail.errors, result.allowed.worst, { height: 150, describe, choose }),
      (result.pools ? pooledOutputs : texts)(result, detail),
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
  let built;
  row.build = () => (built ??= unpack(item.detail).then((detail) => row.append(keepNumbersWhole(caseDetail(result, item, detail)))));
  row.addEventListener("toggle", row.build);
  return row;
}

// Gives the section, and a function that opens a case by its index in the result, and says if there is one.
function caseSection(result) {
  const built = new Map();
  const rowOf = (item) => built.get(item) ?? built.set(item, caseRow(result, item)).get(item);
  const search = html("input", { class: "control", type: "search", autocomplete: "off", placeholder: "Search cases", "aria-label": "Search cases", input: refill });
  const verdicts = [...groupBy(result.cases, (item) => item.verdict)];
  const choice = html(
    "select",
    { class: "control", autocomplete: "off", "aria-label": "Verdict", change: refill },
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
    tally.textContent = `${share}${count(result.cases.length, "case")}: ${result.ranked ? "" : "the leading case, then "}by verdict and worst error`;
  }

  function reveal(index, position) {
    const item = result.cases.find((other) => other.index === index);
    if (!item) return false;
    if (!matches.includes(item)) {
      search.value = choice.value = "";
      refill();
    }
    pager.showUpTo(matches.indexOf(item) + 1);
    const row = rowOf(item);
    row.open = true;
    // A row near the end can reach the top of the window only once its details have lengthened the page.
    row.build().then(() => {
      const token = position === null ? null : row.querySelectorAll(".token")[position];
      row.scrollIntoView();
      token?.scrollIntoView({ block: "center" });
      (token ?? row.firstChild).focus({ preventScroll: true });
    });
    return true;
  }

  refill();
  rowOf(result.cases[0]).open = true;
  const toolbar = html("div", { class: "toolbar" }, html("h2", {}, "Cases ", tally), search, choice);
  return { section: html("section", {}, toolbar, rows, footer), reveal };
}
