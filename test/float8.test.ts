import { expect, setDefaultTimeout, test } from "bun:test";
import { fromFloat8e4m3, fromFloat8e5m2, toFloat8e4m3, toFloat8e5m2 } from "bunccl";
import { AS_BITS } from "./support/reference";

setDefaultTimeout(120_000);

test.each([
  ["float8e4m3", toFloat8e4m3, fromFloat8e4m3],
  ["float8e5m2", toFloat8e5m2, fromFloat8e5m2],
])("%s converts every value, every tie, and the doubles beside them", (dtype, to, from) => {
  const { value, bits } = AS_BITS[dtype];
  const all = [...Array(256).keys()];
  expect(all.map(from)).toEqual(all.map(value));
  const points = all.flatMap((each) => [value(each), (value(each) + value((each + 1) % 256)) / 2]);
  const near = points.flatMap((point) => [point, point * (1 - 2 ** -52), point * (1 + 2 ** -52)]);
  expect(near.map(to)).toEqual(near.map(bits));
});

test("what is too large saturates, and every NaN is 0x7f, as in CUDA", () => {
  expect([448, 465, 1e300, Infinity, -Infinity, Number.NaN].map(toFloat8e4m3)).toEqual([126, 126, 126, 126, 254, 127]);
  expect([57_344, 61_440, Infinity, -Infinity, Number.NaN].map(toFloat8e5m2)).toEqual([123, 123, 123, 251, 127]);
  expect([2 ** -10, -0, 1.5 * 2 ** -10].map(toFloat8e4m3)).toEqual([0, 128, 1]);
});
