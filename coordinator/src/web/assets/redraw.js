// Whatever changes calls `redraw`, and the page is drawn once in the next frame.

let draw = () => {};
let isDue = false;

/** @param {() => void} how */
export function drawWith(how) {
  draw = how;
}

export function redraw() {
  if (isDue) return;
  isDue = true;
  requestAnimationFrame(() => {
    isDue = false;
    draw();
  });
}
