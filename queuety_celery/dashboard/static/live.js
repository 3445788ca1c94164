// Holds back the page's refresh while somebody is filling in a form.
const FIELDS = "input:not([type=hidden], [type=submit]), textarea, select";
let timer;

function isChanged(field) {
  if (field.options) {
    return field.selectedIndex !== Math.max([...field.options].findIndex((option) => option.defaultSelected), 0);
  }
  if (["checkbox", "radio"].includes(field.type)) return field.checked !== field.defaultChecked;
  return field.value !== field.defaultValue;
}

function isInUse() {
  return (
    document.activeElement.matches(FIELDS) ||
    document.querySelector("details[name=confirm][open]") !== null ||
    [...document.querySelectorAll(FIELDS)].some(isChanged)
  );
}

function hold() {
  if (timer !== undefined || !isInUse()) return;
  window.stop(); // cancels the Refresh header
  document.getElementById("held").hidden = false;
  timer = setInterval(() => isInUse() || location.reload(), 5000);
}

for (const kind of ["focusin", "input", "toggle"]) document.addEventListener(kind, hold, true);
document.addEventListener("submit", () => clearInterval(timer));
