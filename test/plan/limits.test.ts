// What would take many gigabytes to plan is refused before it takes them.
import { expect, setDefaultTimeout, test } from "bun:test";
import { Draft, loadTopology, planComposed, Span } from "bunccl/plan";
import { needs } from "../support/needs";
import { CLI, run } from "../support/processes";
import { assertFails } from "../support/reference";

setDefaultTimeout(120_000);

const allToAll = (ranks, block) =>
  new Draft(ranks).add("alltoall", new Span("input", ranks * block), new Span("output", ranks * block));

test("an all-to-all among too many ranks is refused", () => {
  assertFails(
    () => allToAll(1280, 1),
    "usage",
    /may have 800000 multicasts and reductions, and this would have 1638400/,
  );
});

needs("full", "a program that is too large", () => {
  test("is refused by bunccl plan", async () => {
    const { status, stderr } = await run([...CLI, "plan", "alltoall", "--topology", "160xdgx-a100"], {
      timeout: 30_000,
    });
    expect(stderr).toContain("may have 800000 multicasts and reductions");
    expect(status).toBeGreaterThan(0);
  });

  test("is refused if its stripes make it so", async () => {
    const topology = await loadTopology("40xdgx-a100");
    const plan = () => planComposed(allToAll(320, 8), topology, { hierarchy: [40, 8], stripes: 8 });
    assertFails(plan, "usage", /819200 pieces, and the limit is 800000/);
  });

  test("is refused if its calls all write one range", async () => {
    const [draft, topology] = [new Draft(2), await loadTopology("dgx-a100")];
    for (let i = 0; i < 30_000; i++) draft.multicast(new Span("a", 1, i), new Span("b", 1), { from: 0, to: 1 });
    assertFails(() => planComposed(draft, topology), "usage", /Overlapping writes in one epoch/);
  });
});
