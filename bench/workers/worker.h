// What the workers written in C share. The protocol is described in ../contender.ts.
#define _GNU_SOURCE
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/socket.h>
#include <sys/un.h>
#include <time.h>
#include <unistd.h>

struct order {
  char pattern[32];
  size_t bytes;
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
  return fscanf(orders, "%31s %zu %d", order->pattern, &order->bytes, &order->iterations) == 3;
}

static void reply(double microseconds, size_t wrong) { dprintf(fileno(orders), "%.6f %zu\n", microseconds, wrong); }

static double now_us(void) {
  struct timespec time;
  clock_gettime(CLOCK_MONOTONIC, &time);
  return time.tv_sec * 1e6 + time.tv_nsec / 1e3;
}

// Rank r's input ends as r + 1 everywhere, and rank 0 is the root.
static size_t count_wrong(const float *result, size_t count, int is_broadcast, int ranks) {
  float expected = is_broadcast ? 1 : ranks * (ranks + 1) / 2;
  size_t wrong = 0;
  for (size_t i = 0; i < count; i++) wrong += result[i] != expected;
  return wrong;
}
