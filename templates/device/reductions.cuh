// Reductions across threads. Every thread gets the result, combined in a fixed order.

struct Sum {
  template <class T>
  __device__ static T combine(T a, T b) { return a + b; }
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

// The same over all their values.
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

// The sum over this lane and those before it. The whole warp must call it.
template <class T>
__device__ inline T running_sum(T value) {
  UNROLL for (int distance = 1; distance < 32; distance *= 2) {
    const T earlier = __shfl_up_sync(0xFFFFFFFF, value, distance);
    if (threadIdx.x % 32 >= distance) value += earlier;
  }
  return value;
}
