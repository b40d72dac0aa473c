import { statSync } from "node:fs";
import { resolve } from "node:path";
import type { Command } from "commander";
import { show, usageError } from "../core/error";
import { launch } from "../job/launcher";
import { MAX_RANKS } from "../job/roster";
import { integer, runCommand } from "./support";

export function addRun(program: Command): void {
  program
    .command("run")
    .description("start several ranks of a script on this machine")
    .requiredOption("-n, --ranks <N>", "how many processes to start", integer(1, MAX_RANKS))
    .argument("<script>", "the file that every rank runs")
    .argument("[args...]", "passed to the script as they are")
    .passThroughOptions()
    .action((script: string, args: string[], { ranks }: { ranks: number }) =>
      runCommand(
        "run",
        async () => {
          if (!statSync(script, { throwIfNoEntry: false })?.isFile())
            throw usageError(`There is no file ${show(script)}.`);
          // As a path, it cannot be taken for one of Bun's own commands or a package script.
          return await launch(ranks, resolve(script), args);
        },
        () => 1,
      ),
    );
}
