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

function drawResult(root) {
  const result = data.results[root.dataset.result];
  const slot = (name, ...content) => fill(root.querySelector(`[data-slot="${name}"]`), {}, content);
  for (const block of root.querySelectorAll(".copyable pre")) block.after(copyButton(block));
  if (result.points.length) slot("layers", layerChart(result));
  if (result.spans.length) slot("spans", spanChart(result));
  if (!result.cases.length) return;
  const { section, reveal } = caseSection(result);
  slot("overview", gridSection(result, reveal), positionSection(result, reveal));
  slot("cases", section);
  for (const link of root.querySelectorAll("[data-case]")) {
    link.addEventListener("click", () => reveal(Number(link.dataset.case)));
  }
}

for (const root of document.querySelectorAll("[data-result]")) {
  if (root.matches("details")) root.addEventListener("toggle", () => drawResult(root), { once: true });
  else drawResult(root);
}

addEventListener("keydown", (event) => event.key === "Escape" && hideTip());
addEventListener("scroll", () => {
  // Focus scrolls a token into view, and its tip must follow it there.
  const token = document.querySelector(".token:focus") ?? document.querySelector(".token:hover");
  if (token && !tip.hidden) placeTip(token.getBoundingClientRect());
  else hideTip();
});
