// Sorts and filters the survey's table. Each architecture is one body: its row, and its report.
// The address holds the filters, the order and the open report, so Back and Reload bring back all three.

const table = document.querySelector(".survey");
const bodies = [...table.tBodies];
const headings = [...table.tHead.rows[0].cells];
const search = document.getElementById("search");
const wanted = document.getElementById("verdict");
const nameLink = (body) => body.rows[0].querySelector("a");
let opened = null;
// The number of a column, from 1, and negative for a descending order.
let sort = 0;

function filterRows() {
  const words = search.value.toLowerCase().split(/\s+/);
  for (const body of bodies) {
    const text = [...body.rows[0].cells].map((cell) => cell.textContent).join(" ").toLowerCase();
    body.hidden = !(["", body.dataset.verdict].includes(wanted.value) && words.every((word) => text.includes(word)));
  }
  const shown = bodies.filter((body) => !body.hidden).length;
  document.getElementById("shown").textContent = `${shown} of ${count(bodies.length, "row")}`;
}

function sortRows(by) {
  if (by === sort) return;
  sort = by;
  const column = Math.abs(sort) - 1;
  for (const heading of headings) heading.ariaSort = heading.cellIndex !== column ? null : sort > 0 ? "ascending" : "descending";
  const compare = (one, other) => {
    const [a, b] = [one, other].map((body) => body.rows[0].cells[column]);
    if (a.dataset.value) return a.dataset.value - b.dataset.value;
    return a.textContent.trim().localeCompare(b.textContent.trim(), "en", { numeric: true });
  };
  table.append(...(sort ? [...bodies].sort((one, other) => Math.sign(sort) * compare(one, other)) : bodies));
}

function openReport(wantedBody) {
  opened = wantedBody;
  for (const body of bodies.filter(nameLink)) {
    body.rows[1].hidden = body !== opened;
    nameLink(body).ariaExpanded = String(body === opened);
  }
}

function writeAddress() {
  if (opened?.hidden) openReport(null);
  const filters = Object.entries({ filter: search.value, verdict: wanted.value, sort }).filter(([, value]) => value);
  const place = [...inAddress()].filter(([name]) => opened && PLACE.includes(name));
  history.replaceState(null, "", `#${new URLSearchParams([...filters, ...place])}`);
}

addEventListener("followed", ({ detail: root }) => {
  const asked = inAddress();
  const left = opened;
  search.value = asked.get("filter") ?? "";
  wanted.selectedIndex = Math.max(0, [...wanted.options].findIndex(({ value }) => value === asked.get("verdict")));
  const by = Number(asked.get("sort"));
  sortRows(headings[Math.abs(by) - 1] ? by : 0);
  filterRows();
  openReport(root?.closest("tbody") ?? null);
  if (opened?.hidden) {
    search.value = wanted.value = "";
    filterRows();
    writeAddress();
  }
  if (left && !opened) nameLink(left).focus();
});

for (const heading of headings) {
  heading.addEventListener("click", () => {
    const column = heading.cellIndex + 1;
    sortRows(sort === column ? -column : column);
    writeAddress();
  });
}
for (const control of [search, wanted]) {
  control.addEventListener("input", () => {
    filterRows();
    writeAddress();
  });
}
for (const body of bodies.filter(nameLink)) {
  for (const link of [nameLink(body), body.querySelector(".way-back a")]) {
    link.addEventListener("click", (event) => {
      if (event.ctrlKey || event.metaKey || event.shiftKey) return;
      event.preventDefault();
      go(body === opened ? "#" : link.hash);
    });
  }
}
