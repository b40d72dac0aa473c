// Runs an MPI job on a scale model of any topology that bunccl reads, with a rank for each GPU.
//
//   bun bench/studies/scale-model.ts dgx1-v100 bun src/cli/main.ts bench broadcast --topology dgx1-v100 --members 0,1 --helpers 2,3
//
// Every node is a network namespace, and every link a pair of interfaces whose rate is limited in both directions.
// Switches route, and GPUs do not. It needs root, iproute2 and Open MPI 4. All of it lies within a private network, so
// no packet can leave and nothing is left behind.
import { chmodSync, readlinkSync, writeFileSync } from "node:fs";
import { hostname } from "node:os";
import { Command, Option } from "commander";
import { integer, runCommand } from "../../src/cli/support";
import { usageError } from "../../src/core/error";
import { Network } from "../../src/plan/network";
import { loadTopology } from "../../src/topology/load";
import { gpusOf, isFast, type Topology } from "../../src/topology/topology";

/** In MB/s: what one GPU's links add up to, at most. A few cores keep up with that. */
const BUSIEST_GPU = 60;
const FOLDER = "/run/netns";
const MAX_NODES = 250;

interface Options {
  readonly scale?: number;
  readonly ranks?: number;
  readonly inside?: string;
}

/** How many times slower than the real links the model's are, unless the caller says. */
function defaultScale(topology: Topology): number {
  const fast = topology.links.filter(isFast);
  const links = fast.length > 0 ? fast : topology.links;
  const totalOf = (id: string): number =>
    links.reduce((sum, { a, b, bandwidth }) => sum + (a === id || b === id ? bandwidth : 0), 0);
  return (1000 * Math.max(...gpusOf(topology).map((gpu) => totalOf(`gpu${gpu}`)))) / BUSIEST_GPU;
}

function run(cmd: string[], lines: readonly string[] = []): void {
  const { success, stderr } = Bun.spawnSync({ cmd, stdin: Buffer.from(`${lines.join("\n")}\n`) });
  if (!success) throw new Error(`${cmd.join(" ")} failed: ${stderr}`);
}

const addressOf = (node: number): string => `10.77.0.${node + 1}`;

function build(network: Network, scale: number): void {
  const { ids, out, head, links, gpus } = network;
  run(["sh", "-c", `mkdir -p ${FOLDER} && mount -t tmpfs none ${FOLDER}`]);
  const hosts = [`127.0.0.1 localhost ${hostname()}`, ...ids.map((_, node) => `${addressOf(node)} node${node}`)];
  writeFileSync(`${FOLDER}/.hosts`, `${hosts.join("\n")}\n`);
  run(["mount", "--bind", `${FOLDER}/.hosts`, "/etc/hosts"]);
  // The launcher talks to its daemons over a bridge with no limit. Ranks have a route to each other that avoids it.
  run(
    ["ip", "-batch", "-"],
    [
      "link set lo up",
      "link add name launcher up type bridge",
      "addr add 10.77.0.254/24 dev launcher",
      ...ids.flatMap((_, node) => [
        `netns add node${node}`,
        `link add name port${node} master launcher up type veth peer name eth0 netns node${node}`,
      ]),
      ...links.map(
        (_, l) =>
          `link add name link${l} mtu 9000 netns node${head[2 * l]} type veth peer name link${l} mtu 9000 netns node${head[2 * l + 1]}`,
      ),
    ],
  );
  for (const [node, arcs] of out.entries()) {
    const settings = [
      `ip_forward=${Number(node >= gpus)}`,
      "tcp_slow_start_after_idle=0",
      "conf.all.rp_filter=0",
      "conf.default.rp_filter=0",
      "conf.all.send_redirects=0",
      `conf.eth0.arp_ignore=1`,
    ];
    run(["ip", "netns", "exec", `node${node}`, "sysctl", "-qw", ...settings.map((setting) => `net.ipv4.${setting}`)]);
    run(
      ["ip", "-n", `node${node}`, "-batch", "-"],
      [
        `addr add ${addressOf(node)}/24 dev eth0`,
        ...["lo", "eth0", ...arcs.map((arc) => `link${arc >> 1}`)].map((name) => `link set ${name} up`),
        ...ids.slice(0, gpus).flatMap((_, target) => {
          // Where routes tie, GPUs take them in turn, so that all NICs are used.
          const ways = target === node ? [] : network.arcsTowards(node, target);
          const arc = ways[target % ways.length];
          if (arc === undefined) return target === node ? [] : `route add unreachable ${addressOf(target)}/32`;
          return `route add ${addressOf(target)}/32 via ${addressOf(head[arc]!)} dev link${arc >> 1} onlink src ${addressOf(node)}`;
        }),
      ],
    );
    const limit = (arc: number): string =>
      `qdisc add dev link${arc >> 1} root tbf rate ${Math.round((8e9 * network.capacity[arc]!) / scale)}bit burst 32k limit 8m`;
    run(["tc", "-n", `node${node}`, "-batch", "-"], arcs.map(limit));
  }
}

