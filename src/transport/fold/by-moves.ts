// The reductions that a transport lacks, built from calls that only move bytes. Each element is combined in rank order.
import type { Sized } from "../../core/bind";
import { CAPTURED, Call, COLLECTIVE, ON_GPU, SCANS, SCATTERS, TO_ROOT } from "../../core/call";
import type { Operation, Steps } from "../../core/operation";
import { roundDown } from "../../core/size";
import { RankBuffers } from "../transport";

/** Slices are whole vectors of a GPU's. */
const SLICE_ALIGNMENT = 16;

/** Where a piece's input or output is. */
interface Place {
  readonly array: Sized | undefined;
  readonly address: number;
}

/** One of this thread's ranks, with its side of the call. */
export interface Folder {
  readonly rank: number;
  readonly buffers: RankBuffers;
  /** It has two halves: for the inputs that come, and for the results that go. */
  readonly scratch: Place;
  /**
   * Inputs of `bytes` each lie side by side at `from`. For each number of terms from `least` to `most`, it combines
   * that many of the first, and puts the results side by side at `to`. No terms give the identity, and one gives a copy.
   */
  fold(to: number, from: number, bytes: number, least: number, most: number): void;
}

export interface FoldLimits {
  /** The size of half of the scratch. */
  readonly halfBytes: number;
  /** While all the inputs together are no longer than this, gathering them whole is quicker than a second call. */
  readonly gatheredBytes: number;
}

/**
 * A short piece of every input is gathered, and each rank combines what it needs. Of a long piece, each rank gets one slice
 * from all, combines it, and sends out the results. `move` starts such a call, with buffers for each folder.
 */
export function* foldByMoves(
  call: Call,
  folders: readonly Folder[],
  { halfBytes, gatheredBytes }: FoldLimits,
  move: (piece: Call, all: readonly RankBuffers[]) => Operation,
): Steps {
  const { size, type } = call;
  const piece = new Call(size);
  const all = folders.map(({ buffers }) => Object.assign(new RankBuffers(), { stream: buffers.stream }));
  const joining = call.has(TO_ROOT | SCATTERS) ? COLLECTIVE.gather : COLLECTIVE.allGather;
  const inbox = ({ scratch }: Folder): Place => scratch;
  const outbox = ({ scratch }: Folder): Place => ({ ...scratch, address: scratch.address + halfBytes });

  // A reduce-scatter is a reduce to each rank in turn.
  for (const root of call.has(SCATTERS) ? Array(size).keys() : [call.root]) {
    const start = (collective: number, bytes: number, from: typeof inbox, to: typeof inbox): Operation => {
      piece.set(collective, type, bytes / type.bytes, 0, collective === COLLECTIVE.gather ? root : 0);
      piece.flags = call.flags & (ON_GPU | CAPTURED);
      for (const [i, folder] of folders.entries()) {
        const [own, input, output] = [all[i]!, from(folder), piece.receives(folder.rank) ? to(folder) : undefined];
        [own.input, own.inputAddress] = [input.array, input.address];
        [own.output, own.outputAddress] = [output?.array, output?.address ?? 0];
      }
      return move(piece, all);
    };

    const bytes = call.bytesBetween(root, root);
    for (let done = 0; done < bytes; ) {
      const [left, skipped] = [bytes - done, call.inputOffset(0, root) + done];
      const input = ({ buffers }: Folder): Place => ({ array: buffers.input, address: buffers.inputAddress + skipped });
      const output = ({ buffers }: Folder): Place => ({ array: buffers.output, address: buffers.outputAddress + done });
      const slice = roundDown(Math.min(left, halfBytes) / size, SLICE_ALIGNMENT);
      if (size > 2 && slice > 0 && left * size > gatheredBytes) {
        yield start(COLLECTIVE.allToAll, slice, input, inbox);
        for (const each of folders)
          each.fold(outbox(each).address, inbox(each).address, slice, call.termsFor(0), call.termsFor(size - 1));
        yield start(call.has(SCANS) ? COLLECTIVE.allToAll : joining, slice, outbox, output);
        done += slice * size;
      } else {
        const length = Math.min(left, roundDown(halfBytes / size, SLICE_ALIGNMENT));
        yield start(joining, length, input, inbox);
        for (const each of folders) {
          const terms = call.termsFor(each.rank);
          if (piece.receives(each.rank)) each.fold(output(each).address, inbox(each).address, length, terms, terms);
        }
        done += length;
      }
    }
  }
}
