// Ranks compare a tree only by its hash. Once they have disagreed, they tell each other more, to name the leaf.
import { type Call, describeCall } from "../../core/call";
import { type BuncclError, hasCode } from "../../core/error";
import type { Engine } from "../rank/engine";
import { differenceOf, type Layout } from "./layout";

/** So many of the ranks at fault take part, and as many of the others. */
const MOST_TELLERS = 16;
const MOST_AGREED = 64;

export class TreeMismatches {
  readonly #engine: Engine;
  /** The layouts of the latest calls that a rank may run ahead with, and so be gone from when another disagrees. */
  readonly #agreed = new Map<string, Layout>();
  readonly #explained = new WeakSet<BuncclError>();

  constructor(engine: Engine) {
    this.#engine = engine;
  }

  /** Call as such a call starts. If it returns true, as it does on all ranks that agree, they must meet first. */
  isNew({ code, signature }: Call, { paths, types, bytes }: Layout): boolean {
    const text = describeCall(code, signature);
    if (this.#agreed.has(text)) return false;
    if (this.#agreed.size === MOST_AGREED) this.#agreed.delete(this.#agreed.keys().next().value!);
    this.#agreed.set(text, { paths, types, bytes });
    return true;
  }

  /** Adds to a mismatch of this call where the trees differ, if they do. */
  explain(error: unknown, { code, signature }: Call, { paths, types, bytes }: Layout): void {
    const own = describeCall(code, signature);
    if (!hasCode(error, "mismatch") || !error.message.includes(own) || this.#explained.has(error)) return;
    this.#explained.add(error);
    const hashes = new Set(error.message.match(/hash to \w+/g));
    if (hashes.size < 2) return;
    const { members, watchdog } = this.#engine.context.control;
    const nameOf = (rank: number): string => `rank ${watchdog.nameOf(rank)}`;
    const differenceFrom = (owner: string, layout: Layout): string | undefined =>
      differenceOf([nameOf(members.rank), { paths, types, bytes }], [owner, layout]);
    const sides = Map.groupBy(members.jobRanks.keys(), (rank) => error.ranks.includes(watchdog.nameOf(rank)));
    const tellers = [...sides.values()].flatMap((ranks) => ranks.slice(0, MOST_TELLERS));
    const others = tellers.includes(members.rank) ? tellers.filter((rank) => rank !== members.rank) : [];
    const known = this.#agreed.entries().filter(([text]) => error.message.includes(text));
    const notes = this.#engine.openMessages().swapNotes({ paths, types, bytes }, others);
    const difference =
      known.map(([, layout]) => differenceFrom("another rank", layout)).find(Boolean) ??
      notes.map(({ from, value }) => differenceFrom(nameOf(from), value as Layout)).find(Boolean);
    if (difference) error.message += ` ${difference}`;
  }
}
