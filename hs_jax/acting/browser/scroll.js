// Does what a wheel does. Chromium's own wheel can wait for ever for a frame, when frames are drawn on demand.
(clientX, clientY, deltaX, deltaY) => {
  const target = document.elementFromPoint(clientX, clientY) ?? document.documentElement;
  const wheel = new WheelEvent("wheel", { clientX, clientY, deltaX, deltaY, bubbles: true, cancelable: true });
  if (!target.dispatchEvent(wheel)) return;
  const step = { left: deltaX, top: deltaY, behavior: "instant" };
  for (let box = target; box; box = box.parentElement) {
    if (!/auto|scroll/.test(getComputedStyle(box).overflow)) continue;
    const before = box.scrollLeft + box.scrollTop;
    box.scrollBy(step);
    if (box.scrollLeft + box.scrollTop !== before) return;
  }
  scrollBy(step);
}