/** Each rank has an MPI daemon of its own. The ranks of one machine of a cluster share a host name, and so their memory. */
function launch(network: Network, topology: Topology, scale: number, command: readonly string[]): number {
  const ranks = [...Array(network.gpus).keys()];
  const machines = ranks.map(
    (rank) => topology.nodes.find(({ id }) => id === network.ids[rank])!.machine ?? `-of-${rank}`,
  );
  const scripts = {
    shell: `host=$1; shift; exec ip netns exec $host unshare --uts sh -c "hostname $host; $*"`,
    rank: `names=(${machines.join(" ")}); exec unshare --uts sh -c 'hostname machine$0; exec "$@"' \${names[$OMPI_COMM_WORLD_RANK]} "$@"`,
  };
  for (const [name, text] of Object.entries(scripts)) {
    writeFileSync(`${FOLDER}/.${name}`, `#!/usr/bin/env bash\n${text}\n`);
    chmodSync(`${FOLDER}/.${name}`, 0o755);
  }
  const settings = {
    // An installation without ssh may be set to start ranks on its own machine only.
    plm: "^isolated",
    plm_rsh_agent: `${FOLDER}/.shell`,
    plm_rsh_no_tree_spawn: 1,
    routed: "direct",
    pml: "ob1",
    btl: "tcp,self",
    btl_tcp_if_include: "eth0",
    mpi_yield_when_idle: 1,
  };
  const cmd = [
    process.env.MPIRUN || Bun.which("mpirun.openmpi") || "mpirun",
    ...[
      "--allow-run-as-root",
      "--bind-to",
      "none",
      "-x",
      "PATH",
      "-x",
      `BUNCCL_SCALE_MODEL=${scale}`,
      "-n",
      String(ranks.length),
    ],
    // The model carries host arrays, and commands would prefer a GPU if they saw one.
    ...["-x", "CUDA_VISIBLE_DEVICES="],
    ...["--host", ranks.map((rank) => `node${rank}`).join()],
    ...Object.entries(settings).flatMap(([name, value]) => ["--mca", name, String(value)]),
    `${FOLDER}/.rank`,
    ...command,
  ];
  return Bun.spawnSync({ cmd, stdio: ["ignore", "inherit", "inherit"] }).exitCode ?? 1;
}

async function main(source: string, command: string[], options: Options): Promise<number> {
  const topology = await loadTopology(source);
  const network = new Network(topology, gpusOf(topology).slice(0, options.ranks), [], () => true);
  if (network.ids.length > MAX_NODES)
    throw usageError(`The model takes up to ${MAX_NODES} nodes, not ${network.ids.length}.`);
  const scale = options.scale ?? defaultScale(topology);
  if (!(scale > 0 && Number.isFinite(scale))) throw usageError("--scale must be a number above 0.");
  if (process.pid === 1 && options.inside !== undefined && options.inside !== readlinkSync("/proc/self/ns/net")) {
    build(network, scale);
    return launch(network, topology, scale, command);
  }
  const isolated = ["unshare", "--net", "--mount", "--pid", "--fork", "--mount-proc", "--kill-child"];
  console.error(`# A scale model: every link is ${Number(scale.toPrecision(4))} times slower than in ${source}.`);
  const flags = [
    "--scale",
    String(scale),
    "--ranks",
    String(network.gpus),
    "--inside",
    readlinkSync("/proc/self/ns/net"),
  ];
  const cmd = [...isolated, process.execPath, import.meta.path, ...flags, "-", ...command];
  return await Bun.spawn({ cmd, stdin: Buffer.from(JSON.stringify(topology)), stdout: "inherit", stderr: "inherit" })
    .exited;
}

if (import.meta.main) {
  await new Command("scale-model")
    .description("run an MPI job on rate-limited links that stand for a topology's")
    .argument("<topology>", "a preset or a file")
    .argument("<command...>", "what each rank runs")
    .option(
      "--scale <N>",
      `how many times slower the links are (default: a GPU's fast links add up to ${BUSIEST_GPU} MB/s)`,
      Number,
    )
    .option("--ranks <N>", "use only the first N GPUs", integer(1))
    .addOption(new Option("--inside <namespace>", "the network that this process has left").hideHelp())
    .passThroughOptions()
    .action((source: string, command: string[], options: Options) =>
      runCommand("scale model", () => main(source, command, options)),
    )
    .parseAsync();
}
