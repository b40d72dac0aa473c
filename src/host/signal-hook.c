// A signal handler that leaves a note where JavaScript can read it at any time. libc's functions are handed in.
typedef void (*Handler)(int);

static Handler (*set_handler)(int, Handler);
static int (*kill)(int, int);
static int pid, wake;
// A word for each signal that has come. The first says that there is one.
static volatile int pending[32];

static void on_signal(int signal) {
  pending[signal] = 1;
  pending[0] = 1;
  kill(pid, wake);
}

volatile int* link_libc(void* signal_address, void* kill_address, int own_pid, int wake_signal) {
  set_handler = signal_address;
  kill = kill_address;
  pid = own_pid;
  wake = wake_signal;
  return pending;
}

void hook(int signal, int is_hooked) { set_handler(signal, is_hooked ? on_signal : 0); }
