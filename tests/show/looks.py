"""JavaScript that measures how a page looks. Each function gives what is wrong, so nothing if all is well."""

CLASHES = """() => {
  const room = (item, inset) => {
    const r = item.getBoundingClientRect(), margin = inset * r.height;
    return { item, left: r.left, right: r.right, top: r.top + margin, bottom: r.bottom - margin };
  };
  const meet = (a, b) => a.left < b.right && b.left < a.right && a.top < b.bottom && b.top < a.bottom;
  const holds = (a, b) => a.left <= b.left && b.right <= a.right && a.top <= b.top && b.bottom <= a.bottom;
  const all = (selector, inset, root = document) =>
    [...root.querySelectorAll(selector)].map((x) => room(x, inset)).filter((x) => x.right > x.left);
  const found = [];
  for (const whole of all("svg", 0)) {
    const texts = all("text", 0.17, whole.item), shapes = all(".box > rect, .box > circle", 0, whole.item);
    found.push(...texts.filter((text) => !holds(whole, text)).map((text) => text.item.textContent));
    for (const [i, text] of texts.entries()) {
      const own = (shape) => shape.item.parentNode === text.item.closest(".box");
      const others = texts.slice(0, i).filter((other) => meet(text, other));
      others.push(...shapes.filter((shape) => (own(shape) ? !holds(shape, text) : meet(shape, text))));
      found.push(...others.map((x) => `${text.item.textContent} on ${x.item.parentNode.textContent}`));
    }
  }
  return found;
}"""
TEXT_SIZES = """() => [...document.querySelectorAll("svg text, svg tspan")]
  .filter((item) => item.getBoundingClientRect().width)
  .map((item) => {
    const { a, b } = item.closest("text").getScreenCTM();
    return parseFloat(getComputedStyle(item).fontSize) * Math.hypot(a, b);
  })"""
FAINT = """() => {
  const colour = (text) => [...text.match(/[\\d.]+/g).map(Number), 1].slice(0, 4);
  const over = (top, under) => under.map((x, i) => top[i] * top[3] + x * (1 - top[3]));
  const ground = (item) =>
    item ? over(colour(getComputedStyle(item).backgroundColor), ground(item.parentElement)) : [255, 255, 255];
  const opacity = (item) => (item ? getComputedStyle(item).opacity * opacity(item.parentElement) : 1);
  const light = (rgb) => rgb.map((x) => x / 255)
    .map((x) => (x <= 0.04045 ? x / 12.92 : ((x + 0.055) / 1.055) ** 2.4))
    .reduce((sum, x, i) => sum + x * [0.2126, 0.7152, 0.0722][i], 0.05);
  return [...document.body.querySelectorAll("*")].filter((item) => {
    const hasText = [...item.childNodes].some((x) => x.nodeType === 3 && x.data.trim());
    if (!hasText || !item.getBoundingClientRect().width) return false;
    const shape = item.closest(".box")?.querySelector(":scope > rect, :scope > circle");
    const back = shape ? colour(getComputedStyle(shape).fill).slice(0, 3) : ground(item);
    const ink = colour(getComputedStyle(item)[item.closest("svg") ? "fill" : "color"]);
    const ratio = light(over([...ink.slice(0, 3), ink[3] * opacity(item)], back)) / light(back);
    return Math.max(ratio, 1 / ratio) < 4.5;
  }).map((item) => item.textContent);
}"""
OUT_OF_REACH = """() => {
  const found = document.documentElement.scrollWidth > innerWidth ? ["the page is too wide"] : [];
  for (const item of document.body.querySelectorAll(":not(svg, svg *, math *, select, input)")) {
    const { overflowX } = getComputedStyle(item);
    const byKey = overflowX === "auto" && item.getAttribute("tabindex") === "0";
    if (overflowX !== "visible" && item.scrollWidth > item.clientWidth + 1 && !byKey) {
      found.push(item.outerHTML.slice(0, 80));
    }
  }
  return found;
}"""
CUT_WITHOUT_CUE = """() => {
  const edge = document.querySelector("article").getBoundingClientRect().right;
  return [...document.querySelectorAll("article math *")]
    .filter((item) => item.getBoundingClientRect().right > edge && !item.closest(".cut"))
    .map((item) => item.textContent);
}"""
INSIDE = """(inner, outer) => {
  const [a, b] = [inner, outer].map((selector) =>
    [...document.querySelectorAll(selector)].map((x) => x.getBoundingClientRect()).find((x) => x.width));
  const fits = (a, b) =>
    a.left >= b.left - 1 && a.right <= b.right + 1 && a.top >= b.top - 1 && a.bottom <= b.bottom + 1;
  return fits(a, b) && fits(a, { left: 0, top: 0, right: innerWidth, bottom: innerHeight });
}"""


def assert_readable(tab):
    sizes = tab.run(TEXT_SIZES)
    assert len(sizes) > 10 and min(sizes) >= 9
    assert tab.run(CLASHES) == []
    assert tab.run(OUT_OF_REACH) == []
    assert tab.run(FAINT) == []
