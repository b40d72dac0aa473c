import { join } from "node:path";
import { CLI, freePort, ROOT, run, runAlone, scriptOf, writeFile } from "./processes";

const quoted = (words) => words.map((word) => Bun.$.escape(String(word))).join(" ");

/** Runs commands side by side on a private network. Each is a machine's number and its words. */
export async function onMachines(count, commands, { env, ...options } = {}) {
  const starts = commands.map(([host, ...words], i) => `$ON host${host} ${quoted(words)} & pids[${i}]=$!`);
  const script = `${starts.join("\n")}
    for pid in "\${pids[@]}"; do wait $pid; statuses+=($?); done
    echo "statuses \${statuses[*]}"`;
  const { stdout, stderr } = await run([join(ROOT, "test/support/network.sh"), String(count), script], {
    ...options,
    env: { NO_COLOR: "1", ...env },
  });
  const [, output = stdout, list = "1"] = /^(.*)statuses ([\d ]+)\n$/s.exec(stdout) ?? [];
  const statuses = list.split(" ").map(Number);
  return { stdout: output, stderr, statuses, status: Math.max(...statuses) };
}

/** The command of machine `node`, in a job with `layout[i]` ranks on machine i. */
function launcherOf(layout, node, rendezvous) {
  const place = ["--nodes", layout.length, "--node-rank", node, "--rendezvous", rendezvous];
  return [...CLI, "run", "-n", layout[node], ...place].map(String);
}

/** For each launcher, the commands that start a job with `layout[i]` ranks on machine i. */
export const LAUNCHERS = {
  "bunccl run": (layout, script) => layout.map((_, node) => [node, ...launcherOf(layout, node, "host0:29400"), script]),

  // These two stand in for their launchers by setting the variables that those document.
  torchrun: (layout, script) =>
    eachRank(layout, script, ({ rank, size, localRank, node }) => ({
      RANK: rank,
      WORLD_SIZE: size,
      LOCAL_RANK: localRank,
      LOCAL_WORLD_SIZE: layout[node],
      MASTER_ADDR: "host0",
      MASTER_PORT: 29500,
      TORCHELASTIC_RUN_ID: "none",
    })),
  srun: (layout, script) =>
    eachRank(layout, script, ({ rank, size, localRank, node }) => ({
      // Its ranks are dealt from the last machine back, so the first machine does not have rank 0.
      SLURM_PROCID: size - 1 - rank,
      SLURM_STEP_NUM_TASKS: size,
      SLURM_STEP_NUM_NODES: layout.length,
      SLURM_LOCALID: localRank,
      SLURM_NODEID: node,
      SLURM_STEP_NODELIST: `host[0-${layout.length - 1}]`,
      SLURM_JOB_ID: 4242,
      SLURM_STEP_ID: 0,
    })),
};

function eachRank(layout, script, variables) {
  const places = layout.flatMap((ranks, node) =>
    Array.from({ length: ranks }, (_, localRank) => ({ node, localRank })),
  );
  return places.map((place, rank) => {
    const settings = Object.entries(variables({ ...place, rank, size: places.length })).map((pair) => pair.join("="));
    return [place.node, "env", ...settings, process.execPath, script];
  });
}

/** The same for one of `MPIS`. */
export function mpirun(mpi) {
  const shell = writeFile("shell", `#!/bin/sh\nexec ${quoted([join(ROOT, "test/support/network.sh")])} --shell "$@"\n`);
  Bun.spawnSync(["chmod", "+x", shell]);
  return (layout, script) => {
    const hosts = layout.map((ranks, node) => `host${node}:${ranks}`).join();
    const settings = (pairs) => Object.entries(pairs).flatMap((pair) => ["--mca", ...pair]);
    const flags =
      mpi.abi === "openmpi"
        ? [
            "--host",
            hosts,
            ...settings({
              plm: "^isolated",
              plm_rsh_agent: shell,
              btl: "^ofi,uct,openib",
              btl_tcp_if_include: "eth0",
              oob_tcp_if_include: "eth0",
            }),
          ]
        : ["-hosts", hosts, "-launcher", "ssh", "-launcher-exec", shell, "-iface", "eth0"];
    const env = Object.entries({
      ...mpi.env,
      UCX_NET_DEVICES: "eth0",
      UCX_TLS: "tcp,self",
      FI_TCP_IFACE: "eth0",
      FI_PROVIDER: "tcp",
    }).map((pair) => pair.join("="));
    return [[0, "env", ...env, ...mpi.command(layout.reduce((a, b) => a + b)), ...flags, process.execPath, script]];
  };
}

/**
 * Goes between mpirun and a rank's command, and makes each rank a machine of its own with no network to set up.
 * A host name of its own would not, as the ranks could still share memory.
 */
export const AS_OWN_MACHINE = ["sh", "-c", 'BUNCCL_HOSTID=host$OMPI_COMM_WORLD_RANK$PMI_RANK exec "$@"', "sh"];

/** For a job that is to find no UCX. */
export const NO_UCX = { BUNCCL_LIBUCX: "/nowhere/libucp.so.0" };

/** Runs `bunccl run` once for each machine, all on loopback and told apart by BUNCCL_HOSTID. It needs no root. */
export async function runOnLoopback(layout, body, { data, env, flags = [], port = freePort(), ...options } = {}) {
  const script = typeof body === "string" ? body : scriptOf(body, data);
  const all = await Promise.all(
    layout.map((_, node) => {
      const cmd = [...launcherOf(layout, node, `127.0.0.1:${port}`), ...flags, script];
      return run(cmd, { ...options, env: { BUNCCL_HOSTID: `host${node}`, ...env } });
    }),
  );
  const [stdout, stderr] = ["stdout", "stderr"].map((name) => all.map((each) => each[name]).join(""));
  const statuses = all.map(({ status }) => status);
  return { stdout, stderr, statuses, status: Math.max(...statuses) };
}

/** The variables that let ranks with no launcher meet on loopback. Each rank needs its RANK too. */
export const loopbackJob = (size, port = freePort()) => ({
  WORLD_SIZE: `${size}`,
  MASTER_ADDR: "127.0.0.1",
  MASTER_PORT: "1",
  BUNCCL_RENDEZVOUS: `127.0.0.1:${port}`,
});

/** Runs such a job with rank r on `machines[r]`, and gives each rank's result. */
export function runApart(machines, body, { data, env } = {}) {
  const job = { ...env, ...loopbackJob(machines.length) };
  const runRank = (machine, rank) =>
    runAlone(body, { data, env: { ...job, RANK: `${rank}`, BUNCCL_HOSTID: `host${machine}` } });
  return Promise.all(machines.map(runRank));
}

export function runOnMachines(launcher, layout, body, { data, ...options } = {}) {
  return onMachines(layout.length, launcher(layout, scriptOf(body, data)), options);
}
