// `node run.cjs MODULE` runs each export of the module in a process of its own. A check fails if it
// traps, hangs, never finishes, or leaves a timer that keeps the process alive.
const { spawnSync } = require("node:child_process");

const [, , path, only] = process.argv;
const checks = require(path);

// What a check must write to the console. The others must write nothing.
const expected = {
  failures_reach_the_console: /nobody heard the event[^]*failed on[^]*out of paper/,
};

if (only) {
  process.exitCode = 2;
  Promise.resolve(checks[only]()).then(() => (process.exitCode = 0));
} else {
  const names = Object.keys(checks).filter((name) => !name.startsWith("_"));
  if (names.length === 0) throw new Error("the module exports no check");
  for (const name of names) {
    const run = spawnSync(process.execPath, [__filename, path, name], { timeout: 30_000, encoding: "utf8" });
    const passed = run.status === 0 && (expected[name] ?? /^$/).test(run.stderr);
    console.log(passed ? `ok     ${name}` : `FAILED ${name} (${run.error ?? run.status})\n${run.stderr}`);
    if (!passed) process.exitCode = 1;
  }
}
