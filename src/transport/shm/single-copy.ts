import { libc } from "../../../ffi/libc";
import { clip, MiB } from "../../core/size";
import { struct } from "../../host/struct";
import type { ShmContext } from "./common";
import type { RankCall } from "./rank-call";

const [OFFER, READ, REPORT, JUDGE, HEAR] = [0, 1, 2, 3, 4];
/** The numbers that ride with the first step, and the one of the other two. */
const [NAMESPACE, PID, ADDRESS, HAS_FAILED] = [0, 1, 2, 0];
/** One read cannot be interrupted, and shows the peers no progress, so long blocks take several rounds. */
const PIECE_BYTES = MiB;
const WORD = 4_294_967_296;

/**
 * A long scatter, whose root would otherwise copy every block by itself. Each rank has the kernel copy its block out of the root's
 * array, and reports. Only then does the root vouch for what was read, since its array might have been taken away meanwhile.
 *
 * A container may forbid that. The root then tells all ranks, and this call and all later ones go through staging.
 */
export class SingleCopyScatter extends struct({ phase: "int", offset: "number", hasFailed: "boolean" }) {
  private readonly shm: ShmContext;
  private readonly call: RankCall;
  private readonly read = libc.raw.process_vm_readv;
  private readonly pid = process.pid;
  /** Each is a `struct iovec`. */
  private readonly local = new Int32Array(4);
  private readonly remote = new Int32Array(4);

  constructor(shm: ShmContext, call: RankCall) {
    super();
    this.shm = shm;
    this.call = call;
  }

  start(): void {
    this.phase = OFFER;
    this.offset = 0;
    this.hasFailed = false;
  }

  /** Once it has returned true, the scatter is done unless `shm.mayRead` has become false. */
  advance(): boolean {
    const { ring } = this.shm;
    const { root } = this.call;
    const isRoot = ring.rank === root;
    while (true) {
      const { phase } = this;
      const hearsRoot = !isRoot && (phase === READ || phase === HEAR);
      if ((hearsRoot && !ring.arrivedFrom(root)) || (isRoot && phase === JUDGE && !ring.arrived())) return false;
      if (phase === READ) {
        this.#copy(isRoot);
      } else if (phase === HEAR) {
        this.shm.mayRead = ring.inline(root, HAS_FAILED) === 0;
        this.offset += PIECE_BYTES;
        if (!this.shm.mayRead || this.offset >= this.call.bytes) return true;
      } else {
        if (!ring.hasRoom()) return false;
        this.#post(isRoot);
      }
      this.phase = phase === HEAR ? OFFER : phase + 1;
    }
  }

  #post(isRoot: boolean): void {
    const { ring } = this.shm;
    if (this.phase === OFFER) {
      ring.setInline(NAMESPACE, this.shm.pidNamespace);
      ring.setInline(PID, this.pid);
      ring.setInline(ADDRESS, this.call.input);
    } else {
      for (let rank = 0; rank < ring.size && isRoot && this.phase !== REPORT; rank++)
        if (ring.inline(rank, HAS_FAILED) !== 0) this.hasFailed = true;
      ring.setInline(HAS_FAILED, this.hasFailed ? 1 : 0);
    }
    ring.post();
  }

  #copy(isRoot: boolean): void {
    const { call, shm, local, remote, offset } = this;
    const { ring } = shm;
    const { root } = call;
    const bytes = clip(offset, PIECE_BYTES, call.bytesFrom(root));
    const from = ring.inline(root, ADDRESS) + call.offsetAt(root) + offset;
    const to = call.output + offset;
    if (isRoot && to !== from && bytes > 0) shm.deliver(to, from, bytes, call.bytes * ring.size);
    if (isRoot || bytes === 0) return;
    local[0] = to | 0;
    local[1] = Math.floor(to / WORD);
    remote[0] = from | 0;
    remote[1] = Math.floor(from / WORD);
    local[2] = bytes;
    remote[2] = bytes;
    // In another namespace, that number is another process's.
    const isKnown = shm.pidNamespace !== 0 && ring.inline(root, NAMESPACE) === shm.pidNamespace;
    this.hasFailed = !isKnown || (this.read(ring.inline(root, PID), local, 1, remote, 1, 0) | 0) !== bytes;
  }
}
