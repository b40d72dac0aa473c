// The long form of the recovery trial. `--help` lists its flags.
import { count } from "../support/flags";
import { command, prepareFor } from "./command";
import { runRecoveries } from "./recovery-trial";

const { on, ...settings } = command
  .description("Kills ranks in mid-call. The survivors refill their array, shrink, sum it and count wrong elements.")
  .option("--recoveries <n>", "how many in all", count, 100)
  .option("--ranks <n>", "how many a job starts with; it ends with two", count, 8)
  .parse()
  .opts();
if (settings.ranks < 3) command.error("--ranks must be at least 3.");

const { recovered, spoiled, wrong, failures } = await runRecoveries({ ...settings, ...prepareFor(on) });
console.log(
  `${recovered} of ${settings.recoveries} recoveries on the ${on} in ${Math.round(performance.now() / 1000)} s: ` +
    `${wrong} wrong elements in ${spoiled} of them, ${failures.length} jobs failed`,
);
process.exitCode = failures.length > 0 || recovered < settings.recoveries ? 1 : 0;
