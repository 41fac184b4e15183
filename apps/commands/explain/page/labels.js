// A bar's label shows whole, in the widest stretch that later bars leave uncovered, or not at all.
const LABEL_PADDING = 4;

function widestClearStretch(box, covers) {
  let best = { left: 0, width: 0 }, left = box.left;
  const ends = { left: box.right, right: box.right };
  for (const cover of [...covers.filter((c) => c.right > box.left && c.left < box.right), ends].sort((a, b) => a.left - b.left)) {
    if (cover.left - left > best.width) best = { left: left - box.left, width: cover.left - left };
    left = Math.max(left, cover.right);
  }
  return best;
}

function fitLabels(root) {
  // Everything is measured before anything moves, so that the page is laid out once.
  const places = [...root.querySelectorAll(".lane")].flatMap((lane) => {
    const bars = [...lane.children], boxes = bars.map((made) => made.getBoundingClientRect());
    return bars.filter((made) => made.textContent).map((made) => {
      const label = made.firstChild, needed = label.getBoundingClientRect().width + 2 * LABEL_PADDING;
      if (made.offsetWidth < needed) return { label, fits: false };
      const index = bars.indexOf(made), clear = widestClearStretch(boxes[index], boxes.slice(index + 1));
      return { label, fits: clear.width >= needed, left: clear.left + LABEL_PADDING };
    });
  });
  for (const { label, fits, left } of places) {
    label.style.visibility = fits ? "visible" : "hidden";
    label.style.left = `${fits ? left : 0}px`;
  }
}

// Centred on x, unless that would put a part of it outside the picture.
function axisLabel(svg, x, y, text) {
  const label = shape(svg, "text", { y, "text-anchor": "middle" }, text);
  const half = label.getComputedTextLength() / 2 + 1;
  label.setAttribute("x", Math.max(half, Math.min(x, svg.getBoundingClientRect().width - half)));
}

// The room that these labels need beside a picture.
function widestLabel(svg, texts) {
  const labels = texts.map((text) => shape(svg, "text", {}, text));
  const width = largest(labels.map((label) => label.getComputedTextLength()));
  labels.forEach((label) => label.remove());
  return Math.max(width, 0);
}

// Each mark's text runs to the right of it, so none stands too near the end.
function timeAxis(span, width) {
  const marks = ticks(0, span * Math.max(0.1, 1 - 60 / Math.max(width - 80, 1)), Math.max(1, width / 130)).map((time) => {
    const mark = element("span", "", time ? timeText(time) : "0");
    mark.style.left = `${(100 * time) / span}%`;
    return mark;
  });
  return row([], [element("div", "axis", ...marks)]);
}
