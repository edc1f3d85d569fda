// Fills in each result's slots: at once for a single check, and on opening for a run's.

function copyButton(block) {
  const click = async ({ target }) => {
    getSelection().selectAllChildren(block);
    try {
      await navigator.clipboard.writeText(block.textContent);
      target.textContent = "Copied";
    } catch {
      // A page served over plain HTTP has no clipboard. The text is left selected.
      target.textContent = "Selected";
    }
    setTimeout(() => (target.textContent = "Copy"), 1500);
  };
  return html("button", { class: "control", click }, "Copy");
}

// Gives the function that opens one of its cases, if it has any.
function drawResult(root) {
  const result = data.results[root.dataset.result];
  const slot = (name, ...content) => fill(root.querySelector(`[data-slot="${name}"]`), {}, content);
  for (const block of root.querySelectorAll(".copyable pre")) block.after(copyButton(block));
  if (result.points.length) slot("layers", layerChart(result));
  if (result.spans.length) slot("spans", spanChart(result));
  keepNumbersWhole(root);
  if (!result.cases.length) return null;
  const { section, reveal } = caseSection(result);
  keepNumbersWhole(slot("overview", gridSection(result), positionSection(result)));
  slot("cases", section);
  for (const link of root.querySelectorAll("[data-case]")) linkTo(link, result, link.dataset.case, link.dataset.token);
  return reveal;
}

const reveals = new Map();

function drawn(root) {
  if (!reveals.has(root)) reveals.set(root, drawResult(root));
  return reveals.get(root);
}

for (const root of document.querySelectorAll("[data-result]")) {
  if (root.matches("details")) root.addEventListener("toggle", () => drawn(root));
  else drawn(root);
}

// After any script that follows this one has set up its own part of the page.
queueMicrotask(follow);
addEventListener("hashchange", follow);
addEventListener("keydown", (event) => event.key === "Escape" && hideTip());
addEventListener("scroll", () => {
  // Focus scrolls a token into view, and its tip must follow it there.
  const token = document.querySelector(".token:focus") ?? document.querySelector(".token:hover");
  if (token && !tip.hidden) placeTip(token.getBoundingClientRect());
  else hideTip();
}, { capture: true });
