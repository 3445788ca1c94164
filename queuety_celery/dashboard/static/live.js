// What a page keeps when htmx updates it in place. htmx and Idiomorph lie beside this file, as their makers
// built them, under the Zero-Clause BSD licence.
const FIELDS = "input:not([type=hidden], [type=submit]), textarea, select";

function isChanged(field) {
  if (!field.options) return field.value !== field.defaultValue;
  return field.selectedIndex !== Math.max([...field.options].findIndex((option) => option.defaultSelected), 0);
}

// A form in use also keeps its hidden fields, so that it is refused if the run has moved on.
function isInUse(form) {
  const isOpen = form.querySelector("details[open]") || form.closest("details[name=confirm][open]");
  return Boolean(isOpen) || form.contains(document.activeElement) || [...form.querySelectorAll(FIELDS)].some(isChanged);
}

Object.assign(Idiomorph.defaults.callbacks, {
  beforeAttributeUpdated: (name) => name !== "open",
  // An answer is for the gate that was read, so its form never turns into that of the next one.
  beforeNodeMorphed: (node) => !(node.matches?.("form") && (node.matches("#answer") || isInUse(node))),
  beforeNodeRemoved: (node) => ![node, ...(node.querySelectorAll?.("form") ?? [])].some((one) => one.matches?.("form") && isInUse(one)),
});

document.addEventListener("htmx:beforeRequest", (event) => document.hidden && event.preventDefault());
document.addEventListener("htmx:afterRequest", (event) => {
  document.getElementById("stale").hidden = event.detail.successful;
});
