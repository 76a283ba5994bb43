// Every page works without this script. It adds search suggestions, and reloads a page when its pending work is done.

const POLL_MILLISECONDS = 700;
const TYPING_MILLISECONDS = 120;
const NAVIGATION_MILLISECONDS = 3000;

// A reload would cancel a navigation. One that is a download leaves the page open, so this is not a flag.
let navigationTime = -Infinity;
addEventListener("beforeunload", () => (navigationTime = performance.now()));

/** Fetch the page until it no longer has `pendingCount` pending parts, and then reload it once the user is idle. */
async function pollPendingParts(pendingCount) {
  const response = await fetch(location.href);
  const isDownload = response.headers.has("Content-Disposition");
  const html = isDownload ? await response.body.cancel() : await response.text();
  const isBusy = document.activeElement.matches("input") || performance.now() - navigationTime < NAVIGATION_MILLISECONDS;
  if (html?.split('class="pending"').length - 1 !== pendingCount && !isBusy) {
    location.reload();
  } else {
    setTimeout(pollPendingParts, POLL_MILLISECONDS, pendingCount);
  }
}

/** Show the first matches under the search `form` as the user types. The arrow keys move through them. */
function enableSuggestions(form) {
  const input = form.elements.q;
  const menu = form.querySelector(".suggestions");
  let timeoutId;

  async function updateMenu() {
    const text = input.value;
    const response = await fetch(`${form.dataset.suggestions}&q=${encodeURIComponent(text)}`);
    const links = response.status === 200 ? await response.text() : "";
    if (text === input.value) {
      menu.innerHTML = links; // the server has escaped the names
      menu.hidden = !menu.childElementCount;
    }
  }

  input.addEventListener("input", () => {
    clearTimeout(timeoutId);
    timeoutId = setTimeout(updateMenu, TYPING_MILLISECONDS);
  });
  form.addEventListener("keydown", (event) => {
    const targets = [input, ...(menu.hidden ? [] : menu.children)];
    const step = { ArrowDown: 1, ArrowUp: -1 }[event.key];
    if (step) {
      event.preventDefault();
      targets.at((targets.indexOf(document.activeElement) + step) % targets.length).focus();
    }
    menu.hidden ||= event.key === "Escape";
  });
  document.addEventListener("click", (event) => (menu.hidden ||= !form.contains(event.target)));
}

document.querySelectorAll("form[data-suggestions]").forEach(enableSuggestions);
const pendingCount = document.querySelectorAll(".pending").length;
if (pendingCount) {
  setTimeout(pollPendingParts, POLL_MILLISECONDS / 2, pendingCount);
}
