import { Call, COLLECTIVE } from "../core/call";
import { Procedure } from "../core/operation";
import type { Segment } from "../host/segment";
import { SharedFile } from "../host/shared-file";
import { Board } from "./board";
import { jobMemoryBytes, mapJobMemory } from "./job-memory";
import { type Placement, readPlacement } from "./placement";
import type { Roster } from "./roster";
import { SHARE_PAYLOAD_BYTES, shareSegment } from "./share";
import { Watch } from "./watch";

let joined: Job | undefined;

/** This process's membership of its job. It lasts as long as the process, and serves every communicator. */
export class Job {
  readonly rank: number;
  readonly size: number;
  readonly roster: Roster;
  readonly #board: Board;
  #lastMeeting: Promise<unknown> = Promise.resolve();

  static join(): Job {
    joined ??= new Job(readPlacement());
    return joined;
  }

  private constructor({ rank, size, launcher }: Placement) {
    using file = launcher ? SharedFile.open(launcher.pid, launcher.fd) : SharedFile.create(jobMemoryBytes(size));
    const memory = mapJobMemory(file, size);
    this.rank = rank;
    this.size = size;
    this.roster = memory.roster;
    this.#board = new Board(memory.board, rank, SHARE_PAYLOAD_BYTES);
    this.roster.join(rank);
  }

  /** Waits for every rank to ask, and gives them one new segment. Meetings happen in the order asked for. */
  meet(partBytes: number, timeout: number): Promise<Segment> {
    const meeting = this.#lastMeeting.then(async () => {
      const watch = new Watch(this.#board, this.roster, timeout);
      watch.check();
      this.#board.begin(new Call().set(COLLECTIVE.init));
      using sharing = new Procedure(shareSegment(this.#board, partBytes, "staging"));
      await watch.settle(sharing);
      return sharing.result;
    });
    this.#lastMeeting = meeting.catch(() => {});
    return meeting;
  }
}
