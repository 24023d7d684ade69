// PTX wrappers for sm_90a. wgmma.cuh.j2 has the product itself, whose operands depend on the tile.

// A CUtensorMap over bytes, with the axes [matrices, rows, bytes of a row].
struct alignas(64) TensorMap {
  unsigned long long opaque[16];
};

// True in one lane of the warp. Only under this test does ptxas know that a bulk copy has one
// thread to start it, and leave out a loop over lanes.
__device__ inline bool elect_one() {
  unsigned elected;
  asm volatile("{ .reg .pred one; elect.sync _|one, 0xFFFFFFFF; selp.u32 %0, 1, 0, one; }"
               : "=r"(elected));
  return elected;
}

// A phase of the barrier ends once it has had `arrivals` arrivals and all the bytes expected.
__device__ inline void barrier_init(unsigned long long* barrier, int arrivals) {
  asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;"
               :: "r"(shared_address(barrier)), "r"(arrivals) : "memory");
}

__device__ inline void barrier_arrive(unsigned long long* barrier) {
  asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];"
               :: "r"(shared_address(barrier)) : "memory");
}

__device__ inline void barrier_arrive_expecting(unsigned long long* barrier, int bytes) {
  asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;"
               :: "r"(shared_address(barrier)), "r"(bytes) : "memory");
}

// Arrives when this thread's earlier copy_async calls have finished.
__device__ inline void barrier_arrive_after_copies(unsigned long long* barrier) {
  asm volatile("cp.async.mbarrier.arrive.noinc.shared::cta.b64 [%0];"
               :: "r"(shared_address(barrier)) : "memory");
}

// Waits until the phase with this parity has ended. On a new barrier, parity 1 passes at once.
__device__ inline void barrier_wait(unsigned long long* barrier, unsigned parity) {
  asm volatile("{ .reg .pred ended; again: "
               "mbarrier.try_wait.parity.shared::cta.b64 ended, [%0], %1; @!ended bra again; }"
               :: "r"(shared_address(barrier)), "r"(parity) : "memory");
}

// Orders ordinary accesses to shared memory before those of TMA and wgmma.
__device__ inline void fence_async_proxy() {
  asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
}

// For what is read only once, so that it does not push the rest out of L2. Other copies take no
// hint at all: with one, a row of x that every block reads arrives microseconds later.
__device__ inline unsigned long long evict_first() {
  unsigned long long policy;
  asm("createpolicy.fractional.L2::evict_first.b64 %0;" : "=l"(policy));
  return policy;
}

// Makes this thread's later loads see what earlier kernels have finished writing, and not older
// lines in L1. Normally wait_for_earlier_kernel does that.
__device__ inline void acquire_finished_writes() {
  asm volatile("fence.acq_rel.gpu;" ::: "memory");
}

// Addresses and `bytes` are multiples of 16. The bytes count toward `barrier`.
__device__ inline void copy_bulk(void* target, const void* source, int bytes,
                                 unsigned long long* barrier, bool once) {
  const unsigned to = shared_address(target), count = shared_address(barrier);
  if (once) {
    asm volatile("cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes"
                 ".L2::cache_hint [%0], [%1], %2, [%3], %4;"
                 :: "r"(to), "l"(source), "r"(bytes), "r"(count), "l"(evict_first()) : "memory");
  } else {
    asm volatile("cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes"
                 " [%0], [%1], %2, [%3];"
                 :: "r"(to), "l"(source), "r"(bytes), "r"(count) : "memory");
  }
}

// Copies the map's box, swizzled, with zeros for what is outside the tensor. All its bytes count.
__device__ inline void copy_box(void* target, const TensorMap* map, int matrix, int row, int byte,
                                unsigned long long* barrier, bool once) {
  const unsigned to = shared_address(target), count = shared_address(barrier);
  if (once) {
    asm volatile("cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes"
                 ".L2::cache_hint [%0], [%1, {%2, %3, %4}], [%5], %6;"
                 :: "r"(to), "l"(map), "r"(byte), "r"(row), "r"(matrix), "r"(count),
                    "l"(evict_first()) : "memory");
  } else {
    asm volatile("cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes"
                 " [%0], [%1, {%2, %3, %4}], [%5];"
                 :: "r"(to), "l"(map), "r"(byte), "r"(row), "r"(matrix), "r"(count) : "memory");
  }
}

