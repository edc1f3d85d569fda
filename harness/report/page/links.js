// Addresses within the page: #case=3&token=17, after check=2 where the page has several results.

function address(result, index, position) {
  const check = document.querySelector("article[data-result]") ? null : data.results.indexOf(result);
  const parts = Object.entries({ check, case: index, token: position }).filter(([, value]) => value != null);
  return `#${new URLSearchParams(parts)}`;
}

// An address that is already the page's own must lead there again, so the browser's jump is not used.
function linkTo(link, result, index, position) {
  const href = address(result, index, position);
  const click = (event) => {
    if (event.ctrlKey || event.metaKey || event.shiftKey) return;
    event.preventDefault();
    go(href);
  };
  return fill(link, { href, click }, []);
}

const PLACE = ["check", "case", "token"];
const inAddress = () => new URLSearchParams(location.hash.slice(1));

// All else in an address says how a survey's table is filtered and sorted, and stays from place to place.
function withFilters(hash) {
  const kept = [...inAddress()].filter(([name]) => !PLACE.includes(name));
  return `#${new URLSearchParams([...kept, ...new URLSearchParams(hash.slice(1))])}`;
}

function go(place) {
  const hash = withFilters(place);
  if (hash !== (location.hash || "#")) history.pushState(null, "", hash);
  follow();
}

function follow() {
  const asked = inAddress();
  const [check, index, position] = PLACE.map((name) =>
    /^\d+$/.test(asked.get(name)) ? Number(asked.get(name)) : null,
  );
  const root = check === null && index === null ? null : document.querySelector(`[data-result="${check ?? 0}"]`);
  dispatchEvent(new CustomEvent("followed", { detail: root }));
  if (!root) return;
  root.open = true;
  if (!drawn(root)?.(index, position)) root.scrollIntoView();
}
