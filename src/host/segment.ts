import { fstatSync, readFileSync } from "node:fs";
import { LIBC, libc } from "../../ffi/libc";
import { roundUp } from "../core/size";
import { HUGE_PAGE, mapShared, reserve, unmap, wholePages } from "./memory";
import type { SharedFile } from "./shared-file";

/**
 * A shared file with one equal part for each rank, mapped whole. The mapping starts at this rank's own part
 * and wraps around, so whoever owns the first bytes can unmap it all. The file may end with a sparse region,
 * whose pages are made when they are first used.
 */
export class Segment {
  readonly address: number;
  /** Of the parts, and of all that is mapped. */
  readonly bytes: number;
  readonly mappedBytes: number;
  /** Where each rank's part is in this process. */
  readonly parts: Float64Array;
  readonly #inode: number;

  static partBytes(wanted: number): number {
    return wanted < HUGE_PAGE ? wholePages(wanted) : roundUp(wanted, HUGE_PAGE);
  }

  constructor(file: SharedFile, rank: number, size: number, partBytes: number, sparseBytes = 0) {
    const own = rank * partBytes;
    this.bytes = size * partBytes;
    this.mappedBytes = this.bytes + sparseBytes;
    this.#inode = fstatSync(file.fd).ino;
    file.commit(own, partBytes);
    this.address = reserve(this.mappedBytes);
    try {
      mapShared(this.address, this.bytes - own, file.fd, own);
      if (own > 0) mapShared(this.address + this.bytes - own, own, file.fd, 0);
      if (sparseBytes > 0) mapShared(this.address + this.bytes, sparseBytes, file.fd, this.bytes);
    } catch (error) {
      this.unmap();
      throw error;
    }
    libc.raw.madvise(this.address + this.bytes, sparseBytes, LIBC.MADV_DONTDUMP);
    // Huge pages spare the TLB. A kernel that cannot give them leaves the small ones in place.
    if (partBytes >= HUGE_PAGE) libc.raw.madvise(this.address, partBytes, LIBC.MADV_COLLAPSE);
    this.parts = Float64Array.from({ length: size }, (_, r) => this.address + ((r - rank + size) % size) * partBytes);
  }

  /** For a segment that was given to the collector: whether its file is still at its address. */
  get isMapped(): boolean {
    const line = new RegExp(`^0*${this.address.toString(16)}-\\S+ rw-s \\S+ \\S+ ${this.#inode} `, "m");
    return line.test(readFileSync("/proc/self/maps", "latin1"));
  }

  unmap(): void {
    unmap(this.address, this.mappedBytes);
  }
}
