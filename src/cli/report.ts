import { join } from "node:path";
import { type Command, InvalidArgumentError } from "commander";
import { BuncclError, show, usageError } from "../core/error";
import type { LoadedRun } from "../measure/report";
import { printable, showCount } from "../topology/describe";
import { runCommand } from "./support";

/** As nccl-tests exits for wrong data or too little bandwidth. */
const REGRESSED = 7;

interface ReportFlags {
  readonly output?: string;
  readonly svg?: string;
  readonly baseline?: readonly string[];
  readonly threshold?: number;
  readonly pattern?: string;
}

export function addReport(program: Command): void {
  program
    .command("report")
    .description("draw results and nccl-tests logs as one HTML page, and compare them with a baseline")
    .argument(
      "<inputs...>",
      "results files, nccl-tests' logs or JSON, OSU's tables, folders of them, or - for standard input",
    )
    .option("-o, --output <file>", "the page (default: report.html, unless --svg is given)")
    .option("--svg <folder>", "write each chart as a file")
    .option(
      "--baseline <input>",
      `earlier results; a regression gives exit status ${REGRESSED}; may be repeated`,
      (input: string, earlier: readonly string[] = []) => [...earlier, input],
    )
    .option("--threshold <percent>", "how much longer than the baseline a row may take (default: 10)", percentage)
    .option("--pattern <name>", "the collective of old logs whose figures fit several, such as all_reduce")
    .action((inputs: string[], flags: ReportFlags) =>
      runCommand("report", () => report(inputs, flags).catch(asPlainText)),
    );
}

function percentage(text: string): number {
  if (/^\s*(\d+\.?\d*|\.\d+)\s*%?\s*$/.test(text)) return Number.parseFloat(text);
  throw new InvalidArgumentError("It must be a percentage, such as 5 or 2.5.");
}

/** Messages quote the names and the contents of files. */
function asPlainText(error: unknown): never {
  if (!(error instanceof BuncclError)) throw error;
  throw new BuncclError(error.code, error.message.split("\n").map(printable).join("\n"));
}

async function report(inputs: readonly string[], flags: ReportFlags): Promise<number> {
  const { svg, baseline, threshold, pattern, output = svg === undefined ? "report.html" : undefined } = flags;
  const { checkOutputs, makeFolder, printNotes, svgOutput, writeOutput } = await import("./output");
  const { compareResults, describeComparison, drawCharts, loadResults } = await import("../measure/report");
  const { describeRun } = await import("../measure/report/describe");
  const { PAGE_BEGINS, renderReport } = await import("../measure/report/page");
  if (threshold !== undefined && !baseline) throw usageError("--threshold needs a --baseline to compare with.");
  if (inputs.includes("-") && baseline?.includes("-"))
    throw usageError("Standard input cannot hold both the runs and the baseline. Put one in a file.");
  await checkOutputs([{ flag: "-o", path: output, begins: PAGE_BEGINS }]);
  if (output !== undefined && !/\.html?$/i.test(output))
    throw usageError(`-o writes a page, so its name must end in .html, but got ${show(output)}.`);

  const load = async (inputs: readonly string[]): Promise<LoadedRun[]> => {
    const runs = await loadResults(inputs, { pattern, onSkip: (note) => printNotes([note]) });
    printNotes(runs.flatMap(({ name, notes }) => notes.map((note) => `${name}: ${note}`)));
    return runs;
  };
  const runs = await load(inputs);
  const comparison = baseline && compareResults(runs, await load(baseline), { threshold });
  const written: string[] = [];
  if (svg !== undefined) {
    const pictures = await drawCharts(runs, { comparison });
    if (pictures.length === 0) throw usageError("There is nothing to draw: no run has a row, a pair or a topology.");
    await checkOutputs(pictures.map(({ name }) => svgOutput(join(svg, name))));
    makeFolder(svg, "--svg");
    for (const picture of pictures) writeOutput(join(svg, picture.name), picture.svg);
    written.push(`${showCount(pictures.length, "SVG file")} in ${svg}`);
  }
  if (output !== undefined) {
    writeOutput(output, await renderReport(runs, { comparison }));
    written.push(output);
  }
  console.log(runs.map(describeRun).join("\n"));
  if (comparison) console.log(`\n${describeComparison(comparison)}`);
  printNotes([`Wrote ${written.join(" and ")}.`]);
  return comparison && !comparison.passed ? REGRESSED : 0;
}
