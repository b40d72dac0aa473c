import type { Steps } from "../core/operation";
import { checkMemoryIsFree } from "../host/memory";
import { Segment } from "../host/segment";
import { SharedFile } from "../host/shared-file";
import { Commons } from "./commons";
import type { Control } from "./control";
import { peerLostError } from "./failure";

/**
 * Gives each of `sharers` a part of at least `bytes`, full of zeros, in new memory that they all map. Every rank of
 * `control` runs it, each with the ranks on its machine that it shares with, or with none. A rank that gives up with
 * the memory mapped first passes it to `onGivingUp`, because a late peer may yet finish.
 */
export function* shareSegment(
  control: Control,
  sharers: readonly number[],
  bytes: number,
  purpose: string,
  onGivingUp?: (segment: Segment) => void,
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
    unlessShared.defer(() => onGivingUp?.(segment!));
  });
  unlessShared.move();
  return segment;
}

/**
 * The same for a new communicator, in which this rank will be `rank`. A rank that finishes after its peers have given
 * up on it gets their error, and not a communicator that nobody else has.
 */
export function* shareCommons(
  parent: Control,
  sharers: readonly number[],
  bytes: number,
  rank: number,
): Steps<Segment | undefined> {
  const commonsIn = (segment: Segment): Commons => new Commons(segment, sharers.indexOf(parent.members.rank));
  const segment = yield* shareSegment(parent, sharers, bytes, "staging", (abandoned) =>
    commonsIn(abandoned).publishFailure(peerLostError(rank, "gave up", parent.describe())),
  );
  if (segment && commonsIn(segment).hasFailed && parent.board.commons.hasFailed) {
    segment.unmap();
    parent.watch.check();
  }
  return segment;
}
