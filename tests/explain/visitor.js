// Uses the page as a reader would, and then replaces it with an account of what it saw.
const seen = [];
const $ = (selector) => document.querySelector(selector);
const all = (selector) => [...document.querySelectorAll(selector)];
const finishedChunks = () =>
  all(".chunk").filter((chunk) => [...chunk.children].every((stripe) => stripe.style.background !== "none")).length;

if (!$("#reduction-section").hidden && !$("#player").hidden) {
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
  `errors: ${pageErrors.length} ${pageErrors}`,
  document.body.innerText);
document.documentElement.textContent = seen.join("\n");
