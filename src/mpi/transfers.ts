import { libmpi, MPI_ROOM } from "../../ffi/mpi";
import { checkRank, checkWhole, overlaps } from "../core/arguments";
import { elementTypeOf, type TypedArray } from "../core/element";
import { BuncclError, usageError } from "../core/error";
import { HostArrays } from "../host/arrays";
import { MAX_COUNT, type MpiHandle } from "./handle";
import { datatypes } from "./reductions";
import { Requests } from "./requests";
import { mpi } from "./runtime";

/** Which message a receive took. */
export interface Received {
  readonly from: number;
  readonly tag: number;
}

/** Sends and receives as MPI's own calls. An array that MPI cannot count goes in pieces, the last of them short. */
export class BlockingTransfers {
  readonly #handle: MpiHandle;
  readonly #datatypes: number[];
  readonly #arrays = new HostArrays();
  readonly #status = new Int32Array(MPI_ROOM.MPI_Status / 4);
  readonly #count = new Int32Array(1);

  constructor(handle: MpiHandle) {
    this.#handle = handle;
    this.#datatypes = datatypes(handle.constants);
  }

  send(x: TypedArray, to: number, tag: number): void {
    const { comm, size } = this.#handle;
    const type = this.#datatypeOf(x);
    checkRank("to", to, size);
    checkTag(tag);
    for (const piece of piecesOf(x)) mpi.MPI_Send(this.#arrays.addressOf(piece), piece.length, type, to, tag, comm);
  }

  receive(x: TypedArray, from: number | "any", tag: number | "any"): Received {
    const type = this.#datatypeOf(x);
    let received = this.#wanted(from, tag);
    for (const piece of piecesOf(x)) {
      const address = this.#arrays.addressOf(piece);
      mpi.MPI_Recv(address, piece.length, type, received.from, received.tag, this.#handle.comm, this.#status);
      received = this.#received(piece);
    }
    return received;
  }

  swap(
    x: TypedArray,
    to: number,
    sendTag: number,
    out: TypedArray,
    from: number | "any",
    tag: number | "any",
  ): Received {
    const { comm, size } = this.#handle;
    const [sentType, type] = [this.#datatypeOf(x), this.#datatypeOf(out)];
    const [input, output] = [this.#arrays.addressOf(x), this.#arrays.addressOf(out)];
    const wanted = this.#wanted(from, tag);
    checkRank("to", to, size);
    checkTag(sendTag);
    if (overlaps(input, x.byteLength, output, out.byteLength))
      throw usageError("out overlaps x. sendRecv needs two separate buffers.");
    if (Math.max(x.length, out.length) <= MAX_COUNT) {
      const sent = [input, x.length, sentType, to, sendTag] as const;
      mpi.MPI_Sendrecv(...sent, output, out.length, type, wanted.from, wanted.tag, comm, this.#status);
      return this.#received(out);
    }
    const sending = new Requests();
    for (const piece of piecesOf(x)) {
      const address = this.#arrays.addressOf(piece);
      sending.add("MPI_Isend", libmpi.raw.MPI_Isend(address, piece.length, sentType, to, sendTag, comm, sending.next));
    }
    try {
      return this.receive(out, from, tag);
    } finally {
      while (!sending.test());
    }
  }

  #datatypeOf(x: TypedArray): number {
    return this.#datatypes[elementTypeOf(x).id]!;
  }

  #wanted(from: number | "any", tag: number | "any"): Received {
    const { size, constants } = this.#handle;
    return {
      from: from === "any" ? constants.MPI_ANY_SOURCE : checkRank("from", from, size),
      tag: tag === "any" ? constants.MPI_ANY_TAG : checkTag(tag),
    };
  }

  /** MPI refuses a message that is too long, but not one that is too short. */
  #received(x: TypedArray): Received {
    const { rank, constants } = this.#handle;
    const [from, tag] = [this.#status[constants.MPI_SOURCE / 4]!, this.#status[constants.MPI_TAG / 4]!];
    mpi.MPI_Get_count(this.#status, this.#datatypeOf(x), this.#count);
    if (this.#count[0] === x.length) return { from, tag };
    mpi.MPI_Get_count(this.#status, constants.MPI_BYTE, this.#count);
    const sent = this.#count[0]! < 0 ? "fewer" : this.#count[0];
    const message = `Rank ${from} sent ${sent} bytes, but rank ${rank} expected ${x.byteLength}.`;
    throw new BuncclError("mismatch", message, { ranks: [from, rank] });
  }
}

/** Each library has its own limit, of at least 32,767, and says so itself. */
function checkTag(tag: number): number {
  checkWhole("tag", tag, 0, MAX_COUNT);
  return tag;
}

function piecesOf(x: TypedArray): TypedArray[] {
  if (x.length <= MAX_COUNT) return [x];
  const count = Math.floor(x.length / MAX_COUNT) + 1;
  return Array.from({ length: count }, (_, i) => x.subarray(i * MAX_COUNT, (i + 1) * MAX_COUNT));
}
