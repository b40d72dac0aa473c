import { hasCode } from "../../core/error";
import type { Steps } from "../../core/operation";
import { checkMemoryIsFree } from "../../host/memory";
import { Segment } from "../../host/segment";
import { SharedFile } from "../../host/shared-file";
import type { ControlPlane } from "./control-plane";

/**
 * Gives each of `sharers` a part of at least `bytes`, full of zeros, in new memory that they all map. Every rank of
 * `control` runs it, each with the ranks on its machine that it shares with, or with none.
 */
export function* shareSegment(
  control: ControlPlane,
  sharers: readonly number[],
  bytes: number,
  purpose: string,
  sparseBytes = 0,
): Steps<Segment | undefined> {
  const position = sharers.indexOf(control.members.rank);
  const partBytes = Segment.partBytes(bytes);
  using files = new DisposableStack();
  using unlessShared = new DisposableStack();

  const places = yield* control.allGatherResults(() => {
    if (position !== 0) return undefined;
    checkMemoryIsFree(sharers.length * partBytes, `${purpose} for all ${sharers.length} ranks`);
    return files.use(SharedFile.create(sharers.length * partBytes + sparseBytes)).place;
  });

  let segment: Segment | undefined;
  const map = (mayMiss: boolean): boolean => {
    if (position < 0 || segment) return true;
    let file: SharedFile;
    try {
      file = files.use(SharedFile.open(places[sharers[0]!]!, control.watchdog.timeout));
    } catch (error) {
      if (mayMiss && hasCode(error, "unavailable")) return false;
      throw error;
    }
    segment = new Segment(file, position, sharers.length, partBytes, sparseBytes);
    unlessShared.defer(() => segment!.unmap());
    return true;
  };
  // Serving takes a thread, so it starts only once a rank has been unable to do without.
  const haveMapped = yield* control.allGatherResults(() => map(true));
  if (haveMapped.includes(false)) {
    yield* control.allGatherResults(
      () => position === 0 && sharers.some((rank) => !haveMapped[rank]) && SharedFile.serve(),
    );
    yield* control.allGatherResults(() => map(false));
  }
  unlessShared.move();
  return segment;
}