// Both blocks of a cluster of two call it, and one `sends` the box to both.
__device__ inline void copy_box_to_pair(void* target, const TensorMap* map, int row, int byte,
                                        unsigned long long* barrier, bool sends) {
  if (!sends) return;
  asm volatile("cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes"
               ".multicast::cluster [%0], [%1, {%2, %3, %4}], [%5], %6;"
               :: "r"(shared_address(target)), "l"(map), "r"(byte), "r"(row), "r"(0),
                  "r"(shared_address(barrier)), "h"((unsigned short)3) : "memory");
}

// Arrives at the barrier's twin in that block of the cluster.
__device__ inline void barrier_arrive_in(unsigned block, unsigned long long* barrier) {
  asm volatile("{ .reg .u32 twin; mapa.shared::cluster.u32 twin, %0, %1; "
               "mbarrier.arrive.shared::cluster.b64 _, [twin]; }"
               :: "r"(shared_address(barrier)), "r"(block) : "memory");
}

// These two start what copy_bulk and copy_box would read on its way into L2.
__device__ inline void prefetch_bulk(const void* source, int bytes) {
  asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" :: "l"(source), "r"(bytes));
}

__device__ inline void prefetch_box(const TensorMap* map, int matrix, int row, int byte) {
  asm volatile("cp.async.bulk.prefetch.tensor.3d.L2.global [%0, {%1, %2, %3}];"
               :: "l"(map), "r"(byte), "r"(row), "r"(matrix));
}

__device__ inline void prefetch_map(const TensorMap* map) {
  asm volatile("prefetch.tensormap [%0];" :: "l"(map));
}

// What the BLOCKS blocks of a cluster do together.
template <int BLOCKS>
struct Cluster {
  // Lets the other blocks use this thread's new mbarriers after the next `sync`.
  __device__ static void share_barriers() {
    asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory");
  }
  // A barrier among all threads that have not exited. It publishes no stores.
  __device__ static void sync() {
    asm volatile("barrier.cluster.arrive.relaxed.aligned; barrier.cluster.wait.aligned;"
                 ::: "memory");
  }
  // Stores four floats at `target` in the last block. The bytes count toward `barrier` there.
  __device__ static void send_to_last(float* target, const float* four,
                                      unsigned long long* barrier) {
    asm volatile("{ .reg .u32 to, count; "
                 "mapa.shared::cluster.u32 to, %0, %2; mapa.shared::cluster.u32 count, %1, %2; "
                 "st.async.shared::cluster.mbarrier::complete_tx::bytes.v4.f32 "
                 "[to], {%3, %4, %5, %6}, [count]; }"
                 :: "r"(shared_address(target)), "r"(shared_address(barrier)), "n"(BLOCKS - 1),
                    "f"(four[0]), "f"(four[1]), "f"(four[2]), "f"(four[3]) : "memory");
  }
  // Waits for the first phase of such a barrier.
  __device__ static void receive(unsigned long long* barrier) {
    asm volatile("{ .reg .pred ended; again: "
                 "mbarrier.try_wait.parity.acquire.cluster.shared::cta.b64 ended, [%0], 0; "
                 "@!ended bra again; }" :: "r"(shared_address(barrier)) : "memory");
  }
};

