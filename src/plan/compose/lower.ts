// Turns a composed program into a schedule whose units are elements.
import { usageError } from "../../core/error";
import { type BufferPlace, type Phase, SCHEDULE_VERSION, type Schedule } from "../schedule/format";
import { MAX_ENDS, MAX_MOVES, type Span } from "./draft";
import { Factoring, type Shape } from "./factor";
import { checkWrites, cutAlike, findOverlaps, type Move, type Overlap, worksInPlace } from "./overlaps";
import { PhaseBuilder } from "./phase";
import { addPiece, hubOf, type Piece, placeOf } from "./piece";

/** Slices of a long range start on multiples of this many elements, so that vector loads stay aligned. */
const SLICE_ALIGNMENT = 128;

/** Epochs that are pipelined together hold their scratch at once, and each is compared with all the others. */
const EPOCHS_IN_A_PHASE = 8;

/** Some epochs in a row, and where their moves touch the same memory. */
interface Batch {
  readonly epochs: readonly (readonly Move[])[];
  readonly overlaps: readonly Overlap[];
}

/** A program that has been checked, and can be lowered in any shape. */
export class Lowering {
  readonly moves: readonly Move[];
  readonly #gpus: readonly number[];
  readonly #lengths = new Map<string, number>();
  readonly #inPlace: boolean;
  readonly #batches: readonly Batch[];

  /** Rank r stands on `gpus[r]`. A buffer is as long as its moves need, or as `declared`. */
  constructor(moves: readonly Move[], gpus: readonly number[], declared: readonly Span[] = []) {
    this.moves = moves;
    this.#gpus = gpus;
    for (const { buffer, offset, length } of [...declared, ...moves.flatMap(({ source, target }) => [source, target])])
      this.#lengths.set(buffer, Math.max(this.#lengths.get(buffer) ?? 0, offset + length));
    const canShare = this.#lengths.has("input") && this.#lengths.get("input") === this.#lengths.get("output");
    const epochs = [...Map.groupBy(moves, ({ epoch }) => epoch).values()];
    const batchesIf = (inPlace: boolean): Batch[] =>
      Array.from(Map.groupBy(epochs, (_, i) => Math.floor(i / EPOCHS_IN_A_PHASE)).values(), (some) => ({
        epochs: some,
        overlaps: findOverlaps(some.flat(), gpus.length, inPlace),
      }));
    const readsInputLate = epochs
      .slice(EPOCHS_IN_A_PHASE)
      .flat()
      .some(({ source }) => source.buffer === "input");
    const shared = canShare && !readsInputLate ? batchesIf(true) : undefined;
    this.#inPlace = shared !== undefined && worksInPlace(moves, shared[0]?.overlaps ?? []);
    this.#batches = this.#inPlace ? shared! : batchesIf(false);
    for (const { overlaps } of this.#batches) checkWrites(overlaps);
  }

  /** About how many messages it takes with this many stripes. */
  messagesWith(stripes: number): number {
    return this.moves.reduce(
      (sum, { from, to, source }) => sum + (from.length + to.length) * Math.min(stripes, source.length),
      0,
    );
  }

  lower(shape: Shape): Schedule {
    const messages = this.messagesWith(shape.stripes);
    if (messages > MAX_ENDS)
      throw usageError(
        `This takes about ${messages} messages for each chunk, and the limit is ${MAX_ENDS}. Use fewer stripes.`,
      );
    const stripes = this.moves.reduce((sum, { source }) => sum + Math.min(shape.stripes, source.length), 0);
    if (stripes > MAX_MOVES)
      throw usageError(
        `This cuts the program into ${stripes} pieces, and the limit is ${MAX_MOVES}. Use fewer stripes.`,
      );
    const epochs = this.#batches.flatMap((batch) => batch.epochs);
    const factoring = new Factoring(shape);
    const placesOf = (ranks: readonly number[], span: Span): BufferPlace[] =>
      ranks.map((rank) => placeOf(rank, span, 0));
    const transfers = epochs.map((moves) =>
      moves.map(({ from, to, source, target, op }) => ({
        from: placesOf(from, source),
        to: placesOf(to, target),
        length: source.length,
        ...(op && { op }),
      })),
    );
    return {
      version: SCHEDULE_VERSION,
      goal: { collective: "composed", epochs: transfers },
      members: this.#gpus.length,
      gpus: this.#gpus,
      units: 1,
      buffers: Array.from(this.#lengths, ([name, length]) => ({ name, length })),
      inPlace: this.#inPlace,
      phases: this.#batches.flatMap((batch) => this.#phases(batch, factoring)),
    };
  }

  /** Epochs are pipelined together in one phase, unless their ranges cannot be cut alike. */
  #phases({ epochs, overlaps }: Batch, factoring: Factoring): Phase[] {
    const slices = new Map(epochs.flat().map((move) => [move, slicesOf(move, factoring)]));
    const cuts = cutAlike(slices, overlaps);
    if (!cuts && epochs.length > 1) {
      const half = epochs.length >> 1;
      return [epochs.slice(0, half), epochs.slice(half)].flatMap((some) =>
        this.#phases({ epochs: some, overlaps }, factoring),
      );
    }
    const hazards = overlaps.filter(
      ({ other, writer }) => other.move.epoch === writer.move.epoch && slices.has(other.move),
    );
    if (!cuts) {
      const { other, writer, ranks } =
        hazards.find((each) => each.other.span.offset !== each.writer.span.offset) ?? hazards[0]!;
      throw usageError(
        `On rank ${ranks[0]}, call ${other.move.number} reads a range that call ${writer.move.number} writes a little ` +
          "shifted, in the same epoch. Write to another buffer, and copy that back after a fence().",
      );
    }

    const builder = new PhaseBuilder(this.#inPlace);
    const endangered = Map.groupBy(hazards, ({ other }) => other.move);
    for (const moves of epochs) {
      const pieces = moves.flatMap((move) => {
        const ranks = new Set(endangered.get(move)?.flatMap((hazard) => hazard.ranks));
        const ends = cuts.get(move)!;
        return ends.slice(0, -1).map((start, i): Piece => {
          const length = ends[i + 1]! - start;
          // An epoch reads before it writes, so an endangered source is saved before any piece is added.
          const saved = new Map(Array.from(ranks, (rank) => [rank, builder.slot(rank, length)]));
          for (const [rank, slot] of saved) builder.copy(placeOf(rank, move.source, start), slot, length);
          return { move, start, length, slice: slices.get(move)!.findLastIndex((cut) => cut <= start), saved };
        });
      });
      for (const piece of pieces) addPiece(builder, factoring, piece);
    }
    return [builder.phase];
  }
}

/** Where a move's slices start, and where the last ends. Those of a short move may be empty. */
function slicesOf(move: Move, factoring: Factoring): number[] {
  const { length } = move.source;
  const stripes = Math.max(...[move.from, move.to].map((ranks) => factoring.stripesFor(hubOf(move), ranks)));
  const grain = length >= 16 * stripes * SLICE_ALIGNMENT ? SLICE_ALIGNMENT : 1;
  return Array.from({ length: stripes + 1 }, (_, i) =>
    Math.min(length, grain * Math.ceil((i * length) / stripes / grain)),
  );
}
