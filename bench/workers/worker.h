// What the workers written in C share. The protocol is described in ../contender.ts.
#define _GNU_SOURCE
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/socket.h>
#include <sys/un.h>
#include <time.h>
#include <unistd.h>

enum pattern { ALL_REDUCE, LOOP, BROADCAST };
static const char *const PATTERNS[] = {"all_reduce", "loop", "broadcast"};

struct order {
  enum pattern pattern;
  size_t count;
  int iterations;
};

static FILE *orders;

static void join(const char *path) {
  struct sockaddr_un address = {.sun_family = AF_UNIX};
  strncpy(address.sun_path, path, sizeof address.sun_path - 1);
  int fd = socket(AF_UNIX, SOCK_STREAM, 0);
  if (connect(fd, (struct sockaddr *)&address, sizeof address) != 0) {
    perror("connect");
    exit(1);
  }
  orders = fdopen(fd, "r");
  dprintf(fd, "%d\n", getpid());
}

static int next_order(struct order *order) {
  char name[32];
  if (fscanf(orders, "%31s %zu %d", name, &order->count, &order->iterations) != 3) return 0;
  order->count /= sizeof(float);
  for (order->pattern = 0; strcmp(PATTERNS[order->pattern], name) != 0;) order->pattern++;
  return 1;
}

static void reply(double microseconds, size_t wrong) { dprintf(fileno(orders), "%.6f %zu\n", microseconds, wrong); }

static double now_us(void) {
  struct timespec time;
  clock_gettime(CLOCK_MONOTONIC, &time);
  return time.tv_sec * 1e6 + time.tv_nsec / 1e3;
}

// Rank r's input ends as r + 1 everywhere, and rank 0 is the root.
static size_t count_wrong(const float *result, const struct order *order, int ranks) {
  const float expected = order->pattern == BROADCAST ? 1 : ranks * (ranks + 1) / 2;
  size_t wrong = 0;
  for (size_t i = 0; i < order->count; i++) wrong += result[i] != expected;
  return wrong;
}
