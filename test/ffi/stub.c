// A library for the loader's tests. It has stub_newer only when built with -DNEWER.
#include <stdlib.h>
#include <string.h>

typedef struct { char bytes[128]; } id128;
typedef struct { char bytes[64]; } id64;

int stub_version(void) { return VERSION; }

#ifdef NEWER
int stub_newer(void) { return 7; }
#endif

const char *stub_getenv(const char *name) { return getenv(name); }

int stub_echo128(char *out, int before, id128 id, int after, int *last) {
  memcpy(out, id.bytes, sizeof id);
  return 10000 * before + 100 * after + *last;
}

int stub_echo64(char *out, id64 id, unsigned after) {
  memcpy(out, id.bytes, sizeof id);
  return after;
}
