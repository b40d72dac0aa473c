// Collectives in which each rank writes its data into its peers' inboxes, with a flag in every 8 bytes. Data and flag
// land together, so there is no barrier and no fence, and a kernel touches no buffers but its own rank's.
#include "peers.cuh"

namespace bunccl {

// A lane has room for this many rounds, so a rank that only sends need not wait for each to be taken.
constexpr int DEPTH = BUNCCL_PUSH_DEPTH;
// How many words of 8 bytes a thread moves in a round.
constexpr int WORDS = BUNCCL_PUSH_WORDS;
// A block has a team of threads for each rank. Team k sends to the rank k ahead, and receives from the one k behind.
template <int RANKS> constexpr int TEAM = THREADS / RANKS / 16 * 16;

// A word of data, as two halves that each have a flag.
struct alignas(16) Line {
  uint64 low, high;

  __device__ bool has(uint32 flag) const { return uint32(low >> 32) == flag && uint32(high >> 32) == flag; }
  __device__ uint64 bits() const { return uint32(low) | high << 32; }
};

__device__ inline Line load_line(const Line* from) {
  Line line;
  return load_pair(from, line.low, line.high), line;
}

__device__ inline Line line_of(uint64 bits, uint32 flag) { return {uint64(flag) << 32 | uint32(bits), uint64(flag) << 32 | bits >> 32}; }

__device__ inline void store_line(Line* to, uint64 bits, uint32 flag) {
  const Line line = line_of(bits, flag);
  store_pair(to, line.low, line.high);
}

// Part of an inbox. Block b of each rank has lane b, and deals only with the peers' block b.
template <int RANKS> struct alignas(128) Lane {
  // The last round that this block finished. It is not an argument, so a replayed launch moves on too.
  uint32 round;
  uint32 has_given_up;
  // The round that each peer has begun. It has taken all that came before.
  uint32 begun[MAX_RANKS];
  // For each team but the first. A line's flag is the number of its round.
  alignas(128) Line signatures[DEPTH][RANKS - 1];
  alignas(128) Line lines[DEPTH][RANKS - 1][WORDS][TEAM<RANKS>];
};

// What one team moves, in bytes. What comes is either `combined` with the other teams', or `received` into the output.
// With two shots it is both: what has been combined is `relayed`, and the peers' results are received.
template <int RANKS> struct Route {
  Lane<RANKS>* inbox;
  uint32 send_at, sent, combined, relayed, receive_at, received;
};

// A stream that waits for the peers by itself does so between two launches.
enum Part : uint32 { SEND = 1, RECEIVE = 2 };

template <int RANKS> struct Exchange {
  uint32 rank, parts, shots;
  // The most that any rank sends to another.
  uint32 span;
  uint64 signature;
  Deadline deadline;
  const char* input;
  char* output;
  Route<RANKS> routes[RANKS];
};

template <class T> union Word {
  uint64 bits;
  T lanes[8 / sizeof(T)];
};

// For a word that is cut short or out of line. They are not inlined, so that the usual way is a few lines of the cache.
template <class T> __device__ __noinline__ uint64 load_elements(const char* from, uint32 bytes) {
  uint64 bits = 0;
  for (uint32 i = 0; i < 8 && i < bytes; i += sizeof(T)) {
    Word<T> word{0};
    word.lanes[0] = *reinterpret_cast<const T*>(from + i);
    bits |= word.bits << 8 * i;
  }
  return bits;
}

template <class T> __device__ __noinline__ void store_elements(char* to, uint32 bytes, uint64 bits) {
  for (uint32 i = 0; i < 8 && i < bytes; i += sizeof(T)) *reinterpret_cast<T*>(to + i) = Word<T>{bits >> 8 * i}.lanes[0];
}

// The word at `at` in a range of some bytes, if the range reaches that far.
template <class T> __device__ uint64 load_word(const char* range, uint32 at, uint32 bytes) {
  if (at + 8 <= bytes && uint64(range) % 8 == 0) return *reinterpret_cast<const uint64*>(range + at);
  return at < bytes ? load_elements<T>(range + at, bytes - at) : 0;
}

template <class T> __device__ void store_word(char* range, uint32 at, uint32 bytes, uint64 bits) {
  if (at + 8 <= bytes && uint64(range) % 8 == 0) *reinterpret_cast<uint64*>(range + at) = bits;
  else if (at < bytes) store_elements<T>(range + at, bytes - at, bits);
}

// One thread's part in its block's rounds.
template <int RANKS> struct Rounds {
  const Exchange<RANKS>& exchange;
  const uint32 team = threadIdx.x / TEAM<RANKS>, member = threadIdx.x % TEAM<RANKS>;
  const uint32 to = (exchange.rank + team) % RANKS, from = (exchange.rank + RANKS - team) % RANKS;
  const Route<RANKS>& route = exchange.routes[team];
  Lane<RANKS>& own = exchange.routes[0].inbox[blockIdx.x];
  // Where the block's words start in each message. A short message is spread over many blocks, with a word for each thread.
  uint32 first = blockIdx.x * TEAM<RANKS> * 8;
  const uint32 stride = gridDim.x * TEAM<RANKS> * 8;

  uint32 round, peer_round;
  bool goes_on;

  __device__ void resume() {
    round = own.round + 1;
    peer_round = load_relaxed(&own.begun[to]);
    goes_on = !load_relaxed(&own.has_given_up);
  }

  __device__ uint32 at(uint32 word) const { return first + member * 8 + word * stride; }

  // After a poll that failed. The host is a bus round trip away, so it is mostly asked by one thread of a team.
  __device__ void wait_for(uint32 peer, Patience& patience) {
    if (!patience.is_due()) return;
    if ((member == 0 || patience.spins % 65536 == 0) && patience.is_over(peer)) store_relaxed(&own.has_given_up, 1);
    goes_on = !load_relaxed(&own.has_given_up);
  }

  template <int N> __device__ void send(const uint64 (&words)[N], uint32 bytes) {
    Lane<RANKS>& lane = route.inbox[blockIdx.x];
    if (team > 0 && member == 0 && goes_on) store_relaxed(&lane.begun[exchange.rank], round);
    const bool sends = team > 0 && at(0) < bytes;
    for (Patience patience{exchange.deadline}; team > 0 && goes_on && int32(round - peer_round) >= DEPTH; wait_for(to, patience)) {
      peer_round = load_relaxed(&own.begun[to]);
    }
    // Over PCIe, long writes to all peers at once collapse. In turns, each rank has one stream out and one in.
    constexpr uint32 TURNS = N > 1 ? RANKS - 1 : 1;
#pragma unroll 1
    for (uint32 turn = 1; turn <= TURNS; turn++) {
      if (turn > 1) __syncthreads();
      if (!sends || !goes_on || (TURNS > 1 && team != turn)) continue;
#pragma unroll
      for (int w = 0; w < N; w++) {
        if (at(w) < bytes) store_line(&lane.lines[round % DEPTH][team - 1][w][member], words[w], round);
      }
      if (member == 0) store_line(&lane.signatures[round % DEPTH][team - 1], exchange.signature, round);
    }
  }

  // A sender that has made another call is never heard. The hosts find that out, and end the wait.
  template <int N> __device__ void receive(uint64 (&words)[N], uint32 bytes) {
    if (team == 0 || at(0) >= bytes) return;
    for (Patience patience{exchange.deadline}; goes_on; wait_for(from, patience)) {
      Line lines[N];
      const Line signature = load_line(&own.signatures[round % DEPTH][team - 1]);
#pragma unroll
      for (int w = 0; w < N; w++) lines[w] = at(w) < bytes ? load_line(&own.lines[round % DEPTH][team - 1][w][member]) : line_of(0, round);
      bool has_come = signature.has(round) && signature.bits() == exchange.signature;
#pragma unroll
      for (int w = 0; w < N; w++) has_come &= lines[w].has(round), words[w] = lines[w].bits();
      if (has_come) return;
    }
  }

  // Returns false, in all threads alike, if any has given up.
  __device__ bool finish() {
    if (!__syncthreads_and(goes_on)) return false;
    // A line that nobody has written for 2^32 rounds would pass for a new one, so each gets a later flag in good time.
    if ((round | 1u << 31) >= uint32(-DEPTH)) {
      for (int w = 0; team > 0 && w < WORDS; w++) store_line(&own.lines[round % DEPTH][team - 1][w][member], 0, round);
      if (team > 0) store_line(&own.signatures[round % DEPTH][team - 1], 0, round);
      __threadfence_system();
      __syncthreads();
    }
    if (threadIdx.x == 0) own.round = round;
    return round++, true;
  }
};

template <class T, class Op, int RANKS, int COUNT> __device__ uint64 reduce(const uint64 (&words)[RANKS][COUNT], int at) {
  constexpr int LANES = 8 / sizeof(T);
  Total<T, Op> totals[LANES];
  Word<T> word{words[0][at]};
#pragma unroll
  for (int i = 0; i < LANES; i++) totals[i].start(widen(word.lanes[i]));
#pragma unroll
  for (int r = 1; r < RANKS; r++) {
    word.bits = words[r][at];
#pragma unroll
    for (int i = 0; i < LANES; i++) totals[i].add(widen(word.lanes[i]));
  }
#pragma unroll
  for (int i = 0; i < LANES; i++) totals[i].finish(word.lanes[i], RANKS);
  return word.bits;
}

// N words for each thread, through one shot or two. A block reads a position of every message before it writes a new
// value to any, so an output may be its input. Returns whether there is more to do.
template <class T, class Op, bool REDUCES, int N, int RANKS, int ROWS>
__device__ bool exchange_words(Rounds<RANKS>& rounds, uint64 (&gathered)[ROWS][WORDS * TEAM<RANKS>]) {
  const Exchange<RANKS>& exchange = rounds.exchange;
  const Route<RANKS>& route = rounds.route;
  const bool relays = RANKS > 2 && exchange.shots == 2;
  const auto place = [&](uint32 word) { return word * TEAM<RANKS> + rounds.member; };
  uint64 words[N];
#pragma unroll
  for (int w = 0; w < N; w++) words[w] = load_word<T>(exchange.input + route.send_at, rounds.at(w), route.sent);
  if (exchange.parts & SEND) rounds.send(words, route.sent);
  if (!(exchange.parts & RECEIVE)) return false;

  if (REDUCES || relays) {
    rounds.receive(words, route.combined);
#pragma unroll
    for (int w = 0; w < N; w++) {
      if (rounds.at(w) < route.combined) gathered[REDUCES ? rounds.from : 0][place(w)] = words[w];
    }
    if (!rounds.finish()) return false;
    if constexpr (REDUCES) {
#pragma unroll 1
      for (uint32 w = rounds.team; w < N && rounds.at(w) < route.combined; w += RANKS) {
        const uint64 result = reduce<T, Op>(gathered, place(w));
        if (relays) gathered[0][place(w)] = result;
        else store_word<T>(exchange.output, rounds.at(w), route.combined, result);
      }
      if (N > 1 || relays) __syncthreads();
    }
    if (!relays) return true;
#pragma unroll
    for (int w = 0; w < N; w++) words[w] = gathered[0][place(w)];
    rounds.send(words, route.relayed);
  }
  rounds.receive(words, route.received);
#pragma unroll
  for (int w = 0; w < N; w++) {
    if (rounds.goes_on) store_word<T>(exchange.output + route.receive_at, rounds.at(w), route.received, words[w]);
  }
  return rounds.finish();
}

template <class T, class Op, bool REDUCES, int RANKS>
__global__ void __launch_bounds__(THREADS, 2) push(const __grid_constant__ Exchange<RANKS> exchange) {
  __shared__ uint64 gathered[REDUCES ? RANKS : 1][WORDS * TEAM<RANKS>];
  Rounds<RANKS> rounds{exchange};
  follow_earlier_kernel();
  admit_next_kernel();
  report_start(exchange.deadline);
  rounds.resume();
  // The shortest calls take as long as their instructions do.
  if (exchange.span <= rounds.stride) return void(exchange_words<T, Op, REDUCES, 1>(rounds, gathered));
  while (rounds.first < exchange.span && exchange_words<T, Op, REDUCES, WORDS>(rounds, gathered)) rounds.first += WORDS * rounds.stride;
}

}  // namespace bunccl
