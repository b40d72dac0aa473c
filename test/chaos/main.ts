// The long form of the chaos run. `--help` lists its flags.
import { Option } from "commander";
import { count } from "../support/flags";
import { command, prepareFor } from "./command";
import { upTo } from "./dice";
import { FAULTS } from "./fault";
import { jobOf } from "./job";
import { runChaos } from "./run";

const { jobs, seed, parallel, on, transport, fault, seconds, show } = command
  .description("Runs random jobs, two in three with a fault, and checks how each ends.")
  .option("--jobs <n>", "how many jobs", count, 100)
  .addOption(new Option("--fault <kind>", "one for all jobs").choices(FAULTS))
  .option("--show", "print the first job's steps, and run nothing")
  .parse()
  .opts();
const seeds = upTo(jobs).map((i) => seed + i);

if (show) {
  const { steps, ...rest } = jobOf(seed, { onGpu: on !== "host", transport, fault });
  console.log([JSON.stringify(rest), ...steps.map((step, i) => `${i} ${JSON.stringify(step)}`)].join("\n"));
  process.exit();
}

const settings = { seeds, parallel, transport, fault, seconds, ...prepareFor(on) };
const { summary, failures, unstarted } = await runChaos(settings);
console.log(unstarted > 0 ? `${summary}, ${unstarted} not started` : summary);
process.exitCode = failures.length + unstarted > 0 ? 1 : 0;
