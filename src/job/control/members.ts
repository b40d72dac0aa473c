/** Which of the job's ranks make up a communicator, and how they lie on machines. */
export class Members {
  readonly rank: number;
  readonly size: number;
  /** Each member's rank in the job. */
  readonly jobRanks: readonly number[];
  /** The members on each machine, in order. The first is its machine's leader. */
  readonly machines: readonly (readonly number[])[];
  /** The members on this machine. */
  readonly locals: readonly number[];
  readonly #localRanks: Int32Array;

  /** `machineOf` gives the ranks of one machine the same number. */
  constructor(jobRanks: readonly number[], ownJobRank: number, machineOf: (jobRank: number) => number) {
    this.rank = jobRanks.indexOf(ownJobRank);
    this.size = jobRanks.length;
    this.jobRanks = jobRanks;
    const byMachine = Map.groupBy(jobRanks.keys(), (rank) => machineOf(jobRanks[rank]!));
    this.machines = [...byMachine.values()];
    this.locals = byMachine.get(machineOf(ownJobRank))!;
    this.#localRanks = new Int32Array(this.size).fill(-1);
    for (const [localRank, rank] of this.locals.entries()) this.#localRanks[rank] = localRank;
  }

  get spansMachines(): boolean {
    return this.machines.length > 1;
  }

  /** A member's position among `locals`, or -1 if it is on another machine. */
  localRankOf(rank: number): number {
    return this.#localRanks[rank]!;
  }
}
