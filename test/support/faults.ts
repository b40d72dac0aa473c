// What a rank's script does to itself, or to the library, to bring about the moment that a test is about.

export const killSelf = () => process.kill(process.pid, "SIGKILL");

/** Another process sends the signal, so it comes even in the middle of a blocking call. */
export const killSelfIn = (seconds) => Bun.spawn(["sh", "-c", `sleep ${seconds}; kill -9 ${process.pid}`]);

export async function untilStopped(pid) {
  while (!/\) T/.test(await Bun.file(`/proc/${pid}/stat`).text())) await Bun.sleep(1);
}

/** From now on, `hook` sees the arguments of each call of a class's method, just before the method does. */
export function beforeCalls({ prototype }, name, hook) {
  const method = prototype[name];
  prototype[name] = function (...args) {
    hook.apply(this, args);
    return method.apply(this, args);
  };
}
