import type { Steps } from "../core/operation";
import { checkMemoryIsFree } from "../host/memory";
import { Segment } from "../host/segment";
import { SharedFile } from "../host/shared-file";
import type { Control } from "./control";

/**
 * Gives each of `sharers` a part of at least `bytes`, full of zeros, in new memory that they all map. Every rank of
 * `control` runs it, each with the ranks on its machine that it shares with, or with none.
 */
export function* shareSegment(
  control: Control,
  sharers: readonly number[],
  bytes: number,
  purpose: string,
): Steps<Segment | undefined> {
  const position = sharers.indexOf(control.members.rank);
  const partBytes = Segment.partBytes(bytes);
  using files = new DisposableStack();
  using unlessShared = new DisposableStack();

  const places = yield* control.together(() => {
    if (position !== 0) return undefined;
    checkMemoryIsFree(sharers.length * partBytes, `${purpose} for all ${sharers.length} ranks`);
    return { pid: process.pid, fd: files.use(SharedFile.create(sharers.length * partBytes)).fd };
  });

  let segment: Segment | undefined;
  yield* control.together(() => {
    if (position < 0) return;
    const { pid, fd } = places[sharers[0]!]!;
    segment = new Segment(files.use(SharedFile.open(pid, fd)), position, sharers.length, partBytes);
    unlessShared.defer(() => segment!.unmap());
  });
  unlessShared.move();
  return segment;
}
