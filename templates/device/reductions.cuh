// Reductions across threads. Every thread gets the result, combined in a fixed order.

struct Sum {
  template <class T>
  __device__ static T combine(T a, T b) { return a + b; }
  __device__ static i64 combine(i64 a, i64 b) { return u64(a) + u64(b); }
};

struct Max {
  __device__ static float combine(float a, float b) { return max_nan(a, b); }
  template <class T>
  __device__ static T combine(T a, T b) { return max(a, b); }
};

// Over each aligned group of LANES threads. The whole warp must call it.
template <class Op, int LANES, class T>
__device__ inline T reduce_lanes(T value) {
  UNROLL for (int distance = LANES / 2; distance > 0; distance /= 2) {
    value = Op::combine(value, __shfl_xor_sync(0xFFFFFFFF, value, distance));
  }
  return value;
}

// Over the lanes that lie a multiple of PERIOD apart. The whole warp must call it.
template <class Op, int PERIOD, class T>
__device__ inline T reduce_apart(T value) {
  UNROLL for (int distance = 16; distance >= PERIOD; distance /= 2) {
    value = Op::combine(value, __shfl_xor_sync(0xFFFFFFFF, value, distance));
  }
  return value;
}

// Over all the values of each aligned group of LANES threads.
template <class Op, int LANES, class T, int N>
__device__ inline T reduce_run(const T (&values)[N]) {
  T own = values[0];
  UNROLL for (int i = 1; i < N; ++i) own = Op::combine(own, values[i]);
  return reduce_lanes<Op, LANES>(own);
}

// Over the WARPS warps along x. The whole block must call it, with `partials` in shared memory.
template <class Op, int WARPS, class T>
__device__ inline T reduce_warps(T value, T (&partials)[WARPS]) {
  value = reduce_lanes<Op, 32>(value);
  if (threadIdx.x % 32 == 0) partials[threadIdx.x / 32] = value;
  __syncthreads();
  value = partials[0];
  UNROLL for (int warp = 1; warp < WARPS; ++warp) value = Op::combine(value, partials[warp]);
  return value;
}

// Each of N values over the threads that lie a multiple of PERIOD apart, once those of a warp
// agree. The whole block must call it, with `partials` in shared memory.
template <class Op, int GROUPS, int PERIOD, int N, class T>
__device__ inline void reduce_columns(T* values, T (&partials)[GROUPS][PERIOD][N]) {
  constexpr int GROUP = PERIOD < 32 ? 32 : PERIOD;
  const int column = threadIdx.x % PERIOD;
  if (threadIdx.x % GROUP < PERIOD) {
    UNROLL for (int i = 0; i < N; ++i) partials[threadIdx.x / GROUP][column][i] = values[i];
  }
  __syncthreads();
  UNROLL for (int group = 0; group < GROUPS; ++group) {
    UNROLL for (int i = 0; i < N; ++i) {
      const T other = partials[group][column][i];
      values[i] = group ? Op::combine(values[i], other) : other;
    }
  }
}

// Where the BLOCKS blocks of a cluster leave their parts of one reduction, in shared memory.
template <int BLOCKS>
struct ClusterInbox {
  u64 arrived, parts[BLOCKS];

  // Every thread of the cluster must call it, with its own block's part.
  template <class Op, class T>
  __device__ T reduce(T part) {
    constexpr bool IS_FLOAT = sizeof(T) == 4;
    exchange_in_cluster(IS_FLOAT ? __float_as_uint(part) : u64(part), parts, &arrived);
    UNROLL for (int block = 0; block < BLOCKS; ++block) {
      const T other = IS_FLOAT ? T(__uint_as_float(parts[block])) : T(parts[block]);
      part = block ? Op::combine(part, other) : other;
    }
    return part;
  }
};

template <int BLOCKS, int COUNT>
__device__ inline void open_inboxes(ClusterInbox<BLOCKS> (&inboxes)[COUNT]) {
  if (threadIdx.x == 0) {
    for (ClusterInbox<BLOCKS>& inbox : inboxes) barrier_init(&inbox.arrived, 1);
    Cluster<BLOCKS>::share_barriers();
  }
  __syncthreads();
  Cluster<BLOCKS>::sync();
}

// The sum over this lane and those before it. The whole warp must call it.
template <class T>
__device__ inline T running_sum(T value) {
  UNROLL for (int distance = 1; distance < 32; distance *= 2) {
    const T earlier = __shfl_up_sync(0xFFFFFFFF, value, distance);
    if (threadIdx.x % 32 >= distance) value = Sum::combine(value, earlier);
  }
  return value;
}
