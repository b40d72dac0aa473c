import type { Command } from "commander";
import { BuncclError } from "../core/error";
import { PRESETS } from "../topology/presets";
import type { Topology } from "../topology/topology";
import { runCommand } from "./support";

export const SOURCE_HELP = `a file (NCCL's XML, nvidia-smi topo -m, rocm-smi --showtopo, or JSON), - for standard input, or a preset: ${PRESETS.join(", ")}; 4xdgx-a100 is four on one network`;

interface TopoFlags {
  readonly json?: boolean;
  readonly svg?: string;
}

export function addTopo(program: Command): void {
  program
    .command("topo")
    .description("describe the GPUs and links of this machine or another")
    .argument("[source]", SOURCE_HELP)
    .option("--json", "print the topology as JSON, which can be edited and read back")
    .option("--svg <file>", "draw it")
    .action((source: string | undefined, flags: TopoFlags) => runCommand("topo", () => topo(source, flags)));
}

/** The topology that a command names, or else this machine's. */
export async function topologyOrLocal(source: string | undefined): Promise<Topology> {
  if (source !== undefined) return await (await import("../topology/load")).loadTopology(source);
  try {
    return (await import("../cuda/internal")).onDemand.discovery().discoverTopology();
  } catch (error) {
    if (!(error instanceof BuncclError)) throw error;
    const advice = `To work without a GPU, name a topology file or a preset: ${PRESETS.join(", ")}.`;
    throw new BuncclError(error.code, `No GPU was found on this machine. ${error.message}\n${advice}`, {
      cause: error,
    });
  }
}

async function topo(source: string | undefined, { json, svg }: TopoFlags): Promise<number> {
  const { checkOutputs, formatJson, printNotes, svgOutput, writeOutput } = await import("./output");
  const { describeTopology } = await import("../topology/describe");
  await checkOutputs([svgOutput(svg)]);
  const topology = await topologyOrLocal(source);
  if (svg !== undefined) writeOutput(svg, await (await import("../topology/picture")).drawTopology(topology));
  console.log(json ? formatJson(topology) : describeTopology(topology));
  printNotes(topology.notes);
  return 0;
}
