/** The ranks that have come after a job's start, as the rendezvous keeps them. Their numbers follow the job's, and are never used twice. */
export class Newcomers {
  count = 0;
  /** In the order that they came. */
  readonly waiting = new Set<number>();

  nextRank(jobSize: number): number {
    return jobSize + this.count++;
  }

  /** Hands out so many, or none if fewer wait. Without a count it hands out all. */
  claim(count = this.waiting.size): number[] {
    const ranks = this.waiting.size >= count ? [...this.waiting].slice(0, count) : [];
    for (const rank of ranks) this.waiting.delete(rank);
    return ranks;
  }
}
