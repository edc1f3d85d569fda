// Sorts and filters the survey's table. Each architecture is one body: its row, and its report.

const table = document.querySelector(".survey");
const bodies = [...table.tBodies];
const search = document.getElementById("search");
const wanted = document.getElementById("verdict");

function filterRows() {
  const words = search.value.toLowerCase().split(/\s+/);
  for (const body of bodies) {
    const text = [...body.rows[0].cells].map((cell) => cell.textContent).join(" ").toLowerCase();
    body.hidden = !(["", body.dataset.verdict].includes(wanted.value) && words.every((word) => text.includes(word)));
  }
  const shown = bodies.filter((body) => !body.hidden).length;
  document.getElementById("shown").textContent = `${shown} of ${count(bodies.length, "row")}`;
}

function sortRows(heading) {
  const sign = heading.ariaSort === "ascending" ? -1 : 1;
  for (const other of heading.parentNode.cells) other.ariaSort = null;
  heading.ariaSort = sign > 0 ? "ascending" : "descending";
  const compare = (one, other) => {
    const [a, b] = [one, other].map((body) => body.rows[0].cells[heading.cellIndex]);
    if (a.dataset.value) return a.dataset.value - b.dataset.value;
    return a.textContent.trim().localeCompare(b.textContent.trim(), "en", { numeric: true });
  };
  table.append(...[...bodies].sort((one, other) => sign * compare(one, other)));
}

for (const heading of table.tHead.rows[0].cells) heading.addEventListener("click", () => sortRows(heading));
for (const control of [search, wanted]) control.addEventListener("input", filterRows);
for (const { rows } of bodies) {
  rows[0].querySelector("button")?.addEventListener("click", ({ target }) => {
    rows[1].hidden = !rows[1].hidden;
    rows[1].querySelector("details").open = true;
    target.ariaExpanded = String(!rows[1].hidden);
  });
}
table.addEventListener("linked", ({ target }) => {
  const body = target.closest(".survey > tbody");
  body.hidden = body.rows[1].hidden = false;
  body.rows[0].querySelector("button").ariaExpanded = "true";
});
filterRows();
