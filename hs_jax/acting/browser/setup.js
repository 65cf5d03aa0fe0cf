// Runs in each document before its own scripts. It is called with the page's seed.
(seed) => {
  Math.random = () => {
    seed = (seed + 0x9e3779b9) | 0; // SplitMix, in 32 bits.
    let bits = Math.imul(seed ^ (seed >>> 16), 0x21f0aaad);
    bits = Math.imul(bits ^ (bits >>> 15), 0x735a2d97);
    return ((bits ^ (bits >>> 15)) >>> 0) / 2 ** 32;
  };
  // There is one tab, so what would open another opens in it.
  window.open = (url) => (url && location.assign(url), null);
  for (const [event, tags] of [["click", "a, area"], ["submit", "form"]])
    addEventListener(event, ({ target }) => {
      const found = target.closest?.(tags);
      if (found?.getAttribute("target") === "_blank") found.setAttribute("target", "_top");
    }, true);
  // A native list of options is a window of its own, which no screenshot shows. A caret blinks by the real clock.
  const sheet = new CSSStyleSheet();
  sheet.replaceSync("select:not([multiple], [size]), ::picker(select) { appearance: base-select } * { caret-animation: manual }");
  document.adoptedStyleSheets.push(sheet);
}
