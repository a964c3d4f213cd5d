// The only ways in which the page is built. Strings always become text.

/**
 * @template {keyof HTMLElementTagNameMap} Tag
 * @param {Tag} tag
 * @param {string} className
 * @param {(Node | string)[]} children
 */
export function make(tag, className = "", ...children) {
  const element = document.createElement(tag);
  if (className) element.className = className;
  element.append(...children);
  return element;
}

/**
 * @param {string} className
 * @param {string} label
 * @param {() => void} action
 */
export function button(className, label, action) {
  const element = make("button", className, label);
  element.addEventListener("click", action);
  return element;
}

/**
 * An element of `body.html`.
 * @param {string} id
 */
export function find(id) {
  const element = document.getElementById(id);
  if (!element) throw new Error(`the page has no ${id}`);
  return element;
}

/**
 * Clears a canvas, fits its pixels to its box, and returns a context that draws in CSS pixels.
 * @param {HTMLElement} element
 */
export function surface(element) {
  const canvas = /** @type {HTMLCanvasElement} */ (element);
  const { clientWidth: width, clientHeight: height } = canvas;
  canvas.width = Math.round(width * devicePixelRatio);
  canvas.height = Math.round(height * devicePixelRatio);
  const pen = /** @type {CanvasRenderingContext2D} */ (canvas.getContext("2d"));
  pen.scale(devicePixelRatio, devicePixelRatio);
  const style = getComputedStyle(canvas);
  pen.font = `11px ${style.fontFamily}`;
  pen.textBaseline = "middle";
  /** @type {Map<string, string>} */
  const colors = new Map();
  /** @param {string} name One of the colors of `style.css`. */
  const use = (name) => {
    if (!colors.has(name)) colors.set(name, style.getPropertyValue(`--${name}`));
    pen.fillStyle = colors.get(name) ?? "";
  };
  return { pen, width, height, use };
}

/** @typedef {ReturnType<typeof surface>} Surface */
