import { expect, test } from "bun:test";
import * as fc from "fast-check";
import { PlainReader, writePlain, written } from "../../src/comm/messages/plain";
import { passAlone } from "../support/processes";

function copied(value) {
  const bytes = writePlain("tag", value);
  return bytes > 0 ? new PlainReader().read(Buffer.from([0xff, ...written.subarray(0, bytes)]), 1) : undefined;
}

test("whatever is written reads back as its structured clone", () => {
  const key = fc.oneof(fc.string({ unit: "binary", maxLength: 40 }), fc.string());
  const more = { withSparseArray: true, withDate: true, withNullPrototype: true, withBigInt: true };
  let plain = 0;
  const holds = (value) => {
    const copy = copied(value);
    if (copy && ++plain) expect(copy).toStrictEqual(["tag", structuredClone(value)]);
  };
  fc.assert(fc.property(fc.anything({ key, stringUnit: "binary", ...more }), holds), { seed: 1, numRuns: 3000 });
  expect(plain).toBeGreaterThan(500);
});

test("values at each limit are either exact or left to the clone", () => {
  const texts = [0, 31, 32, 5000].flatMap((length) => ["a", "é", "€", "\ufeff", "\0"].map((c) => c.repeat(length)));
  for (const value of [...texts, 32767, 32768, -32768, -32769, -0, Number.NaN, Array(256).fill(0.5)])
    expect(copied({ value })).toStrictEqual(["tag", { value }]);
  const [shared, wide] = [{}, Object.fromEntries(Array.from({ length: 5000 }, (_, i) => [`k${i}`, i]))];
  for (const value of ["\ud800", "a".repeat(6000), [shared, shared], Array(257).fill(0), wide, Symbol(), () => {}])
    expect(copied(value)).toBeUndefined();
});

test("a getter that sends, or throws, spoils no message", () => {
  const withGetter = (get) => Object.defineProperty({ a: 1 }, "b", { get, enumerable: true });
  expect(copied(withGetter(() => writePlain(0, "inner")))).toEqual(["tag", { a: 1, b: 0 }]);
  expect([copied(withGetter(() => JSON.parse("{"))), copied(2)]).toEqual([undefined, ["tag", 2]]);
});

test("a frozen Object.prototype blocks no key", async () => {
  const output = await passAlone(async () => {
    using comm = await init();
    Object.freeze(Object.prototype);
    comm.sendValue({ constructor: 1, the: 3 }, 0);
    console.log(JSON.stringify(comm.recvValue().value));
  });
  expect(output).toBe('{"constructor":1,"the":3}\n');
});
