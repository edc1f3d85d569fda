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

function go(hash) {
  if (hash !== location.hash) history.pushState(null, "", hash);
  follow();
}

function follow() {
  const asked = new URLSearchParams(location.hash.slice(1));
  const [check, index, position] = ["check", "case", "token"].map((name) =>
    /^\d+$/.test(asked.get(name)) ? Number(asked.get(name)) : null,
  );
  const root = document.querySelector(`[data-result="${check ?? 0}"]`);
  if (!root || (check === null && index === null)) return;
  root.open = true;
  root.dispatchEvent(new Event("linked", { bubbles: true }));
  if (!drawn(root)?.(index, position)) root.scrollIntoView();
}
