// A list box of any length, of which only the rows in sight exist.

import { make } from "#dom";

/** As in `style.css`. */
export const ROW_HEIGHT = 22;

/** @template Item */
export class List {
  /** @type {Item[]} */
  items = [];
  /** The index of the chosen item, or -1. */
  chosen = -1;
  #filler = make("div", "filler");

  /**
   * @param {HTMLElement} box What scrolls.
   * @param {(item: Item) => HTMLElement} row
   * @param {(item: Item) => void} choose
   */
  constructor(box, row, choose) {
    this.box = box;
    this.row = row;
    this.choose = choose;
    box.append(this.#filler);
    box.addEventListener("scroll", () => this.draw());
    box.addEventListener("keydown", (event) => this.#press(event));
  }

  /** The indices of the first row in sight, and of the one after the last. */
  get inSight() {
    const { scrollTop, clientHeight } = this.box;
    const end = Math.ceil((scrollTop + clientHeight) / ROW_HEIGHT);
    return [Math.floor(scrollTop / ROW_HEIGHT), Math.min(end, this.items.length)];
  }

  /**
   * @param {Item[]} items
   * @param {(item: Item) => boolean} isChosen
   */
  fill(items, isChosen) {
    this.items = items;
    this.chosen = items.findIndex(isChosen);
    this.#filler.style.height = `${items.length * ROW_HEIGHT}px`;
  }

  /**
   * The item under the pointer.
   * @param {MouseEvent} event
   * @returns {Item | undefined}
   */
  itemAt(event) {
    const { top } = this.#filler.getBoundingClientRect();
    return this.items[Math.floor((event.clientY - top) / ROW_HEIGHT)];
  }

  /**
   * Scrolls to a row, if it is out of sight.
   * @param {number} index
   */
  reveal(index) {
    const { scrollTop, clientHeight } = this.box;
    const top = index * ROW_HEIGHT;
    if (index >= 0 && (top < scrollTop || top + ROW_HEIGHT > scrollTop + clientHeight)) {
      this.box.scrollTop = top - (clientHeight - ROW_HEIGHT) / 2;
    }
  }

  draw() {
    const [first, end] = this.inSight;
    const rows = this.items.slice(first, end).map((item, offset) => {
      const index = first + offset;
      const row = this.row(item);
      row.id = `${this.box.id}-${index}`;
      row.role = "option";
      row.ariaSelected = `${index === this.chosen}`;
      row.ariaPosInSet = `${index + 1}`;
      row.ariaSetSize = `${this.items.length}`;
      row.style.top = `${index * ROW_HEIGHT}px`;
      return row;
    });
    this.#filler.replaceChildren(...rows);
    const active = this.chosen < 0 ? "" : `${this.box.id}-${this.chosen}`;
    this.box.setAttribute("aria-activedescendant", active);
  }

  /** @param {KeyboardEvent} event */
  #press(event) {
    const [first, end] = this.inSight;
    const page = Math.max(end - first - 1, 1);
    /** @type {Record<string, number | undefined>} */
    const targets = {
      ArrowUp: this.chosen < 0 ? first : this.chosen - 1,
      ArrowDown: this.chosen < 0 ? first : this.chosen + 1,
      PageUp: this.chosen - page,
      PageDown: this.chosen + page,
      Home: 0,
      End: Infinity,
    };
    const target = targets[event.key];
    if (target === undefined || this.items.length === 0) return;
    event.preventDefault();
    this.chosen = Math.max(0, Math.min(target, this.items.length - 1));
    this.choose(this.items[this.chosen]);
  }
}
