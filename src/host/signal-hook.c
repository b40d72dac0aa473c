// A signal handler that leaves a note where JavaScript can read it at any time. libc's functions are handed in.
typedef void (*Handler)(int);

static Handler (*set_handler)(int, Handler);
static int (*kill)(int, int);
static int pid, wake;
// A note is a single store, because this compiler has no barrier that would keep two in order.
static volatile int pending[2];
static char byte_of[32];

static void on_signal(int signal) {
  ((volatile char*)pending)[byte_of[signal]] = 1;
  kill(pid, wake);
}

volatile int* link_libc(void* signal_address, void* kill_address, int own_pid, int wake_signal) {
  set_handler = signal_address;
  kill = kill_address;
  pid = own_pid;
  wake = wake_signal;
  return pending;
}

void hook(int signal, int byte) {
  byte_of[signal] = byte;
  set_handler(signal, on_signal);
}

void unhook(int signal) { set_handler(signal, 0); }
