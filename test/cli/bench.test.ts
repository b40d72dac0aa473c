import { expect, setDefaultTimeout, test } from "bun:test";
import { hostSubject, measure, tableFooter } from "bunccl/measure";
import { parseSize } from "../../src/measure/sweep";
import { needs } from "../support/needs";
import { CLI, expectSuccess, run } from "../support/processes";
import { assertFails } from "../support/reference";

setDefaultTimeout(120_000);

async function bench(flags) {
  const output = expectSuccess(await run([...CLI, "bench", ...flags.split(" ")]));
  expect(output).toContain("# Out of bounds values : 0 OK\n# Avg bus bandwidth    : ");
  const lines = output.trimEnd().split("\n");
  return { output, rows: lines.filter((line) => !line.startsWith("#")).map((line) => line.trim().split(/\s+/)) };
}

test("the table has nccl-tests' columns, sizes and formulas", async () => {
  const { output, rows } = await bench("all_reduce --on host --ranks 4 -b8 --maxbytes=2MB -f 64 -n 3 -w 0");
  expect(output).toContain(
    "#       size         count      type   redop    root     time   algbw   busbw  #wrong     time   algbw   busbw  #wrong\n",
  );
  expect(rows.map((row) => row.slice(0, 5).join(" "))).toEqual(
    [8, 512, 32768, 2097152].map((b) => `${b} ${b / 4} float sum -1`),
  );
  const [size, , , , , time, algbw, busbw, wrong] = rows.at(-1).map(Number);
  expect(algbw).toBeCloseTo(size / time / 1e3, 1);
  expect(busbw).toBeCloseTo(1.5 * algbw, 1);
  expect(wrong).toBe(0);
});

test("every type and operator validates", async () => {
  expect((await bench("all_reduce --on host --ranks 3 -b 50K -e 50K -d all -o all -n 1")).rows).toHaveLength(60);
});

test("broadcast runs every root, in steps, on shared arrays", async () => {
  const { rows } = await bench("broadcast --arrays shared -b 0 -e 32K -i 16K -r all -d half -c 0");
  expect(rows.map((row) => [0, 2, 3, 4, 8].map((i) => row[i]).join(" "))).toEqual(
    [0, 1].flatMap((root) => [0, 16384, 32768].map((size) => `${size} half none ${root} N/A`)),
  );
});

test("a wrong result is counted", () => {
  const faulty = {
    rank: 0,
    size: 1,
    barrier() {},
    allGatherValues: (value) => [value],
    broadcast: (x, { out }) => out.set(x.subarray(0, -3)),
  };
  const testCase = { pattern: "broadcast", dtype: "float32", count: 10_000, op: "sum", root: 0 };
  const row = measure(hostSubject(faulty), testCase, { iterations: 1, warmups: 0, checks: 1 });
  expect(tableFooter([row])).toContain("3 FAILED");
});

test("sizes are read as people write them", () => {
  expect(["8", "8B", "128k", "128KB", "1.5M", "2 GiB", ".5g"].map(parseSize)).toEqual([
    8,
    8,
    2 ** 17,
    2 ** 17,
    1.5 * 2 ** 20,
    2 ** 31,
    2 ** 29,
  ]);
  for (const text of ["", "M", "-1", "1,5M", "1e3", "8Q", "9".repeat(30)])
    assertFails(() => parseSize(text), "usage", /not a size/);
});

test.each([
  ["all_sum", /Allowed choices/],
  ["all_reduce --frobnicate", /unknown option/],
  ["all_reduce -d complex", /Use one of: int8/],
  ["all_reduce -o mean", /Allowed choices/],
  ["all_reduce -b 1G", /-b \(1 GiB\) is above -e \(32 MiB\)/],
  ["all_reduce -i 0", /never reach/],
  ["all_reduce -b 0 -f 2", /never reach/],
  ["all_reduce -f 1.5", /whole number/],
  ["all_reduce -n 0", /whole number/],
  ["all_reduce --on host -e 8G", /ends at 4 GiB/],
  ["all_reduce --on host --transport nccl", /--transport nccl is for GPUs/],
  ["all_reduce --devices 0,0 --ranks 3", /2 GPUs are listed/],
  ["broadcast --on host -r 2", /--root 2 is out of range/],
])("bench %s is refused", async (flags, message) => {
  const { status, stderr, stdout } = await run([...CLI, "bench", ...flags.split(" ")]);
  expect(stderr).toMatch(message);
  expect([status, stdout]).toEqual([6, ""]);
});

needs("cuda", "bench on a GPU", () => {
  test.each(["all_reduce -d all", "broadcast -r 2"])("%s validates, and says that the GPU is shared", async (flags) => {
    const { output, rows } = await bench(`${flags} --devices 0,0,0 -b 40 -e 40M -f 1024`);
    expect(output).toContain("Ranks share a GPU");
    expect(rows.at(-1)[0]).toBe("41943040");
  });
});
