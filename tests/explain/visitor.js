// Uses the page as a reader would, and then replaces it with an account of what it saw.
const seen = [];
const $ = (selector) => document.querySelector(selector);
const all = (selector) => [...document.querySelectorAll(selector)];
const finishedChunks = () =>
  all(".chunk").filter((chunk) => [...chunk.children].every((stripe) => stripe.style.background !== "none")).length;

// Text that shows, but reaches beyond what clips it, or lies under a later bar or on a neighbour.
function cutLabels() {
  const boxOf = (text) => {
    const range = document.createRange();
    range.selectNodeContents(text);
    return range.getBoundingClientRect();
  };
  const isCut = (text, frame, neighbours = []) => {
    const box = boxOf(text), room = frame.getBoundingClientRect();
    const overlaps = (other) => other.left < box.right - 1 && other.right > box.left + 1;
    return box.width > 0 && getComputedStyle(text).visibility === "visible" &&
      (box.left < room.left - 1 || box.right > room.right + 1 || neighbours.some(overlaps));
  };
  const later = (made) => (made.nextElementSibling ? [made.nextElementSibling, ...later(made.nextElementSibling)] : []);
  return [
    ...all(".bar span").filter((text) => isCut(text, text.parentNode, later(text.parentNode).map((made) => made.getBoundingClientRect()))),
    ...all("svg text").filter((text) => isCut(text, text.parentNode)),
    ...all(".row > .label").filter((text) => isCut(text, text)),
    ...all(".axis span").filter((text) => isCut(text, text.parentNode, later(text).map(boxOf))),
    ...all(".head span").filter((text) => isCut(
      text, text.closest(getComputedStyle(text).overflow === "hidden" ? "span" : "section"), later(text).map(boxOf))),
  ].map((text) => text.textContent);
}

if (plays && !$("#reduction-section").hidden && !$("#player").hidden) {
  const stepWith = (button) => {
    let clicks = 0;
    for (; !$(button).disabled; ++clicks) $(button).click();
    return `${clicks} clicks, ${finishedChunks()} of ${all(".chunk").length} chunks finished`;
  };
  seen.push(`by chunk: ${stepWith("#next")}`, `back: ${stepWith("#back")}`, `by round: ${stepWith("#next-round")}`);
}
seen.push(
  `sections: ${all("section").filter((section) => !section.hidden && section.id).map((section) => section.id.split("-")[0])}.`,
  `timeline rows: ${all("#timeline .program").length}`,
  `first finding: ${$("#findings li").textContent}`,
  `injected: ${all("img, b").length}`,
  `overflows: ${document.documentElement.scrollWidth > innerWidth}`,
  `cut labels: ${cutLabels().length} ${cutLabels()}`,
  `errors: ${pageErrors.length} ${pageErrors}`,
  document.body.innerText);
document.documentElement.textContent = seen.join("\n");
