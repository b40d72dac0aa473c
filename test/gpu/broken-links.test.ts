// The test of peer access, and the paths that keep off a link that fails it.
import { expect, setDefaultTimeout, test } from "bun:test";
import { doubleEnvironment } from "../support/double";
import { full, needs } from "../support/needs";
import { expectSuccess, passAlone, passJob, runAlone, runJob } from "../support/processes";

setDefaultTimeout(120_000);

needs("double", "peer access that is advertised but broken", () => {
  const inGroup = async ({ transport }) => {
    for (let again = 0; again < 2; again++) {
      using group = await DeviceGroup.open([0, 1, 2], { transport, timeout: 30_000 });
      const xs = group.devices.map((device, rank) => upload(device, new Int32Array(9).fill(rank + 1)));
      group.allReduce(xs);
      console.log(group.transport, process.env.NCCL_P2P_DISABLE, String(xs[2].read()[8]));
    }
  };
  const inJob = async ({ rank }) => {
    for (let again = 0; again < 2; again++) {
      using comm = await init({ timeout: 30_000 });
      const x = upload(comm.gpu, new Int32Array(9).fill(rank + 1));
      comm.allReduce(x);
      console.log(comm.transports.gpu, process.env.NCCL_P2P_DISABLE, String(x.read()[8]));
    }
  };

  const inBoth = (env) => Promise.all([runAlone(inGroup, { env }), runJob(3, inJob, { env })]);

  full.test.each(["DOUBLE_DEAD_LINK", "DOUBLE_HUNG_LINK"])("as with %s is avoided, and said once", async (fault) => {
    const env = doubleEnvironment({ [fault]: "2-1" });
    const [group, job] = await inBoth(env);
    expect([expectSuccess(group), expectSuccess(job)]).toEqual([2, 6].map((lines) => "nccl 1 6\n".repeat(lines)));
    expect(group.stderr).toMatch(
      /^(.* is stuck.*\n)?bunccl: Peer access is advertised, but a copy failed from GPU 2 to GPU 1\.[^\n]*\n$/,
    );
    expect(job.stderr.replace(/.* is stuck.*\n/, "")).toMatch(
      /^bunccl: [^\n]* from rank 2's GPU to rank 1's\.[^\n]*\n$/,
    );
  });

  needs("full", "or seems so", () => {
    test("while a copy stalls for a few seconds is kept", async () => {
      const env = doubleEnvironment({ DOUBLE_STALLED_LINK: "2-1" });
      const results = await inBoth(env);
      expect(results.map(expectSuccess)).toEqual([2, 6].map((lines) => "nccl undefined 6\n".repeat(lines)));
    });
  });

  test.each([
    ["without NCCL", { DOUBLE_NCCL: "21000" }],
    ["that NCCL has started with", {}],
  ])("%s is kept from transfers too", async (_, more) => {
    const body = async ({ rank }) => {
      using comm = await init();
      const x = upload(comm.gpu, new Int32Array(1 << 16).fill(rank + 1));
      if (rank > 0) comm.recv(x, rank - 1);
      if (rank < 2) comm.send(x, rank + 1);
      comm.allReduce(x);
      console.log(`${x.read()[5]} ${comm.transports.gpu}`);
    };
    const result = await runJob(3, body, { env: doubleEnvironment({ DOUBLE_DEAD_LINK: "1-2", ...more }) });
    expect(expectSuccess(result)).toBe("3 staged\n".repeat(3));
    expect(result.stderr).toMatch(/^[^\n]* from rank 1's GPU to rank 2's\.[^\n]*\n$/);
  });

  test("is kept from a group's copies", async () => {
    const body = async () => {
      using group = await DeviceGroup.open([0, 1]);
      const [xs, outs] = [1, 7].map((n) => group.devices.map((gpu, i) => upload(gpu, Int8Array.of(n + i))));
      group.sendRecv(xs, [1, 0], outs, [1, 0]);
      console.log(String(outs.map((out) => out.read())));
    };
    const env = doubleEnvironment({ DOUBLE_DEAD_LINK: "0-1" });
    expect(await passAlone(body, { env })).toBe("2,1\n");
  });

  test("is refused to a group whose NCCL has already started, unless that was told to avoid it", async () => {
    const body = async () => {
      for (const members of ["01", "023", "10"]) {
        try {
          using group = await DeviceGroup.open([...members].map(Number));
          console.log(group.transport);
        } catch ({ code, ranks, message }) {
          console.log(`${code} ${ranks} ${/NCCL_P2P_DISABLE=1/.test(message)}`);
        }
      }
    };
    const outputWith = async (more) =>
      passAlone(body, { env: doubleEnvironment({ DOUBLE_DEAD_LINK: "2-3", ...more }) });
    expect(await outputWith({})).toBe("nccl\nunavailable 1,2 true\nnccl\n");
    expect(await outputWith({ NCCL_P2P_DISABLE: "1" })).toBe("nccl\n".repeat(3));
  });

  test("is refused to a plan over NCCL whose helper has it", async () => {
    const body = async () => {
      using group = await DeviceGroup.open([1, 3], { transport: "nccl", helpers: [2], paths: "1-2-3" });
      const xs = group.devices.map((gpu) => gpu.alloc("int32", 1 << 18));
      assertFails(() => group.broadcast(xs), "unavailable", /NCCL_P2P_DISABLE=1/);
    };
    await passAlone(body, { env: doubleEnvironment({ DOUBLE_DEAD_LINK: "2-3" }) });
  });

  test("is staged around without NCCL, and refused for ipc", async () => {
    const env = doubleEnvironment({ DOUBLE_DEAD_LINK: "0-2", DOUBLE_NCCL: "21000" });
    expect(await passJob(3, inJob, { env })).toBe("staged 1 6\n".repeat(6));
    const { stderr } = await runAlone(inGroup, { data: { transport: "ipc" }, env });
    expect(stderr).toMatch(/GPU 0 has no peer access to GPU 2/);
  });
});
