// The tests that need something may all be in a group that is skipped, where they could not fail for the lack of it.
import { expect, test } from "bun:test";
import { has, needs, required } from "./support/needs";

for (const name of required) {
  needs(name, `BUNCCL_REQUIRE's ${name}`, () => test("is here", () => expect(has(name)).toBe(true)));
}
