/** A priority queue of whole numbers, smallest key first. */
export class Heap {
  /** The key of the item that `pop` returned last. */
  key = 0;
  readonly #keys: number[] = [];
  readonly #items: number[] = [];
  #size = 0;

  get isEmpty(): boolean {
    return this.#size === 0;
  }

  clear(): void {
    this.#size = 0;
  }

  push(key: number, item: number): void {
    const keys = this.#keys;
    const items = this.#items;
    let at = this.#size++;
    for (let parent = (at - 1) >> 1; at > 0 && keys[parent]! > key; at = parent, parent = (at - 1) >> 1) {
      keys[at] = keys[parent]!;
      items[at] = items[parent]!;
    }
    keys[at] = key;
    items[at] = item;
  }

  pop(): number {
    const keys = this.#keys;
    const items = this.#items;
    const top = items[0]!;
    this.key = keys[0]!;
    const last = --this.#size;
    let at = 0;
    for (let child = 1; child < last; at = child, child = 2 * at + 1) {
      if (child + 1 < last && keys[child + 1]! < keys[child]!) child++;
      if (keys[child]! >= keys[last]!) break;
      keys[at] = keys[child]!;
      items[at] = items[child]!;
    }
    keys[at] = keys[last]!;
    items[at] = items[last]!;
    return top;
  }
}