// Gives every block of a cluster each one's `part`, through an mbarrier that awaits one arrival.
// Every thread calls it, with the same part as the rest of its block.
template <int BLOCKS>
__device__ inline void exchange_in_cluster(unsigned long long part,
                                           unsigned long long (&parts)[BLOCKS],
                                           unsigned long long* barrier) {
  if (threadIdx.x == 0) barrier_arrive_expecting(barrier, sizeof parts);
  if (threadIdx.x < BLOCKS) {
    asm volatile("{ .reg .u32 to, count; "
                 "mapa.shared::cluster.u32 to, %0, %2; mapa.shared::cluster.u32 count, %1, %2; "
                 "st.async.shared::cluster.mbarrier::complete_tx::bytes.b64 [to], %3, [count]; }"
                 :: "r"(shared_address(&parts[blockIdx.x % BLOCKS])), "r"(shared_address(barrier)),
                    "r"(threadIdx.x), "l"(part) : "memory");
  }
  Cluster<BLOCKS>::receive(barrier);
}

// Stores `value` if `word` is as `expected`, and gives what it was. Later loads and bulk copies see
// all that was stored before the word became that.
__device__ inline unsigned long long exchange_if(unsigned long long* word,
                                                 unsigned long long expected,
                                                 unsigned long long value) {
  asm volatile("atom.acquire.gpu.global.cas.b64 %0, [%1], %0, %2; fence.proxy.async.global;"
               : "+l"(expected) : "l"(word), "l"(value) : "memory");
  return expected;
}

// Whoever sees the sum also sees all that this thread saw before.
__device__ inline void add_and_publish(unsigned long long* word, unsigned long long value) {
  asm volatile("red.release.gpu.global.add.u64 [%0], %1;" :: "l"(word), "l"(value) : "memory");
}

__device__ inline unsigned long long load_latest(const unsigned long long* word) {
  unsigned long long value;
  asm volatile("ld.relaxed.gpu.global.u64 %0, [%1];" : "=l"(value) : "l"(word));
  return value;
}

// Whether a loop may go on waiting for another block. The emulator runs one at a time.
__device__ inline bool others_are_running() { return true; }

// Stores 16 bytes if they are `wanted`. It takes no branch, since near one on which lanes may
// differ, ptxas keeps a main loop's addresses out of the uniform registers.
__device__ inline void store_global(void* target, const unsigned (&words)[4], bool wanted) {
  asm volatile("{ .reg .pred wanted; setp.ne.b32 wanted, %5, 0; "
               "@wanted st.global.v4.b32 [%0], {%1, %2, %3, %4}; }"
               :: "l"(target), "r"(words[0]), "r"(words[1]), "r"(words[2]), "r"(words[3]),
                  "r"(int(wanted)) : "memory");
}

// Four 8 x 8 matrices of 16 bits. Lanes 8 m to 8 m + 7 point at the rows of matrix m, or, if it is
// TRANSPOSED, at where its columns go.
template <bool TRANSPOSED>
__device__ inline void store_fragments(void* row, const unsigned (&pairs)[4]) {
  if constexpr (TRANSPOSED) {
    asm volatile("stmatrix.sync.aligned.m8n8.x4.trans.shared.b16 [%0], {%1, %2, %3, %4};"
                 :: "r"(shared_address(row)), "r"(pairs[0]), "r"(pairs[1]), "r"(pairs[2]),
                    "r"(pairs[3]) : "memory");
  } else {
    asm volatile("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1, %2, %3, %4};"
                 :: "r"(shared_address(row)), "r"(pairs[0]), "r"(pairs[1]), "r"(pairs[2]),
                    "r"(pairs[3]) : "memory");
  }
}

__device__ inline void wgmma_fence() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }

__device__ inline void wgmma_commit() {
  asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
}

template <int PENDING>
__device__ inline void wgmma_wait() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" :: "n"(PENDING) : "memory");
}

// Stops the compiler from moving a use of `value` across this point.
__device__ inline void pin(float& value) { asm volatile("" : "+f"(value) :: "memory"); }

__device__ inline void pin(unsigned& value) { asm volatile("" : "+r"(value) :: "memory"); }

__device__ inline void pin(int& value) { asm volatile("" : "+r"(value) :: "memory"); }

// Gives a warpgroup's registers back, or takes those that another gave.
template <int REGISTERS, bool MORE>
__device__ inline void set_registers() {
  if constexpr (MORE) asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" :: "n"(REGISTERS));
  else asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" :: "n"(REGISTERS));
}
