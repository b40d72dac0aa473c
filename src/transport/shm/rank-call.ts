import { type Call, REDUCES, TO_ROOT } from "../../core/call";
import { hostKernels, type Reducer } from "../../host/kernels";
import { struct } from "../../host/struct";

/**
 * One rank's side of a `Call` and its buffers, in numbers that machine code can read. Even blocks grow in proportion, so it
 * can be prepared for a count of 1, and then be placed with any count as its `scale`.
 */
export class RankCall extends struct({
  traits: "int",
  root: "int",
  elementBytes: "int",
  reduce: "reference",
  /** With more than two ranks, it takes its inputs' lines so that this core can write them next. */
  reduceClaiming: "reference",
  input: "number",
  output: "number",
  /** Of the whole message, or of the longest block. */
  bytes: "number",
  scale: "number",
}) {
  declare reduce: Reducer;
  declare reduceClaiming: Reducer;
  private readonly rank: number;
  // By peer, in bytes.
  private readonly sent: Float64Array;
  private readonly received: Float64Array;
  private readonly inputOffsets: Float64Array;
  private readonly outputOffsets: Float64Array;
  private readonly peerOffsets: Float64Array;

  constructor(rank: number, size: number) {
    super();
    this.rank = rank;
    this.sent = new Float64Array(size);
    this.received = new Float64Array(size);
    this.inputOffsets = new Float64Array(size);
    this.outputOffsets = new Float64Array(size);
    this.peerOffsets = new Float64Array(size);
  }

  /** It is all that a call of one step needs. */
  prepare(call: Call): void {
    this.traits = call.traits;
    this.root = call.root;
    this.elementBytes = call.type.bytes;
    if (call.traits & REDUCES) this.reduce = hostKernels().reducer(call.type, call.op);
  }

  prepareLong(call: Call): void {
    const { rank } = this;
    if (call.traits & REDUCES) this.reduceClaiming = hostKernels().reducer(call.type, call.op, call.size > 2);
    for (let peer = 0; peer < call.size; peer++) {
      this.sent[peer] = call.bytesBetween(rank, peer);
      this.received[peer] = call.bytesBetween(peer, rank);
      this.inputOffsets[peer] = call.inputOffset(rank, peer);
      this.outputOffsets[peer] = call.outputOffset(peer, rank);
      this.peerOffsets[peer] = call.inputOffset(peer, rank);
    }
  }

  place(input: number, output: number, bytes: number, scale: number): void {
    this.input = input;
    this.output = output;
    this.bytes = bytes;
    this.scale = scale;
  }

  has(traits: number): boolean {
    return (this.traits & traits) !== 0;
  }

  receives(rank: number): boolean {
    return (this.traits & TO_ROOT) === 0 || rank === this.root;
  }

  bytesTo(peer: number): number {
    return this.scale * this.sent[peer]!;
  }

  bytesFrom(peer: number): number {
    return this.scale * this.received[peer]!;
  }

  /** Where those bytes are. */
  inputFor(peer: number): number {
    return this.input + this.scale * this.inputOffsets[peer]!;
  }

  outputFor(peer: number): number {
    return this.output + this.scale * this.outputOffsets[peer]!;
  }

  /** How far into the peer's input this rank's block starts. */
  offsetAt(peer: number): number {
    return this.scale * this.peerOffsets[peer]!;
  }
}
